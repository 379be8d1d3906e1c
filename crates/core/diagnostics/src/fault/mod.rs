//! Faults on demand.
//!
//! A [`Fault`](softverbs_config::Fault) says what goes wrong, where and when. A device's
//! [`FaultTable`] counts the occasions at which each could be injected, and decides from the count
//! and the seed alone. The fast path only tests a flag; all that is here lies behind it.

mod delay_queue;
mod qp;
mod stream;
mod table;
mod verdict;

pub use delay_queue::DelayedPacket;
pub use delay_queue::REORDER_WAIT;
pub use qp::QpFaults;
pub use stream::{FaultyTcp, Stalls};
pub use table::{FaultHistory, FaultTargets};
pub use table::{FaultReport, FaultTable, Site, random_seed};
pub use verdict::FaultVerdict;
