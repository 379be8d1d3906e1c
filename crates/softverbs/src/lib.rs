//! RDMA from safe Rust: develop and test on any Linux machine, and deploy on adapters.
//!
//! ```
//! use softverbs::{ConnectOptions, Device, QueuePairOptions, Work};
//!
//! # fn main() -> softverbs::Result<()> {
//! let device = Device::open_default()?;
//! let domain = device.create_domain()?;
//! let sends = device.create_completion_queue(32)?;
//! let receives = device.create_completion_queue(32)?;
//! let options = QueuePairOptions::reliable(&sends).receive_completions(&receives);
//! let server = domain.create_queue_pair(&options)?;
//! let client = domain.create_queue_pair(&options)?;
//! server.post(Work::receive(domain.create_buffer(64)?))?;
//!
//! let listener = device.listen(([127, 0, 0, 1], 0))?;
//! client.start_connect(listener.local_address(), &ConnectOptions::new())?;
//! server.accept(listener.wait(None)?, &ConnectOptions::new())?;
//! client.wait_connected()?;
//!
//! // Posting gives the buffer away, and its completion gives it back.
//! client.post(Work::send(domain.create_buffer_from("hello")?))?;
//! let message = receives.wait(None)?.into_buffer()?;
//! assert_eq!(&message[..], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! # Memory
//!
//! A [`Buffer`] is the local side of a piece of [`Work`]. While you own it, it is a plain slice.
//! Posting it gives it away until its completion, so you cannot touch it while the device does. To
//! avoid allocating, take buffers from a [`BufferPool`] and post them again as they come back.
//! Peers may access a [`SharedRegion`] at any moment, so you can only copy into and out of it.
//!
//! Objects keep alive what they depend on. Any of them may be dropped or forgotten in any order,
//! with work in flight. All are `Send` and `Sync`. After a `fork`, the child must open the device
//! afresh.
//!
//! # Waiting
//!
//! A [`CompletionQueue`], a [`Listener`] and a device's [`Events`] each have `poll`, which never
//! waits, `wait`, which sleeps, and a descriptor for an event loop. With the feature `tokio`, the
//! module `tokio` lets you await them.
//!
//! # Adapters and tests
//!
//! With `SOFTVERBS_BACKEND=system`, the same program runs on the system's adapters: see [`Backend`].
//! A [`Fabric`] is a private network, with faults, for a test of your own.
//!
//! # Settings
//!
//! The device reads the same `SOFTVERBS_*` variables as the `softverbs` program, once in a process.

#![deny(missing_docs)]

mod agent;
mod backend;
mod completion;
mod completion_queue;
mod destination;
mod device;
mod discovery;
mod domain;
mod event;
mod fabric;
mod in_flight;
pub mod keeper;
mod listener;
mod memory;
mod queue_pair;
#[cfg(feature = "tokio")]
pub mod tokio;
mod types;
mod work;

pub use completion::{Completion, Sender};
pub use completion_queue::CompletionQueue;
pub use destination::{Destination, GRH_LEN};
pub use device::{Device, StatusSection};
pub use discovery::Backend;
pub use domain::ProtectionDomain;
pub use event::Events;
pub use fabric::{Fabric, Host};
pub use listener::{ConnectRequest, Listener};
pub use memory::{
    Buffer, BufferPool, LentBuffer, MemoryWindow, Payload, Proxy, ProxyRegion, RegionOptions,
    RemoteAccess, RemoteRegion, Segment, SharedRegion,
};
pub use queue_pair::{Endpoint, QueuePair, QueuePairOptions, SharedReceiveQueue};
pub use softverbs_os::wait::give_way;
pub use types::*;
pub use work::{Operation, PostError, Work};
