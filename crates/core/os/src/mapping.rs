//! Memory mappings of our own, private or shared with a peer.

use std::ffi::c_void;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::fork::{Epoch, Fd};
use super::unix::MAX_FDS;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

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

/// `ulimit -f`. The kernel refuses to go beyond it with `SIGXFSZ`, which kills.
pub fn max_file_len() -> usize {
    getrlimit(Resource::Fsize).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Sets the length of a memory file. Beyond `ulimit -f` it fails with `EFBIG`.
pub fn grow(fd: impl AsFd, len: usize) -> io::Result<()> {
    if len > max_file_len() {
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

/// Whether `ulimit -v` is set.
pub fn is_address_space_limited() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// A random page that is far from where programs and libraries go, and within what sanitizers leave
/// to programs. It serves as a hint to `mmap`.
pub fn distant_address() -> *mut c_void {
    let address = (0x6800_0000_0000 + super::random() % (1 << 43)) as usize;
    ptr::without_provenance_mut(address - address % rustix::param::page_size())
}

/// Pages that we have mapped, as bytes. A forked child lacks them, unless they are
/// [inheritable](Self::inheritable).
#[derive(Debug)]
pub struct View {
    start: NonNull<u8>,
    len: usize,
    /// The process that alone has the pages, or `None` if its forked children have them too.
    epoch: Option<Epoch>,
}

// SAFETY: it lends out only a raw pointer.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// Maps part of a file of ours for the program to use, so `mlockall` applies to it.
    pub fn of_own(file: &Fd, range: Range<usize>) -> io::Result<Self> {
        let (len, offset) = (range.len(), range.start as u64);
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset) }?;
        Ok(Self::adopt(start, len).advised(Advice::LinuxDontFork))
    }

    /// Maps one private page at a [`distant_address`].
    pub fn distant_page() -> io::Result<Self> {
        let len = rustix::param::page_size();
        // SAFETY: without `MAP_FIXED` the address is only a hint, so nothing is replaced; and the
        // advice concerns only the new page.
        unsafe {
            let start = mm::mmap_anonymous(distant_address(), len, READ_WRITE, MapFlags::PRIVATE)?;
            mm::madvise(start, len, Advice::LinuxDontFork)?;
            Ok(Self::adopt(start, len))
        }
    }

    /// Maps private memory, in huge pages if the kernel has them.
    pub fn huge(len: usize) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self::adopt(start, len).advised(Advice::LinuxDontFork).advised(Advice::LinuxHugepage))
    }

    /// Maps all of a peer's file for writing.
    pub fn of_peer(file: &Fd) -> io::Result<Self> {
        Self::join(std::slice::from_ref(file), checked_len(file)? as usize, READ_WRITE)
    }

    /// Maps `len` bytes of a peer's file with no access, so that `mlockall` fills only the parts that
    /// are [opened](Self::open).
    pub fn closed(file: &Fd, len: usize) -> io::Result<Self> {
        Self::join(std::slice::from_ref(file), len, ProtFlags::empty())
    }

    /// Lets the pages that hold `range` be read and written. Returns its start.
    pub fn open(&self, range: Range<usize>) -> io::Result<NonNull<u8>> {
        assert!(range.start <= range.end && range.end <= self.len);
        let first = range.start - range.start % rustix::param::page_size();
        let rights = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range lies in the view, and more rights take nothing from its users.
        unsafe {
            mm::mprotect(self.start().add(first).cast(), range.end - first, rights)?;
            Ok(self.start.add(range.start))
        }
    }

    /// Maps part of a peer's file for writing, such that a forked child keeps the mapping. Fails
    /// with `BADF` if the file is too short or not safe to map.
    pub fn inheritable(file: impl AsFd, range: Range<usize>) -> Result<Self, Errno> {
        if !checked_len(&file).is_ok_and(|len| len >= range.end as u64) {
            return Err(Errno::BADF);
        }
        // After `mlockall`, a new mapping is filled and counts against the limit on locked memory.
        // So one page is mapped, and is unlocked before it grows.
        // SAFETY: every call concerns only the new mapping.
        unsafe {
            let (offset, none) = (range.start as u64, ProtFlags::empty());
            let page = mm::mmap(ptr::null_mut(), 1, none, MapFlags::SHARED, file, offset)?;
            let _ = mm::munlock(page, 1);
            let start = mm::mremap(page, 1, range.len(), MremapFlags::MAYMOVE)
                .inspect_err(|_| _ = mm::munmap(page, 1))?;
            let mut view = Self::adopt(start, range.len());
            view.epoch = None;
            mm::mprotect(start, view.len, MprotectFlags::READ | MprotectFlags::WRITE)?;
            Ok(view.advised(Advice::LinuxDontDump))
        }
    }

    /// Maps the first `len` bytes of `files`, laid end to end.
    fn join(files: &[Fd], len: usize, protection: ProtFlags) -> io::Result<Self> {
        // Under `mlockall` an accessible mapping would be filled with pages at once, and would then
        // count against the program's allowance. So it becomes accessible only once it is unlocked.
        let none = ProtFlags::empty();
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, none, MapFlags::PRIVATE) }?;
        let (view, mut done) = (Self::adopt(start, len), 0);
        // SAFETY: every call concerns only pages of the new view, which nobody uses yet.
        unsafe {
            let _ = mm::munlock(start, len);
            for file in files {
                let part = (checked_len(file)? as usize).min(len - done);
                let flags = MapFlags::SHARED | MapFlags::FIXED;
                mm::mmap(start.byte_add(done), part, none, flags, file, 0)?;
                done += part;
            }
            if done < len {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let _ = mm::munlock(start, len);
            mm::mprotect(start, len, MprotectFlags::from_bits_retain(protection.bits()))?;
        }
        Ok(view.advised(Advice::LinuxDontFork).advised(Advice::LinuxDontDump))
    }

    fn adopt(start: *mut c_void, len: usize) -> Self {
        let start = NonNull::new(start.cast()).expect("mmap succeeded");
        Self { start, len, epoch: Some(Epoch::current()) }
    }

    /// For advice that does not change what this process sees. Failure costs only tidiness.
    fn advised(self, advice: Advice) -> Self {
        // SAFETY: the pages are ours, and their bytes stay as they are.
        let _ = unsafe { mm::madvise(self.start().cast(), self.len, advice) };
        self
    }

    /// Where it lies, or lay before a fork.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "no mapping is empty")]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if !self.epoch.is_some_and(Epoch::is_inherited) {
            // SAFETY: the mapping is ours, and no reference outlives us.
            let _ = unsafe { mm::munmap(self.start().cast(), self.len) };
        }
    }
}

/// A `T` in pages of its own, zeroed at first and touched only on use. A forked child lacks them,
/// unless they are [inheritable](Self::inheritable).
#[derive(Debug)]
pub struct Mapping<T: Shareable> {
    view: View,
    contents: PhantomData<fn() -> T>,
}

impl<T: Shareable> Mapping<T> {
    fn of(view: View) -> Self {
        Self { view, contents: PhantomData }
    }

    pub fn private() -> io::Result<Self> {
        let (len, flags) = (size_of::<T>(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?;
        Ok(Self::of(View::adopt(start, len).advised(Advice::LinuxDontFork)))
    }

    /// Makes memory to share, and the file to share it by.
    pub fn shared(name: &str) -> io::Result<(Self, Fd)> {
        let file = unshrinkable_file(name)?;
        grow(&file, size_of::<T>())?;
        Ok((Self::of_peer(&file, true)?, file))
    }

    /// Like [`Self::shared`], with as many files as `ulimit -f` makes necessary.
    pub fn shared_in_parts(name: &str) -> io::Result<(Self, Vec<Fd>)> {
        let (len, page) = (size_of::<T>(), rustix::param::page_size());
        let fitting = max_file_len() / page * page;
        let longest = fitting.clamp(len.div_ceil(MAX_FDS), len).next_multiple_of(page);
        let part = |start: usize| {
            let file = unshrinkable_file(name)?;
            grow(&file, longest.min(len - start)).map(|()| file)
        };
        let starts = (0..len).step_by(longest);
        let files = starts.map(part).collect::<io::Result<Vec<_>>>()?;
        Ok((Self::of_peer_in_parts(&files)?, files))
    }

    /// Maps a peer's memory. If not `writable`, it may only be read, with relaxed loads.
    pub fn of_peer(file: &Fd, writable: bool) -> io::Result<Self> {
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        View::join(std::slice::from_ref(file), size_of::<T>(), protection).map(Self::of)
    }

    /// Maps the start of a peer's file, as [`View::inheritable`] does.
    pub fn inheritable(file: impl AsFd) -> Result<Self, Errno> {
        View::inheritable(file, 0..size_of::<T>()).map(Self::of)
    }

    /// Maps what a peer has made with [`Self::shared_in_parts`].
    pub fn of_peer_in_parts(files: &[Fd]) -> io::Result<Self> {
        View::join(files, size_of::<T>(), READ_WRITE).map(Self::of)
    }

    /// Maps the first `len` bytes of the same file again, with the same rights.
    pub fn longer_view(&self, len: usize) -> io::Result<View> {
        // SAFETY: with an old length of 0, the old mapping stays as it is.
        let start = unsafe { mm::mremap(self.view.start().cast(), 0, len, MremapFlags::MAYMOVE) }?;
        Ok(View::adopt(start, len))
    }
}

impl<T: Shareable> std::ops::Deref for Mapping<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the pages stay mapped until we are dropped, and any content is a valid `T`.
        // In a forked child that lacks them, every handle refuses its call before it gets here.
        unsafe { self.view.start.cast().as_ref() }
    }
}
