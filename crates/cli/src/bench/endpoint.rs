//! What the client and the server each have: one queue pair and its completion queue.

use std::time::Duration;

use softverbs::{
    Buffer, Completion, CompletionQueue, Device, ProtectionDomain, QueuePair, QueuePairOptions,
    Result,
};

use super::STREAM_DEPTH;
use super::peak::STREAM_RECEIVES;

/// Enough to cover any prompt reply, yet brief enough to make way for a peer on the same core.
const POLLS_BEFORE_SLEEP: usize = 4096;

pub struct Endpoint {
    pub qp: QueuePair,
    pub domain: ProtectionDomain,
    pub cq: CompletionQueue,
    pub patience: Duration,
}

impl Endpoint {
    /// `patience` is how long the peer may stay silent.
    pub fn new(device: &Device, patience: Duration) -> Result<Self> {
        let (sends, receives) = (STREAM_DEPTH as u32, STREAM_RECEIVES as u32);
        let domain = device.create_domain()?;
        let cq = device.create_completion_queue(sends + receives)?;
        let qp = domain
            .create_queue_pair(&QueuePairOptions::reliable(&cq).sends(sends).receives(receives))?;
        Ok(Self { qp, domain, cq, patience })
    }

    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        let pool = self.domain.create_pool(count, len)?;
        Ok(std::iter::from_fn(|| pool.take()).collect())
    }

    #[inline]
    pub fn next_completion(&self) -> Result<Completion> {
        for _ in 0..POLLS_BEFORE_SLEEP {
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
        }
        self.cq.wait(self.patience)
    }
}
