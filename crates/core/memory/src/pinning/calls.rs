//! What each kind of call does to the pages that an adapter would have pinned.
//!
//! Each function makes the program's call exactly once, by the closure `call`. A range is rounded
//! out to whole pages.

use std::ops::Range;

use rustix::mm::ProtFlags;
use softverbs_os::mapping::READ_WRITE;

use super::change::{MappingChange, SaveMethod};
use super::extents::{Extent, State};
use super::pages::whole_pages;
use crate::vma::Sharing;

fn any(_: &Extent, _: usize) -> bool {
    true
}

/// Pages that we keep are not the program's to advise or protect.
fn is_attached(extent: &Extent) -> bool {
    extent.state != State::Kept
}

fn is_private(extent: &Extent) -> bool {
    is_attached(extent) && !matches!(extent.sharing, Some(Sharing::Shared { .. }))
}

fn is_shared(extent: &Extent) -> bool {
    is_attached(extent) && extent.sharing != Some(Sharing::Private)
}

/// Saves the extents that `picks` selects from `call`, which takes their pages if it returns `true`.
///
/// # Safety
/// The program must have asked to be rid of the pages.
unsafe fn disconnect(
    range: Range<usize>,
    (picks, method): (impl Fn(&Extent, usize) -> bool, SaveMethod),
    call: impl FnOnce() -> bool,
) {
    let pages = whole_pages(range);
    let change = MappingChange::begin(pages.clone(), picks);
    // SAFETY: the caller vouches that the program is giving up these pages.
    change.as_ref().inspect(|change| unsafe { change.save(pages.clone(), method) });
    if call() {
        change.inspect(|change| change.detach(pages));
    }
}

/// For `munmap`, and for a new mapping that replaces an old one. `call` returns whether it succeeded.
///
/// # Safety
/// The call must unmap `range` if it succeeds.
pub unsafe fn unmap(range: Range<usize>, call: impl FnOnce() -> bool) {
    // SAFETY: the caller vouches that the program is giving up these pages.
    unsafe { disconnect(range, (any, SaveMethod::Take), call) }
}

/// For freeing a block that has a mapping of its own. The allocator still reads what lies before `body`.
///
/// # Safety
/// The program must have freed all of `range`.
pub unsafe fn unmap_block(range: Range<usize>, body: usize, call: impl FnOnce()) {
    let (pages, body) = (whole_pages(range), whole_pages(body..body).end);
    let Some(change) = MappingChange::begin(pages.clone(), any) else { return call() };
    // SAFETY: the caller vouches that the program is giving up these pages.
    unsafe {
        change.save(pages.start..body, SaveMethod::Copy);
        change.save(body..pages.end, SaveMethod::Take);
    }
    call();
    change.detach(pages);
}

/// For `MADV_DONTNEED`, after which a private mapping gets new pages. A shared one keeps its old ones.
///
/// # Safety
/// The call must discard `range` if it succeeds.
pub unsafe fn discard(range: Range<usize>, call: impl FnOnce() -> bool) {
    // SAFETY: the caller vouches that the program is giving up these pages.
    unsafe { disconnect(range, (|it: &Extent, _| is_private(it), SaveMethod::Take), call) }
}

/// For `MADV_FREE`. Linux never reclaims a pinned page, nor one that has been written to since.
pub fn discard_lazily(range: Range<usize>, call: impl FnOnce()) {
    let change = MappingChange::begin(whole_pages(range), |it, _| is_private(it));
    call();
    change.inspect(MappingChange::touch);
}

/// For taking pages out of a shared object, as `MADV_REMOVE` does.
pub fn punch(range: Range<usize>, call: impl FnOnce() -> bool) {
    // SAFETY: copying changes nothing of the program's.
    unsafe { disconnect(range, (|it: &Extent, _| is_shared(it), SaveMethod::Copy), call) }
}

/// For `shmdt` of the segment at `origin`.
pub fn detach_segment(origin: usize, call: impl FnOnce() -> bool) {
    let picks = |it: &Extent, _| {
        is_attached(it)
            && matches!(it.sharing, Some(Sharing::Shared { origin: its, .. }) if its == origin)
    };
    // SAFETY: shared pages get a second view or a copy, which changes nothing of the program's.
    unsafe { disconnect(origin..usize::MAX, (picks, SaveMethod::Take), call) }
}

/// For `mprotect` to `protection`. With a protection key, no thread of ours can count on any right.
pub fn protect(range: Range<usize>, protection: u32, has_key: bool, call: impl FnOnce() -> bool) {
    let (pages, protection) = (whole_pages(range), ProtFlags::from_bits_retain(protection));
    let limited = Some(protection).filter(|rights| has_key || !rights.contains(READ_WRITE));
    let changes =
        |it: &Extent, _| is_attached(it) && (limited.is_some() || it.state != State::Attached);
    // A signal handler may have interrupted an access, so waiting for that would deadlock. Private
    // pages stay where they are and need no wait: the access faults, and is retried.
    let moves = |it: &Extent| it.sharing != Some(Sharing::Private);
    let change = MappingChange::begin_waiting_for(pages.clone(), changes, moves);
    if let Some(change) = change.as_ref().filter(|_| limited.is_some()) {
        // SAFETY: a second view changes nothing of the program's.
        unsafe { change.save(pages, SaveMethod::View) };
    }
    let state = call().then(|| limited.map_or(State::Attached, State::Protected));
    change.inspect(|change| change.protect(state));
}

/// For `mremap` of `range` to `new_len` bytes, in place of what is at `replaced`. `call` returns the new
/// address if it succeeded.
///
/// # Safety
/// `call` must be an `mremap` with these arguments.
pub unsafe fn remap(
    range: Range<usize>,
    new_len: usize,
    replaced: Range<usize>,
    call: impl FnOnce() -> Option<usize>,
) {
    let (pages, mut to) = (whole_pages(range), None);
    let cut = whole_pages(pages.start..pages.start.saturating_add(new_len)).end.min(pages.end);
    let change = MappingChange::begin(pages.clone(), any);
    // SAFETY: the program has asked to be rid of what lies beyond the new length, and of `replaced`.
    unsafe {
        change.as_ref().inspect(|change| change.save(cut..pages.end, SaveMethod::Take));
        unmap(replaced, || {
            to = call();
            to.is_some()
        });
    }
    if let Some((change, to)) = change.zip(to) {
        change.detach(cut..pages.end);
        change.follow(pages.start..cut, to);
    }
}

/// For `realloc` of a block that has the mapping `range` to itself, and will need it up to `needed`.
/// `call` returns the mapping that the pages have become, which is empty if the block was copied
/// instead, or `None` if it failed.
pub fn reallocate(range: Range<usize>, needed: usize, call: impl FnOnce() -> Option<Range<usize>>) {
    let Some(change) = MappingChange::begin(range.clone(), any) else {
        call();
        return;
    };
    let unneeded = whole_pages(needed..needed).start.min(range.end);
    // SAFETY: copying changes nothing of the program's.
    unsafe { change.save(unneeded..range.end, SaveMethod::Copy) };
    if let Some(new) = call() {
        let cut = range.start + range.len().min(new.len());
        change.detach(cut..range.end);
        change.put_back();
        change.follow(range.start..cut, new.start);
    }
}

/// For a call after which a heap may have given up part of `range`, which is its free top. `call`
/// returns where the heap then ends. Regions there keep their contents only if `copies`, given their
/// size in bytes, returns `true`. Returns whether any region was detached.
pub fn release_top(
    range: Range<usize>,
    copies: impl FnOnce(usize) -> bool,
    call: impl FnOnce() -> usize,
) -> bool {
    let pages = whole_pages(range);
    let Some(change) = MappingChange::begin(pages.clone(), |it, _| is_private(it)) else {
        call();
        return false;
    };
    let held = change.len();
    if copies(held) {
        // SAFETY: copying changes nothing of the program's.
        unsafe { change.save(pages.clone(), SaveMethod::Copy) };
    }
    let end = call();
    change.detach(whole_pages(end..end).end.max(pages.start)..pages.end);
    change.len() < held
}

/// For `malloc_trim`, which may discard any free page of the heaps that `is_in_heap` knows.
pub fn release_scattered(is_in_heap: impl Fn(usize) -> bool, call: impl FnOnce()) {
    let all = whole_pages(0..usize::MAX);
    let change =
        MappingChange::begin(all.clone(), |it, address| is_private(it) && is_in_heap(address));
    // SAFETY: copying changes nothing of the program's.
    change.as_ref().inspect(|change| unsafe { change.save(all, SaveMethod::Copy) });
    call();
    change.inspect(MappingChange::detach_discarded);
}
