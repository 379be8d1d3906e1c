//! The buffers of a session's running tasks.

use softverbs::{Buffer, BufferPool, ProtectionDomain};

use super::schedule::TASKS_PER_LANE;
use crate::{MAX_TRANSFER, Result};

/// At least this many buffers are kept from the workers, whose jobs may stall.
const RESERVE: usize = 8;

pub struct Buffers {
    pools: Vec<BufferPool>,
}

impl Buffers {
    pub fn new(domain: &ProtectionDomain) -> Result<Self> {
        Ok(Self { pools: vec![domain.create_pool(TASKS_PER_LANE + RESERVE, MAX_TRANSFER)?] })
    }

    /// `None` if the task must wait for one. The workers have `with_workers` of them.
    pub fn take(
        &mut self,
        domain: &ProtectionDomain,
        with_workers: impl FnOnce() -> usize,
    ) -> Option<Buffer> {
        self.pools.iter().find_map(BufferPool::take).or_else(|| {
            let count = TASKS_PER_LANE + RESERVE * self.pools.len();
            if with_workers() + RESERVE <= count {
                return None;
            }
            // Where no more memory can be registered, the session goes on with what it has.
            self.pools.push(domain.create_pool(RESERVE, MAX_TRANSFER).ok()?);
            self.pools.last()?.take()
        })
    }
}
