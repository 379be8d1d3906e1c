//! SDP's messages. Every parser takes arbitrary bytes.

use std::net::{IpAddr, SocketAddr};

use softverbs::RemoteRegion;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The length of the base header (BSDH), which begins every message.
pub const HEADER_LEN: usize = size_of::<RawHeader>();
/// The length of a SrcAvail without its payload.
pub const SRC_AVAIL_LEN: usize = HEADER_LEN + size_of::<RawSrcAvail>();
/// The length of a Hello without its addresses, which is all that fits beside rdma_cm's own.
pub const SHORT_HELLO_LEN: usize = HEADER_LEN + size_of::<RawHello>();
/// The least that a side may offer: payload needs three credits, and a SrcAvail must fit.
pub const MIN_TERMS: Terms = Terms { buffers: 3, buffer_size: SRC_AVAIL_LEN as u32 + 1 };

const VERSION: u8 = 0x22;
const HELLO_LEN: usize = 92;
const HELLO_ACK_LEN: usize = 196;
/// SDP's port space in the connection manager.
const SERVICE_PREFIX: u64 = 0x0001_0000;

/// The connection manager's service id for a port.
pub const fn service_id(port: u16) -> u64 {
    SERVICE_PREFIX | port as u64
}

/// Message identifiers (MID).
mod mid {
    pub const HELLO: u8 = 0x00;
    pub const HELLO_ACK: u8 = 0x01;
    pub const DIS_CONN: u8 = 0x02;
    pub const ABORT_CONN: u8 = 0x03;
    pub const SEND_SM: u8 = 0x04;
    pub const RDMA_RD_COMPL: u8 = 0x06;
    pub const SRC_AVAIL_CANCEL: u8 = 0x08;
    pub const CH_RCV_BUF: u8 = 0x0b;
    pub const CH_RCV_BUF_ACK: u8 = 0x0c;
    /// These two are not the annex's.
    pub const REDIRECT: u8 = 0x70;
    pub const REDIRECT_ACK: u8 = 0x71;
    pub const SRC_AVAIL: u8 = 0xfe;
    pub const DATA: u8 = 0xff;
}

/// The flags of a Data.
mod flag {
    pub const OOB_PRESENT: u8 = 0x01;
    /// The annex reserves this bit, so other implementations see a plain credit update.
    pub const MAKE_ROOM: u8 = 0x80;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawHeader {
    mid: u8,
    flags: u8,
    bufs: U16,
    len: U32,
    mseq: U32,
    mseq_ack: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawHello {
    version: u8,
    ip_version: u8,
    reserved: u8,
    max_adverts: u8,
    /// In a Hello, what it would like of its peer. In a HelloAck, what it has.
    first_size: U32,
    local_size: U32,
    port: U16,
    padding: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawSrcAvail {
    len: U32,
    rkey: U32,
    address: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawRedirect {
    token: U64,
    port: U16,
}

/// Where a stream goes on: at the sender's address, by a new connection whose Hello has the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redirect {
    /// The port that listens for it.
    pub port: u16,
    /// A random number that names the stream.
    pub token: u64,
}

impl Redirect {
    /// A Hello has no use for the two sequence numbers of its header.
    const TOKEN: std::ops::Range<usize> = 8..HEADER_LEN;

    /// Puts the token in a Hello.
    ///
    /// # Panics
    ///
    /// If that is shorter than its header.
    pub fn mark(self, hello: &mut [u8]) {
        hello[Self::TOKEN].copy_from_slice(&self.token.to_be_bytes());
    }

    /// The token of a Hello.
    pub fn token_of(hello: &[u8]) -> Option<u64> {
        Some(u64::from_be_bytes(hello.get(Self::TOKEN)?.try_into().ok()?))
    }
}

/// How a peer has broken the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer broke the protocol: {0}")]
pub struct Violation(pub &'static str);

const CUT_SHORT: Violation = Violation("a message is cut short");

/// The flow control that every message carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    /// How many receives the sender has posted.
    pub bufs: u16,
    /// This message's number. The first after the handshake is 1.
    pub mseq: u32,
    /// The number of the last message that the sender has received.
    pub mseq_ack: u32,
}

/// A message of an established connection, less its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Bytes of the stream or, with none, a credit update.
    Data,
    /// A Data whose last byte is urgent.
    Urgent,
    /// A Data that asks the receiver to take the rest of the stream now, read or not, because the
    /// sender's process may not stay. Only softverbs heeds it.
    MakeRoom,
    /// The end of the sender's stream.
    DisConn,
    /// A reset.
    AbortConn,
    /// The sink wants the rest of the advertised buffer by Data.
    SendSm,
    /// The sink has read this many more bytes.
    RdmaRdCompl(u32),
    /// The source wants its buffer back.
    SrcAvailCancel,
    /// Asks for receive buffers of another size.
    ChRcvBuf(u32),
    /// Says what size they have.
    ChRcvBufAck(u32),
    /// A buffer for the sink to read, which begins with the payload.
    SrcAvail(RemoteRegion),
    /// The sender's last word on this connection: another process will go on with the stream.
    /// Only softverbs has this and its answer.
    Redirect(Redirect),
    /// The last word of the side that will follow a Redirect.
    RedirectAck,
}

impl Message {
    /// Returns the flow control, the message and its payload.
    ///
    /// # Errors
    ///
    /// If it is malformed, or belongs to the pipelined mode, which we never agree to.
    pub fn parse(bytes: &[u8]) -> Result<(Flow, Self, &[u8]), Violation> {
        let (header, rest) = RawHeader::ref_from_prefix(bytes).or(Err(CUT_SHORT))?;
        if header.len.get() as usize != bytes.len() {
            return Err(Violation("a message is not as long as its header says"));
        }
        let number = || U32::read_from_prefix(rest).map(|(it, _)| it.get()).or(Err(CUT_SHORT));
        let (message, payload): (_, &[u8]) = match header.mid {
            mid::DATA if rest.is_empty() && header.flags & flag::MAKE_ROOM != 0 => {
                (Self::MakeRoom, &[])
            }
            mid::DATA if !rest.is_empty() && header.flags & flag::OOB_PRESENT != 0 => {
                (Self::Urgent, rest)
            }
            mid::DATA => (Self::Data, rest),
            mid::REDIRECT => {
                let (raw, _) = RawRedirect::ref_from_prefix(rest).or(Err(CUT_SHORT))?;
                (Self::Redirect(Redirect { port: raw.port.get(), token: raw.token.get() }), &[])
            }
            mid::REDIRECT_ACK => (Self::RedirectAck, &[]),
            mid::DIS_CONN if rest.is_empty() => (Self::DisConn, &[]),
            mid::DIS_CONN => return Err(Violation("a DisConn has a payload")),
            mid::ABORT_CONN => (Self::AbortConn, &[]),
            mid::SEND_SM => (Self::SendSm, &[]),
            mid::RDMA_RD_COMPL => (Self::RdmaRdCompl(number()?), &[]),
            mid::SRC_AVAIL_CANCEL => (Self::SrcAvailCancel, &[]),
            mid::CH_RCV_BUF => (Self::ChRcvBuf(number()?), &[]),
            mid::CH_RCV_BUF_ACK => (Self::ChRcvBufAck(number()?), &[]),
            mid::SRC_AVAIL => {
                let (raw, payload) = RawSrcAvail::ref_from_prefix(rest).or(Err(CUT_SHORT))?;
                let (address, len) = (raw.address.get(), u64::from(raw.len.get()));
                if len <= payload.len() as u64 || address.checked_add(len).is_none() {
                    return Err(Violation("a SrcAvail offers nothing to read"));
                }
                (Self::SrcAvail(RemoteRegion::new(address, len, raw.rkey.get())), payload)
            }
            _ => return Err(Violation("a message is of an unexpected type")),
        };
        let (bufs, mseq, mseq_ack) = (header.bufs.get(), header.mseq.get(), header.mseq_ack.get());
        Ok((Flow { bufs, mseq, mseq_ack }, message, payload))
    }

    /// Writes the headers of a message that has `payload` bytes after them, and returns their length.
    ///
    /// # Panics
    ///
    /// If they do not fit. [`SRC_AVAIL_LEN`] bytes always do.
    pub fn encode(self, flow: Flow, payload: usize, into: &mut [u8]) -> usize {
        let flags = match self {
            Self::Urgent => flag::OOB_PRESENT,
            Self::MakeRoom => flag::MAKE_ROOM,
            _ => 0,
        };
        let mut extend = |mid, extension: &[u8]| {
            let len = HEADER_LEN + extension.len();
            let header = RawHeader { flags, ..header(mid, flow, len + payload) };
            into[..HEADER_LEN].copy_from_slice(header.as_bytes());
            into[HEADER_LEN..len].copy_from_slice(extension);
            len
        };
        match self {
            Self::Data | Self::Urgent | Self::MakeRoom => extend(mid::DATA, &[]),
            Self::Redirect(Redirect { port, token }) => {
                let raw = RawRedirect { token: token.into(), port: port.into() };
                extend(mid::REDIRECT, raw.as_bytes())
            }
            Self::RedirectAck => extend(mid::REDIRECT_ACK, &[]),
            Self::DisConn => extend(mid::DIS_CONN, &[]),
            Self::AbortConn => extend(mid::ABORT_CONN, &[]),
            Self::SendSm => extend(mid::SEND_SM, &[]),
            Self::RdmaRdCompl(len) => extend(mid::RDMA_RD_COMPL, &len.to_be_bytes()),
            Self::SrcAvailCancel => extend(mid::SRC_AVAIL_CANCEL, &[]),
            Self::ChRcvBuf(size) => extend(mid::CH_RCV_BUF, &size.to_be_bytes()),
            Self::ChRcvBufAck(size) => extend(mid::CH_RCV_BUF_ACK, &size.to_be_bytes()),
            Self::SrcAvail(region) => {
                let (len, rkey) = ((region.len() as u32).into(), region.key().into());
                let raw = RawSrcAvail { len, rkey, address: region.address().into() };
                extend(mid::SRC_AVAIL, raw.as_bytes())
            }
        }
    }
}

fn header(mid: u8, Flow { bufs, mseq, mseq_ack }: Flow, len: usize) -> RawHeader {
    let (bufs, mseq, mseq_ack) = (bufs.into(), mseq.into(), mseq_ack.into());
    RawHeader { mid, flags: 0, bufs, len: (len as u32).into(), mseq, mseq_ack }
}

/// What a side says of its receive buffers, in a Hello or a HelloAck.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// How many it has posted.
    pub buffers: u16,
    /// The size of each, headers included.
    pub buffer_size: u32,
}

impl Terms {
    /// The private data of a connection request.
    pub fn hello(self, source: SocketAddr, destination: IpAddr) -> Vec<u8> {
        let hello = RawHello {
            ip_version: if source.is_ipv4() { 4 << 4 } else { 6 << 4 },
            local_size: self.buffer_size.into(),
            port: source.port().into(),
            ..self.common()
        };
        let addresses = [source.ip(), destination].map(|ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        });
        let body = [hello.as_bytes(), addresses.as_flattened()].concat();
        self.private_data(mid::HELLO, &body, HELLO_LEN)
    }

    /// The private data of the reply.
    pub fn hello_ack(self) -> Vec<u8> {
        self.private_data(mid::HELLO_ACK, self.common().as_bytes(), HELLO_ACK_LEN)
    }

    fn common(self) -> RawHello {
        let (first_size, zeros) = (self.buffer_size.into(), zerocopy::FromZeros::new_zeroed());
        RawHello { version: VERSION, max_adverts: 1, first_size, ..zeros }
    }

    fn private_data(self, mid: u8, body: &[u8], len: usize) -> Vec<u8> {
        let header = header(mid, Flow { bufs: self.buffers, ..Flow::default() }, len);
        let mut bytes = [header.as_bytes(), body].concat();
        bytes.resize(len, 0);
        bytes
    }

    /// Returns the terms of a Hello, and the port that it comes from. Its addresses are left alone:
    /// the connection manager's are those that the data will take.
    ///
    /// # Errors
    ///
    /// If it is malformed, of another major version, or offers too little to talk with.
    pub fn parse_hello(bytes: &[u8]) -> Result<(Self, u16), Violation> {
        let (buffers, hello) = parse_private_data(bytes, mid::HELLO)?;
        Ok((Self { buffers, buffer_size: hello.local_size.get() }.checked()?, hello.port.get()))
    }

    /// Returns the terms of a HelloAck.
    ///
    /// # Errors
    ///
    /// Those of [`Self::parse_hello`].
    pub fn parse_hello_ack(bytes: &[u8]) -> Result<Self, Violation> {
        let (buffers, ack) = parse_private_data(bytes, mid::HELLO_ACK)?;
        Self { buffers, buffer_size: ack.first_size.get() }.checked()
    }

    fn checked(self) -> Result<Self, Violation> {
        let suffices =
            self.buffers >= MIN_TERMS.buffers && self.buffer_size >= MIN_TERMS.buffer_size;
        suffices.then_some(self).ok_or(Violation("its receive buffers are too few or too small"))
    }
}

fn parse_private_data(bytes: &[u8], mid: u8) -> Result<(u16, &RawHello), Violation> {
    let (header, rest) = RawHeader::ref_from_prefix(bytes).or(Err(CUT_SHORT))?;
    let (hello, _) = RawHello::ref_from_prefix(rest).or(Err(CUT_SHORT))?;
    match hello {
        _ if header.mid != mid => Err(Violation("it did not greet as SDP does")),
        // The minor version is in the high half.
        RawHello { version, .. } if version & 0xf != VERSION & 0xf => {
            Err(Violation("it has another major version"))
        }
        RawHello { max_adverts: 0, .. } => Err(Violation("it allows no advertisement")),
        _ => Ok((header.bufs.get(), hello)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: Terms = Terms { buffers: 64, buffer_size: 0x8010 };

    #[test]
    fn a_hello_has_its_fields_where_the_annex_puts_them() {
        let hello = TERMS.hello(([192, 0, 2, 1], 0x1234).into(), [192, 0, 2, 2].into());
        assert_eq!(hello[..8], [0, 0, 0, 64, 0, 0, 0, 92]);
        assert_eq!(
            hello[16..30],
            [0x22, 0x40, 0, 1, 0, 0, 0x80, 0x10, 0, 0, 0x80, 0x10, 0x12, 0x34]
        );
        assert_eq!([&hello[44..48], &hello[60..64]], [[192, 0, 2, 1], [192, 0, 2, 2]]);
        assert_eq!(Terms::parse_hello(&hello[..SHORT_HELLO_LEN]), Ok((TERMS, 0x1234)));
        assert_eq!(Terms::parse_hello_ack(&TERMS.hello_ack()), Ok(TERMS));
        assert!(Terms::parse_hello_ack(&hello).is_err());
    }

    #[test]
    fn arbitrary_bytes_are_refused_or_survive_a_round_trip() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(27), 0);
        for _ in 0..100_000 {
            let mut bytes = vec![0; random.usize(..48)];
            random.fill(&mut bytes);
            if let Some(len) = Some(bytes.len() as u32).filter(|&len| len >= 8 && random.bool()) {
                bytes[4..8].copy_from_slice(&len.to_be_bytes());
            }
            let _ = (Terms::parse_hello(&bytes), Terms::parse_hello_ack(&bytes));
            let Ok((flow, message, payload)) = Message::parse(&bytes) else { continue };
            let mut headers = [0; SRC_AVAIL_LEN];
            let len = message.encode(flow, payload.len(), &mut headers);
            let again = [&headers[..len], payload].concat();
            assert_eq!(Message::parse(&again), Ok((flow, message, payload)));
            accepted += 1;
        }
        assert!(accepted > 500, "{accepted}");
    }
}
