//! What the client and the server each have: one queue pair and its completion queue.

use std::time::Duration;

use softverbs::{
    Buffer, Completion, CompletionQueue, Device, ProtectionDomain, QueuePair, QueuePairOptions,
    Result,
};

use super::DEPTH;

/// Enough to cover any prompt reply, yet brief enough to make way for a peer on the same core.
const POLLS_BEFORE_SLEEP: usize = 4096;

pub struct Endpoint {
    pub qp: QueuePair,
    pub domain: ProtectionDomain,
    cq: CompletionQueue,
    patience: Duration,
}

impl Endpoint {
    /// `patience` is how long the peer may stay silent.
    pub fn new(device: &Device, patience: Duration) -> Result<Self> {
        // The completion of a reply may trail the request that the reply made room for.
        let depth = 2 * DEPTH as u32;
        let domain = device.create_domain()?;
        let cq = device.create_completion_queue(2 * depth)?;
        let qp = domain
            .create_queue_pair(&QueuePairOptions::reliable(&cq).sends(depth).receives(depth))?;
        Ok(Self { qp, domain, cq, patience })
    }

    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        (0..count).map(|_| self.domain.create_buffer(len)).collect()
    }

    pub fn next_completion(&mut self) -> Result<Completion> {
        for _ in 0..POLLS_BEFORE_SLEEP {
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
        }
        self.cq.wait(self.patience)
    }
}
