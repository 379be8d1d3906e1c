//! What the client and the server each have: one queue pair and its completion queue.

use std::time::Duration;

use softverbs::{
    Buffer, Completion, CompletionQueue, Device, ProtectionDomain, QueuePair, QueuePairOptions,
    Result, Work,
};

use super::protocol::{STREAM_DEPTH, STREAM_RECEIVES};

/// Enough to cover any prompt reply, yet brief enough to yield to a peer on the same core.
const POLLS_BEFORE_SLEEP: usize = 4096;

pub struct Endpoint {
    pub qp: QueuePair,
    pub domain: ProtectionDomain,
    pub cq: CompletionQueue,
    pub timeout: Duration,
}

impl Endpoint {
    /// `timeout` is how long the peer may stay silent.
    pub fn new(device: &Device, timeout: Duration) -> Result<Self> {
        let (sends, receives) = (STREAM_DEPTH as u32, STREAM_RECEIVES as u32);
        let domain = device.create_domain()?;
        let cq = device.create_completion_queue(sends + receives)?;
        let qp = domain
            .create_queue_pair(&QueuePairOptions::reliable(&cq).sends(sends).receives(receives))?;
        Ok(Self { qp, domain, cq, timeout })
    }

    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        let pool = self.domain.create_pool(count, len)?;
        Ok(std::iter::from_fn(|| pool.take()).collect())
    }

    pub fn post_receives(&self, count: usize, len: usize) -> Result<()> {
        self.buffers(count, len)?
            .into_iter()
            .try_for_each(|it| Ok(self.qp.post(Work::receive(it))?))
    }

    #[inline]
    pub fn next_completion(&self) -> Result<Completion> {
        for _ in 0..POLLS_BEFORE_SLEEP {
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
        }
        self.cq.wait(self.timeout)
    }
}
