//! TCP, which carries iWARP. Each connected QP has a socket, which whoever polls looks after.

mod closing;
mod socket;
mod tap;

pub use closing::Closings;
pub use socket::*;
pub use tap::Tap;
