//! Why a QP fails (`--explain`), and what adapters may punish in its use (`--strict`).
//!
//! Causes are always recorded, since that happens only on the way to a failure:
//! the device's `Qp::last_error` and `Cq::diagnose` give them.

mod audit;
mod buffers;
mod causes;
mod keys;
mod receives;
mod sinks;

pub use audit::check_grh;
pub use buffers::PostedBuffers;
pub use causes::Diagnostics;
pub use receives::ReceiveQueue;
