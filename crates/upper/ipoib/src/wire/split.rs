//! Cutting a packet that is too long for its path into packets that any IP stack can join.

use etherparse::{
    IpFragOffset, IpNumber, Ipv4HeaderSlice, Ipv6FragmentHeader, Ipv6Header, TcpHeaderSlice,
};

use super::ip::{self, IpHeader, Malformed, Packet};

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
    // A lost fragment holds the receiver's memory for up to a minute, and a stream loses many.
    if let Some(tcp) = divisible_tcp_header(packet) {
        segment(packet, &tcp, mtu, emit)
    } else if let IpHeader::V4(header) = &packet.header {
        fragment_ipv4(header, packet.payload(), mtu, id as u16, emit)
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
    for (at, data, is_last) in pieces(payload, header.header_len(), mtu)? {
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
    for (at, data, is_last) in pieces(data, headers_len, mtu)? {
        fragment.more_fragments = has_more || !is_last;
        fragment.fragment_offset = IpFragOffset::try_new(((start + at) / 8) as u16)?;
        let payload_length = (headers_len - Ipv6Header::LEN + data.len()) as u16;
        headers[4..6].copy_from_slice(&payload_length.to_be_bytes());
        emit(&[&headers, &fragment.to_bytes(), data]);
    }
    Ok(())
}

/// The TCP header, if the segment is intact and only carries data of the stream.
fn divisible_tcp_header<'a>(packet: &Packet<'a>) -> Option<TcpHeaderSlice<'a>> {
    let tcp = TcpHeaderSlice::from_slice(packet.is_tcp().then(|| packet.payload())?).ok()?;
    let is_signed = options(tcp.options()).any(|it| TCP_SIGNATURES.contains(&it.0));
    let is_plain = !(tcp.syn() || tcp.rst() || tcp.urg() || is_signed);
    (is_plain && packet.transport_checksum(&[], packet.payload()) == 0).then_some(tcp)
}

/// Makes shorter segments, as an adapter's segmentation offload does.
fn segment(
    packet: &Packet<'_>,
    original: &TcpHeaderSlice<'_>,
    mtu: usize,
    mut emit: impl FnMut(&[&[u8]]),
) -> Result<(), Malformed> {
    let (headers, data) = packet.bytes.split_at(packet.header_len() + original.slice().len());
    let mut tcp = original.to_header();
    for (index, (at, data, is_last)) in (0..).zip(pieces(data, headers.len(), mtu)?) {
        tcp.sequence_number = original.sequence_number().wrapping_add(at as u32);
        tcp.cwr = original.cwr() && at == 0;
        (tcp.fin, tcp.psh) = (original.fin() && is_last, original.psh() && is_last);
        tcp.checksum = 0;
        tcp.checksum = packet.transport_checksum(&tcp.to_bytes(), data);
        let len = tcp.header_len() + data.len();
        match &packet.header {
            IpHeader::V4(header) => {
                let mut header = header.to_header();
                header.identification = header.identification.wrapping_add(index);
                emit(&[ip::finish_ipv4(&mut header, len).as_ref(), &tcp.to_bytes(), data]);
            }
            IpHeader::V6(header) => {
                let header = Ipv6Header { payload_length: len as u16, ..header.to_header() };
                emit(&[&header.to_bytes(), &tcp.to_bytes(), data]);
            }
        }
    }
    Ok(())
}
