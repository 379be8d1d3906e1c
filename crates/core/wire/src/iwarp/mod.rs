//! iWARP: MPA (RFC 5044, 6581), DDP (RFC 5041) and RDMAP (RFC 5040, 7306).
//!
//! A connection opens with one [`Frame`] each way. After that the TCP stream is a sequence of
//! FPDUs ([`Framing`]), each holding one DDP segment: a [`Header`] and its payload.
//!
//! ```
//! use softverbs_wire::iwarp::{Framing, Header, Opcode};
//!
//! let header = Header::untagged(Opcode::Send, 1, 0, true);
//! let (mut sender, mut receiver) = (Framing::new(true, false), Framing::new(true, false));
//! let mut fpdu = vec![0; sender.wire_len(header.size() + 2)];
//! header.write(Framing::ulpdu(&mut fpdu, header.size() + 2)).copy_from_slice(b"hi");
//! sender.seal(&mut fpdu, header.size() + 2);
//!
//! let (ulpdu, _) = receiver.open(&mut fpdu).unwrap().unwrap();
//! assert_eq!(Header::parse(ulpdu), Ok((header, &b"hi"[..])));
//! ```

mod fpdu;
mod segment;
mod startup;
mod terminate;

pub use fpdu::{Framing, MAX_ULPDU};
pub use segment::{AtomicRequest, AtomicResponse, Buffer, Header, Opcode, Queue, ReadRequest};
pub use startup::{Enhanced, Frame, FrameError, Kind, MAX_PRIVATE_DATA, Rtr};
pub use terminate::{Cause, Terminate};
