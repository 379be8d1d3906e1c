//! Registered memory: buffers for local work, and regions that peers may access.

use std::alloc::{self, Layout};
use std::ops::{BitOr, Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, slice};

use crate::{Error, ErrorKind, ProtectionDomain, Result, backend};

const MAX_MESSAGE: usize = 1 << 31;
const WORD: usize = size_of::<u64>();

/// Zeroed memory in whole cache lines, so that it shares none with its neighbours.
struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: this only owns the memory. `Buffer` and `SharedRegion` govern access to it.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len.max(1), 64).ok()?.pad_to_align();
        // SAFETY: the size is not zero.
        Some(Self { start: NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?, layout })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

struct Registered {
    // Declared first, so that the keys are dead before the memory is freed.
    registration: backend::Registration,
    memory: Allocation,
    len: usize,
    domain: ProtectionDomain,
}

impl Registered {
    fn new(domain: &ProtectionDomain, len: usize, access: RemoteAccess) -> Result<Self> {
        let exhausted = || Error::new(ErrorKind::Other, format!("cannot allocate {len} bytes"));
        let memory = Allocation::new(len).ok_or_else(exhausted)?;
        // SAFETY: the memory outlives the registration, and no slice of it is lent while the
        // device may use it.
        let registration = unsafe { domain.0.raw.register(memory.start, len, access) }?;
        Ok(Self { registration, memory, len, domain: domain.clone() })
    }

    fn address(&self) -> u64 {
        self.memory.start.as_ptr().expose_provenance() as u64
    }
}

/// Registered memory that is the local side of a piece of [`Work`](crate::Work).
///
/// It dereferences to the bytes up to its length, which is what a Send or Write takes and a Read
/// fills. A receive may fill its whole capacity, and sets its length. Peers cannot address it.
///
/// A buffer that has been posted cannot be touched until its completion returns it:
///
/// ```compile_fail,E0382
/// # fn reuse(qp: softverbs::RcQueuePair, mut buffer: softverbs::Buffer) {
/// let _ = qp.post(softverbs::Work::send(buffer));
/// buffer[0] = 1;
/// # }
/// ```
pub struct Buffer {
    registered: Box<Registered>,
    len: usize,
}

impl Buffer {
    pub(crate) fn new(domain: &ProtectionDomain, capacity: usize) -> Result<Self> {
        if capacity > MAX_MESSAGE {
            return Err(Error::invalid(format!("{capacity} bytes is more than a message holds")));
        }
        let registered = Box::new(Registered::new(domain, capacity, RemoteAccess::NONE)?);
        Ok(Self { registered, len: capacity })
    }

    /// The most that its length can be.
    pub fn capacity(&self) -> usize {
        self.registered.len
    }

    /// Sets its length. Bytes that come back into view hold what they held before.
    ///
    /// # Panics
    ///
    /// If `len` is above the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "length {len} is above the capacity {}", self.capacity());
        self.len = len;
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.registered.domain
    }

    /// How the device names its first `len` bytes.
    pub(crate) fn span(&self, len: usize) -> backend::Span {
        let key = self.registered.registration.local_key();
        backend::Span { address: self.registered.address(), len: len as u32, key }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are allocated and initialised. The device uses them only while the
        // buffer lies in a completion queue's ledger, where nobody can borrow it.
        unsafe { slice::from_raw_parts(self.registered.memory.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.registered.memory.start.as_ptr(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = f.debug_struct("Buffer");
        buffer.field("len", &self.len).field("capacity", &self.capacity()).finish()
    }
}

/// What peers may do to a [`SharedRegion`]. Combine rights with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAccess(u8);

impl RemoteAccess {
    const NONE: Self = Self(0);
    /// RDMA Read.
    pub const READ: Self = Self(1);
    /// RDMA Write.
    pub const WRITE: Self = Self(2);
    /// Fetch-and-add and compare-and-swap.
    pub const ATOMIC: Self = Self(4);

    /// Whether this has every right of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for RemoteAccess {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Registered memory that peers may read or change at any moment, until it is dropped.
///
/// It is never lent as a slice. A copy that races with a peer sees each aligned 8-byte word either
/// old or new. To know that a peer's Write is whole, have the peer follow it with a Send.
pub struct SharedRegion(Registered);

impl SharedRegion {
    pub(crate) fn new(domain: &ProtectionDomain, len: usize, access: RemoteAccess) -> Result<Self> {
        Registered::new(domain, len, access).map(Self)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs in order to access it. The start is aligned for atomics.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.0.address(), self.len() as u64, self.0.registration.remote_key())
    }

    /// Copies out the bytes at `offset`.
    ///
    /// # Panics
    ///
    /// If they do not all lie in the region.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) {
        for (word, part, bytes) in self.words(offset, into.len()) {
            into[bytes].copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes()[part]);
        }
    }

    /// Copies `data` in at `offset`.
    ///
    /// # Panics
    ///
    /// If it does not all lie in the region.
    pub fn write_at(&self, offset: usize, data: &[u8]) {
        for (word, part, bytes) in self.words(offset, data.len()) {
            let merge = |old: u64| {
                let mut new = old.to_ne_bytes();
                new[part.clone()].copy_from_slice(&data[bytes.clone()]);
                u64::from_ne_bytes(new)
            };
            if part.len() == WORD {
                word.store(merge(0), Ordering::Release);
            } else {
                word.update(Ordering::Release, Ordering::Relaxed, merge);
            }
        }
    }

    /// Each word that holds some of `len` bytes at `offset`, with the part of it that they cover
    /// and which of them those are. Atomics of different sizes must not race, hence only words.
    fn words(
        &self,
        offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (&AtomicU64, Range<usize>, Range<usize>)> {
        let size = self.len();
        let end = offset.checked_add(len).filter(|&end| end <= size);
        let end =
            end.unwrap_or_else(|| panic!("{len} bytes at {offset} overrun a region of {size}"));
        // SAFETY: the allocation is aligned, initialised and padded to whole words.
        let words: &[AtomicU64] = unsafe {
            slice::from_raw_parts(self.0.memory.start.as_ptr().cast(), size.div_ceil(WORD))
        };
        (offset / WORD..end.div_ceil(WORD)).map(move |index| {
            let base = index * WORD;
            let (from, to) = (base.max(offset), (base + WORD).min(end));
            (&words[index], from - base..to - base, from - offset..to - offset)
        })
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// A range of a peer's memory, with the key that opens it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRegion {
    address: u64,
    len: u64,
    key: u32,
}

impl RemoteRegion {
    /// From the three numbers by which any verbs program describes a region.
    pub const fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// The address of its first byte, as the peer registered it.
    pub const fn address(self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub const fn len(self) -> u64 {
        self.len
    }

    /// Whether its length is zero.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Its R_Key.
    pub const fn key(self) -> u32 {
        self.key
    }

    /// The `len` bytes at `offset`, or `None` if they do not all lie inside.
    pub fn slice(self, offset: u64, len: u64) -> Option<Self> {
        let address = self.address.checked_add(offset)?;
        (offset.checked_add(len)? <= self.len).then_some(Self { address, len, ..self })
    }

    /// The address, length and key, each big-endian, for sending to a peer.
    pub fn to_bytes(self) -> [u8; 20] {
        let mut bytes = [0; 20];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// The reverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 20]) -> Self {
        let number = |part: &[u8]| part.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        Self::new(number(&bytes[..8]), number(&bytes[8..16]), number(&bytes[16..]) as u32)
    }
}
