//! glibc's `free`, `realloc` and `malloc_trim`, which unmap memory by system calls that no preload
//! sees.
//!
//! A region must lose exactly the pages that the program does. A freed block that stays in its heap
//! is handed out again with the same pages, and the caches of registrations in MPI libraries rely
//! on that. Other allocators, such as jemalloc, unmap through the C library, and need nothing here.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use softverbs_engine::explain;
use softverbs_engine::preload::{keep_freed_block, pinning};

use super::call::Pending;
use super::hooks::{Chunk, HEAP_SPACING, Name, PreloadState, Top};
use super::mappings::program_break;

/// glibc keeps chunks up to this length, flags included, in lists of their own, and does not join
/// them to their neighbours when they are freed.
const LONGEST_FAST_CHUNK: u64 = 128 + 7;
/// glibc grows a block in place if that leaves a top of this length, allowing for rounding.
const LEAST_ROOM: usize = 64;
/// Up to this many registered bytes are always copied when a heap may shrink.
const CHEAP_COPY: usize = 256 << 10;

/// `--strict` leaves a block of this length at the top of its heap to the allocator, since a cache of
/// registrations must notice when the heap shrinks.
const TRIMMED_BLOCK: usize = 128 << 10;

/// The longest top of a heap for which more than that was copied in vain, since it did not shrink.
static LONGEST_KEPT_TOP: AtomicUsize = AtomicUsize::new(0);

/// Whether `free` is the C library's own.
pub(super) fn is_glibcs(free: *mut c_void) -> bool {
    let object_of = |address: *const c_void| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `info` when it succeeds.
        unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase)
        }
    };
    object_of(free).is_some_and(|it| Some(it) == object_of(libc::gnu_get_libc_version as _))
}

/// Turns the preload's checks in `free` on when a region is pinned, and off after the last.
pub(super) fn watch(shared: &PreloadState, watches: bool) {
    for top in shared.harmless_tops.iter().filter(|top| top.load(Relaxed) != 0) {
        top.store(0, Relaxed);
    }
    let longest_ignored = match watches {
        true if explain::is_strict() => PreloadState::EVERY_BLOCK,
        true => LONGEST_FAST_CHUNK,
        false => PreloadState::UNWATCHED,
    };
    if shared.longest_ignored.load(Relaxed) != longest_ignored {
        shared.longest_ignored.store(longest_ignored, Release);
    }
}

/// # Safety
///
/// The call must be one that the program has made, to glibc's allocator.
pub(super) unsafe fn make(shared: &PreloadState, call: &mut Pending<'_>) {
    let (name, [block, size, ..]) = (call.call.name, call.call.arguments);
    if name == Name::MallocTrim {
        let end = program_break();
        let is_in_heap =
            |address| address < end || thread_heap_end(address).is_some_and(|end| address < end);
        return pinning::release_scattered(is_in_heap, || _ = call.make());
    }
    // SAFETY: the block is live until the call, which gives it up, and the one that `realloc`
    // returns is live after it.
    unsafe {
        let chunk = Chunk::of(block);
        if !chunk.is_mapped() {
            let top = chunk.top_once_freed().filter(|_| chunk.word as u64 > LONGEST_FAST_CHUNK);
            if name == Name::Free && explain::is_strict() {
                let range = block..block + libc::malloc_usable_size(block as *mut c_void);
                if (top.is_none() || range.len() < TRIMMED_BLOCK) && keep_freed_block(range) {
                    return;
                } else if top.is_none_or(|top| shared.is_harmless(top)) {
                    call.make();
                    return;
                }
            }
            match top {
                Some(top) if name == Name::Free || size == 0 => {
                    free_at_top(shared, chunk, top, true, call)
                }
                Some(top) => reallocate_at_top(shared, chunk, top, size, call),
                None => _ = call.make(),
            }
        } else if name == Name::Free || size == 0 {
            pinning::unmap_block(mapping_of(chunk), block, || _ = call.make());
        } else {
            let old = mapping_of(chunk);
            pinning::reallocate(old.clone(), block.saturating_add(size), || {
                let moved = Some(call.make()).filter(|&moved| moved != 0)?;
                // Where `mremap` fails, glibc copies the block to a new one.
                let new =
                    Some(Chunk::of(moved)).filter(|it| it.is_mapped()).map(|it| mapping_of(it));
                Some(new.filter(|new| moved - new.start == block - old.start).unwrap_or_default())
            });
        }
    }
}

/// # Safety
///
/// The chunk must be live, and have a mapping to itself.
unsafe fn mapping_of(chunk: Chunk) -> Range<usize> {
    // SAFETY: the caller's promise.
    unsafe { chunk.extended_start()..chunk.end() }
}

/// A block that shrinks frees only its end. One that grows frees nothing if the top has room for
/// it.
fn reallocate_at_top(
    shared: &PreloadState,
    chunk: Chunk,
    top: Top,
    size: usize,
    call: &mut Pending<'_>,
) {
    let new_end = (chunk.start + Chunk::HEADER).saturating_add(size);
    let rest = Top { len: top.end.saturating_sub(new_end), ..top };
    if rest.len < LEAST_ROOM {
        free_at_top(shared, chunk, top, false, call);
    } else if new_end < chunk.end() && !shared.is_harmless(rest) {
        free_at_top(shared, chunk, rest, true, call);
    } else {
        call.make();
    }
}

/// Whether the heap will shrink depends on thresholds that cannot be read, so this checks
/// afterwards. The outcome is remembered only if the call `is_sure` to free all of `top`.
fn free_at_top(
    shared: &PreloadState,
    chunk: Chunk,
    top: Top,
    is_sure: bool,
    call: &mut Pending<'_>,
) {
    let heap_end = || match chunk.is_in_thread_heap() {
        true => thread_heap_end(chunk.start).unwrap_or(0),
        false => program_break(),
    };
    let mut has_detached = false;
    if heap_end() == top.end {
        let (mut has_copied_much, mut end) = (false, top.end);
        // A top that grows in small steps, and is never given back, must not be copied at each.
        let copies = |len| {
            has_copied_much = len > CHEAP_COPY && top.len / 5 * 4 > LONGEST_KEPT_TOP.load(Relaxed);
            len <= CHEAP_COPY || has_copied_much
        };
        has_detached =
            pinning::release_top(top.end.saturating_sub(top.len)..top.end, copies, || {
                call.make();
                end = heap_end();
                end
            });
        if is_sure && has_copied_much && end >= top.end {
            LONGEST_KEPT_TOP.store(top.len, Relaxed);
        }
    } else {
        call.make();
    }
    if is_sure && !has_detached {
        shared.harmless_top(top).store(top.code(), Relaxed);
    }
}

/// The heap has shrunk when we did not expect it to. Regions there get zeroed pages of their own,
/// so that they never reach what the heap maps at those addresses later.
pub(super) extern "C" fn break_has_fallen(from: usize) {
    pinning::release_top(program_break()..from, |_| false, program_break);
}

/// The end of the thread's heap that `address` may lie in, if there is one.
fn thread_heap_end(address: usize) -> Option<usize> {
    let start = address - address % HEAP_SPACING;
    // A heap begins with its arena, which lies near the start of some heap, the heap before it, its
    // length, and the length that is accessible.
    let [arena, _, len, accessible] = pinning::peek(start)?;
    let is_heap = (1..4096).contains(&(arena % HEAP_SPACING))
        && len <= accessible
        && accessible <= HEAP_SPACING;
    is_heap.then_some(start + len)
}
