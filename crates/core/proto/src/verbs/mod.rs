//! The verb core: what a queue pair does on every link.
//!
//! Checking a key, taking a receive, placing bytes, completing in order and flushing on error
//! happen here. A transport only carries requests and reports their outcome.

mod attr;
mod completion;
mod counter;
mod error;
mod host;
mod inbound;
mod memory;
mod migration;
mod qp;
mod recv_queue;
mod send_queue;
mod slots;
mod subnet;
mod transition;
mod window;
mod work;

pub use attr::{Address, AlternatePath, MigState, QpAttr, QpCaps, QpMask, QpState, QpType};
pub use completion::{Completion, Network, Opcode, Origin, Queue, Status};
pub use counter::Counter;
pub use error::{Discard, ModifyError, PostError};
pub use host::{Host, QpEvent};
pub use inbound::{Delivery, PlaceError, WriteCursor};
pub use memory::{Access, KeyError, Memory, PdId, Place, Region};
pub use migration::PathOwner;
pub use qp::{Core, QpSpec};
pub use recv_queue::{Receive, RecvQueue};
pub use send_queue::{Buffers, SendQueue, Wqe};
pub use window::{Bind, KeyChange, Window, WindowType};
pub use work::{Data, Destination, MAX_MESSAGE, Operation, Remote, SendFlags, SendRequest, Sge};
