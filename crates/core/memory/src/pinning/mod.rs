//! Making registered memory behave as if its pages were pinned.
//!
//! Pages cannot be pinned without privilege, but they can be moved to a mapping of ours. The preload
//! passes each call that could take pages away to the functions here. If the call concerns a region,
//! they block its accesses, save its pages, let the call proceed, and then point the region at the
//! saved pages.
//!
//! Allocators make such calls while they hold their locks, so nothing in this module may allocate.

mod access;
mod calls;
mod change;
mod extents;
mod intervals;
mod pages;

use std::ptr::NonNull;

use softverbs_proto::verbs::Region;
use softverbs_wire::Key;

pub use access::peek;
pub(crate) use access::{is_detached, transfer};
pub use calls::{
    detach_segment, discard, discard_lazily, protect, punch, reallocate, release_scattered,
    release_top, remap, unmap, unmap_block,
};
use extents::{ExtentTable, RegionKey};
use intervals::Id;
pub use pages::whole_pages;

use crate::keys::{Backing, Keys};
use crate::vma::Vma;

/// A published key whose pages are kept. Dropping it withdraws the key.
#[derive(Debug)]
pub(crate) struct PinnedRegion {
    table: &'static ExtentTable,
    first: Id,
}

impl PinnedRegion {
    /// Publishes `key` for the memory that `vmas` cover, of which there must be some.
    ///
    /// # Safety
    /// `keys` must stay where it is until the pin is dropped.
    pub unsafe fn new(
        (keys, key): (&Keys, Key),
        region: &Region,
        backing: Backing,
        vmas: &[Vma],
    ) -> Self {
        let table = ExtentTable::get_or_make();
        let mut extents = table.lock();
        let first = extents.add_region(RegionKey { keys: NonNull::from(keys), key }, vmas);
        keys.publish(key, region, &Backing { first_extent: Some(first), ..backing });
        Self { table, first }
    }

    /// Gives the key the PD, the rights and the first address of `region`.
    pub fn change_rights(&self, region: &Region) {
        let extents = self.table.lock();
        extents.tree[self.first]
            .owner
            .inspect(|owner| owner.keys().change_rights(owner.key, region));
    }
}

impl Drop for PinnedRegion {
    fn drop(&mut self) {
        if !self.table.is_inherited() {
            self.table.lock().remove_region(self.first);
        }
    }
}
