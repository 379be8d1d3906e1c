//! The interface's datagram QP.

use std::net::IpAddr;

use softverbs::{
    Buffer, BufferPool, Completion, CompletionQueue, Destination, GRH_LEN, Path, ProtectionDomain,
    Qpn, QueuePair, QueuePairOptions, Status, Work,
};

use crate::Result;
use crate::memory::{self, MAX_DATAGRAM};
use crate::wire::link::{HEADER_LEN, UdQp};

const SENDS: u32 = 256;
/// The most frames that are posted in one call.
const BATCH: usize = 64;
/// The id of its receives.
pub const RECEIVE: u64 = 0;

pub struct Datagrams {
    qp: QueuePair,
    /// Sends have a CQ of their own, which is never armed, so that they do not wake the loop.
    sent: CompletionQueue,
    /// It has a buffer for each place in the send queue.
    pool: BufferPool,
    ready: Vec<Work<'static>>,
    completions: Vec<Completion>,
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
            pool: domain.create_pool(sends as usize, MAX_DATAGRAM)?,
            ready: Vec::with_capacity(BATCH),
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
        if self.ready.len() == BATCH || self.pool.available() == 0 {
            self.flush();
        }
        let Some(mut buffer) = self.pool.take() else { return self.unsent += 1 };
        let mut len = 0;
        for part in [head].iter().chain(parts) {
            buffer[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        buffer.set_len(len);
        self.ready.push(Work::send(buffer).to(to));
    }

    pub fn flush(&mut self) {
        if self.ready.is_empty() && self.pool.available() > 0 {
            return;
        }
        if self.qp.post_all(&mut self.ready).is_err() {
            self.unsent += self.ready.drain(..).count() as u64;
        }
        // A queue that has failed says so by an event.
        let _ = self.sent.poll_many(&mut self.completions, SENDS as usize);
        let failed = self.completions.drain(..).filter(|it| it.status() != Status::Success).count();
        if failed > 0 {
            self.unsent += failed as u64;
            self.refresh();
            // If the whole QP has failed, its receives say so.
            let _ = self.qp.resume();
        }
    }
}
