//! Receive memory: how the budget is divided, and the buffers that connections draw on.

use softverbs::{
    Buffer, BufferPool, Capabilities, GRH_LEN, ProtectionDomain, QueuePair, QueuePairOptions,
    SharedReceiveQueue, Work,
};

use crate::{Config, Mode, Result};

/// The longest datagram of any port, so that a neighbour with a larger MTU is understood.
pub const MAX_DATAGRAM: usize = 4096;
/// What one receive takes from the budget, with the padding between buffers.
pub const DATAGRAM_BYTES: usize = (GRH_LEN + MAX_DATAGRAM).next_multiple_of(64);
const MESSAGE_BYTES: usize = 64 << 10;
/// Datagrams have no flow control, so their ring must hold a burst: at the least, all the fragments
/// of two of the longest packets on Ethernet.
const DATAGRAM_RECEIVES: (usize, usize) = (256, 1024);
const SHARED_RECEIVES: usize = 128;
/// A connection that finds no receive waits and sends again, so a short ring only costs speed.
const RING_RECEIVES: (usize, usize) = (4, 32);

/// Where the receives of connections come from, and how many there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveQueues {
    None,
    Shared(u32),
    /// This many for each peer.
    Rings(u32),
}

/// A division of [`Config::memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub datagram_receives: u32,
    pub receive_queues: ReceiveQueues,
    /// How many peers can be connected.
    pub connections: usize,
}

impl Budget {
    /// `max_work` and `max_shared` are the device's limits on a queue and on a shared one.
    fn divide(config: &Config, max_work: usize, max_shared: usize) -> Self {
        let quarter = config.memory / 4 / DATAGRAM_BYTES;
        let datagrams = quarter.clamp(DATAGRAM_RECEIVES.0, DATAGRAM_RECEIVES.1).min(max_work);
        let buffers = (config.memory - datagrams * DATAGRAM_BYTES) / MESSAGE_BYTES;
        let (wanted, (least, most)) = (config.max_connections, RING_RECEIVES);
        let (receive_queues, connections) = if config.mode == Mode::Datagram || wanted == 0 {
            (ReceiveQueues::None, 0)
        } else if config.use_srq && max_shared > 0 {
            (ReceiveQueues::Shared(SHARED_RECEIVES.min(buffers).min(max_shared) as u32), wanted)
        } else {
            let depth = (buffers / wanted).clamp(least, most).min(max_work);
            (ReceiveQueues::Rings(depth as u32), wanted.min(buffers / depth))
        };
        Self { datagram_receives: datagrams as u32, receive_queues, connections }
    }

    pub fn new(config: &Config, device: &Capabilities) -> Self {
        Self::divide(config, device.max_work as usize, device.max_shared_receives as usize)
    }

    /// What one peer's connection takes for itself.
    pub fn ring_bytes(&self) -> usize {
        match self.receive_queues {
            ReceiveQueues::Rings(depth) => depth as usize * MESSAGE_BYTES,
            _ => 0,
        }
    }

    /// All receive memory, while this many peers' connections are accepted.
    pub fn bytes(&self, accepted: usize) -> usize {
        let shared =
            if let ReceiveQueues::Shared(depth) = self.receive_queues { depth as usize } else { 0 };
        self.datagram_receives as usize * DATAGRAM_BYTES
            + shared * MESSAGE_BYTES
            + accepted * self.ring_bytes()
    }
}

/// Gives a queue pair `count` receives. Their memory is freed with the last of them.
pub fn post_ring(qp: &QueuePair, count: u32, size: usize, id: u64) -> Result<()> {
    let pool = qp.domain().create_pool(count as usize, size)?;
    std::iter::from_fn(|| pool.take())
        .try_for_each(|buffer| Ok(qp.post(Work::receive(buffer).with_id(id))?))
}

/// Makes `frame` hold `head` and then `parts`, which must fit.
pub fn fill_frame(frame: &mut Buffer, head: &[u8], parts: &[&[u8]]) {
    let mut len = 0;
    for part in [head].iter().chain(parts) {
        frame[len..len + part.len()].copy_from_slice(part);
        len += part.len();
    }
    frame.set_len(len);
}

/// One pool for all connections. Used buffers gather in it, and are posted again on the queue's
/// limit event.
pub struct SharedReceives {
    queue: SharedReceiveQueue,
    pool: BufferPool,
    id: u64,
    /// The last refill had nothing to post, so the queue may be empty, and then no event can come.
    may_be_empty: bool,
    pub limit_events: u64,
}

impl SharedReceives {
    /// Completions have the given `id`.
    pub fn new(domain: &ProtectionDomain, depth: u32, size: usize, id: u64) -> Result<Self> {
        let queue = domain.create_shared_receive_queue(depth, 1)?;
        let pool = domain.create_pool(depth as usize, size)?;
        let mut this = Self { queue, pool, id, may_be_empty: false, limit_events: 0 };
        this.refill().map(|()| this)
    }

    pub fn attach(&self, options: QueuePairOptions) -> QueuePairOptions {
        options.shared_receives(&self.queue)
    }

    /// Arming comes first, so that no message can cross the limit unreported.
    fn refill(&mut self) -> Result<()> {
        self.may_be_empty = self.pool.available() == 0;
        self.queue.arm((self.queue.depth() * 3).div_ceil(4))?;
        std::iter::from_fn(|| self.pool.take())
            .try_for_each(|buffer| Ok(self.queue.post(Work::receive(buffer).with_id(self.id))?))
    }

    pub fn on_limit(&mut self) -> Result<()> {
        self.limit_events += 1;
        self.refill()
    }

    pub fn recycle(&mut self, buffer: Buffer) -> Result<()> {
        drop(buffer);
        if self.may_be_empty { self.refill() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use softverbs::{ConnectOptions, Fabric};

    use super::*;

    #[test]
    fn an_empty_shared_queue_goes_on_with_the_first_buffer_that_returns() -> Result<()> {
        let (timeout, options) = (Duration::from_secs(10), ConnectOptions::new());
        let device = Fabric::new()?.device()?;
        let domain = device.create_domain()?;
        let (sent, received) =
            (device.create_completion_queue(1)?, device.create_completion_queue(1)?);
        let mut shared = SharedReceives::new(&domain, 4, 64, 0)?;
        let sender = domain.create_queue_pair(&QueuePairOptions::reliable(&sent).sends(5))?;
        let receiver =
            domain.create_queue_pair(&shared.attach(QueuePairOptions::reliable(&received)))?;
        let listener = device.listen((Fabric::ADDRESS, 0))?;
        sender.start_connect(listener.local_address(), &options)?;
        receiver.accept(listener.wait(timeout)?, &options)?;
        sender.wait_connected()?;
        (0..5).try_for_each(|_| sender.post(Work::send_inline(b"ping")))?;

        // Three stay out, as they do for peers that have died in the middle of a message.
        let receive = || received.wait(timeout)?.into_buffer();
        let [first, _held @ ..] = [receive()?, receive()?, receive()?, receive()?];
        shared.on_limit()?;
        shared.recycle(first)?;
        assert_eq!(&receive()?[..], b"ping");
        Ok(())
    }

    #[test]
    fn the_default_budget_holds_128_rings() {
        let budget = Budget::divide(&Config::new("ib0"), 65_536, 0);
        assert_eq!((budget.receive_queues, budget.connections), (ReceiveQueues::Rings(15), 128));
    }

    #[test]
    fn no_division_exceeds_the_budget_or_the_device() {
        let mut random = fastrand::Rng::with_seed(4755);
        for _ in 0..10_000 {
            let mut config = Config::new("ib0");
            config.memory = (2 << 20) + (random.usize(..1 << 30) >> random.u32(..20));
            (config.max_connections, config.use_srq) = (random.usize(1..=4096), random.bool());
            let (max_work, max_shared) = (random.usize(1..2000), random.usize(..200));
            let budget = Budget::divide(&config, max_work, max_shared);
            assert!(budget.bytes(budget.connections) <= config.memory, "{budget:?}");
            assert!((1..=config.max_connections).contains(&budget.connections), "{budget:?}");
            match budget.receive_queues {
                ReceiveQueues::Shared(depth) => {
                    assert!((1..=max_shared).contains(&(depth as usize)))
                }
                ReceiveQueues::Rings(depth) => assert!((1..=max_work).contains(&(depth as usize))),
                ReceiveQueues::None => panic!("{budget:?}"),
            }
        }
    }
}
