//! The memory regions and windows of a device.

pub mod access;
pub mod device_memory;
mod misuse;
pub mod pages;
pub mod paging;
pub mod registration;
pub mod window_keys;
mod windows;

use std::sync::{Arc, atomic::AtomicU64};

use softverbs_config::limits::Limits;
use softverbs_os::Epoch;

use self::windows::Windows;
use crate::keys::Keys;

/// The regions and windows of one device.
pub struct MemoryTable {
    pub keys: Keys,
    windows: Windows,
    limits: Limits,
    /// The bytes that an adapter would have pinned.
    locked: AtomicU64,
    epoch: Epoch,
}

impl MemoryTable {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Self::with_keys(Keys::new(), limits)
    }

    /// For `--shake`.
    pub fn with_unusual_keys(limits: &Limits) -> Arc<Self> {
        Self::with_keys(Keys::new().with_top_bit(), limits)
    }

    fn with_keys(keys: Keys, limits: &Limits) -> Arc<Self> {
        let (windows, locked) = Default::default();
        let (limits, epoch) = (*limits, Epoch::current());
        Arc::new(Self { keys, windows, limits, locked, epoch })
    }
}

impl std::fmt::Debug for MemoryTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryTable").finish_non_exhaustive()
    }
}
