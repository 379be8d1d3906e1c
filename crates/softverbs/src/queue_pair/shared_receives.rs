//! Shared receive queues.

use std::fmt;
use std::sync::Arc;

use super::post::Pending;
use crate::in_flight::InFlightTable;
use crate::types::During;
use crate::{PostError, ProtectionDomain, Result, Work, backend};

pub(crate) struct SrqState {
    // Its queue pairs keep all this alive, so the device has let go of the in-flight table's memory
    // by now.
    pub raw: backend::SharedQueue,
    pub in_flight: InFlightTable,
    pub id: u64,
    pub domain: ProtectionDomain,
}

/// Receives that several queue pairs draw on. Clones refer to the same one.
///
/// Each completes on the completion queue of the queue pair that took it, even if that queue pair
/// is dropped first.
#[derive(Clone)]
pub struct SharedReceiveQueue(pub(crate) Arc<SrqState>);

impl ProtectionDomain {
    /// Creates a queue of up to `depth` receives, of up to `segments` segments each, that several
    /// queue pairs can draw on.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a size is beyond the device's limit.
    pub fn create_shared_receive_queue(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceiveQueue> {
        let (id, domain) = (backend::unique_id(), self.clone());
        let raw = self.0.raw.create_shared_queue(depth, segments, id);
        let raw = raw.during("create a shared receive queue")?;
        Ok(SharedReceiveQueue(Arc::new(SrqState {
            raw,
            in_flight: InFlightTable::new(depth),
            id,
            domain,
        })))
    }
}

impl SharedReceiveQueue {
    /// The number by which [`Event`](crate::Event)s name it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// How many receives it holds. Each counts until its completion is polled.
    pub fn depth(&self) -> u32 {
        self.0.in_flight.depth()
    }

    /// Adds a [receive](Work::receive).
    ///
    /// # Errors
    ///
    /// Those of [`QueuePair::post`](crate::QueuePair::post).
    #[inline]
    pub fn post(&self, work: Work<'_>) -> Result<(), PostError> {
        Pending::one(work, |pending| self.post_run(pending))
    }

    fn post_run(&self, pending: &mut Pending<'_, '_>) -> Result<()> {
        let SrqState { raw, in_flight, domain, .. } = &*self.0;
        pending.post_receives(backend::Receiver::Shared(raw), in_flight, domain)
    }

    /// Adds receives in order, taking each out of `work`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::post`]. The receive that was refused, and all after it, stay in `work`.
    pub fn post_all(&self, work: &mut Vec<Work<'_>>) -> Result<()> {
        Pending::all(work, |pending| self.post_run(pending))
    }

    /// Asks for one [`Event::ReceivesLow`](crate::Event::ReceivesLow) when a message leaves fewer
    /// than `limit` receives. 0 withdraws the request.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `limit` is above its size.
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.0.raw.arm(limit).during("set the shared receive queue's limit")
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}
