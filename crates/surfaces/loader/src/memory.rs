//! Stands in front of the calls that can take pages away from a region.
//!
//! Until a region is pinned, each tests one word and jumps on. After that the library makes the
//! call.

use core::ffi::c_void;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize, fence};

use crate::hooks::{Call, Chunk, Hooks, Name, PreloadState};
use crate::next::{Next, next};

#[cfg(target_arch = "x86_64")]
const SYSTEM_CALLS: [usize; 9] = [9, 11, 25, 28, 10, 329, 30, 67, 12];
#[cfg(target_arch = "aarch64")]
const SYSTEM_CALLS: [usize; 9] = [222, 215, 216, 233, 226, 288, 196, 197, 214];
/// What those numbers stand for.
const NAMES: [Name; 9] = {
    use Name::*;
    [Mmap, Munmap, Mremap, Madvise, Mprotect, PkeyMprotect, Shmat, Shmdt, Brk]
};

/// glibc keeps chunks up to this length, flags included, in a cache for each thread.
const LONGEST_CACHED_CHUNK: usize = 1040 + 7;
const USERFAULTFD: usize = if cfg!(target_arch = "x86_64") { 323 } else { 282 };

pub static SHARED: PreloadState = PreloadState::new();
static HOOKS: AtomicPtr<Hooks> = AtomicPtr::new(null_mut());

/// The library calls this when it has been loaded.
#[unsafe(no_mangle)]
extern "C" fn __softverbs_attach(hooks: &'static Hooks) -> &'static PreloadState {
    HOOKS.store(core::ptr::from_ref(hooks).cast_mut(), Release);
    &SHARED
}

fn hooks() -> Option<&'static Hooks> {
    // SAFETY: the library is never unloaded.
    unsafe { HOOKS.load(Acquire).as_ref() }
}

pub extern "C" fn before_fork() {
    hooks().inspect(|hooks| (hooks.before_fork)());
}

pub extern "C" fn in_child() {
    hooks().inspect(|hooks| (hooks.in_child)());
}

/// # Safety
///
/// The arguments must keep the contract of the function `next`, and the library must have attached.
#[inline(never)]
unsafe fn by_library(name: Name, arguments: [usize; 6], number: usize, next: *mut c_void) -> usize {
    // `free` has learnt by a relaxed load that the library has attached.
    fence(Acquire);
    // SAFETY: the caller's promise.
    unsafe { (hooks().unwrap_unchecked().call)(&Call { name, arguments, number, next }) }
}

/// Defines a function, with the symbol `$symbol`, that stands in front of `$function`.
macro_rules! interpose {
    ($function:ident => $name:ident, $symbol:expr) => {
        #[unsafe(export_name = $symbol)]
        unsafe extern "C" fn $function(
            a: usize,
            b: usize,
            c: usize,
            d: usize,
            e: usize,
            f: usize,
        ) -> usize {
            let next = next!($function);
            // SAFETY: the caller keeps the contract of the C library's function.
            unsafe {
                if SHARED.watches_mappings.load(Acquire) == 0 {
                    return next.get()(a, b, c, d, e, f);
                }
                by_library(Name::$name, [a, b, c, d, e, f], Call::BY_NAME, next.address())
            }
        }
    };
}

interpose!(mprotect => Mprotect, "mprotect");
interpose!(pkey_mprotect => PkeyMprotect, "pkey_mprotect");
interpose!(malloc_trim => MallocTrim, "malloc_trim");

/// It concerns the library's own mappings, and so is passed on whether or not a region is pinned.
#[unsafe(export_name = "mlockall")]
unsafe extern "C" fn lock_all(flags: usize) -> usize {
    let next = next!(mlockall);
    // SAFETY: the call takes only flags, and the library has attached if there are hooks.
    unsafe {
        match hooks() {
            Some(_) => {
                by_library(Name::Mlockall, [flags, 0, 0, 0, 0, 0], Call::BY_NAME, next.address())
            }
            None => next.get()(flags, 0, 0, 0, 0, 0),
        }
    }
}

/// The memory hooks of UCX, libfabric and Open MPI find these functions with `dlsym`, and patch
/// their code so as to see glibc's own calls too. So `dlsym` must not find ours.
///
/// The facade's build therefore exports each in two versions. One is glibc's, which programs are
/// linked to, and which `dlsym` passes over since it is not the default. The default is an indirect
/// function, which gives `dlsym` what it would have found without us.
macro_rules! interpose_unseen {
    ($($function:ident => $name:ident,)*) => {$(
        interpose!($function => $name, concat!("softverbs_linked_", stringify!($function)));
        const _: () = {
            #[unsafe(export_name = concat!("softverbs_choose_", stringify!($function)))]
            extern "C" fn choose() -> *mut c_void {
                // A definition in front of ours, such as a sanitizer's, is looking for the next
                // one.
                let next = next!($function);
                if next.is_defined_earlier() { $function as *mut c_void } else { next.address() }
            }
        };
    )*};
}

interpose_unseen! {
    mmap => Mmap,
    mmap64 => Mmap,
    munmap => Munmap,
    mremap => Mremap,
    madvise => Madvise,
    shmat => Shmat,
    shmdt => Shmdt,
    brk => Brk,
    sbrk => Sbrk,
}

/// Those memory hooks make their system calls through this function.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> usize {
    type Syscall = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
    crate::sockets::before_system_call(number, a);
    // SAFETY: the caller keeps the contract of `syscall`.
    let b = unsafe { crate::paths::for_system_call(number, [a, b, c]) };
    let next = next!(syscall).address();
    if number == USERFAULTFD {
        SHARED.uses_userfaultfd.store(true, Relaxed);
    }
    let mut watched = SYSTEM_CALLS.iter().zip(&NAMES);
    // SAFETY: the caller keeps the contract of `syscall`, which has this type.
    unsafe {
        if SHARED.watches_mappings.load(Acquire) != 0
            && let Some((_, &name)) = watched.find(|&(&it, _)| it == number)
        {
            return by_library(name, [a, b, c, d, e, f], number, next);
        }
        core::mem::transmute::<*mut c_void, Syscall>(next)(number, a, b, c, d, e, f)
    }
}

/// Whether freeing a block could unmap a region's pages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Risk {
    None,
    /// glibc may join short blocks that were freed earlier, and then find that the heap can shrink.
    Possible,
    /// The block has its own mapping, or lies next to the top of its heap.
    Likely,
}

/// Predicts whether freeing `block` may unmap pages. glibc does that by system calls of its own,
/// which no preload sees.
///
/// # Safety
///
/// `block` must be null or live.
#[inline(always)]
unsafe fn risk(block: usize) -> Risk {
    let longest_ignored = SHARED.longest_ignored.load(Relaxed);
    if longest_ignored == PreloadState::UNWATCHED {
        return Risk::None;
    }
    cold_path();
    if block == 0 {
        return Risk::None;
    }
    // SAFETY: the block is live, and the allocator is glibc's.
    unsafe {
        let chunk = Chunk::of(block);
        if chunk.word as u64 <= longest_ignored {
            Risk::None
        } else if chunk.is_mapped()
            || longest_ignored == PreloadState::EVERY_BLOCK
            || chunk.top_once_freed().is_some_and(|top| !SHARED.is_harmless(top))
        {
            Risk::Likely
        } else if chunk.word > LONGEST_CACHED_CHUNK {
            Risk::Possible
        } else {
            Risk::None
        }
    }
}

/// Marks a branch as cold, so that a program with no region takes no jump.
#[cold]
#[inline(always)]
fn cold_path() {}

/// Tells the library if `call` has lowered the program break.
#[inline(always)]
fn watching_the_break<T>(call: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        /// glibc's record of the break, which costs no system call.
        safe static __curbrk: AtomicUsize;
    }
    let (before, result) = (__curbrk.load(Relaxed), call());
    if __curbrk.load(Relaxed) < before {
        hooks().inspect(|hooks| (hooks.break_has_fallen)(before));
    }
    result
}

type Free = unsafe extern "C" fn(usize);

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: usize) {
    // SAFETY: the caller keeps the contract of `free`, which is what `next_free` has.
    unsafe {
        let next =
            core::mem::transmute::<*mut c_void, Option<Free>>(SHARED.next_free.load(Relaxed));
        let Some(next) = next else { return free_slowly(block) };
        match risk(block) {
            Risk::None => next(block),
            Risk::Possible => free_watching_the_break(block, next),
            Risk::Likely => free_slowly(block),
        }
    }
}

/// This is a function of its own so that `free` needs no stack frame.
#[inline(never)]
unsafe extern "C" fn free_watching_the_break(block: usize, next: Free) {
    // SAFETY: the caller keeps the contract of `free`.
    watching_the_break(|| unsafe { next(block) })
}

#[cold]
#[inline(never)]
unsafe extern "C" fn free_slowly(block: usize) {
    let next: &Next = next!(free);
    if SHARED.next_free.load(Relaxed).is_null() {
        SHARED.next_free.store(next.address(), Relaxed);
        // SAFETY: the caller keeps the contract of `free`.
        return unsafe { free(block) };
    }
    // SAFETY: as above, and blocks are watched only while a region is pinned.
    watching_the_break(|| unsafe {
        by_library(Name::Free, [block, 0, 0, 0, 0, 0], Call::BY_NAME, next.address())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: usize, size: usize) -> usize {
    let next = next!(realloc);
    // SAFETY: the caller keeps the contract of `realloc`, and blocks are watched only while a
    // region is pinned.
    unsafe {
        match risk(block) {
            Risk::None => next.get()(block, size, 0, 0, 0, 0),
            Risk::Possible => watching_the_break(|| next.get()(block, size, 0, 0, 0, 0)),
            Risk::Likely => watching_the_break(|| {
                by_library(Name::Realloc, [block, size, 0, 0, 0, 0], Call::BY_NAME, next.address())
            }),
        }
    }
}
