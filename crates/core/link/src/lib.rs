//! What carries a device's packets: [shared memory](shm), [RoCEv2](roce) and [TCP](tcp), and the
//! thread that serves them while the program does not poll.
//!
//! A link knows no QP. It hands what arrives to a [`shm::Receiver`] or a [`roce::Receiver`], by QP
//! number. A QP keeps its [`Routes`], and sends through a [`Transmitter`] while it is locked.

mod agent;
mod atomic;
mod environment;
mod gather;
mod links;
#[cfg(test)]
mod models;
pub mod progress;
pub mod roce;
mod route;
pub mod shm;
pub mod tcp;
mod transmitter;

pub use agent::{Agent, Notice};
pub use environment::Environment;
pub use gather::Gatherer;
pub use links::{Links, Membership};
pub use route::{Route, Routes};
pub use transmitter::{ArrivalPath, Transmitter};
