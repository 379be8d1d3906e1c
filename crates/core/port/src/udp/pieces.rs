//! Cutting InfiniBand packets into [pieces](Piece) that fit a link, and joining them again.

use std::ops::Range;

use softverbs_proto::verbs::Discard;
use softverbs_wire::infiniband::{Piece, Routing};
use softverbs_wire::roce::{Envelope, MAX_HEADER_LEN, icrc};
use softverbs_wire::{Gid, Qpn};

const MAX_PACKET: usize = Routing::MAX_LEN + MAX_HEADER_LEN + 4096 + icrc::LEN;
/// No piece is shorter, whatever the link, or the longest packet would have too many.
const MIN_ROOM: usize = MAX_PACKET.div_ceil(Piece::MAX_COUNT);
/// The last piece is filled up with fewer bytes than there are pieces.
const MAX_JOINED: usize = MAX_PACKET + Piece::MAX_COUNT;
pub(super) const MAX_CUT_LEN: usize = MAX_JOINED + Piece::MAX_COUNT * Piece::LEN;
/// The most packets that may lack pieces at once. Beyond that the oldest is lost.
const MAX_PARTIAL: usize = 256;
/// After so many other pieces the rest of a packet is taken for lost. Its number will come again.
const LIFETIME: u64 = 1 << 14;

/// How packets of one length are cut for one link.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub packet_len: usize,
    pub count: usize,
    /// That of each piece, with its header.
    pub datagram_len: usize,
}

impl Cut {
    /// `link_mtu` is the longest IP packet.
    #[inline]
    pub fn new(packet_len: usize, envelope: &Envelope, link_mtu: u32) -> Self {
        let ip_and_udp = if envelope.is_ipv4() { 28 } else { Envelope::MAX_LEN };
        let room = (link_mtu as usize).saturating_sub(ip_and_udp + Piece::LEN).max(MIN_ROOM);
        if packet_len <= room {
            return Self { packet_len, count: 1, datagram_len: Piece::LEN + packet_len };
        }
        let count = (packet_len as u32).div_ceil(room as u32);
        let len = (packet_len as u32).div_ceil(count) as usize;
        Self { packet_len, count: count as usize, datagram_len: Piece::LEN + len }
    }

    /// That of all the datagrams.
    #[inline]
    pub fn len(&self) -> usize {
        self.count * self.datagram_len
    }

    /// Where the packet must lie for [`Self::apply`].
    #[inline]
    pub fn packet(&self) -> Range<usize> {
        Piece::LEN..Piece::LEN + self.packet_len
    }

    /// Turns the packet in `bytes` into its datagrams. `packet` is its number.
    #[inline]
    pub fn apply(&self, bytes: &mut [u8], packet: u16, dest_qp: Qpn) {
        let (len, count) = (self.datagram_len - Piece::LEN, self.count as u8);
        bytes[self.packet().end..Piece::LEN + self.count * len].fill(0);
        for index in (0..self.count).rev() {
            let (from, to) = (Piece::LEN + index * len, index * self.datagram_len);
            if index > 0 {
                bytes.copy_within(from..from + len, to + Piece::LEN);
            }
            let header = Piece { index: index as u8, count, packet, dest_qp }.encode();
            bytes[to..][..Piece::LEN].copy_from_slice(&header);
        }
    }
}

/// A packet of which some pieces have come.
struct Partial {
    /// The sender's address and port, and the header and the length of the first piece.
    name: (Gid, u16, Piece, usize),
    /// A bit for each piece.
    missing: u32,
    /// The count of pieces when the first of its own came.
    since: u64,
    bytes: Vec<u8>,
}

/// What one socket needs to join packets. It takes memory once a piece has come.
#[derive(Default)]
pub(super) struct Reassembly {
    /// The oldest comes first.
    partial: Vec<Partial>,
    pieces: u64,
    joined: Vec<u8>,
}

impl Reassembly {
    /// Makes room for the packets that `len` bytes of pieces may complete.
    pub fn reserve(&mut self, len: usize) {
        let most = len + self.partial.len() * MAX_JOINED;
        if self.joined.len() < most {
            self.joined = vec![0; most.next_power_of_two()];
        }
    }

    #[inline]
    pub fn joiner(&mut self) -> Joiner<'_> {
        Joiner { partial: &mut self.partial, pieces: &mut self.pieces, room: &mut self.joined }
    }
}

/// Joins the packets of one batch.
pub(super) struct Joiner<'a> {
    partial: &'a mut Vec<Partial>,
    pieces: &'a mut u64,
    room: &'a mut [u8],
}

impl<'a> Joiner<'a> {
    /// Takes the first of `datagrams`, which are `step` bytes long and begin with this piece. If the
    /// others of its packet follow in order, as they mostly do, it takes those too.
    ///
    /// Returns how many bytes it has taken, and the packet if that is whole.
    #[inline]
    pub fn take(
        &mut self,
        from: &Envelope,
        (piece, bytes): (Piece, &'a [u8]),
        datagrams: &'a [u8],
    ) -> (usize, Option<&'a [u8]>) {
        let (count, step) = (usize::from(piece.count), Piece::LEN + bytes.len());
        if count == 1 || count * bytes.len() > MAX_JOINED || bytes.is_empty() {
            return (step, Some(bytes));
        }
        let all = datagrams.get(..count * step).unwrap_or_default().chunks_exact(step);
        let is_next = |(index, it): (u8, &[u8])| it.starts_with(&Piece { index, ..piece }.encode());
        if all.len() < count || !(0..).zip(all.clone()).all(is_next) {
            return (step, self.add(from, piece, bytes));
        }
        let Some(packet) = self.room.split_off_mut(..count * bytes.len()) else {
            return (step, Some(bytes));
        };
        for (into, datagram) in packet.chunks_exact_mut(bytes.len()).zip(all) {
            into.copy_from_slice(&datagram[Piece::LEN..]);
        }
        (count * step, Some(packet))
    }

    fn add(&mut self, from: &Envelope, piece: Piece, bytes: &[u8]) -> Option<&'a [u8]> {
        *self.pieces += 1;
        let name = (from.source, from.source_port, Piece { index: 0, ..piece }, bytes.len());
        let expired = self.partial.partition_point(|it| *self.pieces - it.since > LIFETIME);
        self.partial.drain(..expired);
        let at = self.partial.iter().rposition(|it| it.name == name).unwrap_or_else(|| {
            self.partial.drain(..self.partial.len().saturating_sub(MAX_PARTIAL - 1));
            let bytes = vec![0; usize::from(piece.count) * bytes.len()];
            let missing = (1 << piece.count) - 1;
            self.partial.push(Partial { name, missing, since: *self.pieces, bytes });
            self.partial.len() - 1
        });
        let partial = &mut self.partial[at];
        partial.bytes[usize::from(piece.index) * bytes.len()..][..bytes.len()]
            .copy_from_slice(bytes);
        partial.missing &= !(1 << piece.index);
        if partial.missing != 0 {
            return None;
        }
        let whole = self.partial.remove(at).bytes;
        let packet = self.room.split_off_mut(..whole.len())?;
        packet.copy_from_slice(&whole);
        Some(packet)
    }
}

/// Checks what has been joined, and puts its headers into `envelope`. Returns the packet without what
/// has filled up its last piece, and its part from the BTH to the padding.
#[inline]
pub(super) fn unwrap<'a>(
    envelope: &mut Envelope,
    joined: &'a [u8],
) -> (&'a [u8], Result<&'a [u8], Discard>) {
    let parsed = Routing::parse(joined);
    envelope.infiniband = parsed.map(|(routing, _)| routing);
    match parsed.and_then(|(routing, len)| Some((routing, joined.split_at_checked(len)?))) {
        Some((routing, (packet, filler))) => {
            let is_intact = |_: &&[u8]| filler.iter().all(|&byte| byte == 0);
            (packet, routing.verify(packet).filter(is_intact).ok_or(Discard::BadIcrc))
        }
        None => (joined, Err(Discard::Malformed)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(seed: u8, len: usize) -> Vec<u8> {
        let mut packet: Vec<_> = (0..len).map(|at| (at % 251) as u8 ^ seed).collect();
        Routing::default().seal(&mut packet);
        packet
    }

    fn cut(packet: &[u8], number: u16, link_mtu: u32) -> Vec<Vec<u8>> {
        let cut = Cut::new(packet.len(), &Envelope::default(), link_mtu);
        let mut bytes = vec![0xee; cut.len()];
        bytes[cut.packet()].copy_from_slice(packet);
        cut.apply(&mut bytes, number, Qpn::new(7));
        bytes.chunks(cut.datagram_len).map(Vec::from).collect()
    }

    /// Each of `runs` comes in one datagram of the kernel's.
    fn join(reassembly: &mut Reassembly, runs: &[Vec<Vec<u8>>]) -> Vec<Vec<u8>> {
        let (mut packets, mut envelope) = (Vec::new(), Envelope::default());
        for run in runs {
            let bytes = run.concat();
            reassembly.reserve(bytes.len());
            let (mut joiner, mut rest) = (reassembly.joiner(), &bytes[..]);
            while let Some(piece) = rest.get(..run[0].len()).and_then(Piece::parse) {
                let (taken, whole) = joiner.take(&envelope, piece, rest);
                let unwrapped = whole.map(|whole| unwrap(&mut envelope, whole));
                packets.extend(unwrapped.filter(|it| it.1.is_ok()).map(|it| it.0.to_vec()));
                rest = &rest[taken..];
            }
        }
        packets
    }

    #[test]
    fn pieces_fit_the_link_and_join_in_any_order() {
        for link_mtu in [68, 576, 1280, 1500, 4200, 9000] {
            for len in [24, 1444, 1448, 2900, MAX_PACKET] {
                let packet = packet(1, len);
                let pieces = cut(&packet, 9, link_mtu);
                assert!(link_mtu < 576 || pieces[0].len() + Envelope::MAX_LEN <= link_mtu as usize);
                let backwards = pieces.iter().rev().cloned().collect();
                let singly = pieces.iter().map(|piece| vec![piece.clone()]).collect();
                for runs in [vec![pieces], vec![backwards], singly] {
                    assert_eq!(join(&mut Reassembly::default(), &runs), [&packet[..]]);
                }
            }
        }
    }

    #[test]
    fn a_lost_piece_costs_only_its_own_packet() {
        let packets = [1, 2, 3].map(|seed| packet(seed, 4124));
        let [a, b, c] = [0, 1, 2].map(|number| cut(&packets[number], number as u16, 1500));
        let run = [&a[0], &b[0], &c[0], &a[1], &c[1], &c[1], &b[2], &c[2], &a[2]].map(Vec::clone);
        assert_eq!(join(&mut Reassembly::default(), &[run.into()]), [&packets[2][..], &packets[0]]);
    }

    #[test]
    fn packets_that_never_become_whole_take_bounded_memory() {
        let (mut reassembly, packet) = (Reassembly::default(), packet(1, 4124));
        let firsts = (0..1000).map(|number| cut(&packet, number, 1500)[..1].to_vec());
        assert!(join(&mut reassembly, &firsts.collect::<Vec<_>>()).is_empty());
        assert_eq!(reassembly.partial.len(), MAX_PARTIAL);
    }
}
