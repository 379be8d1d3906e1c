//! What the rings of a mailbox hold.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::rdma::Verb;
use crate::{Atomic, MAX_MESSAGE, Span};

/// The most spans in a Read or a Write.
pub const MAX_SPANS: usize = 1024;
/// What a message or an operation counts as holding besides its bytes.
pub const OVERHEAD: u64 = 256;
/// The longest record in an outbox.
pub const MAX_LETTER: usize =
    size_of::<Envelope>() + 2 * (size_of::<Order>() + MAX_MESSAGE) + MAX_SPANS * size_of::<Span>();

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

/// Begins a record of an outbox. Its orders follow, and then the message's bytes.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    pub to: Address,
    /// 0 for none.
    pub cookie: u64,
    /// The process whose memory the orders name.
    pub session: u64,
    pub orders: u32,
    /// Not 0 if no connection is to carry it.
    pub is_local: u32,
}

/// An operation. The bytes of a Write follow it, and otherwise the spans for its result.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Order {
    pub verb: VerbCode,
    pub address: u64,
    pub token: u64,
    pub key: u32,
    /// How many bytes follow.
    pub len: u32,
    pub flags: u64,
}

impl Order {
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
pub struct Postmark {
    /// Orders the messages of all inboxes of one socket.
    pub ticket: u64,
    pub from: Address,
    /// 0 for none.
    pub cookie: u64,
    /// Nanoseconds since 1970, or 0.
    pub time: u64,
}

/// The end of an operation.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Notice {
    pub token: u64,
    pub status: u64,
}
