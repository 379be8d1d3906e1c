//! The objects of the verbs, as a program holds them.

mod buffer;
mod context;
mod cq;
mod memory;
mod qp;
mod srq;
mod xrc;

pub use buffer::Buffer;
pub use context::{Ah, Context, Pd};
pub use cq::{Cq, clock};
pub use memory::{Mr, Mw, NullMr};
pub use qp::{Qp, QpInit, ReceiveBatch, SendBatch, SendPermit};
pub use srq::{Srq, SrqAttr};
pub use xrc::Xrcd;
