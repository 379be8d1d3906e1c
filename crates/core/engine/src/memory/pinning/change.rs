//! One call of the program's that changes mappings under pinned regions.
//!
//! The table is not locked while the call runs. It passes through the memory hooks of UCX, libfabric
//! or Open MPI, which may deregister regions, and which make the system call through us once more.

use std::ops::Range;

use rustix::param::page_size;

use super::extents::{Extent, Extents, State, Table};
use super::intervals::{Id, Position};
use super::pages::{self, Aside, whole_pages};
use crate::memory::vma::Sharing;

/// How to set pages aside.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// The program is giving them up, so private ones may leave its mapping at once.
    Take,
    /// The program's mapping must stay as it is.
    Copy,
    /// Map shared pages a second time, and leave private ones.
    View,
}

/// Holds up the accesses to some extents. Dropping it lets go of those that it still holds, as they
/// were before.
pub struct Change {
    table: &'static Table,
    number: u64,
    pages: Range<usize>,
}

impl Change {
    /// Holds the parts in `pages` of the extents that `picks`, if there are any. On return no thread
    /// and no peer is using them.
    pub fn begin(pages: Range<usize>, picks: impl Fn(&Extent, usize) -> bool) -> Option<Self> {
        Self::begin_waiting_for(pages, picks, |_| true)
    }

    /// Like [`Self::begin`], but accesses that are under way go on in the extents that `waits` refuses.
    pub fn begin_waiting_for(
        pages: Range<usize>,
        picks: impl Fn(&Extent, usize) -> bool,
        waits: impl Fn(&Extent) -> bool,
    ) -> Option<Self> {
        // The kernel refuses such a range or does nothing with it.
        if pages.is_empty() {
            return None;
        }
        let table = Table::get()?;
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

    /// Gives each run of `pages` that has no place aside the one that `make` returns.
    fn place(
        &self,
        extents: &mut Extents,
        mut pages: Range<usize>,
        make: impl Fn(Range<usize>, &Extent) -> Option<Aside>,
    ) {
        while let Some((run, first)) = self.first_run(extents, &pages, |it| it.aside.is_none()) {
            let aside = make(run.clone(), &extents.tree[first]);
            self.for_each(extents, &run, |extents, id| {
                let offset = extents.tree.range(id).start - run.start;
                extents.tree[id].aside = aside.map(|aside| aside.offset(offset));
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
    /// For [`Method::Take`], the program must have asked to be rid of the pages.
    pub unsafe fn set_aside(&self, pages: Range<usize>, method: Method) {
        // SAFETY: the pages are registered, and the caller vouches for taking them.
        self.place(&mut self.table.lock(), pages, |run, extent| unsafe {
            let uncopied = match (method, extent.sharing) {
                (Method::Copy, _) | (Method::View, Some(Sharing::Private)) => None,
                (Method::Take, Some(Sharing::Private)) => Aside::take(run.clone()),
                (Method::Take, None) => {
                    Aside::view(run.clone()).or_else(|| Aside::take(run.clone()))
                }
                (Method::Take | Method::View, _) => Aside::view(run.clone()),
            };
            uncopied.or_else(|| (method != Method::View).then(|| Aside::copy(run)).flatten())
        });
    }

    /// The program no longer has `pages`. Regions go on with what was set aside, or else with zeros.
    pub fn detach(&self, pages: Range<usize>) {
        self.detach_locked(&mut self.table.lock(), pages);
    }

    fn detach_locked(&self, extents: &mut Extents, pages: Range<usize>) {
        self.place(extents, pages.clone(), |run, _| Aside::zeroed(run.len()));
        self.settle(extents, &pages, Some(State::Lost));
    }

    /// Moves the extents in `pages` to their places aside, and lets go of them. Those that have none
    /// stay where they are, in the state `otherwise` if there is one.
    fn settle(&self, extents: &mut Extents, pages: &Range<usize>, otherwise: Option<State>) {
        // An extent whose region is gone unmaps the kept pages that no other extent lies in. So those
        // are listed, and go when all have moved.
        let mut ownerless = None;
        self.for_each(extents, pages, |extents, id| {
            let (extent, len) = (extents.tree[id], extents.tree.range(id).len());
            extents.tree[id].state =
                extent.aside.map(|_| State::Kept).or(otherwise).unwrap_or(extent.state);
            if let Some(Aside { address, .. }) = extent.aside {
                extents.tree.set_range(id, address..address + len);
                // SAFETY: the place aside is ours.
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

    /// Detaches the pages that were copied aside and that the call has discarded.
    pub fn detach_discarded(&self) {
        let (mut extents, mut pages) = (self.table.lock(), self.pages.clone());
        while let Some((run, _)) = self.first_run(&extents, &pages, |it| it.aside.is_some()) {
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
        self.for_each(&mut self.table.lock(), &pages, |extents, id| {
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
        self.settle(&mut self.table.lock(), &self.pages, state);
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

    /// Undoes the setting aside of the extents that it still holds.
    pub fn put_back(&self) {
        let (mut extents, mut pages) = (self.table.lock(), self.pages.clone());
        while let Some((run, first)) = self.first_run(&extents, &pages, |it| it.aside.is_some()) {
            let lead = extents.tree.range(first).start - run.start;
            if let Some(aside) = extents.tree[first].aside {
                let aside = Aside { address: aside.address - lead, ..aside };
                // SAFETY: extents that share pages were set aside together, and none has moved there.
                unsafe { pages::put_back(run.clone(), aside) };
            }
            self.for_each(&mut extents, &run, |extents, id| extents.tree[id].aside = None);
            pages.start = run.end;
        }
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        self.put_back();
        self.for_each(&mut self.table.lock(), &self.pages, Extents::release);
    }
}
