//! Events that the program holds, until it acknowledges them.

use std::ptr::null_mut;
use std::sync::{Arc, Condvar, Mutex};

use softverbs_engine::explain::UnackedEvents;
use softverbs_os::lock;
use softverbs_os::wait::Deadline;
use softverbs_sys::*;

use crate::errno::Result;
use crate::handle::Handle;

const ACKNOWLEDGE: &str = "rdma_ack_cm_event";

pub(super) type CmEvent = Handle<rdma_cm_event, EventState>;

pub(super) struct EventState {
    _private_data: Vec<u8>,
    owner: Arc<Unacknowledged>,
    /// None for the event of a synchronous id, which we acknowledge.
    _unacked: Option<UnackedEvents>,
}

/// How many of an id's events the program holds. A request counts against its listener.
#[derive(Default)]
pub(super) struct Unacknowledged {
    count: Mutex<usize>,
    changed: Condvar,
}

impl Unacknowledged {
    pub fn wait_for_none(&self) {
        let waiting = |count: &mut usize| *count > 0;
        let report_at = Deadline::after(Some(UnackedEvents::TIMEOUT));
        let count = report_at.wait_while(&self.changed, lock(&self.count), waiting);
        if *count > 0 {
            UnackedEvents::new(ACKNOWLEDGE).overdue(*count as u64);
        }
        drop(self.changed.wait_while(count, waiting));
    }
}

impl EventState {
    /// Counts a new event against the id that has `owner`.
    pub fn new(private_data: Vec<u8>, owner: &Arc<Unacknowledged>, synchronous: bool) -> Self {
        *lock(&owner.count) += 1;
        let _unacked = (!synchronous).then(|| UnackedEvents::new(ACKNOWLEDGE));
        Self { _private_data: private_data, owner: owner.clone(), _unacked }
    }
}

impl Drop for EventState {
    fn drop(&mut self) {
        *lock(&self.owner.count) -= 1;
        self.owner.changed.notify_all();
    }
}

/// # Safety
///
/// `event` must be null or be one that we made, and not be used again.
pub(super) unsafe fn acknowledge(event: *mut rdma_cm_event) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        CmEvent::get(event)?;
        // `free` overwrites these two, and `--strict`, which keeps the memory, must not hide that.
        ((*event).id, (*event).listen_id) = (null_mut(), null_mut());
        CmEvent::destroy(event);
    }
    Ok(())
}
