//! The messages of the InfiniBand connection manager (IBTA chapter 12) and its IP addressing
//! (annex A11).
//!
//! Each message travels as one 256-byte management datagram, a [`Mad`], from QP 1 to QP 1.
//!
//! ```
//! use softverbs_wire::cm::{CommId, Mad, Message, Rtu};
//!
//! let rtu = Rtu { local_comm_id: CommId(1), remote_comm_id: CommId(2), ..Rtu::default() };
//! let sent = Mad::new(7, rtu.clone());
//! let received = Mad::parse(sent.bytes())?;
//! assert_eq!(received.message()?, Message::Rtu(rtu));
//! # Ok::<(), softverbs_wire::cm::Error>(())
//! ```

mod codes;
mod failover;
mod field;
mod ip;
mod mad;
mod messages;
mod vendor;

pub use codes::{AprStatus, CommId, Failover, RejectReason, SidrStatus, Subject, TransportType};
pub use failover::Spares;
pub use field::Padded;
pub use ip::{IpHeader, PortSpace, ServiceId};
pub use mad::{Mad, Message};
pub use messages::{Apr, Drep, Dreq, Lap, Mra, Path, Rej, Rep, Req, Rtu, SidrRep, SidrReq};
pub use vendor::{Grant, Presence, Probe, VendorContent, VendorMessage};

/// The Q_Key of QP 1.
pub const GSI_QKEY: u32 = 0x8001_0000;

/// Why bytes are not a CM message, or do not fit in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a management datagram has 256 bytes, not {0}")]
    Length(usize),
    #[error("management class {0:#x} is not the connection manager's")]
    Class(u8),
    #[error("base version {base} with class version {class} is not supported")]
    Version { base: u8, class: u8 },
    #[error("method {0:#x} is not Send")]
    Method(u8),
    #[error("attribute {0:#x} is not a CM message")]
    Attribute(u16),
    #[error("the private data does not begin with an IP CM header of version 0")]
    IpHeader,
    #[error("{len} bytes of private data exceed the {room} that the message holds")]
    PrivateData { len: usize, room: usize },
}
