//! Memory that the program, the device and peers may all use at once.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use softverbs_engine::verbs::{Access, Sge};

use super::{Registered, RemoteAccess, RemoteRegion};
use crate::{Error, ProtectionDomain, Result};

const WORD: usize = size_of::<u64>();

/// How a [`SharedRegion`] is registered. A [`RemoteAccess`] converts to it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RegionOptions {
    access: RemoteAccess,
    address: Option<u64>,
    read_only: bool,
    on_demand: bool,
}

impl RegionOptions {
    /// Peers have `access`, and name the bytes by their addresses in this process.
    pub const fn new(access: RemoteAccess) -> Self {
        Self { access, address: None, read_only: false, on_demand: false }
    }

    /// Peers name the first byte by `address`: the I/O virtual address. 0 makes the region
    /// zero-based. Adapters need it to have the same offset in a page as the memory has.
    pub const fn address(self, address: u64) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Nothing writes through the region, so the memory need not be writable. It takes no window.
    pub const fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Pages are looked for only when a peer asks for them, so they need not be mapped yet, and a
    /// request for one that is not fails. Not every adapter can do this.
    pub const fn on_demand(self) -> Self {
        Self { on_demand: true, ..self }
    }

    fn rights(self, domain: &ProtectionDomain) -> Access {
        let mut rights = self.access.rights();
        rights.set(Access::LOCAL_WRITE, !self.read_only);
        rights.set(Access::ON_DEMAND, self.on_demand);
        // Linux pins pages for writing if a window may be bound to them.
        let has_windows = domain.device().capabilities().memory_windows;
        rights.set(Access::MW_BIND, has_windows && !self.read_only && !self.on_demand);
        rights
    }
}

impl From<RemoteAccess> for RegionOptions {
    fn from(access: RemoteAccess) -> Self {
        Self::new(access)
    }
}

/// Registered memory that peers may read or change at any moment.
///
/// It is never lent as a slice:
///
/// ```compile_fail,E0608
/// # fn peek(region: softverbs::SharedRegion) -> u8 {
/// region[0]
/// # }
/// ```
///
/// A copy that races with a peer sees each aligned 8-byte word either old or new. To know that a
/// peer's Write is whole, have the peer follow it with a Send.
///
/// Clones and [slices](Self::slice) refer to the same memory, and can be the [`Payload`] of work.
/// The key dies when the last of them is dropped.
///
/// [`Payload`]: crate::Payload
#[derive(Clone)]
pub struct SharedRegion {
    whole: Arc<Whole>,
    offset: usize,
    len: usize,
}

struct Whole {
    registered: Registered,
    read_only: bool,
}

impl ProtectionDomain {
    /// Allocates `len` zero bytes at the start of a page, and opens them to peers.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted), or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the options contradict each other.
    pub fn create_shared_region(
        &self,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<SharedRegion> {
        let options = options.into();
        let (size, rights) = ((len, rustix::param::page_size()), options.rights(self));
        Ok(SharedRegion::of(Registered::allocate(self, size, options.address, rights)?, options))
    }

    /// Registers `len` bytes that the caller already has.
    ///
    /// # Safety
    ///
    /// The bytes must stay allocated and initialised until [`SharedRegion::deregister`] has
    /// succeeded, or else for ever. Until then they may be read at any time and, unless the region
    /// is read-only, written: no reference to them may exist that forbids this.
    ///
    /// Dropping the region is as good, if no clone or slice of it is left, not even in work or
    /// behind a window, and every window that was bound to it has been invalidated or dropped.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if they are not mapped with the rights
    /// needed; or [`Exhausted`](crate::ErrorKind::Exhausted).
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<SharedRegion> {
        let start = NonNull::new(start).ok_or_else(|| Error::invalid("the address is null"))?;
        let options = options.into();
        let (iova, rights) = (options.address, options.rights(self));
        // SAFETY: the caller's promise.
        let registered = unsafe { Registered::new(self, (start, len), iova, rights, false) }?;
        Ok(SharedRegion::of(registered, options))
    }
}

impl SharedRegion {
    fn of(registered: Registered, RegionOptions { read_only, .. }: RegionOptions) -> Self {
        Self { offset: 0, len: registered.len, whole: Arc::new(Whole { registered, read_only }) }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What a peer needs in order to access it. The key of a slice opens the whole region: to open
    /// less, use a [`MemoryWindow`](crate::MemoryWindow).
    pub fn remote(&self) -> RemoteRegion {
        self.registered().remote(self.offset, self.len)
    }

    /// A handle to part of it.
    ///
    /// # Panics
    ///
    /// If the range does not lie in the region.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let len = end.checked_sub(start).expect("the range ends before it starts");
        Self { whole: self.whole.clone(), offset: self.offset + self.check(start, len), len }
    }

    /// Its first byte, for system calls and foreign code. Peers may be using the memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.registered().start.as_ptr().wrapping_add(self.offset)
    }

    /// The word at `offset`, for example a flag that a peer writes last. On an adapter, a peer's
    /// atomic operations need not be atomic against the processor's.
    ///
    /// # Panics
    ///
    /// If the word is not aligned, does not lie in the region, or the region is read-only.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.check_writable();
        let word = self.as_ptr().wrapping_add(self.check(offset, WORD)).cast::<u64>();
        assert!(word.is_aligned(), "the word at {offset} is not aligned");
        // SAFETY: the word is aligned and in the region, and we only ever access it as one.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// Copies out the bytes at `offset`, in ascending order.
    ///
    /// # Panics
    ///
    /// If they do not all lie in the region.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) {
        // Only relaxed loads are allowed on memory that may be read-only.
        self.visit(offset, into.len(), |cells, bytes| match cells {
            Cells::Byte(byte) => into[bytes.start] = byte.load(Relaxed),
            Cells::Part(word, part) => {
                into[bytes].copy_from_slice(&word.load(Relaxed).to_ne_bytes()[part]);
            }
            Cells::Words(words) => {
                for (word, into) in words.iter().zip(into[bytes].as_chunks_mut().0) {
                    *into = word.load(Relaxed).to_ne_bytes();
                }
            }
        });
        std::sync::atomic::fence(Acquire);
    }

    /// Copies `data` in at `offset`, in ascending order.
    ///
    /// # Panics
    ///
    /// If it does not all lie in the region, or the region is read-only.
    pub fn write_at(&self, offset: usize, data: &[u8]) {
        self.check_writable();
        self.visit(offset, data.len(), |cells, bytes| match cells {
            Cells::Byte(byte) => byte.store(data[bytes.start], Release),
            Cells::Part(word, part) => {
                let _ = word.fetch_update(Release, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[part.clone()].copy_from_slice(&data[bytes.clone()]);
                    Some(u64::from_ne_bytes(new))
                });
            }
            Cells::Words(words) => {
                for (word, data) in words.iter().zip(data[bytes].as_chunks().0) {
                    word.store(u64::from_ne_bytes(*data), Release);
                }
            }
        });
    }

    /// A copy of all its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read_at(0, &mut bytes);
        bytes
    }

    /// Kills the key now. Once this has succeeded, nothing touches the memory through it.
    ///
    /// # Errors
    ///
    /// The region itself, while a clone, a slice, unfinished work or a window still holds it.
    pub fn deregister(mut self) -> Result<(), Self> {
        let whole = Arc::get_mut(&mut self.whole);
        let is_dead = whole.is_some_and(|whole| whole.registered.raw.deregister().is_ok());
        if is_dead { Ok(()) } else { Err(self) }
    }

    #[inline]
    pub(crate) fn registered(&self) -> &Registered {
        &self.whole.registered
    }

    /// How the device names it, if a message can be so long.
    #[inline]
    pub(crate) fn entry(&self) -> Option<Sge> {
        Some(self.registered().entry(self.offset, self.len.try_into().ok()?))
    }

    fn check_writable(&self) {
        assert!(!self.whole.read_only, "the region is read-only");
    }

    fn check(&self, offset: usize, len: usize) -> usize {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        assert!(fits, "{len} bytes at {offset} overrun a region of {}", self.len);
        offset
    }

    /// Hands `each` the cells that hold `len` bytes at `offset`, and which of those bytes they are.
    /// Atomics of different sizes must not race, so a byte is always reached through its word,
    /// unless that word sticks out of the registration.
    fn visit(&self, offset: usize, len: usize, mut each: impl FnMut(Cells<'_>, Range<usize>)) {
        let Registered { start, len: size, .. } = *self.registered();
        let bounds = start.addr().get()..start.addr().get() + size;
        let first = self.as_ptr().wrapping_add(self.check(offset, len));
        let mut done = 0;
        while done < len {
            let (at, left) = (first.wrapping_add(done), len - done);
            let skew = at.addr() % WORD;
            let word = at.wrapping_sub(skew);
            // SAFETY: each cell is aligned, and lies in the registered memory, which is initialised.
            let (cells, taken) = unsafe {
                if word.addr() < bounds.start || word.addr() + WORD > bounds.end {
                    (Cells::Byte(&*at.cast()), 1)
                } else if skew > 0 || left < WORD {
                    let taken = left.min(WORD - skew);
                    (Cells::Part(&*word.cast(), skew..skew + taken), taken)
                } else {
                    let words = std::slice::from_raw_parts(word.cast(), left / WORD);
                    (Cells::Words(words), size_of_val(words))
                }
            };
            each(cells, done..done + taken);
            done += taken;
        }
    }
}

enum Cells<'a> {
    Byte(&'a AtomicU8),
    Part(&'a AtomicU64, Range<usize>),
    Words(&'a [AtomicU64]),
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").field("len", &self.len).finish_non_exhaustive()
    }
}
