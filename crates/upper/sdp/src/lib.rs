//! The Sockets Direct Protocol (IBTA annex A4): byte streams, as of TCP, over RDMA.
//!
//! ```
//! use std::io::{Read, Write};
//! use std::net::Shutdown;
//!
//! use softverbs_sdp::Stack;
//!
//! # let device = softverbs::Fabric::new()?.device()?;
//! let stack = Stack::new(device)?;
//! let listener = stack.listen(([127, 0, 0, 1], 0))?;
//! let mut client = stack.connect(listener.local_address())?;
//! let mut server = listener.accept()?;
//!
//! client.write_all(b"hello")?;
//! client.shutdown(Shutdown::Write)?;
//! let mut text = String::new();
//! server.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # std::io::Result::Ok(())
//! ```
//!
//! Errors carry the number that TCP would give. A read returns 0 only after the peer's DisConn, and
//! so after all that it sent. Any other end is [`ConnectionReset`](std::io::ErrorKind).

#![deny(missing_docs)]

mod connection;
mod context;
mod credits;
mod departure;
mod driver;
mod link;
mod listener;
mod name;
mod options;
mod reactor;
mod relay;
mod rules;
mod signals;
mod stack;
mod stream;
mod successor;
pub mod wire;

pub use context::retry_while_in_use;
pub use departure::departure_steps;
pub use listener::{Listener, SharedConnection, accept_shared};
pub use name::{Description, describe, in_family};
pub use options::Options;
pub use relay::reset_on_close;
pub use rules::{Role, RuleError, Rules};
pub use signals::{FAULT_SIGNALS, HeldSignals};
pub use stack::{Socket, Stack, WeakStack};
pub use stream::{Manner, Stream, is_shared};
pub use successor::{Successor, succeed};
