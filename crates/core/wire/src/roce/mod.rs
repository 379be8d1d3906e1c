//! RoCEv2: the InfiniBand transport headers, carried in UDP (IBTA annex A17).

mod codec;
mod header;
pub mod icrc;
mod ip;

pub use codec::{
    ACK_LEN, MAX_HEADER_LEN, ParseError, congestion_notification, dest_qp, detach_ack, fill_up,
    is_repeat, mark_attached_ack, pad_len, set_psn, strip_filler,
};
pub use header::{
    Aeth, AtomicEth, AtomicOp, Body, DEFAULT_PKEY, Deth, Extra, Feth, Header, Nak, Part, Reth,
    Service, Syndrome,
};
pub use ip::{Ecn, Envelope, GRH_LEN, internet_checksum, parse_grh};

/// The UDP destination port, in both directions.
pub const UDP_PORT: u16 = 4791;
/// Source ports lie from here up (IBTA A17.3.2.2).
pub const FIRST_SOURCE_PORT: u16 = 0xc000;
/// For an address vector that gives none.
pub const DEFAULT_HOP_LIMIT: u8 = 64;
