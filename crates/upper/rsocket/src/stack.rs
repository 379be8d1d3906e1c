//! What the sockets of a device share, and the thread that acts for them while the program does
//! not: it accepts and completes connections, answers datagram peers and sends keepalives.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use softverbs_engine::cm::{Channel, IdKey};
use softverbs_engine::{Device, Pd};
use softverbs_os::{Fd, Worker, idle, lock};

use crate::{Bell, Datagram, Result, Stream};

/// The epoll data of the channel and the bell. That of a UDP socket is its key in `datagrams`.
const OWN: u64 = 0;

pub struct Stack {
    pub(crate) pd: Arc<Pd>,
    pub(crate) channel: Channel,
    epoll: Arc<Fd>,
    /// Shared with the thread, so that it outlasts the last ring.
    bell: Arc<Bell>,
    streams: Mutex<HashMap<IdKey, Weak<Stream>>>,
    datagrams: Mutex<HashMap<u64, Weak<Datagram>>>,
    /// When each stream next sends a keepalive.
    keepalives: Mutex<HashMap<IdKey, Instant>>,
    worker: OnceLock<Worker>,
    is_stopped: AtomicBool,
}

impl Stack {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let epoll = Arc::new(Fd::open(|| epoll::create(CreateFlags::CLOEXEC))?);
        let (channel, bell) = (Channel::new(device)?, Bell::new()?);
        epoll::add(&epoll, &channel, EventData::new_u64(OWN), EventFlags::IN)?;
        // Each ring is an edge, so the bell need never be read.
        epoll::add(&epoll, &bell, EventData::new_u64(OWN), EventFlags::IN | EventFlags::ET)?;
        let (streams, datagrams, keepalives, worker, is_stopped) = Default::default();
        let pd = device.open()?.alloc_pd()?;
        let stack = Arc::new(Self {
            pd,
            channel,
            epoll,
            bell,
            streams,
            datagrams,
            keepalives,
            worker,
            is_stopped,
        });
        let (weak, epoll, bell) = (Arc::downgrade(&stack), stack.epoll.clone(), stack.bell.clone());
        let body = move || {
            serve(&weak, &epoll);
            drop(bell);
        };
        let _ = stack.worker.set(Worker::spawn("rsockets", body).map_err(|_| Errno::NOMEM)?);
        Ok(stack)
    }

    /// Returns once the thread has ended, and so holds neither the stack nor a socket.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.bell.ring();
        self.worker.get().into_iter().for_each(Worker::join);
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        self.channel.device()
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.device().settings().is_iwarp()
    }

    /// Sends the events of `id` to `stream`.
    pub(crate) fn add_stream(&self, id: IdKey, stream: Weak<Stream>) {
        lock(&self.streams).insert(id, stream);
    }

    pub(crate) fn remove_stream(&self, id: IdKey) {
        lock(&self.streams).remove(&id);
        lock(&self.keepalives).remove(&id);
    }

    fn stream(&self, id: IdKey) -> Option<Arc<Stream>> {
        lock(&self.streams).get(&id)?.upgrade()
    }

    pub(crate) fn keep_alive_at(&self, id: IdKey, time: Instant) {
        lock(&self.keepalives).insert(id, time);
        self.bell.ring();
    }

    /// Has `owner` read `socket` whenever something arrives, until the socket is closed.
    pub(crate) fn add_datagram(&self, socket: impl AsFd, owner: &Arc<Datagram>) -> Result<()> {
        let key = Arc::as_ptr(owner).addr() as u64;
        let mut datagrams = lock(&self.datagrams);
        datagrams.retain(|_, datagram| datagram.strong_count() > 0);
        datagrams.insert(key, Arc::downgrade(owner));
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(key), EventFlags::IN)?)
    }

    /// Does what is due, and returns when the next keepalive is.
    fn attend(&self, ready: impl Iterator<Item = u64>) -> Option<Instant> {
        while let Some(event) = self.channel.try_next() {
            if let Some(stream) = self.stream(event.id) {
                stream.on_event(event);
            }
        }
        let datagram = |key| lock(&self.datagrams).get(&key)?.upgrade();
        ready.filter_map(datagram).for_each(|datagram| datagram.on_readable());
        let now = Instant::now();
        let due: Vec<_> = lock(&self.keepalives).extract_if(|_, time| *time <= now).collect();
        due.into_iter().filter_map(|(id, _)| self.stream(id)).for_each(|it| it.keep_alive());
        lock(&self.keepalives).values().min().copied()
    }
}

fn serve(stack: &Weak<Stack>, epoll: &Fd) {
    let mut next: Option<Instant> = None;
    loop {
        let left = next.map(|time| time.saturating_duration_since(Instant::now()));
        let events = &mut [MaybeUninit::uninit(); 32];
        let events = match idle(left, move |left| epoll::wait(epoll, events, left)) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => continue,
            Err(_) => return,
        };
        let Some(stack) = stack.upgrade().filter(|stack| !stack.is_stopped.load(SeqCst)) else {
            return;
        };
        next = stack.attend(events.iter().map(|event| event.data.u64()));
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.stop();
    }
}
