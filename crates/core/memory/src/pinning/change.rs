//! One call of the program's that changes mappings under pinned regions.
//!
//! The table is not locked while the call runs. It passes through the memory hooks of UCX, libfabric
//! or Open MPI, which may deregister regions, and which make the system call through us once more.

use std::ops::Range;

use rustix::param::page_size;

use super::extents::{Extent, ExtentTable, Extents, State};
use super::intervals::{Id, Position};
use super::pages::{self, SavedPages, whole_pages};
use crate::preload::Preload;
use crate::vma::Sharing;

/// How to save pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SaveMethod {
    /// The program is giving them up, so private ones may leave its mapping at once.
    Take,
    /// The program's mapping must stay as it is.
    Copy,
    /// Map shared pages a second time, and leave private ones.
    View,
}

/// Blocks the accesses to the extents that it holds. Dropping it restores and releases those that it
/// still holds.
pub struct MappingChange {
    table: &'static ExtentTable,
    number: u64,
    pages: Range<usize>,
}

impl MappingChange {
    /// Holds the parts in `pages` of the extents that `picks`, if there are any. On return no thread
    /// and no peer is using them.
    pub fn begin(pages: Range<usize>, picks: impl Fn(&Extent, usize) -> bool) -> Option<Self> {
        Self::begin_waiting_for(pages, picks, |_| true)
    }

    /// Like [`Self::begin`], but accesses that are under way go on where `waits` returns `false`.
    pub fn begin_waiting_for(
        pages: Range<usize>,
        picks: impl Fn(&Extent, usize) -> bool,
        waits: impl Fn(&Extent) -> bool,
    ) -> Option<Self> {
        // The kernel refuses such a range or does nothing with it.
        if pages.is_empty() {
            return None;
        }
        let table = ExtentTable::get()?;
        let mut extents = table.lock();
        extents.changes += 1;
        let (number, mut cursor, mut holds_any) = (extents.changes, None, false);
        while let Some(id) = extents.tree.next_overlap(&pages, &mut cursor) {
            let extent = extents.tree[id];
            let is_free = extent.change.is_none() && extent.state != State::Lost;
            if is_free && picks(&extent, extents.tree.range(id).start) {
                let owner = extent.owner.inspect(|owner| owner.keys().divert(owner.key));
                if let Some(owner) = owner.filter(|_| waits(&extent)) {
                    owner.keys().await_accesses(owner.key);
                }
                let id = extents.clip(id, &pages);
                extents.tree[id].change = Some(number);
                holds_any = true;
            }
        }
        holds_any.then(|| Self { table, number, pages })
    }

    /// The next extent in `pages` that this change holds and that `picks`.
    fn next(
        &self,
        extents: &Extents,
        (pages, cursor): (&Range<usize>, &mut Option<Position>),
        picks: impl Fn(&Extent) -> bool,
    ) -> Option<Id> {
        std::iter::from_fn(|| extents.tree.next_overlap(pages, cursor))
            .find(|&id| extents.tree[id].change == Some(self.number) && picks(&extents.tree[id]))
    }

    /// Calls `act` for the part in `pages` of each extent that this change holds.
    fn for_each(
        &self,
        extents: &mut Extents,
        pages: &Range<usize>,
        mut act: impl FnMut(&mut Extents, Id),
    ) {
        let mut cursor = None;
        while let Some(id) = self.next(extents, (pages, &mut cursor), |_| true) {
            let id = extents.clip(id, pages);
            act(extents, id);
        }
    }

    /// The first run of `pages` that is covered by held extents which `picks` and which share pages
    /// with each other, and the first of those. Such a run lies in one mapping.
    fn first_run(
        &self,
        extents: &Extents,
        pages: &Range<usize>,
        picks: impl Fn(&Extent) -> bool,
    ) -> Option<(Range<usize>, Id)> {
        let mut cursor = None;
        let first = self.next(extents, (pages, &mut cursor), &picks)?;
        let mut run = whole_pages(extents.tree.range(first));
        run = run.start.max(pages.start)..run.end.min(pages.end);
        while let Some(id) = self.next(extents, (&run, &mut cursor), &picks) {
            run.end = run.end.max(whole_pages(extents.tree.range(id)).end).min(pages.end);
        }
        Some((run, first))
    }

    /// Saves each run of `pages` that is not yet saved, in the mapping that `make` returns.
    fn save_with(
        &self,
        extents: &mut Extents,
        mut pages: Range<usize>,
        make: impl Fn(Range<usize>, &Extent) -> Option<SavedPages>,
    ) {
        while let Some((run, first)) = self.first_run(extents, &pages, |it| it.saved.is_none()) {
            let saved = make(run.clone(), &extents.tree[first]);
            self.for_each(extents, &run, |extents, id| {
                let offset = extents.tree.range(id).start - run.start;
                extents.tree[id].saved = saved.map(|saved| saved.offset(offset));
            });
            pages.start = run.end;
        }
    }

    /// How many bytes of registered pages it holds.
    pub fn len(&self) -> usize {
        let (extents, mut pages, mut len) = (self.table.lock(), self.pages.clone(), 0);
        while let Some((run, _)) = self.first_run(&extents, &pages, |_| true) {
            (len, pages.start) = (len + run.len(), run.end);
        }
        len
    }

    /// Saves the held bytes in `pages` from the program's call.
    ///
    /// # Safety
    /// For [`SaveMethod::Take`], the program must have asked to be rid of the pages.
    pub unsafe fn save(&self, pages: Range<usize>, method: SaveMethod) {
        // SAFETY: the pages are registered, and the caller vouches for taking them.
        self.save_with(&mut self.table.lock(), pages, |run, extent| unsafe {
            let uncopied = match (method, extent.sharing) {
                (SaveMethod::Copy, _) | (SaveMethod::View, Some(Sharing::Private)) => None,
                (SaveMethod::Take, Some(Sharing::Private)) => SavedPages::take(run.clone()),
                (SaveMethod::Take, None) => {
                    SavedPages::view(run.clone()).or_else(|| SavedPages::take(run.clone()))
                }
                (SaveMethod::Take | SaveMethod::View, _) => SavedPages::view(run.clone()),
            };
            uncopied
                .or_else(|| (method != SaveMethod::View).then(|| SavedPages::copy(run)).flatten())
        });
    }

    /// The program no longer has `pages`. Regions go on with the saved pages, or else with zeros.
    pub fn detach(&self, pages: Range<usize>) {
        self.detach_locked(&mut self.table.lock(), pages);
    }

    fn detach_locked(&self, extents: &mut Extents, pages: Range<usize>) {
        self.report_loss(extents, &pages);
        self.save_with(extents, pages.clone(), |run, _| SavedPages::zeroed(run.len()));
        self.switch_to_saved(extents, &pages, Some(State::Lost));
    }

    fn report_loss(&self, extents: &Extents, pages: &Range<usize>) {
        if !pages.is_empty() && self.next(extents, (pages, &mut None), |_| true).is_some() {
            Preload::get().inspect(|preload| (preload.on_loss)(pages.clone()));
        }
    }

    /// Moves the extents in `pages` to their saved pages, and releases them. Those that have none
    /// stay where they are, in the state `otherwise` if there is one.
    fn switch_to_saved(
        &self,
        extents: &mut Extents,
        pages: &Range<usize>,
        otherwise: Option<State>,
    ) {
        // An extent whose region is gone unmaps the kept pages that no other extent lies in. So such
        // extents are listed, and removed only when all have moved.
        let mut ownerless = None;
        self.for_each(extents, pages, |extents, id| {
            let (extent, len) = (extents.tree[id], extents.tree.range(id).len());
            extents.tree[id].state =
                extent.saved.map(|_| State::Kept).or(otherwise).unwrap_or(extent.state);
            if let Some(SavedPages { address, .. }) = extent.saved {
                extents.tree.set_range(id, address..address + len);
                // SAFETY: the saved pages lie in a mapping of ours.
                unsafe { pages::keep(whole_pages(address..address + len)) };
            }
            match extent.owner {
                Some(_) => extents.release(id),
                None => {
                    (extents.tree[id].change, extents.tree[id].next) = (None, ownerless.replace(id))
                }
            }
        });
        while let Some(id) = ownerless {
            ownerless = extents.tree[id].next;
            extents.release(id);
        }
    }

    /// Detaches the pages that were saved and that the call has discarded.
    pub fn detach_discarded(&self) {
        let (mut extents, mut pages) = (self.table.lock(), self.pages.clone());
        while let Some((run, _)) = self.first_run(&extents, &pages, |it| it.saved.is_some()) {
            let mut each = run.clone().step_by(page_size());
            while let Some(start) = each.find(|&page| pages::is_discarded(page)) {
                let end = each.find(|&page| !pages::is_discarded(page)).unwrap_or(run.end);
                self.detach_locked(&mut extents, start..end);
            }
            pages.start = run.end;
        }
    }

    /// The kernel has moved `pages` so that they begin at `to`.
    pub fn follow(&self, pages: Range<usize>, to: usize) {
        let mut extents = self.table.lock();
        if to != pages.start {
            self.report_loss(&extents, &pages);
        }
        self.for_each(&mut extents, &pages, |extents, id| {
            let moved = |address: usize| address.wrapping_sub(pages.start).wrapping_add(to);
            let Range { start, end } = extents.tree.range(id);
            extents.tree.set_range(id, moved(start)..moved(end));
            if let Some(Sharing::Shared { origin, .. }) = &mut extents.tree[id].sharing {
                *origin = moved(*origin);
            }
            extents.release(id);
        });
    }

    /// The program's mapping is now in `state`. `None` means that its call has failed, perhaps halfway.
    pub fn protect(&self, state: Option<State>) {
        self.switch_to_saved(&mut self.table.lock(), &self.pages, state);
    }

    /// Makes each held page dirty, without changing a byte.
    pub fn touch(&self) {
        let (extents, mut pages) = (self.table.lock(), self.pages.clone());
        while let Some((run, _)) = self.first_run(&extents, &pages, |_| true) {
            // SAFETY: the pages are registered.
            run.clone().step_by(page_size()).for_each(|page| unsafe { pages::touch(page) });
            pages.start = run.end;
        }
    }

    /// Undoes the saving of the extents that it still holds.
    pub fn put_back(&self) {
        let (mut extents, mut pages) = (self.table.lock(), self.pages.clone());
        while let Some((run, first)) = self.first_run(&extents, &pages, |it| it.saved.is_some()) {
            let lead = extents.tree.range(first).start - run.start;
            if let Some(saved) = extents.tree[first].saved {
                let saved = SavedPages { address: saved.address - lead, ..saved };
                // SAFETY: extents that share pages were saved together, and none has moved there.
                unsafe { pages::put_back(run.clone(), saved) };
            }
            self.for_each(&mut extents, &run, |extents, id| extents.tree[id].saved = None);
            pages.start = run.end;
        }
    }
}

impl Drop for MappingChange {
    fn drop(&mut self) {
        self.put_back();
        self.for_each(&mut self.table.lock(), &self.pages, Extents::release);
    }
}
