//! Processes, namespaces and files, each of which is removed when its owner is dropped.

pub mod interrupt;
mod line;
pub mod network;
mod process;
pub mod workspace;

pub use line::Line;
pub use process::{Log, Process};
