//! The system calls that move, copy and reach the program's pages. The table of extents is locked
//! throughout, so the thread does not block the signals of a fault.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, pread, pwrite};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, MsyncFlags, ProtFlags};
use rustix::param::page_size;
use softverbs_os::mapping::{READ_WRITE, distant_address};
use softverbs_wire::roce::AtomicOp;

use crate::guard::{self, handler, transfer::Transfer};

/// How much is copied at a time, by way of the stack. It divides every page size.
const BLOCK: usize = 1024;

/// The pages that `range` touches.
pub fn whole_pages(range: Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    range.start & !mask..range.end.saturating_add(mask) & !mask
}

fn at<T>(address: usize) -> *mut T {
    with_exposed_provenance_mut(address)
}

/// A new mapping of ours that holds some of the program's bytes.
#[derive(Clone, Copy)]
pub struct SavedPages {
    pub address: usize,
    /// The pages have left the program's mapping, and must go back if its call fails.
    pub is_moved: bool,
}

impl SavedPages {
    fn of(mapping: *mut c_void) -> Self {
        Self { address: mapping.expose_provenance(), is_moved: false }
    }

    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address + bytes, ..self }
    }

    /// It lies far from the program's mappings, since the program may want to use a hole again.
    pub fn zeroed(len: usize) -> Option<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: without `MAP_FIXED` the address is only a hint, so nothing is replaced.
        unsafe { mm::mmap_anonymous(distant_address(), len, READ_WRITE, flags) }.ok().map(Self::of)
    }

    /// Leaves out what is zero, so that pages which were never touched cost nothing.
    ///
    /// # Safety
    /// The pages must be registered.
    pub unsafe fn copy(pages: Range<usize>) -> Option<Self> {
        let saved = Self::zeroed(pages.len())?;
        handler::install();
        for offset in (0..pages.len()).step_by(BLOCK) {
            let (mut block, from) = ([0; BLOCK], pages.start + offset);
            let mut read = Transfer::Read(block.as_mut_slice().into());
            // SAFETY: the source is the caller's, and the destination lies in the new mapping.
            unsafe {
                let is_read = read.carry_out(at(from)) || transfer_through_proc(from, &mut read);
                if is_read && block != [0; BLOCK] {
                    at::<[u8; BLOCK]>(saved.address + offset).write(block);
                }
            }
        }
        Some(saved)
    }

    /// Takes the pages out of a private mapping. That stays, empty, so that no other thread can map
    /// anything there before the program's call has been made. It needs Linux 5.7.
    ///
    /// # Safety
    /// The program must have asked to be rid of the pages.
    pub unsafe fn take(pages: Range<usize>) -> Option<Self> {
        let (start, len) = (at(pages.start), pages.len());
        // SAFETY: `msync` only looks. The move replaces a mapping that we have just made.
        unsafe {
            // Taking pages from a locked mapping would unlock the rest of it.
            if mm::msync(start, len, MsyncFlags::INVALIDATE) == Err(Errno::BUSY) {
                return None;
            }
            let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
            Self::by_remapping(len, |to| mm::mremap_fixed(start, len, len, flags, to))
                .map(|saved| Self { is_moved: true, ..saved })
        }
    }

    /// A second mapping of shared pages.
    pub fn view(pages: Range<usize>) -> Option<Self> {
        let (start, len) = (at(pages.start), pages.len());
        // SAFETY: with an old length of 0 the program's mapping stays as it is.
        unsafe {
            Self::by_remapping(len, |to| mm::mremap_fixed(start, 0, len, MremapFlags::MAYMOVE, to))
        }
    }

    /// # Safety
    /// `remap` must do nothing to our memory but replace the `len` bytes that it is given.
    unsafe fn by_remapping(
        len: usize,
        remap: impl FnOnce(*mut c_void) -> Result<*mut c_void, Errno>,
    ) -> Option<Self> {
        let room = Self::zeroed(len)?.address;
        // SAFETY: the room is ours, and still unused if the call has failed.
        remap(at(room)).inspect_err(|_| unsafe { unmap(room..room + len) }).ok().map(Self::of)
    }
}

/// Makes saved pages accessible whatever their protection was, and keeps them from a forked child.
///
/// # Safety
/// The pages must be ours.
pub unsafe fn keep(pages: Range<usize>) {
    let (start, len) = (at(pages.start), pages.len());
    // SAFETY: none of the calls changes a byte.
    unsafe {
        // A file that was opened for reading cannot be made writable, and no region asks for that.
        let _ = mm::mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE)
            .or_else(|_| mm::mprotect(start, len, MprotectFlags::READ));
        let _ = mm::madvise(start, len, Advice::LinuxDontFork);
    }
}

/// Undoes the saving of `pages`.
///
/// # Safety
/// `saved` must have been made of just these pages, and no extent may use it.
pub unsafe fn put_back(pages: Range<usize>, saved: SavedPages) {
    let len = pages.len();
    // SAFETY: no extent uses the saved pages, and moved ones return to the mapping they came from.
    unsafe {
        if saved.is_moved {
            let to = at(pages.start);
            let _ = mm::mremap_fixed(at(saved.address), len, len, MremapFlags::MAYMOVE, to);
        } else {
            unmap(saved.address..saved.address + len);
        }
    }
}

/// # Safety
/// The pages must be ours, and unused.
pub unsafe fn unmap(pages: Range<usize>) {
    if !pages.is_empty() {
        // SAFETY: the caller vouches that the pages are ours and unused.
        let _ = unsafe { mm::munmap(at(pages.start), pages.len()) };
    }
}

/// Adds zero to a word of the page, which makes it dirty and loses no other thread's store.
///
/// # Safety
/// The page must be registered.
pub unsafe fn touch(page: usize) {
    handler::install();
    // SAFETY: the word is aligned and keeps its value, and a fault is caught.
    unsafe { guard::atomic(at(page), AtomicOp::FetchAdd { add: 0 }) };
}

/// Whether a page that was in memory a moment ago has been unmapped or discarded. One that has only
/// been swapped out still has its bytes.
pub fn is_discarded(page: usize) -> bool {
    let mut resident = 0_u8;
    // SAFETY: the kernel writes one byte for one page.
    if unsafe { libc::mincore(at(page), page_size(), &raw mut resident) } != 0 {
        return std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM);
    }
    let is_zero = |address| {
        let mut block = [0; BLOCK];
        // SAFETY: the page is only read, and a fault is caught.
        unsafe { guard::read(at(address), block.as_mut_slice().into()) && block == [0; BLOCK] }
    };
    resident & 1 == 0 && (page..page + page_size()).step_by(BLOCK).all(is_zero)
}

/// Carries out a transfer in pages that have only the rights in `protection`.
///
/// # Safety
/// The bytes at `address` must be registered for the access.
pub unsafe fn transfer_protected(
    address: usize,
    protection: ProtFlags,
    transfer: &mut Transfer<'_>,
) -> bool {
    let needs = if matches!(transfer, Transfer::Read(_)) { ProtFlags::READ } else { READ_WRITE };
    // SAFETY: the caller vouches that the bytes are registered for the access.
    if unsafe {
        protection.contains(needs) && transfer.carry_out(at(address))
            || transfer_through_proc(address, transfer)
    } {
        return true;
    }
    // A process that has changed its user or its root cannot open its `mem` file. So the protection is
    // lifted for a moment, in which another thread's stray access would not fault.
    let pages = whole_pages(address..address + transfer.len());
    let protect = |rights: ProtFlags| {
        let rights = MprotectFlags::from_bits_retain(rights.bits());
        // SAFETY: the pages get back the protection that the program gave them.
        unsafe { mm::mprotect(at(pages.start), pages.len(), rights) }
    };
    // SAFETY: the caller vouches that the bytes are registered for the access.
    protect(protection | needs).is_ok()
        && unsafe { transfer.carry_out(at(address)) } & protect(protection).is_ok()
}

/// Carries out a transfer whatever the protection, unless it writes to shared pages.
///
/// # Safety
/// The bytes at `address` must be registered for the access.
pub unsafe fn transfer_through_proc(address: usize, transfer: &mut Transfer<'_>) -> bool {
    // A debugger writes through this file, which ignores the protection.
    let flags = OFlags::RDWR | OFlags::CLOEXEC;
    let Ok(file) = &open(c"/proc/thread-self/mem", flags, Mode::empty()) else { return false };
    let read = |offset: usize, into: &mut [u8]| {
        pread(file, &mut *into, (address + offset) as u64) == Ok(into.len())
    };
    let write = |offset: usize, data: &[u8]| {
        pwrite(file, data, (address + offset) as u64) == Ok(data.len())
    };
    let blocks = |range: Range<usize>| {
        range.clone().step_by(BLOCK).map(move |start| start..range.end.min(start + BLOCK))
    };
    let mut buffer = [0; BLOCK];
    match transfer {
        Transfer::Read(into) => blocks(0..into.len()).all(|block| {
            let buffer = &mut buffer[..block.len()];
            read(block.start, buffer).then(|| into.slice(block).copy_from(buffer)).is_some()
        }),
        Transfer::Write(data) => {
            let [head, bulk, word, end] = guard::part_ends(address, data.len());
            [0..head, head..bulk, bulk..word, word..end].into_iter().flat_map(blocks).all(|block| {
                let buffer = &mut buffer[..block.len()];
                data.slice(block.clone()).copy_to(buffer);
                write(block.start, buffer)
            })
        }
        // The program cannot store to the word, and the device's other accesses wait for the lock.
        Transfer::Atomic(op, old) => {
            let mut word = [0; 8];
            read(0, &mut word) && {
                **old = u64::from_ne_bytes(word);
                write(0, &op.apply(**old).to_ne_bytes())
            }
        }
    }
}
