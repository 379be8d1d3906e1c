//! The atomics of the lock-free protocols. In unit tests they are those of `softverbs-model`, so that
//! loom can check the code that ships.

#[cfg(not(test))]
pub use softverbs_os::barrier::{heavy_barrier, light_barrier};
#[cfg(not(test))]
pub use softverbs_os::sched::back_off;
#[cfg(not(test))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(test)]
pub use softverbs_model::{
    AtomicBool, AtomicU32, AtomicU64, back_off, fence, heavy_barrier, light_barrier,
};
