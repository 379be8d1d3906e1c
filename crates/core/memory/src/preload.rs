//! What the preload does for the engine, in a process that has one.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// The preload reports the program's changes to its mappings to the `pinning` module, and runs
/// the fork handlers `copy_before_fork` and `install_in_child`.
pub struct Preload {
    /// Rises whenever the program may have blocked `SIGSEGV` or `SIGBUS`, or set a handler for one.
    pub signal_changes: &'static AtomicU64,
    /// Whether the program has asked for a `userfaultfd`.
    pub uses_userfaultfd: &'static AtomicBool,
    /// Called with `true` for each region that is pinned, and with `false` when none is left. It must
    /// not allocate.
    pub watch_mappings: fn(bool),
    /// Called during a call of the program's that takes these addresses from a region. It must not
    /// allocate.
    pub on_loss: fn(Range<usize>),
}

static PRELOAD: OnceLock<Preload> = OnceLock::new();

impl Preload {
    /// To be called before any memory is registered.
    pub fn attach(self) {
        PRELOAD.get_or_init(|| self);
    }

    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        PRELOAD.get()
    }
}
