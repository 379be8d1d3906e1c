//! RoCEv2 packets, and InfiniBand's in pieces, in unprivileged UDP sockets.
//!
//! All of an address's traffic arrives on one port, which the [keeper](crate::keeper) shares out
//! so that each process has a socket that receives exactly its own QPs' packets. Packets leave
//! through other sockets, in batches.

mod inbound;
mod lender;
mod loan;
mod outbound;
mod pages;
mod path;
mod pending;
mod pieces;
mod sender;
mod socket;

pub use inbound::{InboundBatch, InboundPacket, InboundPackets};
pub use lender::{MAX_WINDOW, RunLender};
pub use loan::{EARNING_BYTES, Loan};
pub use outbound::OutboundBatch;
pub use path::{Path, Senders};
pub use pending::PendingResponses;
pub use sender::Sender;
pub use socket::{BUFFER_BYTES, Binding, receive_buffer, unread_bytes};
