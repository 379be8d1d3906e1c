//! Hosts and switches made of Linux's namespaces, for any user. It knows nothing of RDMA: the caller
//! brings the [`Driver`] that each host is to have.
//!
//! ```text
//! the caller
//! └─ the supervisor       user, pid, mount and network namespaces; a bridge for each rail
//!    └─ each host's init  pid, mount, network, IPC and UTS namespaces; a veth pair for each rail
//!       └─ jobs           the commands that run on that host
//! ```
//!
//! Each of the two kinds of process is the first of its pid namespace, so the kernel ends all that
//! lies below it when it dies, and nothing needs cleaning up. They run the code of `inside`, and listen
//! in the cluster's folder. A [`Cluster`] is a client of theirs, within the cluster or outside it.

mod cluster;
mod denial;
mod error;
mod folder;
#[doc(hidden)]
pub mod fuzz;
mod inside;
mod job;
mod layout;
mod linux;
mod message;
mod plan;
mod start;

pub use cluster::Cluster;
pub use denial::Denial;
pub use error::{Error, Result};
pub use folder::{Description, library_folder};
pub use job::{Job, Outcome, SignalRelay};
pub use layout::{Host, Layout, Rail, UnknownName};
pub use linux::signals::die_by;
pub use message::{JobSpec, Session};
pub use plan::{Driver, Plan};
pub use start::{Lifetime, Supervisor};
