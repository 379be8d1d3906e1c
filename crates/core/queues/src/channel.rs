//! Completion channels, and waiting on one without a sleep.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{OFlags, fcntl_getfl};
use softverbs_link::Links;
use softverbs_link::progress::SpinPolicy;
use softverbs_os::wait::Spin;
use softverbs_os::{self as os, lock};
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

    pub(crate) fn raise(&self, tag: u64) {
        self.events.push(tag);
        self.links.upgrade().inspect(|links| links.env.attention.note_event());
    }

    /// For a caller that is about to read the descriptor. If that would block, and peers on this host
    /// have been quick, it polls the links briefly. Returns whether there is an event now.
    pub fn spin(&self) -> bool {
        let Some(links) = self.links.upgrade() else { return false };
        let blocks = || fcntl_getfl(self).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
        let spins = links.has_local_peers() && lock(&self.spins).allowed() && blocks();
        let (start, mut is_found) = (os::now(), false);
        while spins && !is_found && SPIN.again(os::now() - start) {
            links.env.attention.note_poll(links.poll());
            is_found = !self.is_empty();
        }
        if spins {
            lock(&self.spins).ended(is_found);
        }
        self.requests_left.store(if is_found { UNARMED_REQUESTS } else { 0 }, Relaxed);
        if !is_found {
            links.prepare_to_wait();
        }
        is_found
    }

    /// A CQ has been armed. Returns whether the program will probably [spin](Self::spin) next, so
    /// that the links need not be armed. If it does not, the progress thread takes over from standby.
    pub fn expects_spin(&self) -> bool {
        self.requests_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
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
