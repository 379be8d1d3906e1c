//! Packets that leave together, in [runs](super::sender).

use std::convert::Infallible;

use arrayvec::ArrayVec;
use softverbs_volatile::{VolatileSliceMut, prefetch_to_write};
use softverbs_wire::Qpn;
use softverbs_wire::infiniband::{Piece, Routing};
use softverbs_wire::roce::{
    ACK_LEN, Envelope, Header, MAX_HEADER_LEN, congestion_notification, icrc, mark_attached_ack,
    pad_len, set_psn,
};

use super::lender::{Lender, SLOT_BYTES};
use super::path::Path;
use super::pieces::{Cut, MAX_CUT_LEN};
use super::sender::{GsoRun, RUNS};
use crate::capture::Capture;
use crate::mad::{self, MAD_LEN};

/// The kernel's limits on one segmented send.
const RUN_PACKETS: u16 = 64;
const RUN_BYTES: usize = 65_000;
/// Once this much is ready, sending begins at the end of a run, so that the receiver works while we
/// prepare more.
const FLUSH_BYTES: usize = 32 << 10;
/// A run of shorter packets is too short to be lent.
const MIN_LENT_PACKET: usize = 512;
/// An ACK is attached only to a packet that leaves room for it in the least MTU.
const MAX_ATTACHING_PACKET: usize = 256;
/// How far ahead the lines of a slot are taken from the receiver, which has last read them.
const PREFETCH_BYTES: usize = 2 << 10;
const CACHE_LINE: usize = 64;
const _: () = assert!(RUN_BYTES + MAX_HEADER_LEN <= SLOT_BYTES);

impl GsoRun {
    #[inline]
    fn takes(&self, packet_len: usize) -> bool {
        let ended = self.len < self.packet_len * usize::from(self.packets);
        !ended
            && packet_len <= self.packet_len
            && self.packets < RUN_PACKETS
            && self.len + packet_len <= RUN_BYTES
    }

    /// The pieces of a packet stay together.
    #[inline]
    fn takes_all(&self, cut: &Cut) -> bool {
        self.takes(cut.datagram_len)
            && (cut.count == 1 || cut.datagram_len == self.packet_len)
            && usize::from(self.packets) + cut.count <= RUN_PACKETS.into()
            && self.len + cut.len() <= RUN_BYTES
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
    /// It may be set and taken only while the batch is empty.
    pub lender: Option<Box<Lender>>,
    /// The lender's slot that holds the only run, in place of `bytes`.
    slot: Option<usize>,
    /// That of the newest packet, if it is InfiniBand's.
    cut: Option<Cut>,
}

impl Default for OutboundBatch {
    fn default() -> Self {
        let bytes = vec![0; FLUSH_BYTES + RUN_BYTES + MAX_CUT_LEN].into();
        let (len, runs, unsent, icrc, lender, slot, cut) = Default::default();
        Self { bytes, len, runs, unsent, icrc, lender, slot, cut }
    }
}

impl OutboundBatch {
    /// Adds a packet whose `len` bytes of payload, at most one MTU, `fill` supplies.
    #[inline(always)]
    pub fn push<E>(
        &mut self,
        (path, capture): (&Path, Option<&Capture>),
        header: &Header,
        len: usize,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Some(routing) = &path.envelope.infiniband {
            let mut headers = [0; MAX_HEADER_LEN];
            let header_len = header.encode(pad_len(len), &mut headers);
            let packet = (routing, &headers[..header_len], header.dest_qp);
            self.push_infiniband((path, capture), packet, len, fill)?;
            self.lender.iter_mut().for_each(|lender| lender.note(header, len));
            return Ok(());
        }
        let (pad, start) = (pad_len(len), self.len);
        let header_len = header.encode(pad, self.headers_at(start));
        let packet_len = header_len + len + pad + icrc::LEN;
        let begins_run = !self.continues_run(path, packet_len);
        if begins_run && (start > 0 || self.lender.is_some()) {
            let headers = *self.headers_at(start);
            self.make_room(path, packet_len);
            *self.headers_at(self.len) = headers;
        }
        let start = self.len + header_len;
        let room = self.room_at(start, packet_len);
        fill((&mut room[..len]).into())?;
        // The ICRC will overwrite what is not padding.
        room[len..][..3].fill(0);
        self.seal((path, capture), packet_len, begins_run);
        self.lender.iter_mut().for_each(|lender| lender.note(header, len));
        Ok(())
    }

    #[inline(never)]
    fn push_infiniband<E>(
        &mut self,
        (path, capture): (&Path, Option<&Capture>),
        (routing, headers, to): (&Routing, &[u8], Qpn),
        len: usize,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = routing.header_len() + headers.len();
        let cut = Cut::new(start + len + pad_len(len) + icrc::LEN, &path.envelope, path.link_mtu);
        let segments = path.sender.segments();
        let begins_run = !(segments && self.runs.last().is_some_and(|run| run.takes_all(&cut)));
        if !segments && self.runs.remaining_capacity() < cut.count {
            self.send(path);
        }
        if begins_run {
            self.make_room(path, cut.datagram_len);
        }
        let (at, ahead) = (self.len, if self.slot.is_some() { cut.len() } else { 0 });
        let (bytes, next) = self.buffer()[at..].split_at_mut(cut.len());
        // A processor cannot await all the lines of a long packet at once, so each step asks for a third.
        let mut thirds = next[..ahead.min(next.len())].chunks(cut.len().div_ceil(3));
        let packet = &mut bytes[cut.packet()];
        prefetch_lines(thirds.next().unwrap_or_default());
        packet[routing.header_len()..start].copy_from_slice(headers);
        fill((&mut packet[start..][..len]).into())?;
        packet[start + len..][..3].fill(0);
        prefetch_lines(thirds.next().unwrap_or_default());
        routing.seal(packet);
        capture.inspect(|capture| capture.write_sent(&path.envelope, packet));
        prefetch_lines(thirds.next().unwrap_or_default());
        cut.apply(bytes, if cut.count > 1 { path.sender.number_packet() } else { 0 }, to);
        for piece in 0..cut.count {
            if !segments || begins_run && piece == 0 {
                let (start, packet_len) = (self.len, cut.datagram_len);
                self.runs.push(GsoRun { start, len: 0, packet_len, packets: 0 });
            }
            let run = self.runs.last_mut().expect("the piece has a run");
            (run.len, run.packets) = (run.len + cut.datagram_len, run.packets + 1);
            self.len += cut.datagram_len;
        }
        self.cut = Some(cut);
        Ok(())
    }

    /// The buffer from `start` on, of which `len` bytes are about to be written.
    #[inline(always)]
    fn room_at(&mut self, start: usize, len: usize) -> &mut [u8] {
        let is_lent = self.slot.is_some();
        let room = &mut self.buffer()[start..];
        if is_lent {
            prefetch_ahead(room, len);
        }
        room
    }

    /// Adds up to `most` packets that differ from the newest only in their PSNs and in what `fill` supplies.
    /// That packet had `header` and `len` bytes, a whole MTU. Returns how many have joined its run.
    #[inline]
    pub fn repeat_newest<E>(
        &mut self,
        path: &Path,
        (header, len): (&Header, usize),
        most: u32,
        mut fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> u32 {
        let mut headers = [0; MAX_HEADER_LEN];
        let header_len = header.encode(0, &mut headers);
        let packet_len = header_len + len + icrc::LEN;
        let is_alike = |run: &&mut GsoRun| run.packet_len == packet_len && run.takes(packet_len);
        let repeats = path.sender.segments() && path.envelope.infiniband.is_none();
        let Some(run) = self.runs.last_mut().filter(is_alike).filter(|_| repeats) else { return 0 };
        let (is_lent, mut count) = (self.slot.is_some(), 0);
        let buffer = buffer(&mut self.bytes, &mut self.lender, self.slot);
        while count < most && run.takes(packet_len) {
            let room = &mut buffer[self.len..];
            if is_lent {
                prefetch_ahead(room, packet_len);
            }
            let (packet, crc) = room[..packet_len].split_last_chunk_mut().expect("it has an ICRC");
            packet[..MAX_HEADER_LEN].copy_from_slice(&headers);
            set_psn(packet, header.psn + count + 1);
            if fill(count, (&mut packet[header_len..]).into()).is_err() {
                break;
            }
            *crc = self.icrc.finish(run.packets, packet);
            (run.len, run.packets) = (run.len + packet_len, run.packets + 1);
            (self.len, count) = (self.len + packet_len, count + 1);
        }
        if let Some(lender) = &mut self.lender {
            (1..=count).for_each(|i| lender.note(&Header { psn: header.psn + i, ..*header }, len));
        }
        count
    }

    /// Attaches an ACK to the batch's only packet, which must be for the same QP, if that is short.
    /// One plain datagram costs less than a run of two. Returns whether it has.
    #[inline]
    pub fn attach_ack(&mut self, path: &Path, ack: &Header) -> bool {
        let is_lone = matches!(self.runs[..], [GsoRun { packets: 1, .. }]);
        if !is_lone || self.len > MAX_ATTACHING_PACKET {
            return false;
        }
        let end = self.len - icrc::LEN;
        let routing = path.envelope.infiniband.as_ref();
        mark_attached_ack(
            &mut self.buffer()[routing.map_or(0, |it| Piece::LEN + it.header_len())..],
        );
        let len = ack.encode(0, self.headers_at(end));
        debug_assert_eq!(len, ACK_LEN);
        if let Some(routing) = routing {
            let len = self.len + ACK_LEN;
            routing.seal(&mut self.buffer()[Piece::LEN..len]);
            (self.len, self.runs[0].len, self.runs[0].packet_len) = (len, len, len);
            return true;
        }
        self.runs.clear();
        self.len = 0;
        self.seal((path, None), end + len + icrc::LEN, true);
        true
    }

    /// How many packets like this one fill the run that it would join or begin.
    #[inline]
    pub fn room_in_run(&self, path: &Path, header: &Header, len: usize) -> u32 {
        let packet_len = header.encode(0, &mut [0; MAX_HEADER_LEN]) + len + icrc::LEN;
        let cut = match &path.envelope.infiniband {
            Some(it) => Cut::new(it.header_len() + packet_len, &path.envelope, path.link_mtu),
            None => Cut { packet_len, count: 1, datagram_len: packet_len },
        };
        let run = self.runs.last().filter(|run| run.takes_all(&cut));
        let (bytes, packets) = run.map_or((0, 0), |run| (run.len, run.packets));
        let pieces = ((RUN_BYTES - bytes) / cut.datagram_len).min((RUN_PACKETS - packets).into());
        pieces as u32 / cut.count as u32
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
        if let Some(routing) = &path.envelope.infiniband {
            let nothing = |_: VolatileSliceMut<'_>| Ok::<(), Infallible>(());
            let Ok(()) = self.push_infiniband((path, capture), (routing, &packet, to), 0, nothing);
            return;
        }
        let begins_run = !self.continues_run(path, packet.len() + icrc::LEN);
        if begins_run {
            self.make_room(path, packet.len() + icrc::LEN);
        }
        self.headers_at(self.len)[..packet.len()].copy_from_slice(&packet);
        self.seal((path, capture), packet.len() + icrc::LEN, begins_run);
    }

    #[inline(always)]
    fn buffer(&mut self) -> &mut [u8] {
        buffer(&mut self.bytes, &mut self.lender, self.slot)
    }

    #[inline(always)]
    fn headers_at(&mut self, start: usize) -> &mut [u8; MAX_HEADER_LEN] {
        self.buffer()[start..].first_chunk_mut().expect("there is room for headers")
    }

    #[inline(always)]
    fn continues_run(&self, path: &Path, packet_len: usize) -> bool {
        path.sender.segments() && self.runs.last().is_some_and(|run| run.takes(packet_len))
    }

    /// Prepares for a new run, at `self.len`.
    fn make_room(&mut self, path: &Path, packet_len: usize) {
        let lends =
            self.lender.is_some() && packet_len >= MIN_LENT_PACKET && path.sender.segments();
        if lends || self.slot.is_some() || self.len >= FLUSH_BYTES || self.runs.is_full() {
            self.send(path);
        }
        self.slot = self.lender.as_mut().filter(|_| lends).and_then(|lender| lender.begin_run());
    }

    /// Adds the packet at the end of the buffer to its run, and gives it its ICRC, which depends on that.
    #[inline(always)]
    fn seal(
        &mut self,
        (path, capture): (&Path, Option<&Capture>),
        packet_len: usize,
        begins_run: bool,
    ) {
        if begins_run {
            self.runs.push(GsoRun { start: self.len, len: 0, packet_len, packets: 0 });
        }
        let run = self.runs.last_mut().expect("the packet has a run");
        if begins_run || packet_len != run.packet_len {
            self.icrc.prepare(&path.envelope, packet_len - icrc::LEN);
        }
        let buffer = buffer(&mut self.bytes, &mut self.lender, self.slot);
        let datagram = &mut buffer[self.len..self.len + packet_len];
        let (packet, crc) = datagram.split_last_chunk_mut().expect("it has room for its ICRC");
        *crc = self.icrc.finish(run.packets, packet);
        if let Some(capture) = capture {
            capture
                .write_sent(&Envelope { identification: run.packets, ..path.envelope }, datagram);
        }
        (run.len, run.packets) = (run.len + packet_len, run.packets + 1);
        self.len += packet_len;
    }

    /// Whether a further packet like the last ones would begin a new run.
    #[inline]
    pub fn is_between_runs(&self) -> bool {
        self.runs.last().is_none_or(|run| match &self.cut {
            Some(cut) => !run.takes_all(cut),
            None => !run.takes(run.packet_len),
        })
    }

    /// Damages the newest packet in its ICRC. Elsewhere, the damage could pass for another IPv4
    /// identification.
    pub fn corrupt_last(&mut self) {
        let len = self.len;
        self.buffer()[..len].last_mut().into_iter().for_each(|byte| *byte ^= 1);
    }

    /// Sends everything, and returns how many packets the kernel has refused since the last call.
    #[inline]
    pub fn flush(&mut self, path: &Path) -> u64 {
        self.send(path);
        std::mem::take(&mut self.unsent)
    }

    fn send(&mut self, path: &Path) {
        let target = (&path.destination, &path.envelope);
        self.unsent += match (self.slot.take().zip(self.lender.as_mut()), &self.runs[..]) {
            (_, []) => 0,
            (Some((slot, lender)), &[run]) => lender.send((&path.sender, target), slot, run),
            (_, runs) => path.sender.send(target, &mut self.bytes, runs),
        };
        self.runs.clear();
        (self.len, self.cut) = (0, None);
    }
}

/// The first `len` bytes of `room`, which lies in a slot, are about to be written.
#[inline(always)]
fn prefetch_ahead(room: &[u8], len: usize) {
    prefetch_lines(
        room.get(PREFETCH_BYTES..room.len().min(PREFETCH_BYTES + len)).unwrap_or_default(),
    );
}

#[inline(always)]
fn prefetch_lines(bytes: &[u8]) {
    bytes.iter().step_by(CACHE_LINE).for_each(|byte| prefetch_to_write(byte));
}

#[inline(always)]
fn buffer<'a>(
    own: &'a mut [u8],
    lender: &'a mut Option<Box<Lender>>,
    slot: Option<usize>,
) -> &'a mut [u8] {
    slot.zip(lender.as_mut()).map_or(own, |(slot, lender)| lender.slot(slot))
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use softverbs_os::Fd;
    use softverbs_wire::roce::{Aeth, Body, Extra, Part, Service, Syndrome};
    use softverbs_wire::{Gid, Psn};

    use super::*;
    use crate::udp::{Binding, InboundBatch, Senders};

    struct Loopback {
        socket: Fd,
        here: Binding,
        path: Path,
        batch: OutboundBatch,
    }

    impl Loopback {
        fn new() -> Self {
            let gid = Gid::from(std::net::IpAddr::from([127, 0, 0, 1]));
            let socket = Binding { gid, scope: 0, port: 0 }.receiver(false).unwrap();
            let address = rustix::net::getsockname(&socket).unwrap();
            let port = std::net::SocketAddr::try_from(address).unwrap().port();
            let here = Binding { gid, scope: 0, port };
            let path = Senders::default().path(here, 0, gid, Qpn::new(2)).unwrap();
            Self { socket, here, path, batch: OutboundBatch::default() }
        }

        /// Adds a packet that is filled with its PSN's low byte.
        fn push(&mut self, psn: u32, len: usize) -> (Header, Vec<u8>) {
            let body = Body::Send { part: Part::Only, extra: Extra::None };
            let header = Header::new(Service::Rc, Qpn::new(2), Psn::new(psn), body);
            let Ok(()) = self.batch.push((&self.path, None), &header, len, |mut into| {
                into.fill(psn as u8);
                Ok::<(), Infallible>(())
            });
            (header, vec![psn as u8; len])
        }

        /// Sends the batch, and checks what arrives. Returns in how many reads it did.
        fn expect(&mut self, sent: &[(Header, Vec<u8>)]) -> usize {
            assert_eq!(self.batch.flush(&self.path), 0);
            let (mut inbound, mut arrived, mut reads) = (InboundBatch::default(), Vec::new(), 0);
            while arrived.len() < sent.len() {
                let limit = Timespec { tv_sec: 20, tv_nsec: 0 };
                poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&limit)).unwrap();
                assert!(inbound.fill(&self.socket, &self.here));
                reads += 1;
                for arrival in inbound.arrivals() {
                    let (header, payload) = Header::parse(arrival.packet.unwrap()).unwrap();
                    let alone = arrival.alone();
                    assert!(match arrival.envelope.infiniband {
                        Some(routing) => routing.verify(&alone).is_some(),
                        None => icrc::verify(&mut { arrival.envelope }, &alone).is_some(),
                    });
                    arrived.push((header, payload.to_vec()));
                }
            }
            assert!(arrived == sent);
            reads
        }
    }

    #[test]
    fn lent_runs_stay_as_they_were_while_others_follow() {
        let mut it = Loopback::new();
        it.batch.lender = Lender::new();
        for round in 0..20 {
            let len = |psn| if psn % 97 == 0 { 5 } else { 1024 };
            let sent = Vec::from_iter((round * 150..).take(150).map(|psn| it.push(psn, len(psn))));
            it.expect(&sent);
        }
        assert!(it.batch.lender.is_none_or(|lender| !lender.is_closed()));
    }

    #[test]
    fn infiniband_packets_of_any_length_cross_any_link() {
        let body = Body::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 9 });
        let ack = Header::new(Service::Rc, Qpn::new(2), Psn::new(7), body);
        for (link_mtu, lends) in [(300, false), (1500, false), (1500, true), (9000, true)] {
            let mut it = Loopback::new();
            (it.path.envelope.infiniband, it.path.link_mtu) = (Some(Routing::default()), link_mtu);
            it.batch.lender = lends.then(Lender::new).flatten();
            let len = |psn| if psn < 20 { 4096 } else { (psn as usize * 1237) % 4097 };
            let sent = Vec::from_iter((0..35).map(|psn| it.push(psn, len(psn))));
            it.expect(&sent);
            let sent = [it.push(35, 7), (ack, Vec::new())];
            assert!(it.batch.attach_ack(&it.path, &ack));
            assert_eq!(it.expect(&sent), 1);
        }
    }

    #[test]
    fn an_ack_travels_in_the_datagram_of_one_short_packet_only() {
        let body = Body::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 9 });
        let (mut it, ack) =
            (Loopback::new(), Header::new(Service::Rc, Qpn::new(2), Psn::new(7), body));
        for len in [0, 7, 240] {
            let sent = [it.push(1, len), (ack, Vec::new())];
            assert!(it.batch.attach_ack(&it.path, &ack));
            assert_eq!(it.expect(&sent), 1);
        }
        for lens in [&[][..], &[241], &[8, 8]] {
            let sent = Vec::from_iter(lens.iter().map(|&len| it.push(1, len)));
            assert!(!it.batch.attach_ack(&it.path, &ack));
            it.expect(&sent);
        }
    }
}
