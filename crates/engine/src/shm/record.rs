//! What a ring's records say. A packet's headers are those of the wire.

use softverbs_proto::verbs::Discard;
use softverbs_wire::roce::{Envelope, Header, MAX_HEADER_LEN};
use softverbs_wire::{Gid, Mtu, Qpn};

use super::ring::MAX_HEAD;

const PREFIX_LEN: usize = 8;
/// Two GIDs.
const ADDRESSES_LEN: usize = 32;

const PACKET: u8 = 1;
const DATAGRAM: u8 = 2;
const MAD: u8 = 3;
const REFUSED: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A packet or burst of a connected QP.
    Packet {
        source: Qpn,
        mtu: Mtu,
        header: Header,
    },
    Datagram {
        envelope: Envelope,
        header: Header,
    },
    Mad {
        source: Gid,
        destination: Gid,
    },
    /// A request from `requester` was dropped, as it would have been, in silence, on the wire.
    Refused {
        requester: Qpn,
    },
}

/// A head as the ring takes it.
pub struct Encoded {
    pub bytes: [u8; MAX_HEAD],
    pub len: usize,
}

impl Encoded {
    #[inline]
    fn new(kind: u8, small: [u8; 2], word: u32) -> Self {
        let mut bytes = [0; MAX_HEAD];
        bytes[..3].copy_from_slice(&[kind, small[0], small[1]]);
        bytes[4..PREFIX_LEN].copy_from_slice(&word.to_ne_bytes());
        Self { bytes, len: PREFIX_LEN }
    }

    fn addresses(mut self, source: Gid, destination: Gid) -> Self {
        self.bytes[self.len..][..ADDRESSES_LEN]
            .copy_from_slice([source.0, destination.0].as_flattened());
        self.len += ADDRESSES_LEN;
        self
    }

    #[inline]
    fn header(mut self, header: &Header) -> Self {
        let room = self.bytes[self.len..].first_chunk_mut::<MAX_HEADER_LEN>();
        self.len += header.encode(0, room.expect("a head has room for addresses and headers"));
        self
    }
}

impl Head {
    #[inline]
    pub fn encode(&self) -> Encoded {
        match *self {
            Self::Packet { source, mtu, ref header } => {
                Encoded::new(PACKET, [mtu.code(), 0], source.get()).header(header)
            }
            Self::Datagram { ref envelope, ref header } => Encoded::new(
                DATAGRAM,
                [envelope.traffic_class, envelope.hop_limit],
                envelope.flow_label,
            )
            .addresses(envelope.source, envelope.destination)
            .header(header),
            Self::Mad { source, destination } => {
                Encoded::new(MAD, [0; 2], 0).addresses(source, destination)
            }
            Self::Refused { requester } => Encoded::new(REFUSED, [0; 2], requester.get()),
        }
    }

    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, Discard> {
        Self::try_parse(bytes).ok_or(Discard::Malformed)
    }

    #[inline]
    fn try_parse(bytes: &[u8]) -> Option<Self> {
        let (&[kind, first, second, _, word @ ..], rest) =
            bytes.split_first_chunk::<PREFIX_LEN>()?;
        let word = u32::from_ne_bytes(word);
        let addresses = || {
            let (source, rest) = rest.split_first_chunk()?;
            let (destination, rest) = rest.split_first_chunk()?;
            Some((Gid(*source), Gid(*destination), rest))
        };
        Some(match kind {
            PACKET => Self::Packet {
                source: Qpn::new(word),
                mtu: Mtu::from_code(first.into())?,
                header: Header::parse(rest).ok()?.0,
            },
            DATAGRAM => {
                let (source, destination, rest) = addresses()?;
                let (traffic_class, hop_limit, flow_label) = (first, second, word);
                let envelope = Envelope {
                    source,
                    destination,
                    traffic_class,
                    hop_limit,
                    flow_label,
                    ..Envelope::default()
                };
                Self::Datagram { envelope, header: Header::parse(rest).ok()?.0 }
            }
            MAD => addresses().map(|(source, destination, _)| Self::Mad { source, destination })?,
            REFUSED => Self::Refused { requester: Qpn::new(word) },
            _ => return None,
        })
    }
}
