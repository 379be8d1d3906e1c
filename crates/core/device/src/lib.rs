//! The device: the objects of the verbs, around the state machines of `softverbs-proto`.
//!
//! Objects are handles that keep their parents alive and are destroyed by dropping them. Once a
//! [`Qp`] or an [`Mr`] has been dropped, nothing touches memory through it.
//!
//! From the top down, the modules are:
//!
//! - `objects` and `device`: the handles that a program holds.
//! - `management`, [`status`], `ports` and `exit`: what commands, the network and the end of the
//!   process do to a device.
//! - `receive`: where the links deliver.
//! - `qp`: a QP's state behind its lock, with its transport.
//! - `quota`: how many objects a device may have.

mod device;
mod exit;
mod glances;
mod management;
mod objects;
mod ports;
mod qp;
mod quota;
mod receive;
pub mod status;

pub use device::{Control, Device, Profile};
pub use management::{Management, StatusSection};
pub use objects::*;
pub use ports::PortMonitor;
pub use qp::subnet::warn_of_clash;
pub use qp::{Connection, PlainReceive, PlainSend, QpContext, QpTable, StreamState};
pub use softverbs_diagnostics::{fault, regions};
pub use softverbs_queues::{AsyncEvent, CompletionChannel, Dice, EventQueue, OpenMode};
