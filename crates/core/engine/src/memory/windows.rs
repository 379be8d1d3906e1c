//! Keys with no memory of their own: windows, and regions that lead nowhere.
//!
//! They are reserved in the table of keys but never published there. So they are looked for only
//! once that table has said no, and the direct route never uses them.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use softverbs_proto::verbs::{Access, KeyChange, KeyError, PdId, Place, Window, WindowType};
use softverbs_wire::{Key, Qpn};

use super::Keys;
use crate::context::Share;
use crate::fault::Call;
use crate::{Pd, Result};

/// The bits of a window's key that each bind chooses.
const CHOSEN_BITS: u32 = 0xff;

/// What all keys of one window have in common.
const fn name(key: Key) -> Key {
    Key(key.0 | CHOSEN_BITS)
}

#[derive(Default)]
struct Table {
    windows: HashMap<Key, Window>,
    /// How many windows are bound to each region that has any.
    bound: HashMap<Key, u32>,
    null_regions: HashMap<Key, PdId>,
}

impl Table {
    fn count_bindings(&mut self, before: Option<Key>, after: Option<Key>) {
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
pub struct Windows(RwLock<Table>);

impl Windows {
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn are_bound_to(&self, region: Key) -> bool {
        self.read().bound.contains_key(&region)
    }

    /// Runs `access` on the place in a region that `place` leads to through `qp`. Returns `None`
    /// if it leads nowhere on purpose.
    #[cold]
    pub fn follow<T>(
        &self,
        (place, len): (&Place, u64),
        qp: Qpn,
        access: impl FnOnce(&Place) -> Result<T, KeyError>,
    ) -> Result<Option<T>, KeyError> {
        let table = self.read();
        if let Some(window) = table.windows.get(&name(place.key)) {
            return access(&window.translate(place, len, qp)?).map(Some);
        }
        match table.null_regions.get(&place.key) {
            Some(&pd) if pd != place.pd => Err(KeyError::Domain),
            Some(_) if !place.needs.intersects(Access::REMOTE) => Ok(None),
            _ => Err(KeyError::Unknown),
        }
    }

    /// For a request that was posted to `qp`.
    pub fn change(
        &self,
        regions: &Keys,
        (pd, qp): (PdId, Qpn),
        change: &KeyChange,
    ) -> Result<(), KeyError> {
        match change {
            KeyChange::Bind(bind) => {
                self.edit(bind.rkey, |window| window.bind(regions, (pd, qp), bind))
            }
            &KeyChange::Invalidate(key) => {
                self.edit(key, |window| window.invalidate(pd, key, None))
            }
        }
    }

    /// For a Send with Invalidate that has arrived at `qp`.
    pub fn invalidate(&self, (pd, qp): (PdId, Qpn), key: Key) -> Result<(), KeyError> {
        self.edit(key, |window| window.invalidate(pd, key, Some(qp)))
    }

    fn edit(
        &self,
        key: Key,
        edit: impl FnOnce(&mut Window) -> Result<(), KeyError>,
    ) -> Result<(), KeyError> {
        let mut table = self.write();
        let window = table.windows.get_mut(&name(key)).ok_or(KeyError::Unknown)?;
        let before = window.region();
        edit(window)?;
        let after = window.region();
        table.count_bindings(before, after);
        Ok(())
    }
}

/// A memory window. Dropping it unbinds it, and waits until nobody is using its key.
#[derive(Debug)]
pub struct Mw {
    _share: Share,
    pd: Arc<Pd>,
    key: Key,
}

/// An L_Key under which every address reads as zeros and takes any write.
#[derive(Debug)]
pub struct NullMr {
    pd: Arc<Pd>,
    key: Key,
}

impl Pd {
    pub fn alloc_mw(self: &Arc<Self>, kind: WindowType) -> Result<Mw> {
        let node = self.node()?;
        node.check_call(Call::AllocMw)?;
        let _share = node.quotas.mws.take()?;
        let key = node.keys.reserve(CHOSEN_BITS)?;
        node.windows.write().windows.insert(name(key), Window::new(kind, self.id(), key));
        Ok(Mw { _share, pd: Arc::clone(self), key })
    }

    pub fn alloc_null_mr(self: &Arc<Self>) -> Result<NullMr> {
        let node = self.node()?;
        let key = node.keys.reserve(0)?;
        node.windows.write().null_regions.insert(key, self.id());
        Ok(NullMr { pd: Arc::clone(self), key })
    }
}

impl Mw {
    /// Its key before the first bind.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The key that it gets from a bind that asks for `wanted`, of which only the low byte counts.
    pub fn key_like(&self, wanted: Key) -> Key {
        Key(self.key.0 & !CHOSEN_BITS | wanted.0 & CHOSEN_BITS)
    }
}

impl NullMr {
    pub fn key(&self) -> Key {
        self.key
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        let Ok(node) = self.pd.node() else { return };
        let mut table = node.windows.write();
        let region = table.windows.remove(&name(self.key)).and_then(|window| window.region());
        table.count_bindings(region, None);
        // Any of its keys may have been given out, so the entry goes on after the last of them.
        node.keys.release(name(self.key));
    }
}

impl Drop for NullMr {
    fn drop(&mut self) {
        let Ok(node) = self.pd.node() else { return };
        node.windows.write().null_regions.remove(&self.key);
        node.keys.release(self.key);
    }
}
