//! Work completions. Numeric values are those of libibverbs.

use softverbs_wire::roce::Extra;
use softverbs_wire::{Lid, Qpn};

use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Success = 0,
    LocalLength = 1,
    LocalQpOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    /// A window could not be bound or invalidated.
    MemoryManagement = 6,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
    /// Only an injected fault gives this and those that follow.
    RemoteAbort = 16,
    Fatal = 19,
    ResponseTimeout = 20,
    General = 21,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    LocalInvalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    ReceiveWriteImmediate = 129,
}

/// What carried a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Network {
    Ipv6 = 1,
    Ipv4 = 2,
    /// InfiniBand, with a GRH.
    Global = 4,
    /// InfiniBand, with none.
    Local = 8,
}

impl Network {
    #[inline]
    pub const fn has_grh(self) -> bool {
        !matches!(self, Self::Local)
    }

    /// RoCE has no service level, and its adapters report the kind of network in that place.
    #[inline]
    pub const fn as_service_level(self) -> u8 {
        self as u8 & 3
    }
}

/// How a message has come through an InfiniBand subnet. Elsewhere it is all zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub slid: Lid,
    pub pkey_index: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

impl Origin {
    const NONE: Self = Self { slid: Lid(0), pkey_index: 0, sl: 0, dlid_path_bits: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub wr_id: u64,
    pub status: Status,
    pub opcode: Opcode,
    pub byte_len: u32,
    pub extra: Extra,
    pub qp: Qpn,
    pub src_qp: Qpn,
    /// Set for a datagram, whose receive begins with room for a GRH.
    pub network: Option<Network>,
    pub origin: Origin,
    pub solicited: bool,
    /// When it reached a CQ that keeps time. Zero in any other.
    pub time: Time,
}

impl Completion {
    /// A completion that says no more than every completion must.
    #[inline]
    pub const fn new(qp: Qpn, wr_id: u64, opcode: Opcode, status: Status) -> Self {
        Self {
            wr_id,
            status,
            opcode,
            byte_len: 0,
            extra: Extra::None,
            qp,
            src_qp: Qpn::new(0),
            network: None,
            origin: Origin::NONE,
            solicited: false,
            time: Time::from_nanos(0),
        }
    }
}
