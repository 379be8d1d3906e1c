//! The memory that we allocate for programs. It all lies in one sparse file, which a trusted peer
//! maps so as to write and read it without a system call.

use std::cell::UnsafeCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwapOption;
use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::os::fork::{Epoch, Fd};
use crate::os::lock;
use crate::os::mapping::{self, Mapping, Shareable};
use crate::{Error, Result};

/// Only addresses: pages exist while they are allocated and touched.
const ARENA_BYTES: usize = 16 << 30;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[repr(C, align(4096))]
pub struct Space(UnsafeCell<[u8; ARENA_BYTES]>);

// SAFETY: a cell of bytes only.
unsafe impl Shareable for Space {}

impl Space {
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.0.get().cast()
    }
}

/// The unused ranges of the arena, with neighbours joined.
#[derive(Debug, Default)]
struct Gaps {
    len_at: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    /// How far the file reaches, which is as far as the arena has ever been used.
    file_len: usize,
}

impl Gaps {
    /// Returns the offset of `len` bytes from the smallest gap that has them.
    fn take(&mut self, len: usize) -> Option<usize> {
        let &(gap, offset) = self.by_len.range((len, 0)..).next()?;
        self.remove(offset);
        if gap > len {
            self.give(offset + len, gap - len);
        }
        Some(offset)
    }

    fn give(&mut self, mut offset: usize, mut len: usize) {
        len += self.remove(offset + len);
        if let Some((&before, &gap)) = self.len_at.range(..offset).next_back()
            && before + gap == offset
        {
            (offset, len) = (before, len + self.remove(before));
        }
        self.len_at.insert(offset, len);
        self.by_len.insert((len, offset));
    }

    /// Returns the length of the gap that began at `offset`, or 0.
    fn remove(&mut self, offset: usize) -> usize {
        self.len_at
            .remove(&offset)
            .inspect(|&len| _ = self.by_len.remove(&(len, offset)))
            .unwrap_or(0)
    }
}

#[derive(Debug)]
struct Arena {
    space: Mapping<Space>,
    file: Fd,
    identity: [u64; 2],
    gaps: Mutex<Gaps>,
}

impl std::fmt::Debug for Space {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.start().fmt(f)
    }
}

/// It takes no lock, which a fork could leave held.
static ARENA: ArcSwapOption<Arena> = ArcSwapOption::const_empty();

impl Arena {
    fn current() -> Option<Arc<Self>> {
        ARENA.load_full().filter(|arena| !arena.file.is_inherited())
    }

    fn get_or_make() -> io::Result<Arc<Self>> {
        loop {
            let before = ARENA.load_full();
            if let Some(arena) = Self::current() {
                return Ok(arena);
            }
            let file = mapping::unshrinkable_file("softverbs-memory")?;
            let (space, mut gaps) = (Mapping::of_growing(&file)?, Gaps::default());
            gaps.give(0, ARENA_BYTES);
            let made = Self { space, identity: identity(&file)?, file, gaps: Mutex::new(gaps) };
            ARENA.compare_and_swap(&before, Some(Arc::new(made)));
        }
    }

    /// Returns the offset of `len` unused bytes.
    fn take(&self, len: usize) -> Option<usize> {
        let mut gaps = lock(&self.gaps);
        let offset = gaps.take(len)?;
        if offset + len > gaps.file_len {
            if mapping::grow(&self.file, offset + len).is_err() {
                gaps.give(offset, len);
                return None;
            }
            gaps.file_len = offset + len;
        }
        Some(offset)
    }
}

fn identity(file: &Fd) -> io::Result<[u64; 2]> {
    Ok(fs::fstat(file).map(|stat| [stat.st_dev, stat.st_ino])?)
}

/// For a child that has just been forked and still has the parent's descriptors: gives it the
/// arena's contents at the same addresses, such that its stores stay its own.
pub fn part_from_parent() {
    if let Some(arena) = Arena::current() {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the fork left these addresses empty, and only our `Pages` point there.
        let _ = unsafe {
            mm::mmap(arena.space.address(), ARENA_BYTES, READ_WRITE, flags, &arena.file, 0)
        };
    }
}

/// Zeroed memory in pages of its own, for registering. Local peers reach it faster than any other.
#[derive(Debug)]
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// `None` if there was no arena to be had, or it was full.
    arena: Option<(Arc<Arena>, Epoch)>,
}

// SAFETY: it owns its bytes, and lends out only a raw pointer.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn zeroed(len: usize) -> Result<Self> {
        let failed = || Error::os("allocate memory");
        let len = len.max(1).checked_next_multiple_of(rustix::param::page_size());
        let len = len.ok_or_else(|| failed()(rustix::io::Errno::NOMEM))?;
        let in_arena = Arena::get_or_make().ok().and_then(|arena| {
            let offset = arena.take(len)?;
            Some((arena.space.start().wrapping_add(offset), Some((arena, Epoch::current()))))
        });
        let (start, arena) = match in_arena {
            Some(found) => found,
            None => {
                // SAFETY: a new mapping at an address of the kernel's choosing.
                let mapped = unsafe {
                    mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE)
                };
                (mapped.map_err(failed())?.cast(), None)
            }
        };
        Ok(Self { start: NonNull::new(start).expect("it is mapped"), len, arena })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        match &self.arena {
            // SAFETY: the mapping is ours alone.
            None => drop(unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) }),
            Some((_, epoch)) if epoch.is_inherited() => {}
            Some((arena, _)) => {
                let offset = self.start.addr().get() - arena.space.start().addr();
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                if fs::fallocate(&arena.file, hole, offset as u64, self.len as u64).is_err() {
                    // SAFETY: the bytes are ours until they are given back.
                    unsafe { self.start.write_bytes(0, self.len) };
                }
                lock(&arena.gaps).give(offset, self.len);
            }
        }
    }
}

/// What a process publishes about its arena, once it has registered any of it.
#[repr(C)]
pub struct ArenaCard {
    /// The arena's address in its owner, or 0. Written last.
    base: AtomicUsize,
    identity: [AtomicU64; 2],
    descriptor: AtomicI32,
}

impl ArenaCard {
    /// For the owner, which is registering memory at `address`.
    pub(super) fn show_if_needed(&self, address: usize) {
        if self.base.load(Relaxed) == 0
            && let Some(arena) = Arena::current()
            && address.wrapping_sub(arena.space.start().addr()) < ARENA_BYTES
        {
            self.identity.iter().zip(arena.identity).for_each(|(to, id)| to.store(id, Relaxed));
            self.descriptor.store(arena.file.as_fd().as_raw_fd(), Relaxed);
            self.base.store(arena.space.start().addr(), Release);
        }
    }

    #[inline]
    pub fn is_shown(&self) -> bool {
        self.base.load(Relaxed) != 0
    }

    /// Where `len` bytes at the owner's `address` lie in its arena, if they do.
    #[inline]
    pub fn offset_of(&self, address: usize, len: usize) -> Option<usize> {
        let base = self.base.load(Acquire);
        let offset = address.checked_sub(base).filter(|_| base != 0)?;
        (offset.checked_add(len)? <= ARENA_BYTES).then_some(offset)
    }

    /// For a peer of the owner, which is process `pid`.
    #[cold]
    pub fn map(&self, pid: i32) -> io::Result<Mapping<Space>> {
        let open = |path: String, flags| {
            Fd::open(|| fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()))
        };
        // The pid may have come to name another program, whose file must not even be opened.
        let found =
            open(format!("/proc/{pid}/fd/{}", self.descriptor.load(Relaxed)), OFlags::PATH)?;
        if identity(&found)? != self.identity.each_ref().map(|id| id.load(Relaxed)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let path = format!("/proc/thread-self/fd/{}", found.as_fd().as_raw_fd());
        super::guard::install();
        Mapping::of_growing(&open(path, OFlags::RDWR)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_never_overlap_and_join_again() {
        let (mut gaps, mut held) = (Gaps::default(), BTreeMap::new());
        gaps.give(0, 1000);
        for turn in 1..2000_usize {
            let len = turn * 7919 % 37 + 1;
            match gaps.take(len) {
                Some(offset) => assert!(held.insert(offset, len).is_none()),
                None => held
                    .extract_if(.., |offset, _| (offset + turn) % 3 == 0)
                    .for_each(|(offset, len)| gaps.give(offset, len)),
            }
            assert!(
                held.iter().zip(held.keys().skip(1)).all(|((at, len), next)| at + len <= *next)
            );
        }
        held.into_iter().for_each(|(offset, len)| gaps.give(offset, len));
        assert_eq!(gaps.take(1000), Some(0));
    }

    #[test]
    fn locking_all_memory_would_bring_in_only_what_was_allocated() {
        let pages = Pages::zeroed(4096).unwrap();
        let (arena, _) = pages.arena.as_ref().unwrap();
        assert!(fs::fstat(&arena.file).unwrap().st_size < 1 << 30);
    }

    #[test]
    fn reused_pages_are_zeroed() {
        for _ in 0..3 {
            let pages = Pages::zeroed(77_777).unwrap();
            // SAFETY: the byte lies within the pages, which are ours.
            assert_eq!(unsafe { pages.start().add(77_776).replace(1) }, 0);
        }
    }
}
