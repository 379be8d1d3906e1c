//! Packet headers and checksums. Parsing never panics, whatever the input.
//!
//! ```
//! use softverbs_wire::Psn;
//!
//! // Packet sequence numbers have 24 bits and wrap.
//! let last = Psn::new(0xff_ffff);
//! assert_eq!(last + 2, Psn::new(1));
//! assert_eq!(Psn::new(1) - last, 2);
//! ```

#![forbid(unsafe_code)]

pub mod cm;
mod crc;
pub mod infiniband;
pub mod iwarp;
mod names;
pub mod roce;

pub use crc::crc32;
pub use names::{Gid, Key, Lid, Mtu, Psn, Qpn, Srqn};
