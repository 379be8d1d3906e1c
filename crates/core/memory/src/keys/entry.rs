//! A row of the table of keys, as both its owner and trusted peers read it.
//!
//! A peer's mapping is read-only, and Rust allows only relaxed loads there. So fences give the order.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use softverbs_config::limits::{MAX_MR, MAX_PD};
use softverbs_proto::verbs::{Access, KeyError, PdId, Place, Region};
use softverbs_wire::Key;

use crate::atomic::{AtomicU64, fence};

/// A tag has this many bits of rights, below its PD.
const RIGHTS_BITS: u32 = 12;
const RIGHTS: u32 = (1 << RIGHTS_BITS) - 1;
/// Among the rights of a copy of a tag, this says that the key is busy.
pub const BUSY: u32 = 1 << (RIGHTS_BITS - 1);
const _: () = assert!(Access::all().bits() < BUSY);
const _: () = assert!(MAX_PD <= 1 << (32 - RIGHTS_BITS));

/// A table grows by segments, each twice as long as the one before.
pub const FIRST_SEGMENT: usize = 256;
pub const SEGMENTS: usize = segment_of(MAX_MR as usize - 1) + 1;

#[inline]
pub const fn segment_of(index: usize) -> usize {
    (index / FIRST_SEGMENT + 1).ilog2() as usize
}

#[inline]
pub const fn segment_start(segment: usize) -> usize {
    (FIRST_SEGMENT << segment) - FIRST_SEGMENT
}

/// A key's top 24 bits are a secret permutation of a salt and an entry's index. Its low byte is
/// more salt.
#[derive(Clone, Copy, Debug)]
pub struct Permutation {
    pub offset: u32,
    /// The inverse of the multiplier that made the key.
    pub factor: u32,
}

impl Permutation {
    /// The salt's upper bits, above the index.
    #[inline]
    pub fn undo(self, key: Key) -> u32 {
        (key.0 >> 8).wrapping_sub(self.offset).wrapping_mul(self.factor)
    }

    #[inline]
    pub fn index(self, key: Key) -> usize {
        (self.undo(key) % MAX_MR) as usize
    }
}

/// A snapshot of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntrySnapshot {
    /// The key, the PD and the rights, or 0 while the entry is free.
    tag: u64,
    pub iova: u64,
    pub len: u64,
    /// The region's address in its owner.
    pub base: u64,
    /// Its offset in the owner's arena, or [`Self::NOT_IN_ARENA`].
    pub arena_offset: u64,
}

impl EntrySnapshot {
    pub const NOT_IN_ARENA: u64 = u64::MAX;

    #[inline(always)]
    fn is_of(&self, key: Key) -> bool {
        (self.tag >> 32) as u32 == key.0 && self.tag != 0
    }

    #[inline(always)]
    pub fn region(&self) -> Region {
        let (pd, access) = (
            PdId(self.tag as u32 >> RIGHTS_BITS),
            Access::from_bits_retain(self.tag as u32 & RIGHTS),
        );
        Region { pd, access, iova: self.iova, len: self.len }
    }

    pub fn new(key: Key, region: &Region, base: usize, arena_offset: Option<u64>) -> Self {
        let rights = region.pd.0 << RIGHTS_BITS | region.access.bits() & (BUSY - 1);
        Self {
            tag: u64::from(key.0) << 32 | u64::from(rights),
            iova: region.iova,
            len: region.len,
            base: base as u64,
            arena_offset: arena_offset.unwrap_or(Self::NOT_IN_ARENA),
        }
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Entry {
    /// Written last.
    tag: AtomicU64,
    iova: AtomicU64,
    len: AtomicU64,
    base: AtomicU64,
    arena_offset: AtomicU64,
}

impl Entry {
    pub fn fill(&self, contents: &EntrySnapshot) {
        self.iova.store(contents.iova, Release);
        self.len.store(contents.len, Release);
        self.base.store(contents.base, Release);
        self.arena_offset.store(contents.arena_offset, Release);
        self.tag.store(contents.tag, Release);
    }

    /// Either a user of the entry sees this, or the caller then sees the user.
    pub fn clear(&self) {
        self.tag.store(0, SeqCst);
    }

    #[inline(always)]
    pub fn tag(&self, order: Ordering) -> u64 {
        let tag = self.tag.load(order);
        fence(Acquire);
        tag
    }

    #[inline(always)]
    fn load(&self, tag: u64) -> EntrySnapshot {
        let contents = EntrySnapshot {
            tag,
            iova: self.iova.load(Relaxed),
            len: self.len.load(Relaxed),
            base: self.base.load(Relaxed),
            arena_offset: self.arena_offset.load(Relaxed),
        };
        fence(Acquire);
        contents
    }

    /// `None` unless the entry is that of `key`.
    #[inline]
    pub fn contents_for(&self, key: Key) -> Option<EntrySnapshot> {
        Some(self.load(self.tag(Relaxed))).filter(|it| it.is_of(key))
    }

    /// The result is valid only if [`Located::is_current`] is true afterwards.
    #[inline(always)]
    pub fn locate(&self, place: &Place, len: u64) -> Result<Located<'_>, KeyError> {
        self.locate_by(self.tag(Relaxed), place, len)
    }

    /// The address in the region's owner, if `tag` is that of a busy key and allows the access.
    #[inline(always)]
    pub fn address_by(&self, tag: u64, place: &Place, len: u64) -> Option<usize> {
        let (domain, needs) = (place.pd.0 << RIGHTS_BITS, place.needs.bits() | BUSY);
        if tag & !u64::from(RIGHTS & !needs)
            != u64::from(place.key.0) << 32 | u64::from(domain | needs)
        {
            return None;
        }
        let offset = place.addr.checked_sub(self.iova.load(Relaxed))?;
        self.len.load(Relaxed).checked_sub(offset)?.checked_sub(len)?;
        Some(self.base.load(Relaxed).wrapping_add(offset) as usize)
    }

    /// Like [`Self::locate`], for a caller that has read the tag.
    #[inline(always)]
    pub fn locate_by(&self, tag: u64, place: &Place, len: u64) -> Result<Located<'_>, KeyError> {
        let seen =
            Some(self.load(tag)).filter(|it| it.is_of(place.key)).ok_or(KeyError::Unknown)?;
        Ok(Located { offset: seen.region().locate(place, len)?, seen, entry: self })
    }
}

/// The result of a look-up, with the snapshot by which to tell whether it is still valid.
#[derive(Clone, Copy)]
pub struct Located<'a> {
    /// The offset from the region's first byte.
    pub offset: u64,
    seen: EntrySnapshot,
    entry: &'a Entry,
}

impl Located<'_> {
    pub fn region(&self) -> Region {
        self.seen.region()
    }

    /// The address in the region's owner.
    #[inline]
    pub fn address(&self) -> usize {
        self.seen.base.wrapping_add(self.offset) as usize
    }

    #[inline]
    pub fn arena_offset(&self) -> Option<usize> {
        (self.seen.arena_offset != EntrySnapshot::NOT_IN_ARENA)
            .then(|| self.seen.arena_offset.wrapping_add(self.offset) as usize)
    }

    /// For a peer, after a `SeqCst` fence. It compares every word, since re-registration may change
    /// the others and restore the tag.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.entry.load(self.entry.tag(Relaxed)) == self.seen
    }
}
