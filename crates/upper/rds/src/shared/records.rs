//! The records in a socket's shared rings.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::rdma::Verb;
use crate::{Atomic, MAX_MESSAGE, Span};

/// The most spans in a Read or a Write.
pub const MAX_SPANS: usize = 1024;
/// What a message or an operation counts as holding besides its bytes.
pub const OVERHEAD: u64 = 256;
/// The longest record in an outbox.
pub const MAX_OUTGOING: usize = size_of::<SendHeader>()
    + 2 * (size_of::<OpHeader>() + MAX_MESSAGE)
    + MAX_SPANS * size_of::<Span>();

/// What a message of `len` bytes takes of a receive buffer. One that is empty counts too, or a flood
/// would have no end.
pub fn weight(len: usize) -> u64 {
    len.max(1) as u64
}

/// The present time in nanoseconds since 1970.
pub fn timestamp() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// A socket address, or all zeros for none.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    ip: [u8; 16],
    port: u32,
    scope: u32,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let (ip, scope) = match address {
            SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(address) => (*address.ip(), address.scope_id()),
        };
        Self { ip: ip.octets(), port: address.port().into(), scope }
    }
}

impl Address {
    /// An IPv4 address is given as such, and only a link-local one has a scope.
    pub fn get(self) -> Option<SocketAddr> {
        let port = self.port as u16;
        match Ipv6Addr::from(self.ip).to_canonical() {
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => None,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                Some(SocketAddrV6::new(ip, port, 0, self.scope).into())
            }
            ip => Some((ip, port).into()),
        }
    }
}

/// What messages and operations take of their socket's allowances until they have ended.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Charge {
    /// The bytes of messages, which count against the send buffer.
    pub bytes: u64,
    /// Memory beyond that: headers, and the data of RDMA operations.
    pub held: u64,
    /// Messages for local sockets, which one that takes a lane must not overtake.
    pub relayed: u64,
    /// Reads and atomics, which will write to the program's memory.
    pub fetches: u64,
}

impl Charge {
    pub fn of_message(len: usize, is_local: bool) -> Self {
        Self { bytes: len as u64, held: OVERHEAD, relayed: is_local.into(), fetches: 0 }
    }

    pub fn of_operation(verb: Verb, len: u64) -> Self {
        Self { held: OVERHEAD + len, fetches: (verb != Verb::Write).into(), ..Self::default() }
    }

    pub fn words(self) -> [u64; 4] {
        zerocopy::transmute!(self)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        let (ours, theirs) = (self.words(), other.words());
        let words: [u64; 4] = std::array::from_fn(|index| with(ours[index], theirs[index]));
        zerocopy::transmute!(words)
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

/// Begins a record of an outbox. Its operations follow, and then the message's bytes.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SendHeader {
    /// What the message and its operations are charged together.
    pub charge: Charge,
    pub to: Address,
    /// 0 for none.
    pub cookie: u64,
    /// The process whose memory the operations name.
    pub session: u64,
    pub ops: u32,
    /// Not 0 if no connection is to carry it.
    pub is_local: u32,
}

/// An operation. The bytes of a Write follow it, and otherwise the spans for its result.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct OpHeader {
    pub verb: VerbCode,
    pub address: u64,
    pub token: u64,
    pub key: u32,
    /// How many bytes follow.
    pub len: u32,
    pub flags: u64,
}

impl OpHeader {
    pub const SILENT: u64 = 1;
    pub const REPORT_SUCCESS: u64 = 2;
    pub const REPORT_FAILURE: u64 = 4;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct VerbCode([u64; 5]);

impl From<Verb> for VerbCode {
    fn from(verb: Verb) -> Self {
        Self(match verb {
            Verb::Write => [0; 5],
            Verb::Read => [1, 0, 0, 0, 0],
            Verb::Atomic(Atomic::FetchAdd { add, no_carry }) => [2, add, no_carry, 0, 0],
            Verb::Atomic(Atomic::CompareSwap { compare, swap, compare_mask, swap_mask }) => {
                [3, compare, swap, compare_mask, swap_mask]
            }
        })
    }
}

impl VerbCode {
    pub fn get(self) -> Option<Verb> {
        Some(match self.0 {
            [0, ..] => Verb::Write,
            [1, ..] => Verb::Read,
            [2, add, no_carry, ..] => Verb::Atomic(Atomic::FetchAdd { add, no_carry }),
            [3, compare, swap, compare_mask, swap_mask] => {
                Verb::Atomic(Atomic::CompareSwap { compare, swap, compare_mask, swap_mask })
            }
            _ => return None,
        })
    }
}

/// Begins a record of an inbox. The message's bytes follow.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RecvHeader {
    /// Orders the messages of all inboxes of one socket.
    pub arrival: u64,
    pub from: Address,
    /// 0 for none.
    pub cookie: u64,
    /// Nanoseconds since 1970, or 0.
    pub time: u64,
}

/// The end of an operation.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Notice {
    pub token: u64,
    pub status: u64,
}

impl Notice {
    /// This status belongs to no operation. It says that a keeper has found no record of the socket.
    pub const STATE_LOST: u64 = u64::MAX;
}
