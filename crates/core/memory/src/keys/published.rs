//! The copy of the table of keys that trusted peers read. A key that is missing from it is only slower
//! to use, since the peer then leaves the request to the owner.
//!
//! The file grows with the table. It is sealed against new writable mappings, and peers do not keep
//! its descriptor, so both sides reach a new segment through a longer view of their first mapping.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{SealFlags, fcntl_add_seals};
use softverbs_os::Fd;
use softverbs_os::mapping::{self, Mapping, Shareable, View};
use softverbs_proto::verbs::Place;

use super::entry::{
    Entry, FIRST_SEGMENT, Located, Permutation, SEGMENTS, segment_of, segment_start,
};
use crate::arena::ArenaName;
use crate::atomic::{AtomicU32, AtomicU64, fence};

#[repr(C)]
struct FileStart {
    offset: AtomicU32,
    factor: AtomicU32,
    /// How many segments after the first the file holds.
    later_segments: AtomicU32,
    arena_descriptor: AtomicU32,
    arena_inode: [AtomicU64; 2],
    /// The later segments follow.
    entries: [Entry; FIRST_SEGMENT],
}

// SAFETY: atomics only.
unsafe impl Shareable for FileStart {}

const fn byte_of(index: usize) -> usize {
    std::mem::offset_of!(FileStart, entries) + index * size_of::<Entry>()
}

/// The table as either side maps it.
pub struct PublishedKeys {
    start: Mapping<FileStart>,
    /// For each later segment, a view from the file's start to that segment's end, if one can be had.
    views: [OnceLock<Option<View>>; SEGMENTS - 1],
}

impl PublishedKeys {
    fn of(start: Mapping<FileStart>) -> Self {
        Self { start, views: Default::default() }
    }

    pub fn of_peer(file: &Fd) -> io::Result<Self> {
        Mapping::of_peer(file, false).map(Self::of)
    }

    #[inline]
    pub fn entry(&self, index: usize) -> Option<&Entry> {
        self.start.entries.get(index).or_else(|| self.later_entry(index))
    }

    #[inline]
    fn later_entry(&self, index: usize) -> Option<&Entry> {
        let segment = segment_of(index);
        if segment > self.start.later_segments.load(Relaxed) as usize {
            return None;
        }
        fence(Acquire);
        let view = || self.start.longer_view(byte_of(segment_start(segment + 1))).ok();
        let view = self.views[segment - 1].get_or_init(view).as_ref()?;
        // SAFETY: the entry lies within the view and the file, and any content is a valid one.
        Some(unsafe { &*view.start().add(byte_of(index)).cast() })
    }

    /// The result is valid only if [`Located::is_current`] is true afterwards.
    #[inline]
    pub fn locate(&self, place: &Place, len: u64) -> Option<Located<'_>> {
        let (offset, factor) = (self.start.offset.load(Relaxed), self.start.factor.load(Relaxed));
        self.entry(Permutation { offset, factor }.index(place.key))?.locate(place, len).ok()
    }

    /// The arena that a located region lies in, for as long as that is current.
    #[inline]
    pub fn arena(&self) -> ArenaName {
        ArenaName {
            descriptor: self.start.arena_descriptor.load(Relaxed).cast_signed(),
            inode: self.start.arena_inode.each_ref().map(|word| word.load(Relaxed)),
        }
    }
}

/// The owner's writable mapping of the table, and the file that it gives to peers.
pub(super) struct Publisher {
    pub table: PublishedKeys,
    pub file: Fd,
}

impl Publisher {
    pub fn new(permutation: Permutation) -> io::Result<Self> {
        let (start, file) = Mapping::<FileStart>::shared("softverbs-keys")?;
        // A peer that could write here could send other peers anywhere in our memory.
        fcntl_add_seals(&file, SealFlags::FUTURE_WRITE)?;
        start.offset.store(permutation.offset, Relaxed);
        start.factor.store(permutation.factor, Relaxed);
        Ok(Self { table: PublishedKeys::of(start), file })
    }

    /// Makes room for a later `segment`, if the limits allow. Only one thread may do this at a time.
    pub fn add_segment(&self, segment: usize) {
        if mapping::grow(&self.file, byte_of(segment_start(segment + 1))).is_ok() {
            self.table.start.later_segments.store(segment as u32, Release);
        }
    }

    /// To be called before an entry that lies in the arena is filled.
    pub fn name_arena(&self, arena: ArenaName) {
        let start = &self.table.start;
        start.arena_descriptor.store(arena.descriptor.cast_unsigned(), Relaxed);
        start.arena_inode.iter().zip(arena.inode).for_each(|(to, word)| to.store(word, Relaxed));
    }
}
