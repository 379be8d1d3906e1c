//! Keys with no memory of their own: memory windows, null regions, and R_Keys that differ from their
//! L_Keys.
//!
//! They are reserved in the table of keys but never published there. So they are looked up only
//! after a miss in that table, and the direct route never uses them.

use std::collections::{HashMap, VecDeque};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use softverbs_proto::verbs::{Access, KeyError, PdId, Place, Window};
use softverbs_wire::{Key, Qpn};

/// The bits of a window's key that each bind chooses.
pub const CHOSEN_BITS: u32 = 0xff;

/// The key under which a window is stored, which is the same after every bind.
pub const fn window_id(key: Key) -> Key {
    Key(key.0 | CHOSEN_BITS)
}

/// Where a region's two keys differ, this gives each from the other. They share an entry of the table.
pub const fn other_key(key: Key) -> Key {
    Key(key.0 ^ 0x80)
}

/// How many freed windows are remembered, to explain a later use.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct WindowTable {
    pub windows: HashMap<Key, Window>,
    /// How many windows are bound to each region that has any.
    bound: HashMap<Key, u32>,
    pub null_regions: HashMap<Key, PdId>,
    /// By L_Key, what peers may do with each region whose R_Key differs.
    pub remote_rights: HashMap<Key, Access>,
    /// The ids of the windows that were freed last, newest first.
    pub freed: VecDeque<Key>,
}

impl WindowTable {
    pub fn remove(&mut self, key: Key) {
        let region = self.windows.remove(&window_id(key)).and_then(|window| window.region());
        self.count_bindings(region, None);
        self.freed.truncate(REMEMBERED);
        self.freed.push_front(window_id(key));
    }

    pub fn count_bindings(&mut self, before: Option<Key>, after: Option<Key>) {
        if let Some(region) = after {
            *self.bound.entry(region).or_default() += 1;
        }
        if let Some(region) = before
            && let Some(count) = self.bound.remove(&region).filter(|&count| count > 1)
        {
            self.bound.insert(region, count - 1);
        }
    }
}

/// An access holds the lock for reading throughout, so a change waits for those under way.
#[derive(Default)]
pub struct Windows(RwLock<WindowTable>);

impl Windows {
    pub fn read(&self) -> RwLockReadGuard<'_, WindowTable> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, WindowTable> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn are_bound_to(&self, region: Key) -> bool {
        self.read().bound.contains_key(&region)
    }

    /// Runs `access` on the place in a region to which a window or an R_Key translates `place` for `qp`.
    /// Returns `None` for a null region.
    #[cold]
    pub fn follow<T>(
        &self,
        (place, len): (&Place, u64),
        qp: Qpn,
        access: impl FnOnce(&Place) -> Result<T, KeyError>,
    ) -> Result<Option<T>, KeyError> {
        let table = self.read();
        if let Some(window) = table.windows.get(&window_id(place.key)) {
            return access(&window.translate(place, len, qp)?).map(Some);
        }
        let key = other_key(place.key);
        if let Some(rights) = table.remote_rights.get(&key)
            && place.needs.intersects(Access::REMOTE)
        {
            if !rights.contains(place.needs & Access::REMOTE) {
                return Err(KeyError::Rights);
            }
            return access(&Place { key, needs: place.needs - Access::REMOTE, ..*place }).map(Some);
        }
        match table.null_regions.get(&place.key) {
            Some(&pd) if pd != place.pd => Err(KeyError::Domain),
            Some(_) if !place.needs.intersects(Access::REMOTE) => Ok(None),
            _ => Err(KeyError::Unknown),
        }
    }

    /// Binds or invalidates the window that `key` names.
    pub fn edit(
        &self,
        key: Key,
        edit: impl FnOnce(&mut Window) -> Result<(), KeyError>,
    ) -> Result<(), KeyError> {
        let mut table = self.write();
        let window = table.windows.get_mut(&window_id(key)).ok_or(KeyError::Unknown)?;
        let before = window.region();
        edit(window)?;
        let after = window.region();
        table.count_bindings(before, after);
        Ok(())
    }
}
