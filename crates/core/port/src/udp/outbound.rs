//! Packets that leave together, in [runs](super::sender).

use std::convert::Infallible;

use arrayvec::ArrayVec;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::Qpn;
use softverbs_wire::infiniband::{Piece, Routing};
use softverbs_wire::roce::{
    ACK_LEN, Envelope, Header, MAX_HEADER_LEN, congestion_notification, dest_qp, fill_up, icrc,
    mark_attached_ack, pad_len, set_psn,
};

use super::lender::{MIN_RUN, RunLender};
use super::path::Path;
use super::pieces::{Cut, MAX_CUT_LEN};
use super::sender::{GsoRun, RUNS};
use crate::capture::Capture;
use crate::mad::{self, MAD_LEN};

/// The kernel's limits on one segmented send.
const RUN_PACKETS: u16 = 64;
const RUN_BYTES: usize = 65_000;
/// An ACK is attached only to a packet that leaves room for it in the least MTU.
const MAX_ATTACHING_PACKET: usize = 256;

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
    pub lender: Option<Box<RunLender>>,
    /// Whether a packet that would end its run may be [filled up](fill_up).
    pub fills: bool,
    /// That of the newest packet, if it is InfiniBand's.
    cut: Option<Cut>,
}

impl Default for OutboundBatch {
    fn default() -> Self {
        let bytes = vec![0; MIN_RUN + RUN_BYTES + MAX_CUT_LEN].into();
        let (len, runs, unsent, icrc, lender, fills, cut) = Default::default();
        Self { bytes, len, runs, unsent, icrc, lender, fills, cut }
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
        let mut packet_len = header_len + len + pad + icrc::LEN;
        let begins_run = !self.continues_run(path, packet_len);
        if begins_run && start > 0 {
            let headers = *self.headers_at(start);
            self.make_room(path);
            *self.headers_at(self.len) = headers;
        }
        let packet = &mut self.bytes[self.len..];
        fill((&mut packet[header_len..][..len]).into())?;
        // The ICRC will overwrite what is not padding.
        packet[header_len + len..][..3].fill(0);
        if let Some(run) = self.runs.last().filter(|run| packet_len < run.packet_len)
            && (self.fills
                && !begins_run
                && 2 * packet_len >= run.packet_len
                && run.takes(run.packet_len))
        {
            fill_up(&mut packet[..run.packet_len - icrc::LEN], packet_len - icrc::LEN);
            packet_len = run.packet_len;
        }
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
            self.make_room(path);
        }
        let bytes = &mut self.bytes[self.len..][..cut.len()];
        let packet = &mut bytes[cut.packet()];
        packet[routing.header_len()..start].copy_from_slice(headers);
        fill((&mut packet[start..][..len]).into())?;
        packet[start + len..][..3].fill(0);
        routing.seal(packet);
        capture.inspect(|capture| capture.write_sent(&path.envelope, packet));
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
        let mut count = 0;
        while count < most && run.takes(packet_len) {
            let (packet, crc) = self.bytes[self.len..][..packet_len]
                .split_last_chunk_mut()
                .expect("it has an ICRC");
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

    /// Attaches an ACK to the newest packet, if that is for the same QP and short enough. The ACK would
    /// otherwise turn a plain datagram into a run, or need a run of its own. Returns whether it has.
    #[inline]
    pub fn attach_ack(&mut self, path: &Path, ack: &Header) -> bool {
        let Some(run) = self.runs.last_mut() else { return false };
        let len = run.len - usize::from(run.packets - 1) * run.packet_len;
        let (routing, start) = (path.envelope.infiniband.as_ref(), self.len - len);
        let has_room = match run.packets {
            1 => start == 0 && len <= MAX_ATTACHING_PACKET,
            _ => routing.is_none() && len + ACK_LEN < run.packet_len,
        };
        let bth = start + routing.map_or(0, |it| Piece::LEN + it.header_len());
        if !has_room || dest_qp(&self.bytes[bth..]) != Some(ack.dest_qp) {
            return false;
        }
        (run.len, run.packets, self.len) = (run.len - len, run.packets - 1, start);
        self.runs.retain(|run| run.packets > 0);
        mark_attached_ack(&mut self.bytes[bth..]);
        let ack_len = ack.encode(0, self.headers_at(start + len - icrc::LEN));
        debug_assert_eq!(ack_len, ACK_LEN);
        let len = len + ACK_LEN;
        if let Some(routing) = routing {
            routing.seal(&mut self.bytes[Piece::LEN..len]);
            self.runs.push(GsoRun { start, len, packet_len: len, packets: 1 });
            self.len = len;
        } else {
            self.seal((path, None), len, start == 0);
        }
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
            self.make_room(path);
        }
        self.headers_at(self.len)[..packet.len()].copy_from_slice(&packet);
        self.seal((path, capture), packet.len() + icrc::LEN, begins_run);
    }

    #[inline(always)]
    fn headers_at(&mut self, start: usize) -> &mut [u8; MAX_HEADER_LEN] {
        self.bytes[start..].first_chunk_mut().expect("there is room for headers")
    }

    #[inline(always)]
    fn continues_run(&self, path: &Path, packet_len: usize) -> bool {
        path.sender.segments() && self.runs.last().is_some_and(|run| run.takes(packet_len))
    }

    /// Prepares for a new run, at `self.len`. What is long leaves first, so that the receiver works while
    /// we prepare more.
    fn make_room(&mut self, path: &Path) {
        if self.len >= MIN_RUN || self.runs.is_full() {
            self.send(path);
        }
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
        let datagram = &mut self.bytes[self.len..self.len + packet_len];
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
        let lent = self.runs.last().filter(|run| run.len >= MIN_RUN && self.lender.is_some());
        if let copied @ [_, ..] = &self.runs[..self.runs.len() - usize::from(lent.is_some())] {
            self.unsent += path.sender.send(target, &mut self.bytes, copied);
        }
        match (&mut self.lender, lent) {
            (Some(lender), Some(&run)) => {
                self.unsent += lender.send((&path.sender, target), &mut self.bytes, run)
            }
            (Some(lender), None) => lender.skip_run(),
            (None, _) => {}
        }
        self.runs.clear();
        (self.len, self.cut) = (0, None);
    }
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
            let path = Senders::default().path(here, 0, (gid, Qpn::new(2)), 64).unwrap();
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
                    assert_eq!(arrival.envelope.hop_limit, self.path.envelope.hop_limit);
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
        it.batch.lender = RunLender::eager();
        for round in 0..20 {
            let len = |psn| if psn % 97 == 0 { 5 } else { 1024 };
            let sent = Vec::from_iter((round * 150..).take(150).map(|psn| it.push(psn, len(psn))));
            it.expect(&sent);
        }
        assert!(it.batch.lender.is_none_or(|lender| !lender.is_closed()));
    }

    #[test]
    fn a_packet_of_half_the_length_is_filled_up_and_a_shorter_one_ends_its_run() {
        let mut it = Loopback::new();
        it.batch.fills = true;
        let lens = [1024, 1021, 1024, 1017, 504, 1024, 499, 1024];
        let sent = Vec::from_iter((0..).zip(lens).map(|(psn, len)| it.push(psn, len)));
        assert!(
            !it.path.sender.segments() || it.batch.runs.iter().map(|run| run.packets).eq([7, 1])
        );
        it.expect(&sent);
    }

    #[test]
    fn infiniband_packets_of_any_length_cross_any_link() {
        let body = Body::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 9 });
        let ack = Header::new(Service::Rc, Qpn::new(2), Psn::new(7), body);
        for (link_mtu, lends) in [(300, false), (1500, false), (1500, true), (9000, true)] {
            let mut it = Loopback::new();
            (it.path.envelope.infiniband, it.path.link_mtu) = (Some(Routing::default()), link_mtu);
            it.batch.lender = lends.then(RunLender::eager).flatten();
            let len = |psn| if psn < 20 { 4096 } else { (psn as usize * 1237) % 4097 };
            let sent = Vec::from_iter((0..35).map(|psn| it.push(psn, len(psn))));
            it.expect(&sent);
            let sent = [it.push(35, 7), (ack, Vec::new())];
            assert!(it.batch.attach_ack(&it.path, &ack));
            assert_eq!(it.expect(&sent), 1);
        }
    }

    #[test]
    fn an_ack_travels_in_a_lone_short_packet_or_in_the_short_end_of_a_run() {
        let body = Body::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 9 });
        let (mut it, ack) =
            (Loopback::new(), Header::new(Service::Rc, Qpn::new(2), Psn::new(7), body));
        for lens in [&[0][..], &[7], &[240], &[1024, 8], &[1024, 1024, 1004]] {
            let mut sent = Vec::from_iter(lens.iter().map(|&len| it.push(1, len)));
            assert!(!it.batch.attach_ack(&it.path, &Header { dest_qp: Qpn::new(3), ..ack }));
            sent.push((ack, Vec::new()));
            assert!(it.batch.attach_ack(&it.path, &ack));
            assert_eq!(it.expect(&sent), 1);
        }
        for lens in [&[][..], &[241], &[8, 8], &[1024, 1008], &[8, 100]] {
            let sent = Vec::from_iter(lens.iter().map(|&len| it.push(1, len)));
            assert!(!it.batch.attach_ack(&it.path, &ack));
            it.expect(&sent);
        }
    }
}
