//! The allocator of AddressSanitizer and its kin, which unmaps a long block by a system call of its
//! own some time after the program has freed it. Shorter blocks stay mapped, and are used again.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_engine::preload::pinning;

use super::call::function;
use super::hooks::PreloadState;

/// With its red zone of 2 KiB, a longer block is beyond the largest size class.
const LONGEST_SHORT_BLOCK: usize = (128 - 2) << 10;

type OnMalloc = extern "C" fn(block: *const c_void, size: usize);
type OnFree = unsafe extern "C" fn(block: *const c_void);
type Install = unsafe extern "C" fn(OnMalloc, OnFree) -> c_int;
type Owns = unsafe extern "C" fn(block: *const c_void) -> c_int;
type SizeOf = unsafe extern "C" fn(block: *const c_void) -> usize;

pub(super) struct Allocator {
    install: Install,
    owns: Owns,
    size_of: SizeOf,
    /// ThreadSanitizer's `realloc` calls the hook first, and copies the block afterwards.
    has_finished_with_block: bool,
}

static ALLOCATOR: OnceLock<(Allocator, &PreloadState)> = OnceLock::new();

impl Allocator {
    pub fn find() -> Option<Self> {
        // SAFETY: the functions have these types in `sanitizer/allocator_interface.h`.
        unsafe {
            Some(Self {
                install: function(c"__sanitizer_install_malloc_and_free_hooks")?,
                owns: function(c"__sanitizer_get_ownership")?,
                size_of: function(c"__sanitizer_get_allocated_size")?,
                has_finished_with_block: function::<extern "C" fn()>(c"__asan_init").is_some(),
            })
        }
    }

    /// Its hook sees `delete` and `realloc` too, also where the allocator is linked into the
    /// program.
    pub fn watch(self, shared: &'static PreloadState) {
        // SAFETY: the hooks are sound at any time, and this library is never unloaded.
        unsafe { (ALLOCATOR.get_or_init(|| (self, shared)).0.install)(on_malloc, on_free) };
    }
}

extern "C" fn on_malloc(_: *const c_void, _: usize) {}

unsafe extern "C" fn on_free(block: *const c_void) {
    let watched = ALLOCATOR.get().filter(|it| it.1.watches_mappings.load(Relaxed) != 0);
    let Some((allocator, _)) = watched else { return };
    // SAFETY: the program has freed the block, of which the allocator needs only the first words. A
    // bad pointer is left for the sanitizer to report.
    unsafe {
        let size = if (allocator.owns)(block) == 0 { 0 } else { (allocator.size_of)(block) };
        if size <= LONGEST_SHORT_BLOCK {
            return;
        }
        let (range, errno) = (block.addr()..block.addr() + size, *libc::__errno_location());
        if allocator.has_finished_with_block {
            let body = pinning::whole_pages(range.start..range.start + 1).end;
            // The advice tells any cache of registrations, through its own hook, that the pages are
            // gone.
            let (start, len) = (block.with_addr(body).cast_mut(), range.end - body);
            pinning::unmap_block(range, body, || {
                _ = libc::madvise(start, len, libc::MADV_DONTNEED)
            });
        } else {
            pinning::unmap_block(range.clone(), range.end, || ());
        }
        *libc::__errno_location() = errno;
    }
}
