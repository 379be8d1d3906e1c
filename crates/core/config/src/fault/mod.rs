//! What a fault is, and its text.

mod names;
mod parse;
mod spec;

pub use names::*;
pub use parse::FaultError;
pub use spec::*;
