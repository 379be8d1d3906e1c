//! Flow control between processes, where a socket's buffer drops what it cannot hold.
//!
//! All QPs that send to one process draw on one [`Credit`], whatever their service. Now and then a
//! probe follows their packets, and the receiver answers it from its [`Grants`]. A socket keeps
//! order, so that answer shows that all before the probe has left the buffer, read or lost.
//!
//! Responses need no credit. A request pays for its response, and the requester takes that room from
//! its own buffer.
//!
//! Marks by switches concern one QP, which a [`Throttle`] slows down.

mod credit;
mod grants;
mod queue;
mod throttle;
mod turns;

use softverbs_wire::Mtu;
use softverbs_wire::roce::{Body, Header};

pub use credit::{Allowance, Credit, Inquiry, Position, Tick};
pub use grants::{Grants, standing_window};
pub use queue::QpQueue;
pub use throttle::Throttle;

/// Linux charges a socket for each packet's bookkeeping, and rounds its data up to a power of two.
const fn buffer_cost(bytes: u32, packets: u32) -> u32 {
    bytes.saturating_add(bytes / 2).saturating_add(packets.saturating_mul(896))
}

/// What a request or a burst with `len` bytes of payload takes of a buffer, or its response if that takes more.
#[inline]
pub fn cost(request: &Header, len: u32, mtu: Mtu) -> u32 {
    match request.body {
        Body::ReadRequest(reth) => buffer_cost(reth.len, mtu.packets(reth.len)),
        Body::Datagram { .. } => buffer_cost(len, 1),
        _ => buffer_cost(len, mtu.packets(len)),
    }
}

/// The most PSNs that one Read request may ask for, so that two fit in `window`.
#[inline]
pub fn read_limit(window: u32, mtu: Mtu) -> u32 {
    (window / 2 / buffer_cost(mtu.bytes(), 1)).max(1)
}
