//! What the preload and `libsoftverbs.so` share so that regions keep their pages. Both compile this
//! file.

use core::ffi::{CStr, c_void};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

/// The name of the preload's function that takes [`Hooks`] and returns [`PreloadState`].
pub const ATTACH: &CStr = c"__softverbs_attach";

pub type Attach = extern "C" fn(&'static Hooks) -> &'static PreloadState;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Name {
    Mmap,
    Munmap,
    Mremap,
    Madvise,
    Mprotect,
    PkeyMprotect,
    Shmat,
    Shmdt,
    Brk,
    Sbrk,
    Free,
    Realloc,
    MallocTrim,
    Mlockall,
}

/// A call of the program's that has yet to be made.
#[repr(C)]
pub struct Call {
    pub name: Name,
    pub arguments: [usize; 6],
    /// The system call's number, if the program has called `syscall`. Otherwise [`Self::BY_NAME`].
    pub number: usize,
    pub next: *mut c_void,
}

impl Call {
    pub const BY_NAME: usize = usize::MAX;
}

/// The library's functions.
#[repr(C)]
pub struct Hooks {
    /// Makes the call, and returns its result.
    pub call: unsafe extern "C" fn(&Call) -> usize,
    /// The allocator has lowered the program break from this address.
    pub break_has_fallen: extern "C" fn(usize),
    pub before_fork: extern "C" fn(),
    pub in_child: extern "C" fn(),
}

/// The preload's variables, which the library reads and writes too.
#[repr(C)]
pub struct PreloadState {
    /// `free` tests each block against this, and looks further only if its chunk is longer. It is
    /// [`Self::UNWATCHED`] unless glibc's allocator is in use and a region is pinned.
    pub longest_ignored: AtomicU64,
    /// Not 0 while a region is pinned.
    pub watches_mappings: AtomicU64,
    /// The `free` that the preload's passes blocks on to, once it has been called.
    pub next_free: AtomicPtr<c_void>,
    pub signal_changes: AtomicU64,
    pub uses_userfaultfd: AtomicBool,
    /// For each heap, the longest free top that is known to unmap no page of a region.
    /// See [`Top::code`].
    pub harmless_tops: [AtomicU64; 64],
}

impl PreloadState {
    pub const UNWATCHED: u64 = 0;
    /// For `--strict`, the library is given every block.
    pub const EVERY_BLOCK: u64 = 1;

    pub const fn new() -> Self {
        Self {
            longest_ignored: AtomicU64::new(Self::UNWATCHED),
            watches_mappings: AtomicU64::new(0),
            next_free: AtomicPtr::new(null_mut()),
            signal_changes: AtomicU64::new(0),
            uses_userfaultfd: AtomicBool::new(false),
            harmless_tops: [const { AtomicU64::new(0) }; 64],
        }
    }

    #[inline(always)]
    pub fn harmless_top(&self, top: Top) -> &AtomicU64 {
        &self.harmless_tops[top.end / HEAP_SPACING % self.harmless_tops.len()]
    }

    #[inline(always)]
    pub fn is_harmless(&self, top: Top) -> bool {
        let (known, code) = (self.harmless_top(top).load(Relaxed), top.code());
        (known ^ code) >> Top::LENGTH_BITS == 0 && code <= known
    }
}

/// A thread's heap lies at a multiple of this, and is no longer.
pub const HEAP_SPACING: usize = 64 << 20;
/// glibc tries to shrink a heap only after a `free` that leaves a free chunk at least as long as
/// this.
const TRIMMING_CHUNK: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4096;

/// A block of glibc's `malloc`. Its two words of header come before the address that the program
/// has.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: usize,
    /// The length, with three flags in its lowest bits.
    pub word: usize,
}

impl Chunk {
    pub const HEADER: usize = 16;
    const FOLLOWS_USED: usize = 1;
    const MAPPED: usize = 2;
    const IN_THREAD_HEAP: usize = 4;

    /// # Safety
    ///
    /// `block` must be a live block of glibc's.
    #[inline(always)]
    pub unsafe fn of(block: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::at(block.wrapping_sub(Self::HEADER)) }
    }

    /// # Safety
    ///
    /// A chunk must begin at `start`.
    #[inline(always)]
    unsafe fn at(start: usize) -> Self {
        // SAFETY: the caller's promise. Other threads change only the flags of a chunk that is in
        // use.
        Self { start, word: unsafe { (start as *const usize).add(1).read_volatile() } }
    }

    #[inline(always)]
    pub fn end(self) -> usize {
        self.start.wrapping_add(self.word & !7)
    }

    /// Whether it has a mapping to itself, which `free` unmaps.
    #[inline(always)]
    pub fn is_mapped(self) -> bool {
        self.word & Self::MAPPED != 0
    }

    pub fn is_in_thread_heap(self) -> bool {
        self.word & Self::IN_THREAD_HEAP != 0
    }

    /// Where its mapping begins, or the free chunk before it, or else itself.
    ///
    /// # Safety
    ///
    /// The chunk must be live.
    #[inline(always)]
    pub unsafe fn extended_start(self) -> usize {
        if self.word & Self::FOLLOWS_USED != 0 {
            return self.start;
        }
        // SAFETY: the caller's promise. Without that flag the first word is the distance.
        self.start.wrapping_sub(unsafe { (self.start as *const usize).read_volatile() })
    }

    /// What the top of its heap would be after freeing it, if the heap could then shrink. The next
    /// chunk is assumed to be the top if it ends at a page boundary, which is now and then wrong.
    ///
    /// # Safety
    ///
    /// The chunk must be live, and in a heap.
    #[inline(always)]
    pub unsafe fn top_once_freed(self) -> Option<Top> {
        // SAFETY: the caller's promise. A heap ends with a chunk that is never handed out.
        unsafe {
            let end = Self::at(self.end()).end();
            if !end.is_multiple_of(SMALLEST_PAGE) {
                return None;
            }
            Some(Top { len: end.wrapping_sub(self.extended_start()), end })
                .filter(|top| top.len >= TRIMMING_CHUNK)
        }
    }
}

/// The free memory at the end of a heap, of which `free` may give back any part.
#[derive(Clone, Copy)]
pub struct Top {
    pub len: usize,
    pub end: usize,
}

impl Top {
    const LENGTH_BITS: u32 = 28;

    /// One word, with the number of the page at its end above its length in units of 16 bytes.
    #[inline(always)]
    pub fn code(self) -> u64 {
        (((self.end / SMALLEST_PAGE) as u64) << Self::LENGTH_BITS)
            .wrapping_add(self.len as u64 / 16)
    }
}
