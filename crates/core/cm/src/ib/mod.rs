//! Ids over the InfiniBand CM: their calls become its messages.

mod active;
mod attributes;
mod faults;
mod messages;
mod names;
mod outgoing;
mod passive;
mod ports;
mod silence;
mod state;
mod transport;

pub(crate) use self::state::IbCm;
