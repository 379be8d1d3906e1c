//! Joining consecutive TCP segments for the host, whose cost is for each packet and not for each byte.
//!
//! Only segments that the host could cut out again unchanged are joined, since it may forward them.

use etherparse::TcpHeaderSlice;

use super::ip::{self, IpHeader, Packet, Segments, tcp_flags};
use super::offload::Offload;

const MAX_LEN: usize = u16::MAX as usize;

/// Holds the newest segments of one stream. Any other packet ends them, so all keep their order.
#[derive(Default)]
pub struct Coalescer {
    /// The first segment, and the data of the others.
    bytes: Vec<u8>,
    held: Option<Held>,
}

#[derive(Clone, Copy)]
struct Held {
    segments: Segments,
    count: u16,
    next_sequence: u32,
    /// The identification of the first, on IPv4.
    first_id: Option<u16>,
    pseudo_header: u16,
}

/// The header of a segment that only carries data, is intact, and leaves room for another.
fn plain_tcp_header<'a>(packet: &Packet<'a>) -> Option<TcpHeaderSlice<'a>> {
    let segment = Some(packet.payload()).filter(|it| packet.is_tcp() && it.len() <= MAX_LEN / 2)?;
    let tcp = TcpHeaderSlice::from_slice(segment).ok()?;
    let is_plain = segment[tcp_flags::AT] & !tcp_flags::PSH == tcp_flags::ACK
        && segment.len() > tcp.slice().len();
    (is_plain && packet.transport_checksum(&[], segment) == 0).then_some(tcp)
}

fn identification(packet: &Packet<'_>) -> Option<u16> {
    if let IpHeader::V4(header) = &packet.header { Some(header.identification()) } else { None }
}

impl Coalescer {
    /// Takes a packet. `deliver` gets each that is ready, and how many packets of the link it stands for.
    pub fn push(&mut self, packet: &Packet<'_>, mut deliver: impl FnMut(Offload, &[u8], u16)) {
        let tcp = plain_tcp_header(packet);
        if let Some(tcp) = &tcp
            && let Some(is_last) = self.join(packet, tcp)
        {
            return if is_last {
                self.flush(deliver)
            };
        }
        self.flush(&mut deliver);
        let Some(tcp) = tcp.filter(|tcp| !tcp.psh()) else {
            return deliver(Offload::default(), packet.bytes, 1);
        };
        let (tcp_at, data_at) = (packet.header_len(), packet.header_len() + tcp.slice().len());
        let data_len = packet.bytes.len() - data_at;
        self.bytes.clear();
        self.bytes.extend_from_slice(packet.bytes);
        self.held = Some(Held {
            segments: Segments { tcp_at, data_at, data_len },
            count: 1,
            next_sequence: tcp.sequence_number().wrapping_add(data_len as u32),
            first_id: identification(packet),
            pseudo_header: packet.pseudo_header(),
        });
    }

    /// Adds a segment if it comes next, and then returns whether no other may follow it.
    fn join(&mut self, packet: &Packet<'_>, tcp: &TcpHeaderSlice<'_>) -> Option<bool> {
        let held = self.held.as_mut()?;
        let Segments { tcp_at, data_at, data_len } = held.segments;
        let (headers, data) = packet.bytes.split_at_checked(data_at)?;
        let is_same = |from: usize, to: usize| headers[from..to] == self.bytes[from..to];
        // What differs is the lengths, the checksums, the identification, the sequence number and PSH.
        let has_same_ip = match held.first_id {
            Some(_) => is_same(0, 2) && is_same(6, 10) && is_same(12, tcp_at),
            None => is_same(0, 4) && is_same(6, tcp_at),
        };
        let follows = has_same_ip
            && is_same(tcp_at, tcp_at + 4)
            && is_same(tcp_at + 8, tcp_at + 13)
            && is_same(tcp_at + 14, tcp_at + 16)
            && is_same(tcp_at + 18, data_at)
            && identification(packet) == held.first_id.map(|id| id.wrapping_add(held.count))
            && tcp.sequence_number() == held.next_sequence;
        if !follows || data.len() > data_len || self.bytes.len() + data.len() > MAX_LEN {
            return None;
        }
        self.bytes.extend_from_slice(data);
        self.bytes[tcp_at + tcp_flags::AT] = headers[tcp_at + tcp_flags::AT];
        held.count += 1;
        held.next_sequence = held.next_sequence.wrapping_add(data.len() as u32);
        Some(tcp.psh() || data.len() < data_len)
    }

    /// Hands `deliver` what is held, if anything is.
    pub fn flush(&mut self, mut deliver: impl FnMut(Offload, &[u8], u16)) {
        let Some(Held { segments, count, first_id, pseudo_header, .. }) = self.held.take() else {
            return;
        };
        if count == 1 {
            return deliver(Offload::default(), &self.bytes, 1);
        }
        let len = self.bytes.len();
        let (header, segment) = self.bytes.split_at_mut(segments.tcp_at);
        ip::set_length(header, len);
        let sum =
            !ip::checksum(&[&pseudo_header.to_be_bytes(), &(segment.len() as u16).to_be_bytes()]);
        ip::set_word(segment, ip::TCP_CHECKSUM_AT, sum);
        deliver(Offload::of_segments(first_id.is_some(), segments), &self.bytes, count);
    }
}
