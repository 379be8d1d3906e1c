//! Memory mappings of our own, private or shared with a peer.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::fork::{Epoch, Fd};

/// A type for which every bit pattern is valid and every field may be changed by another process
/// at any time: atomics, `UnsafeCell`s of bytes, and arrays and `repr(C)` structs of those.
///
/// # Safety
/// The type must be such a type, aligned to no more than a page.
pub unsafe trait Shareable {}

/// Makes an empty memory file that a peer can safely map.
pub fn unshrinkable_file(name: &str) -> io::Result<Fd> {
    let fd = Fd::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK)?;
    Ok(fd)
}

/// Sets the length of a memory file. Beyond `ulimit -f` it fails with `EFBIG`.
pub fn grow(fd: impl AsFd, len: usize) -> io::Result<()> {
    // The kernel would refuse with SIGXFSZ, which kills.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(Errno::FBIG.into());
    }
    Ok(fs::ftruncate(fd, len as u64)?)
}

/// The length of a peer's file, if that is safe to map.
pub fn checked_len(fd: impl AsFd) -> io::Result<u64> {
    // A file that could shrink, or that lacks its huge pages, would turn our accesses into SIGBUS.
    let sealed = fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK);
    let ordinary = fs::fstatfs(&fd)?.f_type as u64 == libc::TMPFS_MAGIC as u64;
    if !sealed || !ordinary {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(fs::fstat(fd)?.st_size as u64)
}

/// A `T` in pages of its own, zeroed at first and touched only on use. A forked child lacks them.
#[derive(Debug)]
pub struct Mapping<T: Shareable> {
    pages: NonNull<T>,
    epoch: Epoch,
}

// SAFETY: `Shareable` types are made for concurrent use.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Mapping<T> {}

impl<T: Shareable> Mapping<T> {
    const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    pub fn private() -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let pages = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), size_of::<T>(), Self::READ_WRITE, flags)
        }?;
        Ok(Self::adopt(pages))
    }

    /// Makes memory to share, and the descriptor to share it by. Its size can never change.
    pub fn shared(name: &str) -> io::Result<(Self, Fd)> {
        let fd = unshrinkable_file(name)?;
        grow(&fd, size_of::<T>())?;
        fs::fcntl_add_seals(&fd, SealFlags::GROW)?;
        Ok((Self::map(&fd, Self::READ_WRITE)?, fd))
    }

    /// Maps a peer's memory. If not `writable`, it may only be read.
    pub fn of_peer(fd: &Fd, writable: bool) -> io::Result<Self> {
        if checked_len(fd)? != size_of::<T>() as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::map(fd, if writable { Self::READ_WRITE } else { ProtFlags::READ })
    }

    /// Maps a file that is still to [`grow`]. What lies past its end may be touched only by a
    /// guarded copy, and `mlockall` does not bring it in.
    pub fn of_growing(fd: &Fd) -> io::Result<Self> {
        // The program needs such an allowance more than we do.
        if getrlimit(Resource::As).current.is_some() {
            return Err(Errno::NOMEM.into());
        }
        Self::map(fd, Self::READ_WRITE)
    }

    /// Lets go of the pages and keeps their addresses, at which a guarded copy now fails.
    ///
    /// # Safety
    /// Nothing but guarded copies may touch the mapping.
    pub unsafe fn vacate(&self) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the addresses are ours, and the caller answers for their users.
        let _ = unsafe {
            mm::mmap_anonymous(self.address(), size_of::<T>(), ProtFlags::empty(), flags)
        };
    }

    /// Where it lies, or lay before a fork.
    pub fn address(&self) -> *mut std::ffi::c_void {
        self.pages.as_ptr().cast()
    }

    fn map(fd: impl AsFd, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let pages = unsafe {
            mm::mmap(ptr::null_mut(), size_of::<T>(), protection, MapFlags::SHARED, fd, 0)
        }?;
        Ok(Self::adopt(pages))
    }

    fn adopt(pages: *mut std::ffi::c_void) -> Self {
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: neither changes what this process sees. Failure costs only tidiness.
            let _ = unsafe { mm::madvise(pages, size_of::<T>(), advice) };
        }
        Self { pages: NonNull::new(pages.cast()).expect("mmap succeeded"), epoch: Epoch::current() }
    }
}

impl<T: Shareable> std::ops::Deref for Mapping<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the pages stay mapped until we are dropped, and any content is a valid `T`.
        // In a forked child, every handle refuses its call before it gets here.
        unsafe { self.pages.as_ref() }
    }
}

impl<T: Shareable> Drop for Mapping<T> {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            // SAFETY: the mapping is ours, and no reference outlives us.
            let _ = unsafe { mm::munmap(self.pages.as_ptr().cast(), size_of::<T>()) };
        }
    }
}
