//! Why a QP fails (`--explain`), and what adapters may punish in its use (`--strict`).
//!
//! Causes are always recorded, since that happens only on the way to a failure:
//! [`Qp::last_error`](crate::Qp::last_error) and [`Cq::diagnose`](crate::Cq::diagnose) give them.

mod audit;
mod buffers;
mod causes;

pub(crate) use audit::audit_address_handle;
pub(crate) use buffers::PostedBuffers;
pub(crate) use causes::Diagnostics;
