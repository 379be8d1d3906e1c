//! What a ring's records say. A packet's headers are those of the wire.

use softverbs_port::loopback_host;
use softverbs_proto::verbs::Discard;
use softverbs_wire::cm::CommId;
use softverbs_wire::infiniband::Routing;
use softverbs_wire::roce::{Envelope, Header, MAX_HEADER_LEN, Service};
use softverbs_wire::{Gid, Mtu, Qpn};

use super::ring::MAX_HEAD;

const PREFIX_LEN: usize = 8;
/// Two GIDs.
const ADDRESSES_LEN: usize = 32;

const PACKET: u8 = 1;
const DATAGRAM: u8 = 2;
const MAD: u8 = 3;
const REFUSED: u8 = 4;
const NOTE: u8 = 5;
const INJECTED_LOSS: u8 = 6;
const INJECTED_MAD_LOSS: u8 = 7;
const SIGNAL: u8 = 8;
const DATAGRAM_OFFER: u8 = 9;
/// With the kind of a datagram or its offer: InfiniBand's headers take the place of the addresses.
const ROUTED: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A packet or burst of a connected QP.
    Packet {
        source: Qpn,
        mtu: Mtu,
        /// See [`path_tag`].
        path: u16,
        service_level: u8,
        header: Header,
    },
    Datagram {
        envelope: Envelope,
        header: Header,
    },
    /// The payload offers a ring for datagrams with these headers.
    DatagramOffer {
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
    /// An injected fault has lost or delayed a request from `requester`, or its answer.
    InjectedLoss {
        requester: Qpn,
    },
    /// The same for a message of a connection of the CM.
    InjectedMadLoss {
        connection: CommId,
    },
    /// The payload is the number of the QP that it is from, and a note.
    Note {
        to: Qpn,
    },
    /// The payload is a [`Signal`](softverbs_ring::Signal).
    Signal {
        to: Qpn,
    },
}

/// Stands for a connected packet's addresses, which are too long for every record to carry.
///
/// On InfiniBand the first byte is the destination's [`loopback_host`], and the second differs
/// between paths that differ in one address or one LID's path bits.
pub fn path_tag(envelope: &Envelope) -> u16 {
    let addresses = envelope.source.0.into_iter().chain(envelope.destination.0);
    if let Some(Routing { lrh, .. }) = envelope.infiniband {
        let bytes = addresses.chain([lrh.source.0 as u8, lrh.destination.0 as u8]);
        let sum = bytes.fold(0_u8, |sum, byte| sum.wrapping_mul(37).wrapping_add(byte));
        return u16::from_be_bytes([loopback_host(envelope.destination), sum]);
    }
    let hash = softverbs_os::stable_hash(addresses);
    (hash ^ hash >> 16 ^ hash >> 32 ^ hash >> 48) as u16
}

fn encode_routed(kind: u8, routing: &Routing, header: &Header, out: &mut [u8; MAX_HEAD]) -> usize {
    let (mut transport, start) = ([0; MAX_HEADER_LEN], PREFIX_LEN + routing.header_len());
    let len = header.encode(0, &mut transport);
    out[..PREFIX_LEN].copy_from_slice(&[kind | ROUTED, 0, 0, 0, 0, 0, 0, 0]);
    routing.encode(0, &mut out[PREFIX_LEN..]);
    out[start..][..len].copy_from_slice(&transport[..len]);
    start + len
}

/// The envelope has no IP addresses yet.
fn parse_routed(bytes: &[u8]) -> Option<(Envelope, Header)> {
    let (routing, _) = Routing::parse(bytes)?;
    let (header, _) = Header::parse(&bytes[routing.header_len()..]).ok()?;
    let envelope = Envelope { infiniband: Some(routing), ..Envelope::default() };
    (header.service == Service::Ud).then_some((envelope, header))
}

/// The QP that a head's packet is for, if it is a connected QP's. It costs less than parsing.
#[inline(always)]
pub fn connected_destination(head: &[u8]) -> Option<Qpn> {
    match *head {
        [PACKET, _, _, _, _, _, _, _, _, _, _, _, a, b, c, d, ..] => {
            Some(Qpn::new(u32::from_be_bytes([a, b, c, d])))
        }
        _ => None,
    }
}

impl Head {
    /// Returns the length.
    #[inline(always)]
    pub fn encode(&self, out: &mut [u8; MAX_HEAD]) -> usize {
        let (kind, small, word, addresses, header) = match self {
            Self::Packet { source, mtu, path, service_level, header } => {
                let [high, low] = path.to_be_bytes();
                let word = source.get() | u32::from(*service_level) << 24;
                (PACKET, [mtu.code(), high, low], word, None, Some(header))
            }
            Self::Datagram { envelope: Envelope { infiniband: Some(routing), .. }, header } => {
                return encode_routed(DATAGRAM, routing, header, out);
            }
            Self::DatagramOffer {
                envelope: Envelope { infiniband: Some(routing), .. },
                header,
            } => {
                return encode_routed(DATAGRAM_OFFER, routing, header, out);
            }
            Self::Datagram { envelope: e, header }
            | Self::DatagramOffer { envelope: e, header } => (
                if matches!(self, Self::Datagram { .. }) { DATAGRAM } else { DATAGRAM_OFFER },
                [e.traffic_class, e.hop_limit, 0],
                e.flow_label,
                Some([e.source.0, e.destination.0]),
                Some(header),
            ),
            Self::Mad { source, destination } => {
                (MAD, [0; 3], 0, Some([source.0, destination.0]), None)
            }
            Self::InjectedLoss { requester } => {
                (INJECTED_LOSS, [0; 3], requester.get(), None, None)
            }
            Self::InjectedMadLoss { connection } => {
                (INJECTED_MAD_LOSS, [0; 3], connection.0, None, None)
            }
            Self::Refused { requester } => (REFUSED, [0; 3], requester.get(), None, None),
            Self::Signal { to } => (SIGNAL, [0; 3], to.get(), None, None),
            Self::Note { to } => (NOTE, [0; 3], to.get(), None, None),
        };
        out[..PREFIX_LEN].copy_from_slice(
            [[kind, small[0], small[1], small[2]], word.to_ne_bytes()].as_flattened(),
        );
        let mut len = PREFIX_LEN;
        if let Some(addresses) = addresses {
            out[len..][..ADDRESSES_LEN].copy_from_slice(addresses.as_flattened());
            len += ADDRESSES_LEN;
        }
        let room =
            out[len..].first_chunk_mut::<MAX_HEADER_LEN>().expect("a head has room for it all");
        len + header.map_or(0, |header| header.encode(0, room))
    }

    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<Self, Discard> {
        Self::try_parse(bytes).ok_or(Discard::Malformed)
    }

    #[inline(always)]
    fn try_parse(bytes: &[u8]) -> Option<Self> {
        let (&[kind, first, second, third, word @ ..], rest) =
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
                path: u16::from_be_bytes([second, third]),
                service_level: (word >> 24) as u8 & 0x0f,
                header: Header::parse(rest).ok()?.0,
            },
            DATAGRAM | DATAGRAM_OFFER => {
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
                let header = Header::parse(rest).ok()?.0;
                if kind == DATAGRAM {
                    Self::Datagram { envelope, header }
                } else {
                    Self::DatagramOffer { envelope, header }
                }
            }
            MAD => addresses().map(|(source, destination, _)| Self::Mad { source, destination })?,
            INJECTED_LOSS => Self::InjectedLoss { requester: Qpn::new(word) },
            INJECTED_MAD_LOSS => Self::InjectedMadLoss { connection: CommId(word) },
            REFUSED => Self::Refused { requester: Qpn::new(word) },
            SIGNAL => Self::Signal { to: Qpn::new(word) },
            NOTE => Self::Note { to: Qpn::new(word) },
            _ if kind == DATAGRAM | ROUTED => {
                parse_routed(rest).map(|(envelope, header)| Self::Datagram { envelope, header })?
            }
            _ if kind == DATAGRAM_OFFER | ROUTED => parse_routed(rest)
                .map(|(envelope, header)| Self::DatagramOffer { envelope, header })?,
            _ => return None,
        })
    }
}
