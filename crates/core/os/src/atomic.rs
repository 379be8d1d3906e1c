//! The atomics of the lock-free protocols. In unit tests they are those of `softverbs-model`, so that
//! loom can check the code that ships.

#[cfg(not(test))]
pub use std::sync::atomic::{AtomicBool, AtomicU64};

#[cfg(test)]
pub use softverbs_model::{AtomicBool, AtomicU64, heavy_barrier, light_barrier};

#[cfg(not(test))]
pub use crate::barrier::{heavy_barrier, light_barrier};
