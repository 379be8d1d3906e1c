//! The interface's datagram QP.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use softverbs::{
    Buffer, BufferPool, Completion, CompletionQueue, Destination, GRH_LEN, Path, ProtectionDomain,
    Qpn, QueuePair, QueuePairOptions, Status, Work,
};

use crate::Result;
use crate::memory::{self, DATAGRAM_BYTES, MAX_DATAGRAM};
use crate::wire::link::{HEADER_LEN, UdQp};

const SENDS: u32 = 1024;
/// The id of its receives.
pub const RECEIVE: u64 = 0;

pub struct Datagrams {
    qp: QueuePair,
    /// Sends have a CQ of their own, so that they wake the loop only if it waits for room.
    sent: CompletionQueue,
    /// It has a buffer for each place in the send queue.
    pool: BufferPool,
    ready: Vec<Work<'static>>,
    completions: Vec<Completion>,
    depth: usize,
    /// It includes those that are ready.
    in_flight: usize,
    /// When a send last completed, or began after a pause.
    progress: Instant,
    qkey: u32,
    pub own: UdQp,
    /// The longest packet that fits.
    pub mtu: usize,
    /// Frames that found the queue full, or failed.
    pub unsent: u64,
}

impl Datagrams {
    pub fn new(
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        (gid, qkey): (IpAddr, u32),
        receives: u32,
    ) -> Result<Self> {
        let sends = SENDS.min(domain.device().capabilities().max_work);
        let sent = domain.device().create_completion_queue(sends)?;
        let options = QueuePairOptions::datagram(&sent, qkey).receive_completions(completions);
        let qp = domain.create_queue_pair(&options.source(gid).sends(sends).receives(receives))?;
        memory::post_ring(&qp, receives, GRH_LEN + MAX_DATAGRAM, RECEIVE)?;
        Ok(Self {
            own: UdQp { qpn: qp.number(), gid },
            mtu: qp.endpoint()?.mtu as usize - HEADER_LEN,
            // Buffers that lay whole pages apart would crowd a part of the cache.
            pool: domain.create_pool(sends as usize, DATAGRAM_BYTES)?,
            ready: Vec::new(),
            depth: sends as usize,
            in_flight: 0,
            progress: Instant::now(),
            completions: Vec::new(),
            unsent: 0,
            qp,
            sent,
            qkey,
        })
    }

    /// Follows the port's MTU, which changes with no event.
    pub fn refresh(&mut self) {
        if let Ok(endpoint) = self.qp.endpoint() {
            self.mtu = endpoint.mtu as usize - HEADER_LEN;
        }
    }

    pub fn destination(&self, to: UdQp) -> Result<Destination> {
        let path = Path::to(to.gid).source(self.own.gid);
        Ok(self.qp.domain().create_destination(path, to.qpn, self.qkey)?)
    }

    pub fn join(&self, group: IpAddr) -> Result<Destination> {
        self.qp.join(group)?;
        self.destination(UdQp { qpn: Qpn::MULTICAST, gid: group })
    }

    pub fn receive_into(&self, buffer: Buffer) -> Result<()> {
        Ok(self.qp.post(Work::receive(buffer).with_id(RECEIVE))?)
    }

    /// Readies a frame of `head` and then `parts`, which must fit. It leaves by [`Self::flush`].
    pub fn send(&mut self, to: &Destination, head: &[u8], parts: &[&[u8]]) {
        if self.in_flight == self.depth {
            self.post();
        }
        let Some(mut buffer) = self.pool.take() else { return self.unsent += 1 };
        memory::fill_frame(&mut buffer, head, parts);
        self.ready.push(Work::send(buffer).to(to));
        self.in_flight += 1;
    }

    pub fn flush(&mut self, now: Instant) {
        if self.in_flight == 0 {
            return;
        }
        let before = self.in_flight;
        let was_idle = before == self.ready.len();
        self.post();
        if self.is_half_full() {
            // A queue that has failed says so by an event.
            let _ = self.sent.arm();
            self.post();
        }
        if was_idle || self.in_flight < before {
            self.progress = now;
        }
    }

    /// The other half has room for the segments of one more packet.
    fn is_half_full(&self) -> bool {
        self.in_flight - self.ready.len() > self.depth / 2
    }

    /// When a send last completed, if too many are waiting. [`Self::as_fd`] then shows the next.
    pub fn congested_since(&self) -> Option<Instant> {
        self.is_half_full().then_some(self.progress)
    }

    fn post(&mut self) {
        if self.qp.post_all(&mut self.ready).is_err() {
            self.unsent += self.ready.len() as u64;
            self.in_flight -= self.ready.drain(..).count();
        }
        let _ = self.sent.poll_many(&mut self.completions, self.depth);
        self.in_flight -= self.completions.len();
        let failed = self.completions.drain(..).filter(|it| it.status() != Status::Success).count();
        if failed > 0 {
            self.unsent += failed as u64;
            self.refresh();
            // If the whole QP has failed, its receives say so.
            let _ = self.qp.resume();
        }
    }
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sent.as_fd()
    }
}
