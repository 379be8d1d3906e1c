//! The programs that are measured: how each is started, and where its figure is in its output.

pub mod ipoib;
pub mod mpi;
pub mod own;
pub mod perftest;
mod program;
pub mod sockets;
pub mod storage;
pub mod ucx;

pub use program::{Metric, Program};
