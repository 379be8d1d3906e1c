//! Asynchronous events, and queues of events behind a descriptor.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, RwLock, Weak};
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
    waiting: Mutex<Waiting<T>>,
    /// Each thread that is sending the byte holds this for reading. It does not hold `waiting` then,
    /// since the thread that it wakes may preempt it.
    sending: RwLock<()>,
    reader: Fd,
    writer: Fd,
}

#[derive(Debug)]
struct Waiting<T> {
    events: VecDeque<T>,
    /// The socket holds the byte, or a thread is sending it.
    is_signalled: bool,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        let [reader, writer] = unix::pair(SocketType::STREAM, SocketFlags::empty())
            .map_err(Error::os("create an event channel"))?;
        let waiting = Mutex::new(Waiting { events: VecDeque::new(), is_signalled: false });
        Ok(Self { waiting, sending: RwLock::default(), reader, writer })
    }

    pub fn push(&self, event: T) {
        self.push_unsignalled(event);
        self.signal();
    }

    /// The caller must [signal](Self::signal) soon. An event that is taken before costs no system call.
    pub(crate) fn push_unsignalled(&self, event: T) {
        lock(&self.waiting).events.push_back(event);
    }

    /// Makes the descriptor readable if events wait.
    pub(crate) fn signal(&self) {
        let send_byte = || net::send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        let mut waiting = lock(&self.waiting);
        if waiting.events.is_empty() {
            return;
        }
        if std::mem::replace(&mut waiting.is_signalled, true) {
            // A new byte replaces the old, so that edge-triggered epoll sees each event.
            let _ = send_byte().map(|_| self.take_byte());
        } else {
            let _sending = self.sending.read();
            drop(waiting);
            let _ = send_byte();
        }
    }

    pub fn len(&self) -> usize {
        lock(&self.waiting).events.len()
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
        let mut waiting = lock(&self.waiting);
        let event = waiting.events.pop_front()?;
        self.clear_if_empty(&mut waiting);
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
        let mut waiting = lock(&self.waiting);
        if !waiting.events.iter().any(&mut matches) {
            return VecDeque::new();
        }
        let (taken, kept) = waiting.events.drain(..).partition(matches);
        waiting.events = kept;
        self.clear_if_empty(&mut waiting);
        taken
    }

    fn clear_if_empty(&self, waiting: &mut Waiting<T>) {
        if waiting.events.is_empty()
            && std::mem::take(&mut waiting.is_signalled)
            && !self.take_byte()
        {
            let _sent = self.sending.write();
            self.take_byte();
        }
    }

    fn take_byte(&self) -> bool {
        net::recv(&self.reader, &mut [0], RecvFlags::DONTWAIT).is_ok()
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

    #[test]
    fn no_byte_outlasts_an_event_that_is_taken_while_it_is_signalled() {
        const EVENTS: usize = 5000;
        let queue = EventQueue::new().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..EVENTS).for_each(|_| queue.push(0)));
            for _ in 0..EVENTS {
                assert_eq!(queue.get(Some(Duration::from_secs(60))), Some(0));
            }
        });
        assert!(!readable(&queue));
        queue.push_unsignalled(1);
        assert_eq!(queue.try_get(), Some(1));
        queue.signal();
        assert!(!readable(&queue));
    }
}
