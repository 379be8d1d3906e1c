//! Cutting a packet that is too long for its path into packets that any IP stack can join.

use etherparse::{
    IpFragOffset, IpNumber, Ipv4HeaderSlice, Ipv6FragmentHeader, Ipv6Header, TcpHeaderSlice,
};

use super::ip::{self, IpHeader, Malformed, Packet, Segments, tcp_flags};

const FRAGMENT: IpNumber = IpNumber::IPV6_FRAGMENTATION_HEADER;
const END_OF_OPTIONS: u8 = 0;
const NO_OPERATION: u8 = 1;
/// An IPv4 option with this bit goes into every fragment.
const COPIED: u8 = 0x80;
/// The options that sign a whole segment (RFC 2385 and RFC 5925).
const TCP_SIGNATURES: [u8; 2] = [19, 29];

/// Hands `emit` the parts of each piece, which together have at most `mtu` bytes. `id` is for a
/// packet that has no identification that could tell its fragments from others'.
pub fn split(
    packet: &Packet<'_>,
    mtu: usize,
    id: u32,
    emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    if let Some(segments) = packet.segments.filter(|_| packet.link_len() <= mtu) {
        segment(packet, segments, emit);
        Ok(())
    // A lost fragment holds the receiver's memory for up to a minute, and a stream loses many.
    } else if let Some(segments) = packet.segments.or_else(|| divisible_segment(packet)) {
        let data_len = piece_len(packet.bytes.len() - segments.data_at, segments.data_at, mtu)?;
        segment(packet, Segments { data_len, ..segments }, emit);
        Ok(())
    } else if let IpHeader::V4(header) = &packet.header {
        fragment_ipv4(header, packet.payload(), mtu, id as u16, emit)
    } else {
        fragment_ipv6(packet, mtu, id, emit)
    }
}

/// The length, a multiple of 8, that cuts `len` bytes into about equal pieces, since those leave in one
/// system call.
fn piece_len(len: usize, header_len: usize, mtu: usize) -> Result<usize, Malformed> {
    let room = mtu.saturating_sub(header_len) & !7;
    if room == 0 || len == 0 {
        return Err(Malformed);
    }
    Ok(len.div_ceil(len.div_ceil(room)).next_multiple_of(8))
}

/// Each piece of `data` with its offset, and with whether it is the last.
fn pieces(data: &[u8], len: usize) -> impl Iterator<Item = (usize, &[u8], bool)> {
    let numbered = (0..).step_by(len).zip(data.chunks(len));
    numbered.map(move |(at, piece)| (at, piece, at + len >= data.len()))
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
    original: &Ipv4HeaderSlice<'_>,
    payload: &[u8],
    mtu: usize,
    id: u16,
    mut emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    let mut header = original.to_header();
    let start = usize::from(header.fragment_offset.byte_offset());
    if start + payload.len() > u16::MAX.into() {
        return Err(Malformed);
    }
    // Such a packet may have any identification, and often has 0 (RFC 6864, section 4.1).
    if std::mem::take(&mut header.dont_fragment) && !header.is_fragmenting_payload() {
        header.identification = id;
    }
    for (at, data, is_last) in pieces(payload, piece_len(payload.len(), header.header_len(), mtu)?)
    {
        header.more_fragments = original.more_fragments() || !is_last;
        header.fragment_offset = IpFragOffset::try_new(((start + at) / 8) as u16)?;
        emit(&[ip::finish_ipv4(&mut header, data.len()).as_ref(), data]);
        for (_, place) in options(original.options()).filter(|it| it.0 & COPIED == 0) {
            header.options.as_mut_slice()[place].fill(NO_OPERATION);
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
    for header in packet.chain() {
        if is_next || header.protocol == FRAGMENT {
            cut = Some(header);
        }
        if header.protocol == FRAGMENT {
            break;
        }
        is_next = matches!(
            header.protocol,
            IpNumber::IPV6_HEADER_HOP_BY_HOP | IpNumber::IPV6_ROUTE_HEADER
        );
    }
    let cut = cut.ok_or(Malformed)?;
    let (repeated, rest) = packet.bytes.split_at(cut.at);
    let (mut fragment, data) = match cut.protocol {
        FRAGMENT => Ipv6FragmentHeader::from_slice(rest)?,
        protocol => (Ipv6FragmentHeader::new(protocol, IpFragOffset::ZERO, false, id), rest),
    };
    let (start, has_more) =
        (usize::from(fragment.fragment_offset.byte_offset()), fragment.more_fragments);
    if start + data.len() > u16::MAX.into() {
        return Err(Malformed);
    }
    let (mut headers, headers_len) = (repeated.to_vec(), cut.at + Ipv6FragmentHeader::LEN);
    headers[cut.named_at] = FRAGMENT.0;
    for (at, data, is_last) in pieces(data, piece_len(data.len(), headers_len, mtu)?) {
        fragment.more_fragments = has_more || !is_last;
        fragment.fragment_offset = IpFragOffset::try_new(((start + at) / 8) as u16)?;
        let payload_length = (headers_len - Ipv6Header::LEN + data.len()) as u16;
        headers[4..6].copy_from_slice(&payload_length.to_be_bytes());
        emit(&[&headers, &fragment.to_bytes(), data]);
    }
    Ok(())
}

/// The packet as one segment, if it is intact and only carries data of a TCP stream.
fn divisible_segment(packet: &Packet<'_>) -> Option<Segments> {
    let tcp = TcpHeaderSlice::from_slice(packet.is_tcp().then(|| packet.payload())?).ok()?;
    let is_signed = options(tcp.options()).any(|it| TCP_SIGNATURES.contains(&it.0));
    let is_plain = !(tcp.syn() || tcp.rst() || tcp.urg() || is_signed);
    let (tcp_at, data_at) = (packet.header_len(), packet.header_len() + tcp.slice().len());
    let whole = Segments { tcp_at, data_at, data_len: packet.bytes.len() - data_at };
    (is_plain && packet.transport_checksum(&[], packet.payload()) == 0).then_some(whole)
}

/// Makes shorter segments, as an adapter's segmentation offload does.
pub fn segment(packet: &Packet<'_>, segments: Segments, mut emit: impl FnMut(&[&[u8]])) {
    let (Segments { tcp_at, data_at, data_len }, pseudo_header) =
        (segments, packet.pseudo_header());
    let (original, data) = packet.bytes.split_at(data_at);
    let (mut headers, tcp) = (original.to_vec(), &original[tcp_at..]);
    let (sequence, flags) =
        (u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]), tcp[tcp_flags::AT]);
    for (index, (at, data, is_last)) in pieces(data, data_len).enumerate() {
        let (header, tcp) = headers.split_at_mut(tcp_at);
        if packet.source.is_ipv4() {
            ip::set_word(header, 4, ip::word(original, 4).wrapping_add(index as u16));
        }
        ip::set_length(&mut header[..packet.header_len()], data_at + data.len());
        tcp[4..8].copy_from_slice(&sequence.wrapping_add(at as u32).to_be_bytes());
        let only_first = if at == 0 { 0 } else { tcp_flags::CWR };
        let only_last = if is_last { 0 } else { tcp_flags::FIN | tcp_flags::PSH };
        tcp[tcp_flags::AT] = flags & !(only_first | only_last);
        ip::set_word(tcp, ip::TCP_CHECKSUM_AT, 0);
        ip::set_word(tcp, ip::TCP_CHECKSUM_AT, ip::transport_checksum(pseudo_header, tcp, data));
        emit(&[&headers, data]);
    }
}
