//! What a device tells its user: the errors of calls, its counters, its objects, and explanations.

mod counters;
mod error;
pub mod explain;
pub mod resources;

pub use counters::{
    Carrier, Congestion, Counters, CountersFile, HostCounts, LentMeter, Meter, PortCounts, Traffic,
};
pub use error::{Error, Result, check_epoch, within};
