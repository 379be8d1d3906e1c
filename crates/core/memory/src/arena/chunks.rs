//! The arena's file, and the mappings of it in its owner.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::ptr;

use rustix::fs::{self, FallocateFlags};
use softverbs_os::Fd;
use softverbs_os::mapping::{self, View};

use super::gaps::Gaps;

/// A new chunk doubles what is mapped, within these bounds, unless its first allocation is longer.
const MIN_CHUNK: usize = 256 << 10;
const MAX_CHUNK: usize = 64 << 20;

/// How a peer finds an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArenaName {
    /// The file's descriptor in its owner.
    pub descriptor: RawFd,
    /// The file's device and inode numbers.
    pub inode: [u64; 2],
}

#[derive(Clone, Copy, Debug)]
pub struct ArenaPlace {
    pub name: ArenaName,
    pub offset: u64,
}

pub(super) fn inode_of(file: &Fd) -> io::Result<[u64; 2]> {
    Ok(fs::fstat(file).map(|stat| [stat.st_dev, stat.st_ino])?)
}

pub(super) struct Chunk {
    pub view: View,
    /// The chunk's offset in the file.
    pub offset: usize,
    unused: Gaps,
    allocated: usize,
    /// The address of a private copy, while a fork is under way.
    pub copy: Option<usize>,
}

pub(super) struct Arena {
    pub file: Fd,
    name: ArenaName,
    file_len: usize,
    /// The parts of the file that no chunk has.
    unmapped: Gaps,
    /// The chunks, by address.
    pub chunks: BTreeMap<usize, Chunk>,
}

impl Arena {
    pub fn new() -> io::Result<Self> {
        let file = mapping::unshrinkable_file("softverbs-memory")?;
        let name = ArenaName { descriptor: file.as_fd().as_raw_fd(), inode: inode_of(&file)? };
        let unmapped = Gaps::of(isize::MAX as usize);
        Ok(Self { file, name, file_len: 0, unmapped, chunks: BTreeMap::new() })
    }

    pub fn is_unused(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn allocate(&mut self, len: usize) -> Option<usize> {
        let take = |(address, chunk): (&usize, &mut Chunk)| {
            let offset = chunk.unused.take(len)?;
            chunk.allocated += len;
            Some(address + offset)
        };
        self.chunks.iter_mut().find_map(take).or_else(|| {
            let mapped: usize = self.chunks.values().map(|chunk| chunk.view.len()).sum();
            self.add_chunk(mapped.clamp(MIN_CHUNK, MAX_CHUNK).max(len))?;
            self.chunks.iter_mut().find_map(take)
        })
    }

    fn add_chunk(&mut self, len: usize) -> Option<()> {
        let offset = self.unmapped.take(len)?;
        let view =
            self.map(offset..offset + len).inspect_err(|_| self.unmapped.give(offset, len)).ok()?;
        let chunk = Chunk { view, offset, unused: Gaps::of(len), allocated: 0, copy: None };
        self.chunks.insert(chunk.view.start().expose_provenance(), chunk);
        Some(())
    }

    fn map(&mut self, range: Range<usize>) -> io::Result<View> {
        if range.end > self.file_len {
            mapping::grow(&self.file, range.end)?;
            self.file_len = range.end;
        }
        View::of_own(&self.file, range)
    }

    /// # Safety
    /// `range` must have come from [`Self::allocate`], and not be used again.
    pub unsafe fn free(&mut self, range: Range<usize>) {
        let Some((&address, chunk)) = self.chunks.range_mut(..=range.start).next_back() else {
            return;
        };
        let (offset, len) = (range.start - address, range.len());
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fs::fallocate(&self.file, hole, (chunk.offset + offset) as u64, len as u64).is_err() {
            // SAFETY: the bytes are the caller's until they are given back.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(range.start).write_bytes(0, len) };
        }
        chunk.unused.give(offset, len);
        chunk.allocated -= len;
        if chunk.allocated == 0 {
            self.unmapped.give(chunk.offset, chunk.view.len());
            self.chunks.remove(&address);
        }
    }

    pub fn place_of(&self, range: &Range<usize>) -> Option<ArenaPlace> {
        let (address, chunk) = self.chunks.range(..=range.start).next_back()?;
        let offset = || (chunk.offset + (range.start - address)) as u64;
        (range.end - address <= chunk.view.len())
            .then(|| ArenaPlace { name: self.name, offset: offset() })
    }
}
