//! What the sockets of a device share, and the thread that acts for them while the program does
//! not: it accepts and completes connections, answers datagram peers and sends keepalives.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use softverbs_engine::cm::{Channel, Event, IdKey};
use softverbs_engine::{Device, Pd};
use softverbs_os::wait::{Deadline, EventFd, Poller, Token};
use softverbs_os::{Worker, lock};

use crate::error::Result;

/// The token of the channel and of the waker. That of a UDP socket is its key in `datagrams`.
const OWN: Token = 0;

/// A socket, as the stack's thread sees it.
pub(crate) trait Handler: Send + Sync {
    /// Handles an event of a stream's CM id.
    fn on_event(&self, _event: Event) {}

    /// A stream's keepalive is due.
    fn on_keepalive(&self) {}

    /// A datagram socket's UDP socket is readable.
    fn on_readable(&self) {}
}

pub struct Stack {
    pub(crate) pd: Arc<Pd>,
    pub(crate) channel: Channel,
    poller: Arc<Poller>,
    /// The thread holds it too, since closing it would take the last notification from the poller.
    waker: Arc<EventFd>,
    streams: Mutex<HashMap<IdKey, Weak<dyn Handler>>>,
    datagrams: Mutex<HashMap<Token, Weak<dyn Handler>>>,
    /// When each stream next sends a keepalive.
    keepalives: Mutex<HashMap<IdKey, Instant>>,
    worker: OnceLock<Worker>,
    is_stopped: AtomicBool,
}

impl Stack {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let (poller, channel) = (Arc::new(Poller::new()?), Channel::new(device)?);
        let waker = Arc::new(EventFd::new()?);
        poller.add(&channel, OWN, EventFlags::IN)?;
        poller.add_waker(&waker, OWN)?;
        let stack = Arc::new(Self {
            pd: device.open()?.alloc_pd()?,
            channel,
            poller: poller.clone(),
            waker: waker.clone(),
            streams: Mutex::default(),
            datagrams: Mutex::default(),
            keepalives: Mutex::default(),
            worker: OnceLock::new(),
            is_stopped: false.into(),
        });
        let weak = Arc::downgrade(&stack);
        let body = move || {
            serve(&weak, &poller);
            drop(waker);
        };
        let _ = stack.worker.set(Worker::spawn("rsockets", body).map_err(|_| Errno::NOMEM)?);
        Ok(stack)
    }

    /// Returns once the thread has ended, and so holds neither the stack nor a socket.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.waker.notify();
        self.worker.get().into_iter().for_each(Worker::join);
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        self.channel.device()
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.device().settings().is_iwarp()
    }

    /// Sends the events of `id` to `stream`.
    pub(crate) fn add_stream(&self, id: IdKey, stream: Weak<dyn Handler>) {
        lock(&self.streams).insert(id, stream);
    }

    pub(crate) fn remove_stream(&self, id: IdKey) {
        lock(&self.streams).remove(&id);
        lock(&self.keepalives).remove(&id);
    }

    fn stream(&self, id: IdKey) -> Option<Arc<dyn Handler>> {
        lock(&self.streams).get(&id)?.upgrade()
    }

    pub(crate) fn keep_alive_at(&self, id: IdKey, time: Instant) {
        lock(&self.keepalives).insert(id, time);
        self.waker.notify();
    }

    /// Has `owner` read `socket` whenever something arrives, until the socket is closed.
    pub(crate) fn add_datagram(&self, socket: impl AsFd, owner: Weak<dyn Handler>) -> Result<()> {
        let key = owner.as_ptr().addr() as u64;
        let mut datagrams = lock(&self.datagrams);
        datagrams.retain(|_, datagram| datagram.strong_count() > 0);
        datagrams.insert(key, owner);
        Ok(self.poller.add(socket, key, EventFlags::IN)?)
    }

    /// Handles CM events, readable UDP sockets and due keepalives. Returns when the next one is
    /// due.
    fn handle_events(&self, ready: &[Token]) -> Option<Instant> {
        while let Some(event) = self.channel.try_next() {
            if let Some(stream) = self.stream(event.id) {
                stream.on_event(event);
            }
        }
        let datagram = |key| lock(&self.datagrams).get(key)?.upgrade();
        ready.iter().filter_map(datagram).for_each(|datagram| datagram.on_readable());
        let now = Instant::now();
        let due: Vec<_> = lock(&self.keepalives).extract_if(|_, time| *time <= now).collect();
        due.into_iter().filter_map(|(id, _)| self.stream(id)).for_each(|it| it.on_keepalive());
        lock(&self.keepalives).values().min().copied()
    }
}

fn serve(stack: &Weak<Stack>, poller: &Poller) {
    let mut next_keepalive = Deadline(None);
    while let Ok(ready) = poller.wait(next_keepalive.left())
        && let Some(stack) = stack.upgrade().filter(|stack| !stack.is_stopped.load(SeqCst))
    {
        next_keepalive = Deadline(stack.handle_events(&ready));
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.stop();
    }
}
