//! The process's arena, and what a fork does to it.
//!
//! A child must see the memory as it was at the fork, which no mapping of a shared file can give. So
//! the parent copies the pages that are in use, as Linux does with pinned pages, and the child moves
//! the copy to the arena's addresses.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ptr::{self, with_exposed_provenance_mut as at};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::fs::{SeekFrom, seek};
use rustix::io::pread;
use rustix::mm::{self, MapFlags, MremapFlags};
use softverbs_os::fork::{Epoch, Fd};
use softverbs_os::lock;
use softverbs_os::mapping::READ_WRITE;

use super::chunks::{Arena, Chunk};
use crate::preload::Preload;

type LockedArena = MutexGuard<'static, Option<Arena>>;

static ARENA: Mutex<Option<Arena>> = Mutex::new(None);
static HANDLERS: Once = Once::new();

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<ManuallyDrop<LockedArena>>> = const { RefCell::new(None) };
}

pub(super) fn lock_arena() -> LockedArena {
    HANDLERS.call_once(|| {
        // Descriptors are opened under this lock, so a fork must take it before the descriptors' lock.
        // This registers their handler first, which makes it prepare later.
        Epoch::current();
        // SAFETY: the handlers are sound at any fork, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    });
    lock(&ARENA)
}

extern "C" fn prepare() {
    HELD_OVER_FORK.set(Some(ManuallyDrop::new(lock(&ARENA))));
    if Preload::get().is_none() {
        copy_before_fork();
    }
}

extern "C" fn in_parent() {
    for_each_chunk(|_, chunk| {
        // SAFETY: the copy is ours, and only the child has a use for it.
        chunk.copy.take().inspect(|&copy| _ = unsafe { mm::munmap(at(copy), chunk.view.len()) });
    });
    drop(HELD_OVER_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    install_in_child();
    if let Some(mut arena) = HELD_OVER_FORK.take().map(ManuallyDrop::into_inner) {
        // Its allocations are plain memory now, and each unmaps itself.
        std::mem::forget(arena.take());
    }
}

/// Visits the chunks, if this thread holds them over a fork.
fn for_each_chunk(mut visit: impl FnMut(&Fd, &mut Chunk)) {
    if HANDLERS.is_completed() {
        HELD_OVER_FORK.with_borrow_mut(|held| {
            if let Some(Arena { file, chunks, .. }) = held.as_mut().and_then(|arena| arena.as_mut())
            {
                chunks.values_mut().for_each(|chunk| visit(file, chunk));
            }
        });
    }
}

/// A fork handler that should run after the program's own have prepared, since those may still store.
pub fn copy_before_fork() {
    for_each_chunk(|file, chunk| chunk.copy = copy(file, chunk));
}

/// A fork handler that should run before the program's own in the child, since those may look.
pub fn install_in_child() {
    for_each_chunk(|_, chunk| {
        if let Some(copy) = chunk.copy.take() {
            let (to, len) = (chunk.view.start().cast(), chunk.view.len());
            // SAFETY: the fork left the chunk's addresses empty, and only its allocations point there.
            let _ = unsafe { mm::mremap_fixed(at(copy), len, len, MremapFlags::MAYMOVE, to) };
        }
    });
}

/// Reads the file and skips its holes, since touching them through the mapping would fill them.
fn copy(file: &Fd, chunk: &Chunk) -> Option<usize> {
    let (start, end) = (chunk.offset as u64, (chunk.offset + chunk.view.len()) as u64);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choosing, which nothing else knows of.
    let copy = unsafe {
        let copy = mm::mmap_anonymous(ptr::null_mut(), chunk.view.len(), READ_WRITE, flags).ok()?;
        std::slice::from_raw_parts_mut(copy.cast::<u8>(), chunk.view.len())
    };
    let mut next = start;
    while let Some(data) = seek(file, SeekFrom::Data(next)).ok().filter(|&data| data < end) {
        let hole = seek(file, SeekFrom::Hole(data)).map_or(end, |hole| hole.min(end));
        match pread(file, &mut copy[(data - start) as usize..(hole - start) as usize], data) {
            Ok(len @ 1..) => next = data + len as u64,
            _ => break,
        }
    }
    Some(copy.as_mut_ptr().expose_provenance())
}
