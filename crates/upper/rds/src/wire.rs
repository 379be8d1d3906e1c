//! What RDS puts on the wire, as Linux lays it out.

#![forbid(unsafe_code)]
#![allow(missing_docs)]

use std::net::IpAddr;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Cookie, MAX_MESSAGE};

pub const HEADER_LEN: usize = 48;
/// The most payload in one Send.
pub const FRAGMENT_LEN: usize = 4096;
/// A congestion map has a bit for each port, the lowest first.
pub const MAP_LEN: usize = 8192;
/// For TCP, and for rdma_cm on IPv6.
pub const PORT: u16 = 16385;
/// For rdma_cm on IPv4.
pub const LEGACY_PORT: u16 = 18634;
/// A ping from this port is a probe. Over TCP, it and its answer have an [`Extension::Probe`].
pub const PROBE_PORT: u16 = 1;

pub const CONGESTION_MAP: u8 = 1;
pub const ACK_REQUIRED: u8 = 2;
pub const RETRANSMITTED: u8 = 4;

const EXTENSION_VERSION: u8 = 1;
const EXTENSION_USED_KEY: u8 = 2;
const EXTENSION_COOKIE: u8 = 3;
const EXTENSION_PATHS: u8 = 5;
const EXTENSION_GENERATION: u8 = 6;

/// Why a peer loses its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a fragment is shorter than a header")]
    NoHeader,
    #[error("a header fails its checksum")]
    Checksum,
    #[error("a message is longer than 1 MiB")]
    TooLong,
    #[error("a fragment belongs to another message")]
    Mismatch,
    #[error("a fragment is shorter than its header says")]
    ShortFragment,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHeader {
    sequence: U64,
    ack: U64,
    len: U32,
    source: U16,
    destination: U16,
    flags: u8,
    credit: u8,
    padding: [u8; 4],
    checksum: U16,
    extensions: [u8; 16],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub sequence: u64,
    /// The last sequence number that its sender has received.
    pub ack: u64,
    /// Of the whole message.
    pub len: u32,
    pub source: u16,
    pub destination: u16,
    pub flags: u8,
    pub extension: Extension,
}

/// Linux puts at most one of these in a header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extension {
    #[default]
    None,
    /// The key of the Read or Write that this message follows.
    UsedKey(u32),
    Cookie(Cookie),
    /// On a probe or its answer: how many TCP connections its sender takes, and a number that
    /// changes when that restarts. Either is 0 if it is not given.
    Probe {
        paths: u16,
        generation: u32,
    },
}

impl Extension {
    /// We give no generation number, because our sequence numbers never begin again.
    pub const OUR_PROBE: Self = Self::Probe { paths: 1, generation: 0 };

    /// An extension's length follows from its type, so an unknown one ends the list.
    fn parse(mut bytes: &[u8]) -> Self {
        let (mut paths, mut generation) = (0, 0);
        while let Some((&kind, rest)) = bytes.split_first() {
            let len = match kind {
                EXTENSION_PATHS => 2,
                EXTENSION_VERSION | EXTENSION_USED_KEY | EXTENSION_GENERATION => 4,
                EXTENSION_COOKIE => 8,
                _ => break,
            };
            let Some((field, rest)) = rest.split_at_checked(len) else { break };
            let value = field.iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
            match kind {
                EXTENSION_USED_KEY => return Self::UsedKey(value as u32),
                EXTENSION_COOKIE => return Self::Cookie(Cookie(value.rotate_left(32))),
                EXTENSION_PATHS => paths = value as u16,
                EXTENSION_GENERATION => generation = value as u32,
                _ => {}
            }
            bytes = rest;
        }
        if (paths, generation) == (0, 0) { Self::None } else { Self::Probe { paths, generation } }
    }

    fn to_bytes(self) -> [u8; 16] {
        let (mut bytes, mut end) = ([0; 16], 0);
        let mut add = |kind, field: &[u8]| {
            bytes[end] = kind;
            bytes[end + 1..][..field.len()].copy_from_slice(field);
            end += 1 + field.len();
        };
        match self {
            Self::None => {}
            Self::UsedKey(key) => add(EXTENSION_USED_KEY, &key.to_be_bytes()),
            Self::Cookie(it) => add(EXTENSION_COOKIE, &it.0.rotate_left(32).to_be_bytes()),
            Self::Probe { paths, generation } => {
                add(EXTENSION_PATHS, &paths.to_be_bytes());
                if generation != 0 {
                    add(EXTENSION_GENERATION, &generation.to_be_bytes());
                }
            }
        }
        bytes
    }
}

/// RFC 1071.
fn checksum(bytes: &[u8]) -> u16 {
    let sum: u32 = bytes.as_chunks().0.iter().map(|&it| u32::from(u16::from_be_bytes(it))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}

impl Header {
    /// Returns what follows it too. A checksum of 0 means that there is none.
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (raw, rest) = RawHeader::read_from_prefix(bytes).or(Err(Malformed::NoHeader))?;
        if raw.checksum != 0 && checksum(raw.as_bytes()) != 0 {
            return Err(Malformed::Checksum);
        }
        if raw.len.get() as usize > MAX_MESSAGE {
            return Err(Malformed::TooLong);
        }
        let header = Self {
            sequence: raw.sequence.get(),
            ack: raw.ack.get(),
            len: raw.len.get(),
            source: raw.source.get(),
            destination: raw.destination.get(),
            flags: raw.flags,
            extension: Extension::parse(&raw.extensions),
        };
        Ok((header, rest))
    }

    pub fn to_bytes(&self) -> [u8; HEADER_LEN] {
        let mut raw = RawHeader {
            sequence: self.sequence.into(),
            ack: self.ack.into(),
            len: self.len.into(),
            source: self.source.into(),
            destination: self.destination.into(),
            flags: self.flags,
            credit: 0,
            padding: [0; 4],
            checksum: U16::ZERO,
            extensions: self.extension.to_bytes(),
        };
        raw.checksum = checksum(raw.as_bytes()).into();
        zerocopy::transmute!(raw)
    }

    /// The generation number of a probe or of its answer, which is 0 if it has none.
    pub fn generation(&self) -> Option<u32> {
        let is_probe = matches!((self.source, self.destination), (PROBE_PORT, 0) | (0, PROBE_PORT));
        is_probe.then_some(match self.extension {
            Extension::Probe { generation, .. } => generation,
            _ => 0,
        })
    }

    fn identity(&self) -> (u64, u32, u16, u16) {
        (self.sequence, self.len, self.source, self.destination)
    }
}

/// A whole message or congestion map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub header: Header,
    pub data: Vec<u8>,
}

impl Frame {
    fn missing(&self) -> usize {
        self.header.len as usize - self.data.len()
    }
}

/// Joins the Sends of an RDMA connection.
#[derive(Default)]
pub struct Fragments(Option<Frame>);

impl Fragments {
    /// Returns what the Send acknowledges, and the frame that it ends.
    pub fn push(&mut self, send: &[u8]) -> Result<(u64, Option<Frame>), Malformed> {
        let (header, data) = Header::parse(send)?;
        // A bare ACK may come between two fragments.
        if (header.source, header.destination, data.len()) == (0, 0, 0) {
            return Ok((header.ack, None));
        }
        let begin = || Frame { header, data: Vec::with_capacity(header.len as usize) };
        let frame = self.0.get_or_insert_with(begin);
        if frame.header.identity() != header.identity() {
            return Err(Malformed::Mismatch);
        }
        let due = frame.missing().min(FRAGMENT_LEN);
        frame.data.extend_from_slice(data.get(..due).ok_or(Malformed::ShortFragment)?);
        Ok((header.ack, self.0.take_if(|frame| frame.missing() == 0)))
    }
}

/// The headers in `len` bytes of a TCP connection, each with where its frame ends. The last frame
/// may end beyond them. `read` gives the bytes at an offset.
pub fn headers(
    len: usize,
    read: impl Fn(usize) -> [u8; HEADER_LEN],
) -> impl Iterator<Item = Result<(Header, usize), Malformed>> {
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let start = next.take().filter(|start| start + HEADER_LEN <= len)?;
        let parsed = Header::parse(&read(start)).map(|(header, _)| header);
        Some(parsed.map(|header| (header, *next.insert(start + HEADER_LEN + header.len as usize))))
    })
}

fn headers_of(stream: &[u8]) -> impl Iterator<Item = Result<(Header, usize), Malformed>> {
    headers(stream.len(), |start| std::array::from_fn(|index| stream[start + index]))
}

/// A major and a minor number.
pub type Version = (u8, u8);

/// The private data of a connection request, and of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    pub version: Version,
    /// The minor versions of major version 4 that its sender has.
    pub minors: u16,
    pub service_type: u8,
    pub ack: u64,
}

/// What follows the two addresses.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawPrivateData {
    major: u8,
    minor: u8,
    minors: U16,
    service_type: u8,
    reserved: [u8; 3],
    ack: U64,
    /// 0 turns flow control off, and leaves it to RNR retries.
    credits: U32,
}

impl PrivateData {
    const MINORS: u16 = 0b11;
    /// Linux tries again only after a rejection that says this.
    pub const REFUSAL: [u8; 4] = 1_i32.to_ne_bytes();

    /// Every Linux takes 3.1, but types of service came with 4.1.
    pub fn new(service_type: u8, ack: u64) -> Self {
        let version = if service_type == 0 { (3, 1) } else { (4, 1) };
        Self { version, minors: Self::MINORS, service_type, ack }
    }

    pub fn parse(bytes: &[u8], is_ipv6: bool) -> Option<Self> {
        let (raw, _) =
            RawPrivateData::read_from_prefix(bytes.get(if is_ipv6 { 32 } else { 8 }..)?).ok()?;
        Some(Self {
            version: (raw.major, raw.minor),
            minors: raw.minors.get(),
            service_type: raw.service_type,
            ack: raw.ack.get(),
        })
    }

    /// The version to answer it with, if there is one.
    pub fn common_version(&self) -> Option<Version> {
        match self.version {
            (3, 1) => Some((3, 1)),
            (4, _) => Some((4, (self.minors & Self::MINORS).checked_ilog2()? as u8)),
            _ => None,
        }
    }

    pub fn to_bytes(self, source: IpAddr, destination: IpAddr) -> Vec<u8> {
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let raw = RawPrivateData {
            major: self.version.0,
            minor: self.version.1,
            minors: self.minors.into(),
            service_type: self.service_type,
            reserved: [0; 3],
            ack: self.ack.into(),
            credits: U32::ZERO,
        };
        [&octets(source), &octets(destination), raw.as_bytes()].concat()
    }
}

/// Runs every parser on `bytes`, for a fuzzer.
pub fn fuzz(bytes: &[u8]) {
    if let Ok((header, _)) = Header::parse(bytes) {
        assert_eq!(Header::parse(&header.to_bytes()), Ok((header, &[][..])));
    }
    for is_ipv6 in [false, true] {
        PrivateData::parse(bytes, is_ipv6).and_then(|private| private.common_version());
    }
    let piece = bytes.last().map_or(1, |&byte| usize::from(byte) + 1);
    let mut fragments = Fragments::default();
    let pushed = bytes.chunks(piece).map_while(|send| fragments.push(send).ok());
    assert!(pushed.flat_map(|(_, frame)| frame).all(|frame| frame.missing() == 0));
    assert!(headers_of(bytes).flatten().all(|(_, end)| end <= bytes.len() + MAX_MESSAGE));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(len: usize) -> Header {
        Header { sequence: 7, len: len as u32, source: 4000, destination: 9, ..Header::default() }
    }

    fn send(header: Header, len: usize) -> Vec<u8> {
        [&header.to_bytes()[..], &vec![5; len]].concat()
    }

    #[test]
    fn a_cookie_is_its_key_and_then_its_offset() {
        let extension = Extension::Cookie(Cookie::new(0x0102_0304, 0x0506));
        let bytes = Header { extension, ..header(0) }.to_bytes();
        assert_eq!(bytes[32..42], [3, 1, 2, 3, 4, 0, 0, 5, 6, 0]);
        assert_eq!(Header::parse(&bytes).unwrap().0.extension, extension);
    }

    #[test]
    fn fragments_join_around_a_bare_ack() {
        let mut fragments = Fragments::default();
        assert_eq!(fragments.push(&send(header(4100), 4096)), Ok((0, None)));
        assert_eq!(fragments.push(&send(Header { ack: 3, ..Header::default() }, 0)), Ok((3, None)));
        let whole = Frame { header: header(4100), data: vec![5; 4100] };
        assert_eq!(fragments.push(&send(header(4100), 4)), Ok((0, Some(whole))));
    }

    #[test]
    fn bad_fragments_are_named() {
        let mut damaged = send(header(4100), 4);
        damaged[3] ^= 1;
        let cases = [
            (vec![0; 47], Malformed::NoHeader),
            (damaged, Malformed::Checksum),
            (send(header(MAX_MESSAGE + 1), 4), Malformed::TooLong),
            (send(header(4101), 5), Malformed::Mismatch),
            (send(header(4100), 3), Malformed::ShortFragment),
        ];
        for (second, expected) in cases {
            let mut fragments = Fragments::default();
            fragments.push(&send(header(4100), 4096)).unwrap();
            assert_eq!(fragments.push(&second), Err(expected));
        }
    }

    #[test]
    fn a_stream_may_be_cut_anywhere() {
        let stream = [send(header(0), 0), send(header(70), 70), send(header(0), 0)].concat();
        for cut in 0..=stream.len() {
            let ends: Vec<_> = headers_of(&stream[..cut]).map(|it| it.unwrap().1).collect();
            let count = [48, 96, 214].iter().filter(|&&header_end| header_end <= cut).count();
            assert_eq!(ends, [48, 166, 214][..count]);
        }
    }

    #[test]
    fn a_probe_has_its_paths_and_generation_in_either_order() {
        let linux = Extension::Probe { paths: 8, generation: 0x0102_0304 };
        assert_eq!(linux.to_bytes()[..9], [5, 0, 8, 6, 1, 2, 3, 4, 0]);
        assert_eq!(Extension::parse(&linux.to_bytes()), linux);
        assert_eq!(Extension::parse(&[6, 1, 2, 3, 4, 5, 0, 8]), linux);
        let probe = Header { source: PROBE_PORT, extension: linux, ..Header::default() };
        assert_eq!(probe.generation(), Some(0x0102_0304));
        assert_eq!(Header { destination: 9, ..probe }.generation(), None);
    }

    #[test]
    fn arbitrary_bytes_never_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            // Mostly zeros, or no checksum or length would ever pass.
            let odds = random.u8(1..40);
            let len = random.usize(..300);
            let mut byte =
                |_| if random.u8(..odds) == 0 { random.u8(..) >> random.u8(..8) } else { 0 };
            fuzz(&(0..len).map(&mut byte).collect::<Vec<_>>());
        }
    }
}
