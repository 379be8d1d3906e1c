//! SRP's information units, with the immediate data of SRP-2 and Linux's login over rdma_cm.

use softverbs::RemoteRegion;
use zerocopy::network_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, Result};

pub mod opcode {
    pub const LOGIN_REQUEST: u8 = 0x00;
    pub const MANAGEMENT: u8 = 0x01;
    pub const COMMAND: u8 = 0x02;
    pub const INITIATOR_LOGOUT: u8 = 0x03;
    pub const CREDIT_RESPONSE: u8 = 0x41;
    pub const EVENT_RESPONSE: u8 = 0x42;
    pub const TARGET_LOGOUT: u8 = 0x80;
    pub const CREDIT_REQUEST: u8 = 0x81;
    pub const EVENT_REQUEST: u8 = 0x82;
    pub const LOGIN_RESPONSE: u8 = 0xc0;
    pub const RESPONSE: u8 = 0xc1;
    pub const LOGIN_REJECT: u8 = 0xc2;
}

/// The kinds of descriptor. A command has that of its data-out in the high nibble.
pub mod format {
    pub const NONE: u8 = 0;
    pub const DIRECT: u8 = 1;
    pub const INDIRECT: u8 = 2;
    pub const IMMEDIATE: u8 = 3;
    /// As a login lists them.
    pub const SUPPORTED: u16 = 1 << DIRECT | 1 << INDIRECT;
}

pub mod flag {
    /// In a login: the initiator's other channels are to stay.
    pub const MULTICHANNEL: u8 = 0x01;
    /// In its response: they were ended, or they stay.
    pub const CHANNELS_ENDED: u8 = 0x01;
    pub const CHANNELS_KEPT: u8 = 0x02;
    pub const IMMEDIATE_DATA: u8 = 0x80;

    /// In a response.
    pub const HAS_RESPONSE_DATA: u8 = 0x01;
    pub const HAS_SENSE: u8 = 0x02;
    pub const OUT_OVERFLOW: u8 = 0x04;
    pub const OUT_UNDERFLOW: u8 = 0x08;
    pub const IN_OVERFLOW: u8 = 0x10;
    pub const IN_UNDERFLOW: u8 = 0x20;
}

pub mod function {
    pub const ABORT_TASK: u8 = 0x01;
    pub const ABORT_TASK_SET: u8 = 0x02;
    pub const CLEAR_TASK_SET: u8 = 0x04;
    pub const LOGICAL_UNIT_RESET: u8 = 0x08;

    /// The last byte of the response data.
    pub const COMPLETE: u8 = 0x00;
    pub const NOT_SUPPORTED: u8 = 0x04;
    pub const FAILED: u8 = 0x05;
}

/// Why a login is rejected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reason(pub u32);

impl Reason {
    pub const UNSPECIFIED: Self = Self(0x1_0000);
    pub const NO_RESOURCES: Self = Self(0x1_0001);
    pub const REQUEST_TOO_LONG: Self = Self(0x1_0002);
    pub const WRONG_TARGET: Self = Self(0x1_0003);
    pub const FORMAT: Self = Self(0x1_0004);
    pub const MULTICHANNEL: Self = Self(0x1_0005);
    pub const CHANNEL_LIMIT: Self = Self(0x1_0006);

    pub fn words(self) -> &'static str {
        match self {
            Self::NO_RESOURCES => "it is out of service or of resources",
            Self::REQUEST_TOO_LONG => "it takes no requests of that length",
            Self::WRONG_TARGET => "it has another port identifier",
            Self::FORMAT => "it lacks a kind of descriptor",
            Self::MULTICHANNEL => "it allows one channel for each initiator",
            Self::CHANNEL_LIMIT => "this initiator is not allowed, or has too many channels",
            _ => "it gives no reason",
        }
    }
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident, $len:literal { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name { $(pub $field: $kind),* }
        const _: () = assert!(size_of::<$name>() == $len);
    )*};
}

layouts! {
    LoginRequest, 56 {
        tag: U64, formats: U16, flags: u8, opcode: u8, request_len: U32, initiator: U128,
        target: U128, immediate_offset: U16, reserved: [u8; 6],
    }
    LoginResponse, 52 {
        opcode: u8, reserved: [u8; 3], credits: U32, tag: U64, request_len: U32, response_len: U32,
        formats: U16, flags: u8, padding: [u8; 25],
    }
    LoginReject, 32 {
        opcode: u8, reserved: [u8; 3], reason: U32, tag: U64, unused: [u8; 8], formats: U16,
        padding: [u8; 6],
    }
    /// Descriptors follow, after any further bytes of the CDB.
    Command, 48 {
        opcode: u8, reserved: [u8; 4], formats: u8, out_count: u8, in_count: u8, tag: U64,
        unused: [u8; 4], lun: U64, spare: u8, attribute: u8, padding: u8, more_cdb: u8,
        cdb: [u8; 16],
    }
    Management, 48 {
        opcode: u8, reserved: [u8; 7], tag: U64, unused: [u8; 4], lun: U64, spare: [u8; 2],
        function: u8, gap: u8, task: U64, padding: [u8; 8],
    }
    /// The response data follows, and then the sense data.
    Response, 36 {
        opcode: u8, reserved: [u8; 3], credits: U32, tag: U64, unused: [u8; 2], flags: u8,
        status: u8, out_residual: U32, in_residual: U32, sense_len: U32, data_len: U32,
    }
    /// A logout, a request of the target's, or the answer to one. `value` is a reason or credits.
    Notice, 16 { opcode: u8, reserved: [u8; 3], value: U32, tag: U64 }
    Descriptor, 16 { address: U64, key: U32, len: U32 }
    /// As many of the table's entries follow as the command counts.
    Indirect, 20 { table: Descriptor, len: U32 }
}

impl Descriptor {
    /// `None` if it runs past the last address.
    pub fn region(&self) -> Option<RemoteRegion> {
        let (address, len) = (self.address.get(), self.len.get().into());
        address.checked_add(len).map(|_| RemoteRegion::new(address, len, self.key.get()))
    }
}

impl From<RemoteRegion> for Descriptor {
    fn from(region: RemoteRegion) -> Self {
        let len = (region.len() as u32).into();
        Self { address: region.address().into(), key: region.key().into(), len }
    }
}

/// The regions of a table of descriptors, if it is whole and they add up to `total` bytes.
pub fn regions(table: &[u8], total: u32) -> Option<Vec<RemoteRegion>> {
    let descriptors = <[Descriptor]>::ref_from_bytes(table).ok()?;
    let regions: Vec<_> = descriptors.iter().map(Descriptor::region).collect::<Option<_>>()?;
    (regions.iter().map(|region| region.len()).sum::<u64>() == u64::from(total)).then_some(regions)
}

/// What `bytes` begin with, and the rest.
pub fn split<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| Error::protocol("an information unit is too short"))
}
