//! Where the pages of every pinned region of the process are.
//!
//! A region is a list of *extents*: runs of bytes that lie together in one mapping. It begins with one
//! for each mapping that it covers, and they are split where the program changes part of one.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard};

use rustix::mm::ProtFlags;
use rustix::process::{Pid, getpid};
use softverbs_os::lock;
use softverbs_os::signals::{SavedMask, SignalSet};
use softverbs_wire::Key;

use super::intervals::{Id, Intervals};
use super::pages::{self, SavedPages, whole_pages};
use crate::keys::Keys;
use crate::preload::Preload;
use crate::vma::{Sharing, Vma};

/// The region that an extent belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RegionKey {
    pub keys: NonNull<Keys>,
    pub key: Key,
}

// SAFETY: `Keys` is `Sync`.
unsafe impl Send for RegionKey {}

impl RegionKey {
    pub fn keys(&self) -> &Keys {
        // SAFETY: the keys outlive the `PinnedRegion`, whose drop takes each copy of this out of the table.
        unsafe { self.keys.as_ref() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// In the program's mapping.
    Attached,
    /// In the program's mapping, which it has left with only these rights.
    Protected(ProtFlags),
    /// In a mapping of ours, which goes with the last extent that lies in it.
    Kept,
    /// Gone, since there was no address space to keep it in. Accesses fail.
    Lost,
}

#[derive(Clone, Copy)]
pub struct Extent {
    /// `None` if the region was deregistered while a change held the extent.
    pub owner: Option<RegionKey>,
    /// The region's first extent, which stays the same, and the one after this.
    pub first: Id,
    pub next: Option<Id>,
    pub sharing: Option<Sharing>,
    pub state: State,
    /// The number of the change that holds it. Accesses wait, and other changes pass it over.
    pub change: Option<u64>,
    /// Where that change has saved its bytes.
    pub saved: Option<SavedPages>,
}

pub struct Extents {
    pub tree: Intervals<Extent>,
    /// How many changes have begun.
    pub changes: u64,
}

impl Extents {
    /// Returns the region's first extent.
    pub fn add_region(&mut self, owner: RegionKey, vmas: &[Vma]) -> Id {
        let mut next = None;
        for Vma { range, sharing, .. } in vmas.iter().rev() {
            let (owner, sharing, state) = (Some(owner), *sharing, State::Attached);
            let extent =
                Extent { owner, first: 0, next, sharing, state, change: None, saved: None };
            next = Some(self.tree.insert(range.clone(), extent));
        }
        let first = next.expect("a pinned region is not empty");
        while let Some(id) = next {
            (self.tree[id].first, next) = (first, self.tree[id].next);
        }
        Preload::get().inspect(|preload| (preload.watch_mappings)(true));
        first
    }

    /// Withdraws the region's key, and releases its pages.
    pub fn remove_region(&mut self, first: Id) {
        self.tree[first].owner.inspect(|owner| owner.keys().withdraw(owner.key));
        let mut next = Some(first);
        while let Some(id) = next {
            (self.tree[id].owner, next) = (None, self.tree[id].next);
            if self.tree[id].change.is_none() {
                self.remove(id);
            }
        }
    }

    fn remove(&mut self, id: Id) {
        let (state, range) = (self.tree[id].state, self.tree.range(id));
        self.tree.remove(id);
        if state == State::Kept {
            self.unmap_unused(whole_pages(range));
        }
        if self.tree.is_empty() {
            Preload::get().inspect(|preload| (preload.watch_mappings)(false));
        }
    }

    /// Regions that overlapped share the pages that were kept for them.
    fn unmap_unused(&self, mut kept: Range<usize>) {
        let mut cursor = None;
        while !kept.is_empty() {
            let user = self.tree.next_overlap(&kept, &mut cursor);
            if user.is_some_and(|id| self.tree[id].state != State::Kept) {
                continue;
            }
            let used = user.map_or(kept.end..kept.end, |id| whole_pages(self.tree.range(id)));
            // SAFETY: the pages are ours, and no extent lies in them.
            unsafe { pages::unmap(kept.start..used.start) };
            kept.start = used.end;
        }
    }

    /// Cuts off what lies outside `range`, and returns the extent that is left inside it.
    pub fn clip(&mut self, id: Id, range: &Range<usize>) -> Id {
        self.split(id, range.end);
        self.split(id, range.start).unwrap_or(id)
    }

    /// If `at` lies within the extent, makes a new one of the rest.
    fn split(&mut self, id: Id, at: usize) -> Option<Id> {
        let Range { start, end } =
            Some(self.tree.range(id)).filter(|it| it.start < at && at < it.end)?;
        let extent = self.tree[id];
        let saved = extent.saved.map(|saved| saved.offset(at - start));
        let rest = self.tree.insert(at..end, Extent { saved, ..extent });
        self.tree.set_range(id, start..at);
        self.tree[id].next = Some(rest);
        Some(rest)
    }

    /// A change has finished with the extent. It may not exist afterwards.
    pub fn release(&mut self, id: Id) {
        (self.tree[id].change, self.tree[id].saved) = (None, None);
        let Some(owner) = self.tree[id].owner else { return self.remove(id) };
        let first = self.tree[id].first;
        if self.join_all(first) {
            owner.keys().restore(owner.key, self.tree.range(first).start);
        }
    }

    /// Whether the whole region can be reached at one address. It joins what was split needlessly.
    fn join_all(&mut self, first: Id) -> bool {
        let is_plain =
            |it: &Extent| it.change.is_none() && matches!(it.state, State::Attached | State::Kept);
        let mut id = first;
        while is_plain(&self.tree[id]) {
            let Some(next) = self.tree[id].next else { return true };
            let (ours, theirs) = (self.tree.range(id), self.tree.range(next));
            let (extent, neighbour) = (self.tree[id], self.tree[next]);
            if ours.end != theirs.start || !is_plain(&neighbour) {
                break;
            } else if (extent.state, extent.sharing) == (neighbour.state, neighbour.sharing) {
                self.tree.remove(next);
                self.tree.set_range(id, ours.start..theirs.end);
                self.tree[id].next = neighbour.next;
            } else {
                id = next;
            }
        }
        false
    }

    /// The extents that hold `len` bytes at `offset` in a region, each with the address of its share
    /// of them and the range of that share.
    pub fn parts(
        &self,
        first: Id,
        (offset, len): (usize, usize),
    ) -> impl Iterator<Item = (&Extent, usize, Range<usize>)> {
        let mut passed = 0;
        std::iter::successors(Some(first), |&id| self.tree[id].next)
            .map_while(move |id| {
                let (range, from) = (self.tree.range(id), passed);
                passed += range.len();
                (from < offset + len).then_some((id, range.start, from..passed))
            })
            .filter(move |(.., within)| within.end > offset)
            .map(move |(id, start, within)| {
                let (from, to) = (within.start.max(offset), within.end.min(offset + len));
                (&self.tree[id], start + (from - within.start), from - offset..to - offset)
            })
    }
}

/// The extents of one process. A child starts afresh, since a fork may have left the lock held.
pub struct ExtentTable {
    process: Pid,
    extents: Mutex<Extents>,
}

static TABLE: AtomicPtr<ExtentTable> = AtomicPtr::new(null_mut());

impl ExtentTable {
    /// `None` if this process has never pinned a region.
    pub fn get() -> Option<&'static Self> {
        // SAFETY: a table is never freed once it has been stored.
        unsafe { TABLE.load(Acquire).as_ref() }.filter(|table| !table.is_inherited())
    }

    pub fn get_or_make() -> &'static Self {
        loop {
            let before = TABLE.load(Acquire);
            if let Some(table) = Self::get() {
                return table;
            }
            let extents = Mutex::new(Extents { tree: Intervals::new(), changes: 0 });
            let made = Box::into_raw(Box::new(Self { process: getpid(), extents }));
            if TABLE.compare_exchange(before, made, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(made) });
            }
        }
    }

    /// It asks the kernel, since a child may unmap memory before or without our fork handler.
    pub fn is_inherited(&self) -> bool {
        self.process != getpid()
    }

    /// Signals are blocked under the lock, since their handlers call `mprotect` and `munmap` too.
    pub fn lock(&self) -> LockedExtents<'_> {
        let _mask = SavedMask::set(SignalSet::ASYNCHRONOUS);
        LockedExtents { extents: lock(&self.extents), _mask }
    }
}

impl std::fmt::Debug for ExtentTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ExtentTable").field("process", &self.process).finish_non_exhaustive()
    }
}

pub struct LockedExtents<'a> {
    // First, so that the lock is free before a signal is taken.
    extents: MutexGuard<'a, Extents>,
    _mask: SavedMask,
}

impl Deref for LockedExtents<'_> {
    type Target = Extents;

    fn deref(&self) -> &Extents {
        &self.extents
    }
}

impl DerefMut for LockedExtents<'_> {
    fn deref_mut(&mut self) -> &mut Extents {
        &mut self.extents
    }
}
