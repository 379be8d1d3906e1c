//! The protocol's messages and headers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use softverbs_engine::verbs::Remote;
use softverbs_engine::wire::{Key, Qpn};

/// Table entries are in the byte order of the table's owner, and the handshake is big-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Converts big-endian bytes to this order, or back.
    pub fn convert<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if self == Self::Little {
            bytes.reverse();
        }
        bytes
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Memory that the peer may write to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteBuffer {
    pub addr: u64,
    pub key: Key,
    pub len: u32,
}

impl RemoteBuffer {
    pub const LEN: usize = 16;

    pub fn at(&self, offset: u64) -> Remote {
        Remote { addr: self.addr.wrapping_add(offset), rkey: self.key }
    }

    pub fn encode(&self, order: ByteOrder) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&order.convert(self.addr.to_be_bytes()));
        bytes[8..12].copy_from_slice(&order.convert(self.key.0.to_be_bytes()));
        bytes[12..].copy_from_slice(&order.convert(self.len.to_be_bytes()));
        bytes
    }

    pub fn parse(bytes: &[u8], order: ByteOrder) -> Option<Self> {
        Some(Self {
            addr: u64::from_be_bytes(order.convert(field(bytes, 0)?)),
            key: Key(u32::from_be_bytes(order.convert(field(bytes, 8)?))),
            len: u32::from_be_bytes(order.convert(field(bytes, 12)?)),
        })
    }
}

/// An iomap entry: the memory behind a range of offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IomapEntry {
    pub offset: u64,
    pub span: RemoteBuffer,
}

impl IomapEntry {
    pub const LEN: usize = 8 + RemoteBuffer::LEN;

    pub fn encode(&self, order: ByteOrder) -> Vec<u8> {
        [&order.convert(self.offset.to_be_bytes())[..], &self.span.encode(order)].concat()
    }

    pub fn parse(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let span = RemoteBuffer::parse(&bytes[8..], ByteOrder::NATIVE)?;
        Some(Self { offset: u64::from_ne_bytes(field(bytes, 0)?), span })
    }
}

/// The size of an iomap table is one byte: itself up to 128, and above that a count of 256s.
pub fn table_code(size: u32) -> u8 {
    if size <= 128 { size as u8 } else { 128 | size.div_ceil(256).min(127) as u8 }
}

pub fn table_size(code: u8) -> u32 {
    if code <= 128 { code.into() } else { u32::from(code & 127) * 256 }
}

/// The private data of a connection's request and of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    pub order: ByteOrder,
    /// How many messages the peer may send at first.
    pub credits: u16,
    /// Where to advertise buffers. Its length counts entries, and the iomap table follows it.
    pub adverts: RemoteBuffer,
    /// The size of the iomap table.
    pub iomap_size: u32,
    /// The first buffer that the peer may write the stream to.
    pub buffer: RemoteBuffer,
    /// It sends [`Message::Leaving`] before it exits. rdma-core neither does that nor reads the
    /// flag.
    pub announces_leaving: bool,
}

impl PrivateData {
    const VERSION: u8 = 1;
    const BIG_ENDIAN: u8 = 1;
    const HAS_IOMAP: u8 = 2;
    const ANNOUNCES_LEAVING: u8 = 0x80;

    pub fn encode(&self) -> Vec<u8> {
        let flags = Self::HAS_IOMAP
            | if self.order == ByteOrder::Big { Self::BIG_ENDIAN } else { 0 }
            | if self.announces_leaving { Self::ANNOUNCES_LEAVING } else { 0 };
        let [high, low] = self.credits.to_be_bytes();
        let head = [Self::VERSION, flags, high, low, 0, 0, 0, table_code(self.iomap_size)];
        [&head[..], &self.adverts.encode(ByteOrder::Big), &self.buffer.encode(ByteOrder::Big)]
            .concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let [Self::VERSION, flags, high, low, .., iomap_size] = field::<8>(bytes, 0)? else {
            return None;
        };
        let span = |at: usize| RemoteBuffer::parse(bytes.get(at..)?, ByteOrder::Big);
        Some(Self {
            order: if flags & Self::BIG_ENDIAN == 0 { ByteOrder::Little } else { ByteOrder::Big },
            credits: u16::from_be_bytes([high, low]),
            adverts: span(8).filter(|adverts| adverts.len > 0)?,
            iomap_size: if flags & Self::HAS_IOMAP == 0 { 0 } else { table_size(iomap_size) },
            buffer: span(24)?,
            announces_leaving: flags & Self::ANNOUNCES_LEAVING != 0,
        })
    }
}

/// The 32 bits that follow a Write on a stream: three for the kind, and the rest for a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// This many more bytes are in the receive buffer.
    Data(u32),
    /// How many messages may have been sent in all, modulo 2¹⁶. There may be a new advert too.
    Credits(u16),
    /// This entry of the iomap table has changed.
    Mapped(u32),
    /// The sender neither sends nor receives any more.
    Disconnect,
    /// The sender sends no more.
    Shutdown,
    /// The sender's process is about to go, and its stream is whole unless more follows. rdma-core
    /// ignores it.
    Leaving,
    /// A keepalive, or something reserved.
    Other,
}

impl Message {
    pub const LEN: usize = 4;
    const NUMBER_BITS: u32 = 29;
    /// Far from the numbers that rdma-core may use next.
    const LEAVING: u32 = 0x7376;

    pub fn encode(self) -> u32 {
        let (kind, number) = match self {
            Self::Data(len) => (0, len),
            Self::Credits(limit) => (4, limit.into()),
            Self::Mapped(index) => (6, index),
            Self::Disconnect => (7, 0),
            Self::Other => (7, 1),
            Self::Shutdown => (7, 2),
            Self::Leaving => (7, Self::LEAVING),
        };
        kind << Self::NUMBER_BITS | number
    }

    pub fn parse(word: u32) -> Self {
        match (word >> Self::NUMBER_BITS, word % (1 << Self::NUMBER_BITS)) {
            (0, len) => Self::Data(len),
            (4, limit) => Self::Credits(limit as u16),
            (6, index) => Self::Mapped(index),
            (7, 0) => Self::Disconnect,
            (7, 2) => Self::Shutdown,
            (7, Self::LEAVING) => Self::Leaving,
            _ => Self::Other,
        }
    }
}

/// The header of a datagram that goes by UDP, which tells the receiver the sender's QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpHeader {
    /// `None` for a sender that has no QP for this peer.
    pub qpn: Option<Qpn>,
    /// A reply carries no data, and gets no reply.
    pub is_reply: bool,
}

impl UdpHeader {
    const TAG: u8 = 0x55;
    const DATA: u8 = 0;
    const CONTROL: u8 = 7;

    pub fn encode(self, source: IpAddr) -> Vec<u8> {
        let (version, len, address) = match source {
            IpAddr::V4(ip) => (4, 16, ip.octets().to_vec()),
            IpAddr::V6(ip) => (6, 28, ip.octets().to_vec()),
        };
        let head = [version, if self.is_reply { Self::CONTROL } else { Self::DATA }, len, 0];
        let qpn = self.qpn.map_or(0, Qpn::get).to_be_bytes();
        [&[Self::TAG; 4][..], &head, &qpn, &address].concat()
    }

    /// Also returns the data.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let [version, kind, len, _] = field(bytes, 4)?;
        if field(bytes, 0)? != [Self::TAG; 4] || !matches!((version, len), (4, 16) | (6, 28)) {
            return None;
        }
        let qpn = Some(Qpn::new(u32::from_be_bytes(field(bytes, 8)?))).filter(|qpn| qpn.get() != 0);
        Some((Self { qpn, is_reply: kind != Self::DATA }, bytes.get(len.into()..)?))
    }
}

/// The header of a datagram that goes from QP to QP: the sender's UDP address.
pub fn encode_sender(sender: SocketAddr) -> Vec<u8> {
    let [high, low] = sender.port().to_be_bytes();
    match sender.ip() {
        IpAddr::V4(ip) => [[4, 8, high, low], ip.octets()].concat(),
        IpAddr::V6(ip) => [&[6, 24, high, low, 0, 0, 0, 0][..], &ip.octets()].concat(),
    }
}

/// Also returns the data.
pub fn parse_sender(bytes: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let [version, len, high, low] = field(bytes, 0)?;
    let ip: IpAddr = match (version, len) {
        (4, 8) => Ipv4Addr::from(field::<4>(bytes, 4)?).into(),
        (6, 24) => Ipv6Addr::from(field::<16>(bytes, 8)?).into(),
        _ => return None,
    };
    Some(((ip, u16::from_be_bytes([high, low])).into(), bytes.get(len.into()..)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_has_the_protocols_layout_and_is_refused_when_cut_short() {
        let adverts = RemoteBuffer { addr: 0x0102_0304_0506_0708, key: Key(0x090a_0b0c), len: 2 };
        let buffer = RemoteBuffer { addr: 0x1000, key: Key(7), len: 0x1_0000 };
        let hello = PrivateData {
            order: ByteOrder::Little,
            credits: 384,
            adverts,
            iomap_size: 512,
            buffer,
            announces_leaving: false,
        };
        let bytes = hello.encode();
        assert_eq!(bytes[..8], [1, 2, 1, 128, 0, 0, 0, 130]);
        assert_eq!(bytes[8..24], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0, 0, 0, 2]);
        assert_eq!(PrivateData::parse(&bytes), Some(hello));
        let ours = PrivateData { announces_leaving: true, ..hello };
        assert_eq!(PrivateData::parse(&ours.encode()), Some(ours));
        assert!((0..bytes.len()).all(|len| PrivateData::parse(&bytes[..len]).is_none()));
        assert_eq!(PrivateData::parse(&[0; 56]), None);
    }

    #[test]
    fn the_kind_of_a_message_is_in_its_top_bits() {
        for (message, word) in [
            (Message::Data(0x1fff_ffff), 0x1fff_ffff),
            (Message::Credits(384), 0x8000_0180),
            (Message::Mapped(3), 0xc000_0003),
            (Message::Disconnect, 0xe000_0000),
            (Message::Shutdown, 0xe000_0002),
        ] {
            assert_eq!((message.encode(), Message::parse(word)), (word, message));
        }
        // librdmacm lets the count of credits carry past 16 bits.
        assert_eq!(Message::parse(0x8001_0005), Message::Credits(5));
    }

    #[test]
    fn a_table_is_never_smaller_than_asked_within_the_limit() {
        let sizes = [0, 128, 129, 256, 257, u32::MAX].map(|size| table_size(table_code(size)));
        assert_eq!(sizes, [0, 128, 256, 256, 512, 127 * 256]);
    }

    #[test]
    fn datagram_headers_round_trip_and_are_refused_when_cut_short() {
        for sender in ["192.0.2.1:7", "[2001:db8::1]:7"] {
            let sender: SocketAddr = sender.parse().unwrap();
            let introduction = UdpHeader { qpn: Some(Qpn::new(0x12_3456)), is_reply: true };
            let (by_qp, by_udp) = (encode_sender(sender), introduction.encode(sender.ip()));
            assert_eq!(parse_sender(&by_qp), Some((sender, &[][..])));
            assert_eq!(UdpHeader::parse(&by_udp), Some((introduction, &[][..])));
            assert!((0..by_qp.len()).all(|len| parse_sender(&by_qp[..len]).is_none()));
            assert!((0..by_udp.len()).all(|len| UdpHeader::parse(&by_udp[..len]).is_none()));
        }
    }
}
