//! The table of keys. Look-ups take no lock, and trusted peers read the same table.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use softverbs_proto::verbs::{Access, KeyError, Memory, PdId, Place, Region};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::Key;
use softverbs_wire::roce::AtomicOp;

use super::arena::ArenaCard;
use super::guard;
use super::proxy::{self, Proxies};
use crate::limits::{MAX_MR, MAX_PD};
use crate::os::atomic::{AtomicU32, AtomicU64, yield_now};
use crate::os::fork::Fd;
use crate::os::mapping::{Mapping, Shareable};
use crate::os::{self, lock};
use crate::{Error, Result};

const INDEX_BITS: u32 = MAX_MR.trailing_zeros();
/// A tag has this many bits of rights, below its PD.
const RIGHTS_BITS: u32 = 12;
const RIGHTS: u32 = (1 << RIGHTS_BITS) - 1;
/// Among a region's rights, this says that its memory ends with the process.
pub(super) const PRIVATE: Access = Access::from_bits_retain(1 << (RIGHTS_BITS - 1));
const _: () = assert!(MAX_PD <= 1 << (32 - RIGHTS_BITS));
/// Freed entries rest until this many wait, so that a dead key stays dead for millions of
/// registrations.
const RESTING: usize = 1024;

#[repr(C)]
struct Entry {
    /// The key, the PD and the rights, or 0 while the entry is free. Written last.
    tag: AtomicU64,
    iova: AtomicU64,
    len: AtomicU64,
    /// The region's address in its owner.
    base: AtomicU64,
}

/// A key's top 24 bits are a secret permutation of a salt and an entry's index. Its low byte is
/// more salt.
#[repr(C)]
pub struct PublishedKeys {
    entries: [Entry; MAX_MR as usize],
    /// `(bits - offset) * factor` undoes the permutation.
    offset: AtomicU32,
    factor: AtomicU32,
    /// Entries from here on were never used, and looking at them would cost their pages.
    used: AtomicU32,
    pub arena: ArenaCard,
}

// SAFETY: atomics only.
unsafe impl Shareable for PublishedKeys {}

/// Where a key leads, and what to compare to see that it still does.
#[derive(Clone, Copy)]
pub struct Located<'a> {
    pub address: usize,
    index: usize,
    /// The entry's words. Re-registration may change the others and restore the tag.
    seen: [u64; 4],
    entry: &'a Entry,
}

impl Located<'_> {
    #[inline]
    pub fn is_current(&self) -> bool {
        let ([tag, iova, len, base], entry) = (self.seen, self.entry);
        (entry.tag.load(SeqCst) == tag)
            & (entry.iova.load(Relaxed) == iova)
            & (entry.len.load(Relaxed) == len)
            & (entry.base.load(Relaxed) == base)
    }
}

impl PublishedKeys {
    #[inline]
    fn index(&self, key: Key) -> usize {
        let plain = (key.0 >> 8)
            .wrapping_sub(self.offset.load(Relaxed))
            .wrapping_mul(self.factor.load(Relaxed));
        (plain % MAX_MR) as usize
    }

    /// The answer holds only if [`Located::is_current`] still does afterwards.
    #[inline]
    pub fn locate(&self, place: &Place, len: u64) -> Result<Located<'_>, KeyError> {
        let index = self.index(place.key);
        if index >= self.used.load(Relaxed) as usize {
            return Err(KeyError::Unknown);
        }
        let entry = &self.entries[index];
        let tag = entry.tag.load(Acquire);
        if tag == 0 || (tag >> 32) as u32 != place.key.0 {
            return Err(KeyError::Unknown);
        }
        let region = Region {
            pd: PdId(tag as u32 >> RIGHTS_BITS),
            access: Access::from_bits_retain(tag as u32 & RIGHTS),
            iova: entry.iova.load(Acquire),
            len: entry.len.load(Acquire),
        };
        let base = entry.base.load(Acquire);
        let address = base.wrapping_add(region.locate(place, len)?) as usize;
        Ok(Located { address, index, seen: [tag, region.iova, region.len, base], entry })
    }
}

/// How many of our threads are using each entry, each on a cache line of its own.
#[repr(C, align(64))]
struct Pin(AtomicU32);

// SAFETY: atomics only.
unsafe impl Shareable for [Pin; MAX_MR as usize] {}

/// Memory whose key cannot be removed for now.
pub struct Pinned<'a> {
    pub start: *mut u8,
    pin: &'a Pin,
}

impl Drop for Pinned<'_> {
    #[inline]
    fn drop(&mut self) {
        self.pin.0.fetch_sub(1, Release);
    }
}

pub struct Keys {
    pub(super) table: Mapping<PublishedKeys>,
    fd: Fd,
    pins: Mapping<[Pin; MAX_MR as usize]>,
    /// The inverse of the table's factor.
    multiplier: u32,
    /// Free entries, oldest first, each with the salt that it last had.
    free: Mutex<VecDeque<(u32, u32)>>,
    pub(super) proxies: Proxies,
}

impl Keys {
    pub fn new() -> Result<Self> {
        let failed = || Error::os("map the table of keys");
        let (table, fd) = Mapping::<PublishedKeys>::shared("softverbs-keys").map_err(failed())?;
        let secret = os::random();
        let multiplier = secret as u32 | 1;
        // Newton's iteration doubles the correct bits of an inverse modulo a power of two.
        let inverse = (0..4).fold(multiplier, |x, _| {
            x.wrapping_mul(2_u32.wrapping_sub(multiplier.wrapping_mul(x)))
        });
        table.factor.store(inverse, Relaxed);
        table.offset.store((secret >> 32) as u32, Relaxed);
        let pins = Mapping::private().map_err(failed())?;
        Ok(Self {
            table,
            fd,
            pins,
            multiplier,
            free: Mutex::default(),
            proxies: Proxies::default(),
        })
    }

    /// The descriptor by which a peer maps the table.
    pub fn fd(&self) -> &Fd {
        &self.fd
    }

    /// `base` is the exposed address of memory that the caller of [`crate::Pd::register`] vouches for.
    pub(super) fn insert(&self, region: &Region, base: usize) -> Result<Key> {
        let key = self.reserve(0)?;
        self.publish(key, region, base);
        Ok(key)
    }

    /// A key that no region has. Every value of its bits in `free_bits`, the lowest ones, is fresh.
    pub(super) fn reserve(&self, free_bits: u32) -> Result<Key> {
        let (index, mut salt) = self.allocate()?;
        salt |= free_bits;
        // Programs use 0 and all ones to mean "no key".
        loop {
            salt = salt.wrapping_add(1);
            let plain = (salt >> 8) << INDEX_BITS | index;
            let bits =
                plain.wrapping_mul(self.multiplier).wrapping_add(self.table.offset.load(Relaxed));
            let key = bits << 8 | salt & 0xff;
            if key != 0 && key != u32::MAX {
                return Ok(Key(key));
            }
        }
    }

    /// Gives a reserved or withdrawn key its meaning.
    pub(super) fn publish(&self, key: Key, region: &Region, base: usize) {
        let entry = &self.table.entries[self.table.index(key)];
        self.table.arena.show_if_needed(base);
        entry.iova.store(region.iova, Release);
        entry.len.store(region.len, Release);
        entry.base.store(base as u64, Release);
        let rights = region.pd.0 << RIGHTS_BITS | region.access.bits() & RIGHTS;
        entry.tag.store(u64::from(key.0) << 32 | u64::from(rights), Release);
    }

    fn allocate(&self) -> Result<(u32, u32)> {
        let mut free = lock(&self.free);
        let used = self.table.used.load(Relaxed);
        if used < MAX_MR && free.len() < RESTING {
            self.table.used.store(used + 1, Relaxed);
            return Ok((used, os::random() as u32));
        }
        free.pop_front().ok_or(Error::Exhausted { what: "memory regions", max: MAX_MR })
    }

    /// Kills a key. `shut_out_peers` must see to it that no other process is still using it.
    pub(super) fn remove(&self, key: Key, shut_out_peers: impl FnOnce()) {
        self.withdraw(key, shut_out_peers);
        self.proxies.remove(key);
        self.release(key);
    }

    /// Like [`Self::remove`], but the key stays reserved.
    pub(super) fn withdraw(&self, key: Key, shut_out_peers: impl FnOnce()) {
        let index = self.table.index(key);
        self.table.entries[index].tag.store(0, SeqCst);
        while self.pins[index].0.load(SeqCst) != 0 {
            yield_now();
        }
        shut_out_peers();
    }

    /// Gives up a reserved key. Its entry goes on from the low byte that it has here.
    pub(super) fn release(&self, key: Key) {
        lock(&self.free).push_back(self.index_and_salt(key));
    }

    fn index_and_salt(&self, key: Key) -> (u32, u32) {
        let offset = self.table.offset.load(Relaxed);
        let plain = (key.0 >> 8).wrapping_sub(offset).wrapping_mul(self.table.factor.load(Relaxed));
        (self.table.index(key) as u32, (plain >> INDEX_BITS) << 8 | key.0 & 0xff)
    }

    /// Whether the key is among the last to have been given up.
    pub fn has_died_lately(&self, key: Key) -> bool {
        let dead = self.index_and_salt(key);
        lock(&self.free).iter().rev().take(RESTING).any(|&free| free == dead)
    }

    /// The first address and the length of the key's region, if it has one.
    pub fn extent(&self, key: Key) -> Option<(u64, u64)> {
        let index =
            Some(self.table.index(key)).filter(|&at| at < self.table.used.load(Relaxed) as usize);
        let entry = &self.table.entries[index?];
        let tag = entry.tag.load(Acquire);
        (tag != 0 && (tag >> 32) as u32 == key.0)
            .then(|| (entry.iova.load(Acquire), entry.len.load(Acquire)))
    }

    /// The address in this process that `place` stands for.
    pub fn address_of(&self, place: &Place) -> Result<u64, KeyError> {
        self.table.locate(place, 0).map(|located| located.address as u64)
    }

    #[inline]
    pub fn pin(&self, place: &Place, len: u64) -> Result<Pinned<'_>, KeyError> {
        let located = self.table.locate(place, len)?;
        let pin = &self.pins[located.index];
        // Either `remove` sees this count, or we see its cleared tag.
        pin.0.fetch_add(1, SeqCst);
        let pinned = Pinned { start: ptr::with_exposed_provenance_mut(located.address), pin };
        if located.is_current() { Ok(pinned) } else { Err(KeyError::Unknown) }
    }
}

impl Memory for Keys {
    #[inline]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        self.table.locate(place, len).map(drop)
    }

    /// The arena is a file only so that peers can map it.
    #[inline]
    fn is_private(&self, place: &Place, len: u64) -> bool {
        self.table.locate(place, len).is_ok_and(|Located { address, seen: [tag, ..], .. }| {
            tag as u32 & PRIVATE.bits() != 0
                || self.table.arena.offset_of(address, len as usize).is_some()
        })
    }

    #[inline]
    fn read(&self, place: &Place, mut into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        let pinned = self.pin(place, into.len() as u64)?;
        if let Some(address) = proxy::address(pinned.start) {
            let mut copy = vec![0; into.len()];
            let read = |it: &dyn super::Proxy| it.read(address, &mut copy).then_some(());
            return self.proxies.ask(place.key, read).map(|()| into.copy_from(&copy));
        }
        // SAFETY: the range lies in a region that stays registered while it is pinned.
        unsafe { guard::read(pinned.start, into) }.then_some(()).ok_or(KeyError::Unmapped)
    }

    #[inline]
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        let pinned = self.pin(&for_writing(place), data.len() as u64)?;
        if let Some(address) = proxy::address(pinned.start) {
            return self
                .proxies
                .ask(place.key, |it| it.write(address, &data.to_vec()).then_some(()));
        }
        // SAFETY: the range lies in a writable region that stays registered while it is pinned.
        unsafe { guard::write(pinned.start, data) }.then_some(()).ok_or(KeyError::Unmapped)
    }

    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        let pinned = self.pin(&for_writing(place), 8)?;
        if !pinned.start.cast::<u64>().is_aligned() {
            return Err(KeyError::Misaligned);
        }
        if let Some(address) = proxy::address(pinned.start) {
            return self.proxies.ask(place.key, |it| match op {
                AtomicOp::FetchAdd { add } => it.fetch_add(address, add),
                AtomicOp::CompareSwap { compare, swap } => it.compare_swap(address, compare, swap),
            });
        }
        // SAFETY: the word is aligned, in a writable region that stays registered while it is pinned.
        unsafe { guard::atomic(pinned.start, op) }.ok_or(KeyError::Unmapped)
    }
}

#[inline]
fn for_writing(place: &Place) -> Place {
    Place { needs: place.needs | Access::LOCAL_WRITE, ..*place }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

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
        keys.check(&Place { pd: PdId(pd), key, addr, needs }, len)
    }

    #[test]
    fn a_key_allows_its_region_and_nothing_else() {
        let keys = Keys::new().unwrap();
        let key = keys.insert(&REGION, 0).unwrap();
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
    fn a_dead_key_does_not_come_back_when_its_entry_is_reused() {
        let keys = Keys::new().unwrap();
        let mut seen = HashSet::new();
        for _ in 0..300 * RESTING {
            let key = keys.insert(&REGION, 0).unwrap();
            assert_eq!(check(&keys, key, 7, 100, 1, Access::empty()), Ok(()));
            keys.remove(key, || ());
            assert_eq!(check(&keys, key, 7, 100, 1, Access::empty()), Err(KeyError::Unknown));
            assert!(seen.insert(key));
        }
    }
}
