//! rsockets: byte streams and datagrams over RDMA, in the protocol that librdmacm speaks.
//!
//! No call blocks. One that would fails with [`Error::WouldBlock`], and [`Socket::watch`] asks for
//! a wake-up when it is worth trying again. [`wait`] puts the two together.
//!
//! ```
//! use std::time::Duration;
//!
//! use softverbs_engine::{Settings, devices};
//! use softverbs_rsocket::{Family, Socket, Stack, Stream, wait};
//!
//! let settings = Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() };
//! let device = devices::create(settings)?;
//! let (stack, limit) = (Stack::new(&device)?, Duration::from_secs(10));
//!
//! let listener = Stream::new(&stack, Family::V4)?;
//! listener.bind("127.0.0.1:0".parse()?)?;
//! listener.listen(1)?;
//! let client = Stream::new(&stack, Family::V4)?;
//! client.connect(listener.local_address()?)?;
//! let server = wait(&*listener, limit, || listener.accept())?;
//!
//! wait(&*client, limit, || client.send(b"hello"))?;
//! let mut bytes = [0; 16];
//! let len = wait(&*server, limit, || server.receive(&mut bytes))?;
//! assert_eq!(&bytes[..len], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod datagram;
mod error;
mod queues;
mod socket;
mod stack;
mod stream;
mod waiting;
mod wire;

pub use datagram::Datagram;
pub use error::{Error, Result};
pub use socket::{Family, Options, Socket};
pub use stack::Stack;
pub use stream::{Mapping, Stream};
pub use waiting::wait;

/// Gives arbitrary bytes to every parser.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    wire::PrivateData::parse(bytes).map(|hello| hello.encode());
    wire::UdpHeader::parse(bytes);
    wire::parse_sender(bytes);
    bytes.first_chunk().and_then(wire::IomapEntry::parse);
    bytes.first_chunk().map(|&word| wire::Message::parse(u32::from_be_bytes(word)).encode());
}
