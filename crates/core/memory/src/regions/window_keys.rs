//! Allocating and freeing memory windows and null regions.

use std::sync::Arc;

use softverbs_proto::verbs::{PdId, Window, WindowType};
use softverbs_report::Result;
use softverbs_wire::Key;

use super::MemoryTable;
use super::windows::{CHOSEN_BITS, window_id};

/// The key of a memory window. Dropping it unbinds the window, and waits until nobody is using it.
#[derive(Debug)]
pub struct WindowKey(Arc<MemoryTable>, Key);

/// An L_Key under which every address reads as zeros and takes any write.
#[derive(Debug)]
pub struct NullKey(Arc<MemoryTable>, Key);

impl MemoryTable {
    pub fn alloc_window(self: &Arc<Self>, pd: PdId, kind: WindowType) -> Result<WindowKey> {
        let key = self.keys.reserve(CHOSEN_BITS)?;
        self.windows.write().windows.insert(window_id(key), Window::new(kind, pd, key));
        Ok(WindowKey(Arc::clone(self), key))
    }

    pub fn alloc_null_key(self: &Arc<Self>, pd: PdId) -> Result<NullKey> {
        let key = self.keys.reserve(0)?;
        self.windows.write().null_regions.insert(key, pd);
        Ok(NullKey(Arc::clone(self), key))
    }
}

impl WindowKey {
    /// Its key before the first bind.
    pub fn key(&self) -> Key {
        self.1
    }

    /// The key that it gets from a bind that asks for `wanted`, of which only the low byte counts.
    pub fn key_like(&self, wanted: Key) -> Key {
        Key(self.1.0 & !CHOSEN_BITS | wanted.0 & CHOSEN_BITS)
    }
}

impl NullKey {
    pub fn key(&self) -> Key {
        self.1
    }
}

impl Drop for WindowKey {
    fn drop(&mut self) {
        let Self(memory, key) = self;
        if !memory.epoch.is_inherited() {
            memory.windows.write().remove(*key);
            // Any of its keys may have been given out, so the entry's next key follows them all.
            memory.keys.release(window_id(*key));
        }
    }
}

impl Drop for NullKey {
    fn drop(&mut self) {
        let Self(memory, key) = self;
        if !memory.epoch.is_inherited() {
            memory.windows.write().null_regions.remove(key);
            memory.keys.release(*key);
        }
    }
}
