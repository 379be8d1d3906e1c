//! RDMA from safe Rust, on any Linux machine.
//!
//! ```
//! use softverbs::{ConnectOptions, Device, QueueSizes, Work};
//! use std::time::Duration;
//!
//! # fn main() -> softverbs::Result<()> {
//! # unsafe { std::env::set_var("SOFTVERBS_PORT", "127.0.0.1") };
//! let device = Device::open_default()?;
//! let domain = device.create_domain()?;
//! let sends = device.create_completion_queue(16)?;
//! let mut receives = device.create_completion_queue(16)?;
//! let mut server = domain.create_rc_queue_pair(&sends, &receives, QueueSizes::new(4, 4))?;
//! let mut client = domain.create_rc_queue_pair(&sends, &receives, QueueSizes::new(4, 4))?;
//! server.post(Work::receive(domain.create_buffer(64)?))?;
//!
//! let mut listener = device.listen(([127, 0, 0, 1], 0).into())?;
//! let address = listener.local_address();
//! let options = ConnectOptions::new();
//! std::thread::scope(|scope| {
//!     let connecting = scope.spawn(|| client.connect(address, &options));
//!     server.accept(listener.wait(Some(Duration::from_secs(30)))?, &options)?;
//!     connecting.join().unwrap()
//! })?;
//!
//! // Posting gives the buffer away, and its completion gives it back.
//! let mut message = domain.create_buffer(5)?;
//! message.copy_from_slice(b"hello");
//! client.post(Work::send(message))?;
//! let received = receives.wait(Some(Duration::from_secs(30)))?.into_result()?;
//! assert_eq!(&received[..], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! # Memory
//!
//! There are two kinds. A [`Buffer`] is the local side of a piece of [`Work`]. It is a plain slice
//! while you hold it, and you cannot hold it while the device does. A [`SharedRegion`] is open to
//! peers at any moment, so it is only ever copied in and out.
//!
//! Objects keep alive what they depend on. Any of them may be dropped or forgotten in any order,
//! with work in flight.
//!
//! # Settings
//!
//! The device reads the same `SOFTVERBS_*` variables as the `softverbs` program, once in a process.

#![deny(missing_docs)]

mod backend;
mod completion;
mod connection;
mod device;
mod error;
mod memory;
mod queue_pair;
mod work;

pub use completion::{Completion, CompletionQueue, Status};
pub use connection::{ConnectOptions, ConnectRequest, Listener, Peer};
pub use device::{Device, DeviceInfo, PortInfo, ProtectionDomain};
pub use error::{Error, ErrorKind, Result};
pub use memory::{Buffer, RemoteAccess, RemoteRegion, SharedRegion};
pub use queue_pair::{QueueSizes, RcQueuePair};
pub use work::{Operation, PostError, Work};
