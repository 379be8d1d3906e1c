//! Asynchronous events, and queues of events behind a descriptor.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};
use softverbs_os::wait::Deadline;
use softverbs_os::{Fd, lock, unix};
use softverbs_proto::verbs::QpEvent;
use softverbs_report::{Error, Result};

/// Something that happened outside any call. `tag` is what the object was created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    Qp { tag: u64, event: QpEvent },
    CqOverrun { tag: u64 },
    SrqLimitReached { tag: u64 },
    PortActive { port: u8 },
    PortError { port: u8 },
    GidChange { port: u8 },
    LidChange { port: u8 },
    SpeedChange { port: u8 },
    DeviceFatal,
}

/// The event queues of a device's open contexts.
#[derive(Default)]
pub struct Subscribers(Mutex<Vec<Weak<EventQueue<AsyncEvent>>>>);

impl Subscribers {
    pub fn subscribe(&self) -> Result<Arc<EventQueue<AsyncEvent>>> {
        let (queue, mut all) = (Arc::new(EventQueue::new()?), lock(&self.0));
        all.retain(|queue| queue.strong_count() > 0);
        all.push(Arc::downgrade(&queue));
        Ok(queue)
    }

    pub fn announce(&self, event: AsyncEvent) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|queue| queue.push(event));
    }
}

/// A queue whose descriptor is readable exactly while an event waits.
///
/// The descriptor is a blocking socket that holds one byte while events wait. To block as `read`
/// on a kernel's event file does, with `O_NONBLOCK` and `SA_RESTART`, call `recv` with `MSG_PEEK`.
#[derive(Debug)]
pub struct EventQueue<T> {
    events: Mutex<VecDeque<T>>,
    reader: Fd,
    writer: Fd,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        let [reader, writer] = unix::pair(SocketType::STREAM, SocketFlags::empty())
            .map_err(Error::os("create an event channel"))?;
        Ok(Self { events: Mutex::default(), reader, writer })
    }

    pub fn push(&self, event: T) {
        let mut events = lock(&self.events);
        events.push_back(event);
        // Every event sends a byte, so that edge-triggered epoll sees each.
        let _ = net::send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        if events.len() > 1 {
            self.take_byte();
        }
    }

    pub fn len(&self) -> usize {
        lock(&self.events).len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes the oldest event, if there is one.
    pub fn try_get(&self) -> Option<T> {
        self.try_get_with(|event| event)
    }

    /// Hands the oldest event to `take`. Its object cannot finish being destroyed meanwhile.
    pub fn try_get_with<R>(&self, take: impl FnOnce(T) -> R) -> Option<R> {
        if self.reader.is_inherited() {
            return None;
        }
        let mut events = lock(&self.events);
        let event = events.pop_front()?;
        if events.is_empty() {
            self.take_byte();
        }
        Some(take(event))
    }

    /// Waits for an event, for ever if there is no `timeout`. Signals do not end the wait.
    pub fn get(&self, timeout: Option<Duration>) -> Option<T> {
        let deadline = Deadline::after(timeout);
        loop {
            let event = self.try_get();
            if event.is_some() || self.reader.is_inherited() || !deadline.wait_for([self.as_fd()]) {
                return event;
            }
        }
    }

    /// Takes out the events that `matches` picks, and returns them in order.
    pub fn extract(&self, mut matches: impl FnMut(&T) -> bool) -> VecDeque<T> {
        if self.reader.is_inherited() {
            return VecDeque::new();
        }
        let mut events = lock(&self.events);
        if !events.iter().any(&mut matches) {
            return VecDeque::new();
        }
        let (taken, kept) = events.drain(..).partition(matches);
        *events = kept;
        if events.is_empty() {
            self.take_byte();
        }
        taken
    }

    fn take_byte(&self) {
        let _ = net::recv(&self.reader, &mut [0], RecvFlags::DONTWAIT);
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readable(queue: &EventQueue<u8>) -> bool {
        softverbs_os::wait::readable([queue.as_fd()], Some(Duration::ZERO)) == [true]
    }

    #[test]
    fn the_descriptor_is_readable_exactly_while_events_wait() {
        let queue = EventQueue::new().unwrap();
        assert!(!readable(&queue));
        (1..=3).for_each(|event| queue.push(event));
        assert_eq!(queue.try_get(), Some(1));
        assert_eq!(queue.extract(|&event| event == 3), [3]);
        assert!(readable(&queue));
        assert_eq!(queue.extract(|_| true), [2]);
        assert!(!readable(&queue));
        assert_eq!(queue.get(Some(Duration::ZERO)), None);
    }
}
