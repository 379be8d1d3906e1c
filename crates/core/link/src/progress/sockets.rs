//! The sockets that carry data. A polling program reads them itself, so they are kept apart from
//! the reactor's descriptors and wake the progress thread only while they are armed.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use rustix::event::epoll::EventFlags;
use softverbs_os::wait::Poller;
use softverbs_os::{Fd, lock};

use super::{BUSY_POLLS, Contention, Reactor, Wake, Watch};

/// The socket that last had data is read at every poll, for this many fruitless ones. After that a
/// program that only uses shared memory is spared the system call.
const HOT_POLLS: u32 = 1 << 14;

/// The owner of a socket. Any thread may call it, and several at once, with no QP locked.
pub trait Polled: Send + Sync {
    /// Does what the socket is ready for, without waiting for it. Returns whether there was anything.
    fn poll(&self, contention: Contention) -> bool;
}

pub struct Sockets {
    poller: Watch<Poller>,
    members: Mutex<HashMap<u64, Weak<dyn Polled>>>,
    count: AtomicUsize,
    next_id: AtomicU64,
    hot: ArcSwapOption<(u64, Weak<dyn Polled>)>,
    /// Polls by the program, and those of them since any socket had data.
    polls: AtomicU32,
    fruitless: AtomicU32,
    armed: AtomicBool,
    arming: Mutex<()>,
    /// How many [`TakenSockets`] there are.
    takers: AtomicU32,
}

/// The progress thread reads the sockets in its own loop, so waking it is enough.
impl Wake for Sockets {}

impl Sockets {
    pub fn new(reactor: &Arc<Reactor>) -> io::Result<Arc<Self>> {
        let sockets = Arc::new(Self {
            poller: reactor.watch(Poller::new()?),
            members: Mutex::default(),
            count: AtomicUsize::new(0),
            next_id: AtomicU64::new(0),
            hot: ArcSwapOption::empty(),
            polls: AtomicU32::new(0),
            fruitless: AtomicU32::new(0),
            armed: AtomicBool::new(true),
            arming: Mutex::default(),
            takers: AtomicU32::new(0),
        });
        sockets.poller.start(&sockets)?;
        Ok(sockets)
    }

    /// Wraps `fd` for polling, which begins with [`Socket::start`].
    pub fn add(self: &Arc<Self>, fd: Fd) -> Socket {
        Socket { fd, id: self.next_id.fetch_add(1, Relaxed), set: Arc::clone(self) }
    }

    /// Looks at every socket.
    #[inline]
    pub(crate) fn poll(&self, contention: Contention) -> bool {
        match self.count.load(Relaxed) {
            0 => false,
            1 if self.hot.load().is_some() => self.poll_hot(contention),
            _ => self.poll_ready(contention),
        }
    }

    /// Looks at the busy socket, and now and then at the others: for a caller that polls again soon.
    #[inline]
    pub(crate) fn glance(&self) -> bool {
        if self.count.load(Relaxed) == 0 {
            return false;
        }
        let (polls, fruitless) = (self.polls.load(Relaxed), self.fruitless.load(Relaxed));
        self.polls.store(polls.wrapping_add(1), Relaxed);
        let found = if polls.is_multiple_of(BUSY_POLLS) {
            self.poll(Contention::GiveWay)
        } else {
            fruitless < HOT_POLLS && self.poll_hot(Contention::GiveWay)
        };
        self.fruitless.store(if found { 0 } else { fruitless.saturating_add(1) }, Relaxed);
        found
    }

    fn poll_hot(&self, contention: Contention) -> bool {
        let hot = self.hot.load().as_ref().and_then(|hot| hot.1.upgrade());
        hot.is_some_and(|member| member.poll(contention))
    }

    fn poll_ready(&self, contention: Contention) -> bool {
        let mut found = false;
        for id in self.poller.get().ready_now() {
            let members = lock(&self.members);
            let Some(member) = members.get(&id).and_then(Weak::upgrade) else { continue };
            if self.hot.load().as_ref().is_none_or(|hot| hot.0 != id) {
                self.hot.store(Some(Arc::new((id, Arc::downgrade(&member)))));
            }
            drop(members);
            found |= member.poll(contention);
        }
        found
    }

    pub fn take(self: &Arc<Self>) -> TakenSockets {
        self.takers.fetch_add(1, Relaxed);
        self.set_armed(false);
        TakenSockets(Arc::clone(self))
    }

    #[inline]
    pub fn are_taken(&self) -> bool {
        self.takers.load(Relaxed) > 0
    }

    /// Whether a ready socket wakes the progress thread.
    pub(crate) fn set_armed(&self, armed: bool) {
        let _alone = lock(&self.arming);
        let armed = armed && !self.are_taken() || self.count.load(Relaxed) == 0;
        if self.armed.swap(armed, Relaxed) != armed {
            self.poller.set_interest(if armed { EventFlags::IN } else { EventFlags::empty() });
        }
    }
}

/// A program's promise to poll a CQ whenever this descriptor is readable, and to gather its own posts.
/// Meanwhile the progress thread leaves the sockets alone.
pub struct TakenSockets(Arc<Sockets>);

impl AsFd for TakenSockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.poller.as_fd()
    }
}

impl Drop for TakenSockets {
    fn drop(&mut self) {
        self.0.takers.fetch_sub(1, Relaxed);
        self.0.set_armed(true);
    }
}

/// A socket that is polled until it is dropped.
pub struct Socket {
    fd: Fd,
    id: u64,
    set: Arc<Sockets>,
}

impl Socket {
    /// Has `owner` called when the socket is readable, and at other times too.
    pub fn start<T: Polled + 'static>(&self, owner: &Arc<T>) -> io::Result<()> {
        let mut members = lock(&self.set.members);
        self.set.poller.get().add(&self.fd, self.id, EventFlags::IN)?;
        members.insert(self.id, Arc::<T>::downgrade(owner));
        self.set.count.store(members.len(), Relaxed);
        Ok(())
    }

    /// Whether the owner is called when there is `data` to read, and when there is `room` to send.
    pub fn await_only(&self, (data, room): (bool, bool)) {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, data);
        interest.set(EventFlags::OUT, room);
        let _ = self.set.poller.get().modify(&self.fd, self.id, interest);
    }

    /// Stops polling, and leaves the socket open.
    pub fn stop(&self) {
        if self.fd.is_inherited() {
            return;
        }
        let mut members = lock(&self.set.members);
        if members.remove(&self.id).is_some() {
            self.set.poller.get().remove(&self.fd);
            self.set.count.store(members.len(), Relaxed);
            if self.set.hot.load().as_ref().is_some_and(|hot| hot.0 == self.id) {
                self.set.hot.store(None);
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.stop();
    }
}
