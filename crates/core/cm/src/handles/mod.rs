//! What a program holds: ids and event channels, which may span several devices.

mod channel;
mod devices;
mod id;

pub use self::channel::{Channel, Event};
pub use self::id::Id;
