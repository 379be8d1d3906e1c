//! What a device has done, and what it has dropped.
//!
//! Each QP counts in a [`Meter`]. A device's [`Counters`] sum them for `softverbs status`, for the
//! file of `--counters`, and for the ports' counters, which all processes of a host share.

mod device;
mod file;
mod line;
mod meter;
mod ports;
mod table;

pub use device::{Counters, LentMeter};
pub use file::CountersFile;
pub(crate) use file::open;
pub use meter::{Carrier, Meter, Traffic};
pub use ports::{HostCounts, PortCounts};
pub use table::Congestion;
