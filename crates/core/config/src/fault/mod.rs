//! What a fault is, and its text.

mod names;
mod parse;
mod spec;

pub use names::{CALLS, Call, MESSAGES};
pub use parse::FaultError;
pub use spec::{
    CERTAIN, Direction, Effect, Fault, MAX_FAULTS, Messages, Occasion, Scope, Trigger, Victim,
};
