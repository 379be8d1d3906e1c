//! Memory that has one user at a time: the program, the device or a peer.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex};
use std::{fmt, slice};

use softverbs_engine::verbs::{Access, MAX_MESSAGE, Sge};
use softverbs_os::lock;

use super::allocation::CACHE_LINE;
use super::{Registered, RemoteAccess, RemoteRegion};
use crate::{Error, ProtectionDomain, Result};

/// One registration, cut into buffers.
struct Slab {
    registered: Registered,
    /// For a pool, the offsets of the buffers that nobody has.
    free: Option<Mutex<Vec<usize>>>,
}

fn checked_capacity(capacity: usize) -> Result<u32> {
    let fitting = u32::try_from(capacity).ok().filter(|&capacity| capacity <= MAX_MESSAGE);
    fitting.ok_or_else(|| Error::invalid(format!("{capacity} bytes is more than a message holds")))
}

/// Registered memory that is the local side of a piece of [`Work`](crate::Work).
///
/// It dereferences to the bytes in its [range](Self::set_range), which is what a Send or Write
/// takes and a Read fills. A receive may fill its whole capacity, and sets the range to the
/// message. Peers cannot address it unless it is [lent](Self::lend).
///
/// A buffer that has been posted cannot be written until its completion returns it:
///
/// ```compile_fail,E0382
/// # fn reuse(qp: softverbs::QueuePair, mut buffer: softverbs::Buffer) {
/// let _ = qp.post(softverbs::Work::send(buffer));
/// buffer[0] = 1;
/// # }
/// ```
///
/// Nor can it be posted twice:
///
/// ```compile_fail,E0382
/// # fn twice(qp: softverbs::QueuePair, buffer: softverbs::Buffer) {
/// let _ = qp.post(softverbs::Work::receive(buffer));
/// let _ = qp.post(softverbs::Work::receive(buffer));
/// # }
/// ```
///
/// Nor be read through a slice that was taken earlier:
///
/// ```compile_fail,E0505
/// # fn peek(qp: softverbs::QueuePair, buffer: softverbs::Buffer) -> u8 {
/// let bytes = &buffer[..];
/// let _ = qp.post(softverbs::Work::receive(buffer));
/// bytes[0]
/// # }
/// ```
pub struct Buffer {
    slab: Arc<Slab>,
    /// Where it lies in the slab. No other buffer overlaps it.
    base: usize,
    capacity: u32,
    start: u32,
    len: u32,
}

impl ProtectionDomain {
    /// Allocates and registers a buffer of `capacity` zero bytes, all in view. For many buffers, a
    /// [pool](Self::create_pool) is much cheaper.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) above 2 GiB, the longest message; or
    /// [`Exhausted`](crate::ErrorKind::Exhausted).
    pub fn create_buffer(&self, capacity: usize) -> Result<Buffer> {
        let len = checked_capacity(capacity)?;
        let size = (capacity.max(1), CACHE_LINE);
        let registered = Registered::allocate(self, size, None, Access::LOCAL_WRITE)?;
        let slab = Arc::new(Slab { registered, free: None });
        Ok(Buffer { slab, base: 0, capacity: len, start: 0, len })
    }

    /// A new buffer that holds a copy of `data`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::create_buffer`].
    pub fn create_buffer_from(&self, data: impl AsRef<[u8]>) -> Result<Buffer> {
        let data = data.as_ref();
        let mut buffer = self.create_buffer(data.len())?;
        buffer.copy_from_slice(data);
        Ok(buffer)
    }

    /// Allocates `count` buffers of `capacity` zero bytes, in one registration.
    ///
    /// # Errors
    ///
    /// Those of [`Self::create_buffer`].
    pub fn create_pool(&self, count: usize, capacity: usize) -> Result<BufferPool> {
        let capacity = checked_capacity(capacity)?;
        let stride = (capacity as usize).max(1).next_multiple_of(CACHE_LINE);
        let size = (stride.saturating_mul(count).max(1), CACHE_LINE);
        let registered = Registered::allocate(self, size, None, Access::LOCAL_WRITE)?;
        let free = Some(Mutex::new((0..count).rev().map(|index| index * stride).collect()));
        Ok(BufferPool { slab: Arc::new(Slab { registered, free }), capacity })
    }
}

impl Buffer {
    /// How many bytes it has in all.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Which of its bytes are in view.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }

    /// Chooses the bytes in view, for example to send on a message without its header. Bytes that
    /// come back into view hold what they held before.
    ///
    /// # Panics
    ///
    /// If the range does not lie within the capacity.
    #[inline(always)]
    pub fn set_range(&mut self, range: Range<usize>) {
        let capacity = self.capacity();
        assert!(range.start <= range.end && range.end <= capacity, "{range:?} of {capacity} bytes");
        (self.start, self.len) = (range.start as u32, range.len() as u32);
    }

    /// Sets the range to the first `len` bytes.
    ///
    /// # Panics
    ///
    /// If `len` is above the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        self.set_range(0..len);
    }

    /// Makes it hold exactly `data`.
    ///
    /// # Panics
    ///
    /// If `data` is longer than the capacity.
    #[inline]
    pub fn set_contents(&mut self, data: &[u8]) {
        self.set_len(data.len());
        self.copy_from_slice(data);
    }

    /// Opens the bytes in view to peers, under a key of their own, until they are
    /// [reclaimed](LentBuffer::reclaim). No copy is made. On an adapter this is a system call.
    ///
    /// ```compile_fail,E0608
    /// # fn peek(buffer: softverbs::Buffer) -> softverbs::Result<u8> {
    /// let lent = buffer.lend(softverbs::RemoteAccess::WRITE)?;
    /// Ok(lent[0])
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the device can register no more. The buffer is then dropped.
    pub fn lend(self, access: RemoteAccess) -> Result<LentBuffer> {
        let slab = &self.slab.registered;
        let (offset, access) = (self.base + self.start as usize, access.with_local_write());
        // SAFETY: the bytes lie in the slab. `LentBuffer` keeps the buffer out of reach until the
        // key is dead.
        let registered = unsafe {
            Registered::new(&slab.domain, (slab.start.add(offset), self.len()), None, access, true)
        }?;
        Ok(LentBuffer { registered, buffer: Some(ManuallyDrop::new(self)) })
    }

    #[inline]
    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.slab.registered.domain
    }

    /// How the device names the bytes in view, or all of them.
    #[inline]
    pub(crate) fn entry(&self, whole: bool) -> Sge {
        let (start, len) = if whole { (0, self.capacity) } else { (self.start, self.len) };
        self.slab.registered.entry(self.base + start as usize, len)
    }

    /// Its first `N` bytes, in view or not.
    pub(crate) fn head<const N: usize>(&self) -> Option<[u8; N]> {
        // SAFETY: as for `deref`, and the bytes are within the capacity.
        (N <= self.capacity()).then(|| unsafe { self.at(0).cast::<[u8; N]>().read() })
    }

    #[inline]
    fn at(&self, offset: u32) -> *mut u8 {
        self.slab.registered.start.as_ptr().wrapping_add(self.base + offset as usize)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are allocated and initialised. The device uses them only while the
        // buffer lies in an in-flight table or is lent, and then nobody can borrow it.
        unsafe { slice::from_raw_parts(self.at(self.start), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.at(self.start), self.len as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(free) = &self.slab.free {
            lock(free).push(self.base);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = f.debug_struct("Buffer");
        buffer.field("range", &self.range()).field("capacity", &self.capacity).finish()
    }
}

/// Buffers of one size, in one registration. Clones refer to the same pool.
///
/// A buffer goes back to its pool when it is dropped, whoever drops it. The memory is freed once
/// the pool and all its buffers are gone.
#[derive(Clone)]
pub struct BufferPool {
    slab: Arc<Slab>,
    capacity: u32,
}

impl BufferPool {
    /// A buffer with all its bytes in view, which hold what they last held. `None` if all are out.
    pub fn take(&self) -> Option<Buffer> {
        let (base, capacity) = (lock(self.slab.free.as_ref()?).pop()?, self.capacity);
        Some(Buffer { slab: self.slab.clone(), base, capacity, start: 0, len: capacity })
    }

    /// How many buffers can be taken now.
    pub fn available(&self) -> usize {
        self.slab.free.as_ref().map_or(0, |free| lock(free).len())
    }

    /// The capacity of each buffer.
    pub fn buffer_capacity(&self) -> usize {
        self.capacity as usize
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = f.debug_struct("BufferPool");
        pool.field("available", &self.available()).field("capacity", &self.capacity).finish()
    }
}

/// A [`Buffer`] that peers may access, and that the program meanwhile cannot.
pub struct LentBuffer {
    registered: Registered,
    /// Given up only once the key is dead.
    buffer: Option<ManuallyDrop<Buffer>>,
}

impl LentBuffer {
    /// What a peer needs in order to access it.
    pub fn remote(&self) -> RemoteRegion {
        self.registered.remote(0, self.registered.len)
    }

    /// Kills the key, and returns the buffer with whatever peers have written.
    ///
    /// # Errors
    ///
    /// If an adapter will not let go of the memory, which is then never used again.
    pub fn reclaim(mut self) -> Result<Buffer> {
        self.recall().map(|buffer| buffer.expect("only this call takes the buffer"))
    }

    fn recall(&mut self) -> Result<Option<Buffer>> {
        self.registered.raw.deregister()?;
        Ok(self.buffer.take().map(ManuallyDrop::into_inner))
    }
}

impl Drop for LentBuffer {
    fn drop(&mut self) {
        let _ = self.recall();
    }
}

impl fmt::Debug for LentBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LentBuffer").field("len", &self.registered.len).finish_non_exhaustive()
    }
}
