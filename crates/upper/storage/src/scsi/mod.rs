//! The SCSI disk (SAM-5, SPC-4, SBC-3), with nothing of the way that commands arrive.
//!
//! A command is first decoded to an [`Operation`], which says how much data it needs. Only when all
//! that data is here is it executed, so a transfer that fails leaves the disk untouched.

mod decode;
mod execute;
mod fence;
mod pages;
mod sense;

use std::fmt;
use std::str::FromStr;

pub use self::decode::{Class, Operation, decode};
pub use self::execute::{ExecError, Unit};
pub use self::fence::Permit;
pub use self::sense::Sense;
use crate::Error;

/// The most bytes that one command moves. libiscsi's iSER buffers hold no more.
pub const MAX_TRANSFER: usize = 256 << 10;
/// The limits of VPD page 0xb0, in blocks and in descriptors.
const MAX_UNMAP_BLOCKS: u64 = 1 << 20;
const MAX_UNMAP_RANGES: usize = 256;
const MAX_WRITE_SAME_BLOCKS: u64 = 1 << 15;

/// A command descriptor block, padded with zeros.
pub type Cdb = [u8; 16];

pub mod opcode {
    pub const TEST_UNIT_READY: u8 = 0x00;
    pub const REQUEST_SENSE: u8 = 0x03;
    pub const READ_6: u8 = 0x08;
    pub const WRITE_6: u8 = 0x0a;
    pub const INQUIRY: u8 = 0x12;
    pub const MODE_SENSE_6: u8 = 0x1a;
    pub const START_STOP_UNIT: u8 = 0x1b;
    pub const READ_CAPACITY_10: u8 = 0x25;
    pub const READ_10: u8 = 0x28;
    pub const WRITE_10: u8 = 0x2a;
    pub const VERIFY_10: u8 = 0x2f;
    pub const SYNCHRONIZE_CACHE_10: u8 = 0x35;
    pub const WRITE_SAME_10: u8 = 0x41;
    pub const UNMAP: u8 = 0x42;
    pub const MODE_SENSE_10: u8 = 0x5a;
    pub const READ_16: u8 = 0x88;
    pub const WRITE_16: u8 = 0x8a;
    pub const VERIFY_16: u8 = 0x8f;
    pub const SYNCHRONIZE_CACHE_16: u8 = 0x91;
    pub const WRITE_SAME_16: u8 = 0x93;
    pub const SERVICE_ACTION_IN_16: u8 = 0x9e;
    pub const REPORT_LUNS: u8 = 0xa0;
    pub const READ_12: u8 = 0xa8;
    pub const WRITE_12: u8 = 0xaa;
    pub const VERIFY_12: u8 = 0xaf;

    /// The service actions of SERVICE ACTION IN.
    pub const READ_CAPACITY_16: u8 = 0x10;
    pub const GET_LBA_STATUS: u8 = 0x12;

    /// In the second byte of READ and WRITE.
    pub const FUA: u8 = 0x08;
}

/// A logical unit number, below 16,384.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lun(u16);

impl Lun {
    const FLAT: u16 = 0x4000;

    /// `None` if the number is too large.
    pub const fn new(number: u16) -> Option<Self> {
        if number < Self::FLAT { Some(Self(number)) } else { None }
    }

    /// Its number.
    pub const fn number(self) -> u16 {
        self.0
    }

    /// Peripheral device addressing as far as it reaches, and then flat (SAM-5 4.7).
    pub(crate) fn to_wire(self) -> u64 {
        u64::from(if self.0 < 256 { self.0 } else { self.0 | Self::FLAT }) << 48
    }

    /// `None` for other addressing methods, and for several levels.
    pub(crate) fn from_wire(field: u64) -> Option<Self> {
        let first = (field >> 48) as u16;
        let number = if first < 256 { first } else { first.checked_sub(Self::FLAT)? };
        Self::new(number).filter(|_| field << 16 == 0)
    }
}

impl From<u8> for Lun {
    fn from(number: u8) -> Self {
        Self(number.into())
    }
}

impl FromStr for Lun {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lun = text.parse().ok().and_then(Self::new);
        lun.ok_or_else(|| Error::invalid(format!("a LUN is a number below {}", Self::FLAT)))
    }
}

impl fmt::Display for Lun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What an initiator calls a command for as long as it is unanswered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(pub(crate) u64);

/// The status that ends a command (SAM-5 5.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Status(pub u8);

impl Status {
    /// It was done.
    pub const GOOD: Self = Self(0x00);
    /// It failed, and the sense data says why.
    pub const CHECK_CONDITION: Self = Self(0x02);
    /// The disk cannot take it now.
    pub const BUSY: Self = Self(0x08);
    /// Another initiator has reserved the disk.
    pub const RESERVATION_CONFLICT: Self = Self(0x18);
    /// Too many commands are queued.
    pub const TASK_SET_FULL: Self = Self(0x28);
    /// Another initiator's reset has ended it.
    pub const TASK_ABORTED: Self = Self(0x40);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::GOOD => "GOOD",
            Self::CHECK_CONDITION => "CHECK CONDITION",
            Self::BUSY => "BUSY",
            Self::RESERVATION_CONFLICT => "RESERVATION CONFLICT",
            Self::TASK_SET_FULL => "TASK SET FULL",
            Self::TASK_ABORTED => "TASK ABORTED",
            Self(other) => return write!(f, "status {other:#04x}"),
        })
    }
}

/// How a command's data compares with the buffer that the initiator offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    /// It fits exactly.
    None,
    /// So many bytes of the buffer were not used.
    Underflow(u32),
    /// So many bytes found no room in the buffer.
    Overflow(u32),
}

impl Residual {
    pub(crate) fn between(offered: u32, needed: usize) -> Self {
        let needed = u32::try_from(needed).unwrap_or(u32::MAX);
        match needed.cmp(&offered) {
            std::cmp::Ordering::Equal => Self::None,
            std::cmp::Ordering::Less => Self::Underflow(offered - needed),
            std::cmp::Ordering::Greater => Self::Overflow(needed - offered),
        }
    }
}

/// A task management function (SAM-5 7).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Function {
    /// Ends one command.
    AbortTask(Tag),
    /// Ends this session's commands to the unit.
    AbortTaskSet,
    /// Ends every session's commands to the unit, and gives each a unit attention.
    LogicalUnitReset,
}

/// The answer to a [`Function`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Managed {
    /// It was done. The commands that it ended get no response.
    Complete,
    /// The command had already ended. SRP reports this as [`Self::Complete`].
    NoSuchTask,
    /// The unit does not exist. SRP reports this as [`Self::Rejected`].
    NoSuchUnit,
    /// The target lacks the function.
    NotSupported,
    /// The target would not, or could not.
    Rejected,
}
