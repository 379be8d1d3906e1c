//! The table of keys. Look-ups take no lock.

pub mod entry;
pub mod proxy;
pub mod published;
mod threads;

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use softverbs_config::limits::MAX_MR;
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::verbs::{KeyError, Place, Region};
use softverbs_report::{Error, Result};
use softverbs_wire::Key;

use self::entry::{
    BUSY, Entry, EntrySnapshot, FIRST_SEGMENT, Located, Permutation, SEGMENTS, segment_of,
    segment_start,
};
use self::proxy::Proxies;
use self::published::Publisher;
pub(crate) use self::threads::CallingThread;
use self::threads::{NamedUse, Thread};
use crate::arena::ArenaPlace;
use crate::atomic::{AtomicU32, AtomicU64, back_off};

const INDEX_BITS: u32 = MAX_MR.trailing_zeros();
/// A freed entry is reused only once this many are free, so that a deregistered key stays invalid
/// for millions of registrations.
const REUSE_THRESHOLD: usize = 1024;
/// After so many streaks of uses a key is *busy*: it is cheaper to use, and takes a heavy barrier to withdraw.
const BUSY_STREAKS: u32 = 4;
/// In place of a tag, for a key that was busy. Like 0, it is the tag of no key.
const WAS_BUSY: u64 = 1;

bitflags::bitflags! {
    /// How a region's bytes are reached.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct RegionFlags: u32 {
        /// An access may fault, so the thread must be ready for that.
        const MAY_FAULT = 1;
        /// The memory ends with the process.
        const PRIVATE = 1 << 1;
        /// A [`proxy::Proxy`] stands in for the memory.
        const PROXY = 1 << 2;
        /// The pages are moved, split or protected, so the region's extents say where they are.
        const BY_EXTENTS = 1 << 3;
        /// `BY_EXTENTS` is set now, or has been before.
        const WAS_CHANGED = 1 << 4;
        const INDIRECT = Self::PROXY.bits() | Self::BY_EXTENTS.bits();
    }
}

/// Where a region's bytes are, and how they are reached.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backing {
    /// The first byte's address, whose provenance is exposed.
    pub base: usize,
    pub arena: Option<ArenaPlace>,
    pub flags: RegionFlags,
    /// The number of the first of its extents, if it is pinned.
    pub first_extent: Option<u32>,
}

/// An entry and the state that peers do not see, on a cache line of its own.
#[derive(Default)]
#[repr(C, align(64))]
struct LocalEntry {
    entry: Entry,
    /// How many of our threads are using the entry.
    users: AtomicU32,
    flags: AtomicU32,
    first_extent: AtomicU32,
    /// Roughly how often the key has been used, until it is busy.
    uses: AtomicU32,
    /// A copy of the tag, with [`BUSY`], while the key is busy. Otherwise 0, or [`WAS_BUSY`].
    busy_tag: AtomicU64,
}

impl LocalEntry {
    fn await_users(&self) {
        // Only a counted user makes a key busy, so these come first.
        (0..).take_while(|_| self.users.load(SeqCst) != 0).for_each(back_off);
        if self.busy_tag.load(Relaxed) != 0 {
            self.busy_tag.store(WAS_BUSY, Relaxed);
            threads::await_uses(ptr::from_ref(self).addr());
        }
    }
}

/// A use of a key, which cannot be withdrawn or diverted until this is dropped.
pub struct KeyGuard<'a> {
    pub start: *mut u8,
    /// The offset of `start` in the region.
    pub(crate) offset: usize,
    pub(crate) flags: RegionFlags,
    tag: u64,
    user: User<'a>,
}

/// Like a [`KeyGuard`], for a busy key whose bytes are simply those at `start`. A fault there is caught.
pub(crate) struct BusyKeyGuard {
    pub start: *mut u8,
    pub flags: RegionFlags,
    _use: NamedUse,
}

/// One of an entry's count of users.
struct User<'a>(&'a LocalEntry);

impl KeyGuard<'_> {
    /// Whether the bytes are simply those at `start`.
    #[inline]
    pub fn is_plain(&self) -> bool {
        !self.flags.intersects(RegionFlags::INDIRECT)
    }

    /// Counts a use of a plain region. Once there have been many, [`Keys::hold_busy`] succeeds.
    pub(crate) fn count_use(&self) {
        let (uses, is_plain) = (self.user.0.uses.load(Relaxed), self.is_plain());
        if uses < BUSY_STREAKS * os::barrier::shortest_streak() {
            self.user.0.uses.store(uses + 1, Relaxed);
        } else if is_plain && os::barrier::is_registered() {
            self.make_busy();
        }
    }

    pub(crate) fn make_busy(&self) {
        Thread::prepare();
        self.user.0.busy_tag.store(self.tag | u64::from(BUSY), Release);
    }

    #[inline]
    pub fn may_fault(&self) -> bool {
        self.flags.contains(RegionFlags::MAY_FAULT)
    }

    /// Unlike `flags`, it tells of a change that has begun since the key was taken.
    pub(crate) fn was_changed(&self) -> bool {
        self.user.0.flags.load(SeqCst) & RegionFlags::WAS_CHANGED.bits() != 0
    }

    pub(crate) fn first_extent(&self) -> u32 {
        self.user.0.first_extent.load(Relaxed)
    }
}

impl Drop for User<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Release);
    }
}

/// The peers that access our memory by the direct route.
pub trait DirectPeers: Send + Sync {
    /// Returns once no peer is using `key`, which is no longer published. It must not allocate.
    fn revoke_key(&self, key: Key);
}

#[derive(Default)]
struct FreeEntries {
    /// Entries from here on were never used.
    fresh: u32,
    /// Free entries, oldest first, each with the salt that it last had.
    freed: VecDeque<(u32, u32)>,
}

pub struct Keys {
    /// Most programs need no other, and this one takes the least finding.
    first_segment: Box<[LocalEntry; FIRST_SEGMENT]>,
    later_segments: [OnceLock<Box<[LocalEntry]>>; SEGMENTS - 1],
    permutation: Permutation,
    multiplier: u32,
    /// Every key has these bits set.
    forced_bits: u32,
    free: Mutex<FreeEntries>,
    /// `None` where the kernel or the limits allow no such file.
    publisher: Option<Publisher>,
    peers: OnceLock<Arc<dyn DirectPeers>>,
    pub(crate) proxies: Proxies,
}

impl Keys {
    #[expect(clippy::new_without_default, reason = "it draws a secret and opens a file")]
    pub fn new() -> Self {
        let secret = os::random();
        let multiplier = secret as u32 | 1;
        // Newton's iteration doubles the correct bits of an inverse modulo a power of two.
        let factor = (0..4).fold(multiplier, |x, _| {
            x.wrapping_mul(2_u32.wrapping_sub(multiplier.wrapping_mul(x)))
        });
        let permutation = Permutation { offset: (secret >> 32) as u32, factor };
        Self {
            first_segment: Box::new(std::array::from_fn(|_| LocalEntry::default())),
            later_segments: Default::default(),
            permutation,
            multiplier,
            forced_bits: 0,
            free: Mutex::default(),
            publisher: Publisher::new(permutation).ok(),
            peers: OnceLock::new(),
            proxies: Proxies::default(),
        }
    }

    /// Makes every key one that is negative in a signed variable.
    pub(crate) fn with_top_bit(self) -> Self {
        Self { forced_bits: 1 << 31, ..self }
    }

    /// The file from which a peer makes its `PublishedKeys`.
    pub fn published_file(&self) -> Option<&Fd> {
        self.publisher.as_ref().map(|publisher| &publisher.file)
    }

    /// To be called before any peer gets that file.
    pub fn share_with(&self, peers: Arc<dyn DirectPeers>) {
        self.peers.get_or_init(|| peers);
    }

    #[inline(always)]
    fn local(&self, key: Key) -> Result<&LocalEntry, KeyError> {
        let index = self.permutation.index(key);
        if let Some(entry) = self.first_segment.get(index) {
            return Ok(entry);
        }
        let segment = segment_of(index);
        let entries = self.later_segments[segment - 1].get().ok_or(KeyError::Unknown)?;
        Ok(&entries[index - segment_start(segment)])
    }

    fn reserved(&self, key: Key) -> &LocalEntry {
        self.local(key).expect("reserving a key makes its segment")
    }

    fn published_entry(&self, key: Key) -> Option<&Entry> {
        self.publisher.as_ref()?.table.entry(self.permutation.index(key))
    }

    /// Reserves an unused key. It stays unused whatever value its low bits in `free_bits` are given.
    pub(crate) fn reserve(&self, free_bits: u32) -> Result<Key> {
        let (index, mut salt) = self.allocate()?;
        salt |= free_bits;
        // Programs use 0 and all ones to mean "no key".
        loop {
            salt = salt.wrapping_add(1);
            let plain = (salt >> 8) << INDEX_BITS | index;
            let bits = plain.wrapping_mul(self.multiplier).wrapping_add(self.permutation.offset);
            let key = bits << 8 | salt & 0xff;
            if key != 0 && key != u32::MAX && key & self.forced_bits == self.forced_bits {
                return Ok(Key(key));
            }
        }
    }

    fn allocate(&self) -> Result<(u32, u32)> {
        let FreeEntries { fresh, freed } = &mut *lock(&self.free);
        if *fresh == MAX_MR || freed.len() >= REUSE_THRESHOLD {
            let exhausted = Error::Exhausted { what: "memory regions", max: MAX_MR };
            return freed.pop_front().ok_or(exhausted);
        }
        if let segment @ 1.. = segment_of(*fresh as usize) {
            self.later_segments[segment - 1].get_or_init(|| {
                self.publisher.as_ref().inspect(|publisher| publisher.add_segment(segment));
                let len = (FIRST_SEGMENT << segment).min((MAX_MR - *fresh) as usize);
                std::iter::repeat_with(LocalEntry::default).take(len).collect()
            });
        }
        *fresh += 1;
        Ok((*fresh - 1, os::random() as u32))
    }

    /// Makes a reserved or withdrawn key valid for `region`. The caller vouches for the memory.
    pub(crate) fn publish(&self, key: Key, region: &Region, backing: &Backing) {
        let local = self.reserved(key);
        let contents =
            EntrySnapshot::new(key, region, backing.base, backing.arena.map(|it| it.offset));
        local.uses.store(0, Relaxed);
        local.busy_tag.store(0, Relaxed);
        local.flags.store(backing.flags.bits(), Relaxed);
        local.first_extent.store(backing.first_extent.unwrap_or_default(), Relaxed);
        local.entry.fill(&contents);
        if let Some((publisher, arena)) = self.publisher.as_ref().zip(backing.arena) {
            publisher.name_arena(arena.name);
        }
        if !backing.flags.contains(RegionFlags::PROXY) {
            self.published_entry(key).inspect(|entry| entry.fill(&contents));
        }
    }

    /// Invalidates a key, and returns once nobody is using it. It stays reserved.
    pub(crate) fn withdraw(&self, key: Key) {
        self.reserved(key).entry.clear();
        self.await_accesses(key);
    }

    /// Unpublishes the key, and waits for the accesses under way, both ours and our peers'.
    pub(crate) fn await_accesses(&self, key: Key) {
        self.reserved(key).await_users();
        self.published_entry(key).inspect(|entry| entry.clear());
        self.peers.get().inspect(|peers| peers.revoke_key(key));
    }

    /// Makes this process's later accesses to a pinned region look up its extents.
    pub(crate) fn divert(&self, key: Key) {
        let diverted = self.flags(key) | RegionFlags::BY_EXTENTS | RegionFlags::WAS_CHANGED;
        self.reserved(key).flags.store(diverted.bits(), SeqCst);
    }

    /// Undoes [`Self::divert`], now that the pages lie in one piece at `base`.
    pub(crate) fn restore(&self, key: Key, base: usize) {
        let local = self.reserved(key);
        let Some(mut contents) = local.entry.contents_for(key) else { return };
        if std::mem::replace(&mut contents.base, base as u64) != base as u64 {
            contents.arena_offset = EntrySnapshot::NOT_IN_ARENA;
        }
        local.entry.fill(&contents);
        local.flags.store(local.flags.load(Relaxed) & !RegionFlags::BY_EXTENTS.bits(), SeqCst);
        self.published_entry(key).inspect(|entry| entry.fill(&contents));
    }

    /// Gives a key other rights to the same pages, and returns once nobody is using the old ones.
    pub(crate) fn change_rights(&self, key: Key, region: &Region) {
        let (local, flags) = (self.reserved(key), self.flags(key));
        let Some(old) = local.entry.contents_for(key) else { return };
        let contents = EntrySnapshot::new(key, region, old.base as usize, Some(old.arena_offset));
        self.withdraw(key);
        local.entry.fill(&contents);
        if !flags.contains(RegionFlags::BY_EXTENTS) {
            self.published_entry(key).inspect(|entry| entry.fill(&contents));
        }
    }

    /// Frees a reserved key. The entry's next key counts on from this one's low byte.
    pub(crate) fn release(&self, key: Key) {
        lock(&self.free).freed.push_back(self.index_and_salt(key));
    }

    fn index_and_salt(&self, key: Key) -> (u32, u32) {
        let plain = self.permutation.undo(key);
        (plain % MAX_MR, (plain >> INDEX_BITS) << 8 | key.0 & 0xff)
    }

    /// Whether the key is among the last to have been freed.
    pub fn has_died_lately(&self, key: Key) -> bool {
        let dead = self.index_and_salt(key);
        lock(&self.free).freed.iter().rev().take(REUSE_THRESHOLD).any(|&free| free == dead)
    }

    pub(crate) fn region(&self, key: Key) -> Option<Region> {
        Some(self.local(key).ok()?.entry.contents_for(key)?.region())
    }

    #[inline]
    pub(crate) fn locate(&self, place: &Place, len: u64) -> Result<Located<'_>, KeyError> {
        self.local(place.key)?.entry.locate(place, len)
    }

    /// No flag is set for a key that names no region.
    #[inline]
    pub(crate) fn flags(&self, key: Key) -> RegionFlags {
        let local = self.local(key).ok().filter(|local| local.entry.contents_for(key).is_some());
        RegionFlags::from_bits_retain(local.map_or(0, |local| local.flags.load(Relaxed)))
    }

    /// The address in this process that `place` stands for.
    pub fn address_of(&self, place: &Place) -> Result<u64, KeyError> {
        self.locate(place, 0).map(|located| located.address() as u64)
    }

    /// Checks an access, and keeps its key valid until the guard is dropped.
    #[inline(always)]
    pub fn hold(&self, place: &Place, len: u64) -> Result<KeyGuard<'_>, KeyError> {
        let local = self.local(place.key)?;
        // Either `await_users` sees this count, or we see the flags or the tag that came before it.
        local.users.fetch_add(1, SeqCst);
        let user = User(local);
        // The flags are stored before a new tag, and after a new base.
        let tag = local.entry.tag(SeqCst);
        let flags = RegionFlags::from_bits_retain(local.flags.load(SeqCst));
        let located = local.entry.locate_by(tag, place, len)?;
        let start = ptr::with_exposed_provenance_mut(located.address());
        Ok(KeyGuard { start, offset: located.offset as usize, flags, tag, user })
    }

    /// Like [`Self::hold`], with no locked instruction. It fails at anything unusual.
    #[inline(always)]
    pub(crate) fn hold_busy(
        &self,
        thread: CallingThread,
        place: &Place,
        len: u64,
    ) -> Option<BusyKeyGuard> {
        let (thread, local) = (thread.prepared()?, self.local(place.key).ok()?);
        let _use = thread.name(ptr::from_ref(local).addr());
        let tag = local.busy_tag.load(Acquire);
        let flags = RegionFlags::from_bits_retain(local.flags.load(Acquire));
        let unusual = RegionFlags::INDIRECT;
        if flags.intersects(if thread.readiness.holds() {
            unusual
        } else {
            unusual | RegionFlags::MAY_FAULT
        }) {
            return None;
        }
        let start = ptr::with_exposed_provenance_mut(local.entry.address_by(tag, place, len)?);
        Some(BusyKeyGuard { start, flags, _use })
    }

    /// The flags of the region, if it allows the access.
    #[inline(always)]
    pub(crate) fn flags_for(&self, place: &Place, len: u64) -> Result<RegionFlags, KeyError> {
        let local = self.local(place.key)?;
        local.entry.locate(place, len)?;
        Ok(RegionFlags::from_bits_retain(local.flags.load(Relaxed)))
    }

    #[cfg(test)]
    pub(crate) fn published(&self) -> &published::PublishedKeys {
        &self.publisher.as_ref().unwrap().table
    }

    /// A key for a region with no memory behind it.
    #[cfg(test)]
    pub(crate) fn insert(&self, region: &Region) -> Key {
        let key = self.reserve(0).unwrap();
        self.publish(key, region, &Backing::default());
        key
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use softverbs_proto::verbs::{Access, PdId};

    use super::published::PublishedKeys;
    use super::*;

    const REGION: Region = Region { pd: PdId(7), access: Access::REMOTE_READ, iova: 100, len: 50 };

    fn check(
        keys: &Keys,
        key: Key,
        pd: u32,
        addr: u64,
        len: u64,
        needs: Access,
    ) -> Result<(), KeyError> {
        keys.locate(&Place { pd: PdId(pd), key, addr, needs }, len).map(drop)
    }

    #[test]
    fn a_key_allows_its_region_and_nothing_else() {
        let keys = Keys::new();
        let key = keys.insert(&REGION);
        let read = Access::REMOTE_READ;
        assert_eq!(check(&keys, key, 7, 100, 50, read), Ok(()));
        assert_eq!(check(&keys, key, 7, 99, 1, read), Err(KeyError::Bounds));
        assert_eq!(check(&keys, key, 7, 101, 50, read), Err(KeyError::Bounds));
        assert_eq!(check(&keys, key, 7, u64::MAX, 2, read), Err(KeyError::Bounds));
        assert_eq!(check(&keys, key, 8, 100, 1, read), Err(KeyError::Domain));
        assert_eq!(check(&keys, key, 7, 100, 1, Access::REMOTE_WRITE), Err(KeyError::Rights));
        for bit in 0..32 {
            assert_eq!(
                check(&keys, Key(key.0 ^ 1 << bit), 7, 100, 1, read),
                Err(KeyError::Unknown)
            );
        }
    }

    #[test]
    fn a_busy_key_allows_the_same_as_any() {
        let keys = Keys::new();
        let key = keys.insert(&REGION);
        let place = Place { pd: REGION.pd, key, addr: 100, needs: Access::REMOTE_READ };
        keys.hold(&place, 1).unwrap().make_busy();
        let others = (0..32).flat_map(|bit| {
            let (key, pd) = (Key(key.0 ^ 1 << bit), PdId(place.pd.0 ^ 1 << (bit % 20)));
            let needs = Access::from_bits_truncate(1 << bit);
            [Place { key, ..place }, Place { pd, ..place }, Place { needs, ..place }]
        });
        let moved = [0, 99, 100, 101, 149, 150, 151, u64::MAX].map(|addr| Place { addr, ..place });
        for (place, len) in others.chain(moved).flat_map(|it| [0, 1, 50, 51].map(|len| (it, len))) {
            let start = keys.hold(&place, len).ok().map(|held| held.start);
            assert_eq!(
                keys.hold_busy(CallingThread::get(), &place, len).map(|held| held.start),
                start
            );
        }
        keys.withdraw(key);
        assert!(keys.hold_busy(CallingThread::get(), &place, 1).is_none());
    }

    #[test]
    fn a_dead_key_does_not_come_back_when_its_entry_is_reused() {
        let keys = Keys::new();
        let mut seen = HashSet::new();
        for _ in 0..300 * REUSE_THRESHOLD {
            let key = keys.insert(&REGION);
            assert_eq!(check(&keys, key, 7, 100, 1, Access::empty()), Ok(()));
            keys.withdraw(key);
            keys.release(key);
            assert_eq!(check(&keys, key, 7, 100, 1, Access::empty()), Err(KeyError::Unknown));
            assert!(seen.insert(key));
        }
    }

    #[test]
    fn a_peer_finds_the_keys_that_were_added_after_it_mapped_the_table() {
        let keys = Keys::new();
        let peer = PublishedKeys::of_peer(keys.published_file().unwrap()).unwrap();
        for _ in 0..20 * FIRST_SEGMENT {
            let key = keys.insert(&REGION);
            let place = Place { pd: REGION.pd, key, addr: 110, needs: REGION.access };
            assert_eq!(peer.locate(&place, 1).unwrap().offset, 10);
        }
    }
}
