//! `munmap` and the other system calls on mappings.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;

use softverbs_engine::preload::pinning;

use super::call::Pending;
use super::hooks::Name;

/// Linux 6.13 has this, which discards pages and makes their addresses fault.
const MADV_GUARD_INSTALL: c_int = 102;

/// The range that a call names, or an empty one if the kernel will refuse it.
fn span(start: usize, len: usize) -> Range<usize> {
    let is_aligned = pinning::whole_pages(start..start).is_empty();
    start.checked_add(len).filter(|_| is_aligned).map_or(0..0, |end| start..end)
}

/// The end of the process's data segment.
pub(super) fn program_break() -> usize {
    // SAFETY: asking for an address of 0 changes nothing.
    unsafe { libc::syscall(libc::SYS_brk, 0) as usize }
}

/// # Safety
///
/// The call must be one that the program has made.
pub(super) unsafe fn make(call: &mut Pending<'_>) {
    let [address, len, third, fourth, ..] = call.call.arguments;
    let range = span(address, len);
    // SAFETY: by each of these calls the program gives up the range that is passed, if the call
    // succeeds.
    unsafe {
        match call.call.name {
            Name::Munmap => pinning::unmap(range, || call.succeeds()),
            Name::Mmap if replaces(fourth as c_int) => pinning::unmap(range, || call.succeeds()),
            Name::Mremap => remap(call),
            Name::Madvise => advise(call, range, third as c_int),
            Name::Mprotect => pinning::protect(range, third as u32, false, || call.succeeds()),
            Name::PkeyMprotect => {
                pinning::protect(range, third as u32, fourth as c_int > 0, || call.succeeds())
            }
            Name::Shmdt => pinning::detach_segment(address, || call.succeeds()),
            Name::Shmat if third as c_int & libc::SHM_REMAP != 0 => attach_over(call),
            Name::Brk if address != 0 => move_break(call, address..program_break()),
            Name::Sbrk if address.cast_signed() < 0 => {
                let end = program_break();
                move_break(call, end.wrapping_add(address)..end)
            }
            _ => _ = call.make(),
        }
    }
}

fn replaces(flags: c_int) -> bool {
    flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == libc::MAP_FIXED
}

/// # Safety
///
/// The call must be the program's `mremap`.
unsafe fn remap(call: &mut Pending<'_>) {
    let [address, len, new_len, flags, to, _] = call.call.arguments;
    let replaced = span(to, if flags as c_int & libc::MREMAP_FIXED == 0 { 0 } else { new_len });
    // SAFETY: the call moves the one range, and unmaps the other to make room.
    unsafe {
        pinning::remap(span(address, len), new_len, replaced, || {
            call.succeeds().then_some(call.result)
        })
    }
}

/// # Safety
///
/// The call must be the program's `madvise`.
unsafe fn advise(call: &mut Pending<'_>, range: Range<usize>, advice: c_int) {
    // With holes in the range, the kernel acts on the rest and then reports them.
    let mut acts = || call.succeeds() || call.errno == libc::ENOMEM;
    match advice {
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => {
            // SAFETY: the advice discards the range.
            unsafe { pinning::discard(range, acts) }
        }
        // SAFETY: the advice leaves nothing of the range that the program could use.
        MADV_GUARD_INSTALL => unsafe { pinning::unmap(range, acts) },
        libc::MADV_FREE => pinning::discard_lazily(range, || _ = acts()),
        libc::MADV_REMOVE => pinning::punch(range, acts),
        _ => _ = acts(),
    }
}

/// # Safety
///
/// The call must be the program's `shmat`, with `SHM_REMAP`.
unsafe fn attach_over(call: &mut Pending<'_>) {
    let [segment, address, ..] = call.call.arguments;
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: all zeros is a valid status. The call replaces as many bytes as the segment has, from
    // the page of the address on.
    unsafe {
        libc::shmctl(segment as c_int, libc::IPC_STAT, status.as_mut_ptr());
        let start = pinning::whole_pages(address..address).start;
        pinning::unmap(span(start, status.assume_init().shm_segsz), || call.succeeds())
    }
}

/// # Safety
///
/// The call must move the program break from the end of `range` to its start.
unsafe fn move_break(call: &mut Pending<'_>, range: Range<usize>) {
    let first_page = pinning::whole_pages(range.start..range.start).end;
    if first_page >= range.end {
        call.make();
        return;
    }
    // SAFETY: the kernel unmaps the whole pages beyond the new break. It tells of failure only by
    // leaving the break where it was.
    unsafe {
        pinning::unmap(first_page..range.end, || {
            call.make();
            program_break() == range.start
        })
    }
}
