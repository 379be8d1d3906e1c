//! Reliable Datagram Sockets (RDS), wire-compatible with Linux's `rds_rdma` and `rds_tcp`.
//!
//! ```
//! use softverbs_rds::{KeyUse, Memory, Message, Operation, Socket};
//!
//! # fn main() -> std::io::Result<()> {
//! let server = Socket::bind(([127, 0, 0, 1], 0))?;
//! let client = Socket::bind(([127, 0, 0, 1], 0))?;
//!
//! // The client opens some memory, and sends its cookie along with a request.
//! let page = Memory::new(4096)?;
//! let key = client.register(&page, KeyUse::Once)?;
//! let to = server.local_address().unwrap();
//! client.send(&Message::new(b"get").to(to).with_cookie(key.cookie()))?;
//!
//! // The server writes there. Its answer arrives only once the data is in place.
//! let request = server.receive_message(&mut [0; 64])?;
//! let value = Memory::new(5)?;
//! value.write_at(0, b"hello");
//! let write = Operation::write(&value, request.cookie.unwrap(), 0);
//! server.send(&Message::new(b"done").to(request.from).with(write))?;
//!
//! client.receive_message(&mut [0; 64])?;
//! assert_eq!(page.slice(0..5).to_vec(), b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! All sockets between two addresses share one connection. It lives in a
//! [keeper](softverbs::keeper), which the first [`Socket::bind`] starts. Errors carry the `errno`
//! that Linux gives. After a `fork`, the child must make its own sockets.

#![deny(missing_docs)]

mod keeper;
mod options;
mod program_memory;
mod rdma;
mod report;
mod shared;
mod socket;
#[doc(hidden)]
pub mod wire;

pub use options::{Buffer, Flag, Transport};
pub use rdma::{Atomic, Cookie, Span, Status};
pub use report::{ConnectionReport, Counters, LinkState, Report, SocketReport};
pub use socket::{
    Datagram, Key, KeyUse, Memory, Message, Notification, Operation, Received, Socket,
};

/// The most bytes in a message, and in a Read or a Write.
pub const MAX_MESSAGE: usize = 1 << 20;

type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;

fn errno(error: impl Into<std::io::Error>) -> rustix::io::Errno {
    use std::io::ErrorKind;

    use rustix::io::Errno;
    let error = error.into();
    Errno::from_io_error(&error).unwrap_or(match error.kind() {
        ErrorKind::AddrInUse => Errno::ADDRINUSE,
        ErrorKind::HostUnreachable => Errno::ADDRNOTAVAIL,
        ErrorKind::InvalidInput => Errno::INVAL,
        ErrorKind::NotFound => Errno::NODEV,
        ErrorKind::OutOfMemory => Errno::NOMEM,
        ErrorKind::Unsupported => Errno::OPNOTSUPP,
        _ => Errno::IO,
    })
}
