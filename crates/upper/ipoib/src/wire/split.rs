//! Cutting a packet that is too long for its path into packets that any IP stack can join.

use super::Malformed;
use super::ip::{
    self, DONT_FRAGMENT, IPV4_HEADER_LEN, MORE_FRAGMENTS, OFFSET, Packet, field, protocol,
    set_word, word,
};

const END_OF_OPTIONS: u8 = 0;
const NO_OPERATION: u8 = 1;
/// An IPv4 option with this bit goes into every fragment.
const COPIED: u8 = 0x80;
const FRAGMENT_HEADER_LEN: usize = 8;

const TCP_HEADER_LEN: usize = 20;
/// The options that sign a whole segment (RFC 2385 and RFC 5925).
const TCP_SIGNATURES: [u8; 2] = [19, 29];
const FIN_AND_PSH: u8 = 0x09;
const SYN_RST_AND_URG: u8 = 0x26;
const CWR: u8 = 0x80;

/// Hands `emit` the parts of each piece, which together have at most `mtu` bytes. `id` is for a
/// packet that has no identification that could tell its fragments from others'.
pub fn split(
    packet: &Packet<'_>,
    mtu: usize,
    id: u32,
    emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    // A lost fragment holds the receiver's memory for up to a minute, and a stream loses many.
    if let Some(tcp_len) = divisible_tcp_header(packet) {
        segment(packet, tcp_len, mtu, emit)
    } else if packet.source.is_ipv4() {
        fragment_ipv4(packet, mtu, id as u16, emit)
    } else {
        fragment_ipv6(packet, mtu, id, emit)
    }
}

/// Pieces of `data` of about equal length, since those leave in one system call. Each comes with
/// its offset, a multiple of 8, and with whether it is the last.
fn pieces(
    data: &[u8],
    header_len: usize,
    mtu: usize,
) -> Result<impl Iterator<Item = (usize, &[u8], bool)>, Malformed> {
    let room = mtu.saturating_sub(header_len) & !7;
    if room == 0 || data.is_empty() {
        return Err(Malformed);
    }
    let count = data.len().div_ceil(room);
    let len = data.len().div_ceil(count).next_multiple_of(8);
    let numbered = (0..).step_by(len).zip(data.chunks(len));
    Ok(numbered.map(move |(at, piece)| (at, piece, at + len >= data.len())))
}

/// The type and the place of each option. IPv4 and TCP lay them out alike.
fn options(bytes: &[u8]) -> impl Iterator<Item = (u8, std::ops::Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let kind = *bytes.get(at).filter(|&&kind| kind != END_OF_OPTIONS)?;
        let len = if kind == NO_OPERATION { 1 } else { usize::from(*bytes.get(at + 1)?).max(2) };
        let start = at;
        at = bytes.len().min(at + len);
        Some((kind, start..at))
    })
}

/// RFC 791, section 3.2. The packet may be a fragment itself.
fn fragment_ipv4(
    packet: &Packet<'_>,
    mtu: usize,
    id: u16,
    mut emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    let (original, flags) = (&packet.bytes[..packet.header_len], packet.fragmentation());
    let (mut header, start) = (original.to_vec(), usize::from(flags & OFFSET) * 8);
    if start + packet.payload().len() > u16::MAX.into() {
        return Err(Malformed);
    }
    // Such a packet may have any identification, and often has 0 (RFC 6864, section 4.1).
    if flags == DONT_FRAGMENT {
        set_word(&mut header, 4, id);
    }
    for (at, data, is_last) in pieces(packet.payload(), header.len(), mtu)? {
        let more = if is_last { flags & MORE_FRAGMENTS } else { MORE_FRAGMENTS };
        set_word(&mut header, 6, more | ((start + at) / 8) as u16);
        ip::seal(&mut header, original.len() + data.len());
        emit(&[&header, data]);
        for (_, place) in options(&original[IPV4_HEADER_LEN..]).filter(|it| it.0 & COPIED == 0) {
            header[IPV4_HEADER_LEN..][place].fill(NO_OPERATION);
        }
    }
    Ok(())
}

/// RFC 8200, section 4.5. The packet may be a fragment itself.
fn fragment_ipv6(
    packet: &Packet<'_>,
    mtu: usize,
    id: u32,
    mut emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    // The headers that routers read are repeated, and the first after them is where to cut.
    let (mut cut, mut is_next) = (None, true);
    for link in packet.chain() {
        if is_next || link.protocol == protocol::FRAGMENT {
            cut = Some(link);
        }
        if link.protocol == protocol::FRAGMENT {
            break;
        }
        is_next = matches!(link.protocol, protocol::HOP_BY_HOP | protocol::ROUTING);
    }
    let cut = cut.ok_or(Malformed)?;
    let (repeated, mut data) = packet.bytes.split_at(cut.at);
    let mut fragment = (u64::from(cut.protocol) << 56 | u64::from(id)).to_be_bytes();
    if cut.protocol == protocol::FRAGMENT {
        (fragment, data) = (field(data, 0)?, &data[FRAGMENT_HEADER_LEN..]);
    }
    let (start, has_more) = (usize::from(word(&fragment, 2) & !7), fragment[3] & 1 != 0);
    if start + data.len() > u16::MAX.into() {
        return Err(Malformed);
    }
    let (mut header, header_len) = (repeated.to_vec(), cut.at + FRAGMENT_HEADER_LEN);
    header[cut.named_at] = protocol::FRAGMENT;
    for (at, data, is_last) in pieces(data, header_len, mtu)? {
        set_word(&mut fragment, 2, (start + at) as u16 | u16::from(has_more || !is_last));
        ip::seal(&mut header, header_len + data.len());
        emit(&[&header, &fragment, data]);
    }
    Ok(())
}

/// The length of the TCP header, if the packet is intact and only carries a stretch of the stream.
fn divisible_tcp_header(packet: &Packet<'_>) -> Option<usize> {
    let tcp = packet.is_tcp().then(|| packet.payload())?;
    let [offset, flags] = field(tcp, 12).ok()?;
    let len = usize::from(offset >> 4) * 4;
    let is_signed = options(tcp.get(TCP_HEADER_LEN..len)?).any(|it| TCP_SIGNATURES.contains(&it.0));
    let is_plain = flags & SYN_RST_AND_URG == 0 && !is_signed;
    (is_plain && packet.transport_checksum(&[], tcp) == 0).then_some(len)
}

/// Makes shorter segments, as an adapter's segmentation offload does.
fn segment(
    packet: &Packet<'_>,
    tcp_len: usize,
    mtu: usize,
    mut emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    let (headers, data) = packet.bytes.split_at(packet.header_len + tcp_len);
    let mut copy = headers.to_vec();
    let (header, tcp) = copy.split_at_mut(packet.header_len);
    let (sequence, flags) = (u32::from_be_bytes(field(tcp, 4)?), tcp[13]);
    for (at, data, is_last) in pieces(data, headers.len(), mtu)? {
        tcp[4..8].copy_from_slice(&sequence.wrapping_add(at as u32).to_be_bytes());
        tcp[13] = flags & !if at == 0 { 0 } else { CWR } & !if is_last { 0 } else { FIN_AND_PSH };
        set_word(tcp, 16, 0);
        set_word(tcp, 16, packet.transport_checksum(tcp, data));
        ip::seal(header, headers.len() + data.len());
        emit(&[header, tcp, data]);
        if packet.source.is_ipv4() {
            set_word(header, 4, word(header, 4).wrapping_add(1));
        }
    }
    Ok(())
}
