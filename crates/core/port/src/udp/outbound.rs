//! Packets that leave together, in [runs](super::sender).

use std::convert::Infallible;

use arrayvec::ArrayVec;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::Qpn;
use softverbs_wire::roce::{
    Envelope, Header, MAX_HEADER_LEN, congestion_notification, icrc, pad_len,
};

use super::path::Path;
use super::sender::{GsoRun, RUNS};
use crate::capture::Capture;
use crate::mad::{self, MAD_LEN};

/// The kernel's limits on one segmented send.
const RUN_PACKETS: u16 = 64;
const RUN_BYTES: usize = 65_000;
/// Once this much is ready, sending begins at the end of a run, so that the receiver works while we
/// prepare more.
const FLUSH_BYTES: usize = 32 << 10;
const MAX_PACKET: usize = MAX_HEADER_LEN + 4096 + icrc::LEN;

impl GsoRun {
    #[inline]
    fn takes(&self, packet_len: usize) -> bool {
        let ended = self.len < self.packet_len * usize::from(self.packets);
        !ended
            && packet_len <= self.packet_len
            && self.packets < RUN_PACKETS
            && self.len + packet_len <= RUN_BYTES
    }
}

/// All its packets go by one path. [`Self::flush`] must come before a change of path.
pub struct OutboundBatch {
    bytes: Box<[u8]>,
    len: usize,
    runs: ArrayVec<GsoRun, RUNS>,
    /// Packets that the kernel refused.
    unsent: u64,
    icrc: icrc::Flow,
}

impl Default for OutboundBatch {
    fn default() -> Self {
        let bytes = vec![0; FLUSH_BYTES + RUN_BYTES + MAX_PACKET].into();
        Self { bytes, len: 0, runs: ArrayVec::new(), unsent: 0, icrc: icrc::Flow::default() }
    }
}

impl OutboundBatch {
    /// Adds a packet whose `len` bytes of payload, at most one MTU, `fill` supplies.
    #[inline]
    pub fn push<E>(
        &mut self,
        (path, capture): (&Path, Option<&Capture>),
        header: &Header,
        len: usize,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (room, pad) = (&mut self.bytes[self.len..], pad_len(len));
        let header_len =
            header.encode(pad, room.first_chunk_mut().expect("there is room for a packet"));
        fill((&mut room[header_len..header_len + len]).into())?;
        room[header_len + len..][..pad].fill(0);
        self.seal(path, capture, header_len + len + pad + icrc::LEN);
        Ok(())
    }

    /// Adds a MAD for the QP `to`.
    pub fn push_mad(&mut self, by: (&Path, Option<&Capture>), to: Qpn, mad: &[u8; MAD_LEN]) {
        let Ok(()) =
            self.push(by, &Header { dest_qp: to, ..mad::header() }, MAD_LEN, |mut into| {
                into.copy_from(mad);
                Ok::<(), Infallible>(())
            });
    }

    /// Adds a congestion notification for the QP `to`.
    pub fn push_cnp(&mut self, (path, capture): (&Path, Option<&Capture>), to: Qpn) {
        let packet = congestion_notification(to);
        self.bytes[self.len..][..packet.len()].copy_from_slice(&packet);
        self.seal(path, capture, packet.len() + icrc::LEN);
    }

    /// Gives the packet at the end of the buffer its run, and then its ICRC, which depends on that.
    #[inline]
    fn seal(&mut self, path: &Path, capture: Option<&Capture>, packet_len: usize) {
        if !(path.sender.segments() && self.runs.last().is_some_and(|run| run.takes(packet_len))) {
            if self.len >= FLUSH_BYTES || self.runs.is_full() {
                let start = self.len;
                self.send(path);
                self.bytes.copy_within(start..start + packet_len, 0);
            }
            self.runs.push(GsoRun { start: self.len, len: 0, packet_len, packets: 0 });
        }
        let run = self.runs.last_mut().expect("a run was just ensured");
        let envelope = Envelope { identification: run.packets, ..path.envelope };
        let datagram = &mut self.bytes[self.len..self.len + packet_len];
        let (packet, crc) = datagram.split_last_chunk_mut().expect("it has room for its ICRC");
        *crc = self.icrc.compute(&envelope, packet);
        if let Some(capture) = capture {
            capture.write_sent(&envelope, datagram);
        }
        (run.len, run.packets) = (run.len + packet_len, run.packets + 1);
        self.len += packet_len;
    }

    /// Whether a further packet like the last ones would begin a new run.
    #[inline]
    pub fn is_between_runs(&self) -> bool {
        self.runs.last().is_none_or(|run| !run.takes(run.packet_len))
    }

    /// Damages the newest packet in its ICRC. Elsewhere, the damage could pass for another IPv4
    /// identification.
    pub fn corrupt_last(&mut self) {
        self.bytes[..self.len].last_mut().into_iter().for_each(|byte| *byte ^= 1);
    }

    /// Sends everything, and returns how many packets the kernel has refused since the last call.
    #[inline]
    pub fn flush(&mut self, path: &Path) -> u64 {
        self.send(path);
        std::mem::take(&mut self.unsent)
    }

    fn send(&mut self, path: &Path) {
        let target = (&path.destination, &path.envelope);
        self.unsent += path.sender.send(target, &mut self.bytes, &self.runs);
        self.runs.clear();
        self.len = 0;
    }
}
