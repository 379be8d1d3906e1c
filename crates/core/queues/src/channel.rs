//! Completion channels, and waiting on one without a sleep.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

use rustix::fs::{OFlags, fcntl_getfl};
use softverbs_link::Links;
use softverbs_link::progress::SpinPolicy;
use softverbs_os::wait::Spin;
use softverbs_os::{self as os, lock, wakes};
use softverbs_report::Result;

use crate::events::EventQueue;

const SPIN: Spin = Spin::yielding_late(30);
/// After a spin that has found its event, CQs are armed this many times without arming the links.
const UNARMED_REQUESTS: u32 = 3;

/// Holds the tag of each CQ that has had an event.
#[derive(Debug)]
pub struct CompletionChannel {
    events: EventQueue<u64>,
    links: Weak<Links>,
    spins: Mutex<SpinPolicy>,
    requests_left: AtomicU32,
}

impl CompletionChannel {
    pub fn new(links: &Arc<Links>) -> Result<Arc<Self>> {
        let (links, (spins, requests_left)) = (Arc::downgrade(links), Default::default());
        Ok(Arc::new(Self { events: EventQueue::new()?, links, spins, requests_left }))
    }

    pub(crate) fn raise(self: &Arc<Self>, tag: u64) {
        self.events.push_unsignalled(tag);
        wakes::wake(Arc::clone(self).into());
    }

    /// For a caller that is about to read the descriptor. If that would block, and peers on this host
    /// have been quick, it polls the links briefly, and takes the first event.
    pub fn spin(&self) -> Option<u64> {
        let links = self.links.upgrade()?;
        let blocks = || fcntl_getfl(self).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
        let spins = links.has_local_peers() && lock(&self.spins).allowed() && blocks();
        let (start, mut event) = (os::now(), None);
        while spins && event.is_none() && SPIN.again(os::now() - start) {
            event = wakes::hold(|| {
                links.env.attention.note_poll(links.poll());
                self.try_get()
            });
        }
        if spins {
            lock(&self.spins).ended(event.is_some());
        }
        self.requests_left.store(if event.is_some() { UNARMED_REQUESTS } else { 0 }, Relaxed);
        if event.is_none() {
            links.prepare_to_wait();
        }
        event
    }

    /// A CQ has been armed. Returns whether the program will probably [spin](Self::spin) next, so
    /// that the links need not be armed. If it does not, the progress thread takes over from standby.
    pub fn expects_spin(&self) -> bool {
        self.requests_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}

impl Wake for CompletionChannel {
    fn wake(self: Arc<Self>) {
        if !self.is_empty() {
            self.events.signal();
            self.links.upgrade().inspect(|links| links.env.attention.note_event());
        }
    }
}

impl Deref for CompletionChannel {
    type Target = EventQueue<u64>;

    fn deref(&self) -> &Self::Target {
        &self.events
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
