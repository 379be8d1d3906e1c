//! Whether a range of addresses is mapped, found out without touching it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::mm::{MsyncFlags, msync};

/// `struct procmap_query` of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    vma_start: u64,
    vma_end: u64,
    vma_flags: u64,
    /// The kernel would take less, but valgrind reads the size from the ioctl's number.
    unused: [u64; 7],
}

const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as libc::Ioctl;
const VMA_READABLE: u64 = 1;
const VMA_WRITABLE: u64 = 2;
const VMA_SHARED: u64 = 8;

/// Whether any of a range may outlive this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Private,
    Shared,
}

/// `None` if the range is not accessible.
pub fn inspect(range: Range<usize>, writable: bool) -> Option<Sharing> {
    if range.is_empty() {
        return Some(Sharing::Private);
    }
    let by_proc = File::open("/proc/thread-self/maps").and_then(|maps| {
        by_query(&maps, range.clone(), writable)
            .or_else(|_| by_listing(maps, range.clone(), writable))
    });
    by_proc.unwrap_or_else(|_| is_mapped(range).then_some(Sharing::Shared))
}

fn by_query(maps: &File, mut range: Range<usize>, writable: bool) -> io::Result<Option<Sharing>> {
    let mut sharing = Sharing::Private;
    let needs = if writable { VMA_WRITABLE } else { VMA_READABLE };
    while !range.is_empty() {
        let size = size_of::<Query>() as u64;
        let mut query = Query { size, query_addr: range.start as u64, ..Query::default() };
        // SAFETY: the kernel reads and writes no more than `query.size` bytes.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } != 0 {
            let error = io::Error::last_os_error();
            return if error.raw_os_error() == Some(libc::ENOENT) { Ok(None) } else { Err(error) };
        }
        if query.vma_flags & needs == 0 {
            return Ok(None);
        }
        if query.vma_flags & VMA_SHARED != 0 {
            sharing = Sharing::Shared;
        }
        range.start = query.vma_end as usize;
    }
    Ok(Some(sharing))
}

/// Each line begins `start-end rwxp`, in order of address.
fn by_listing(maps: File, mut range: Range<usize>, writable: bool) -> io::Result<Option<Sharing>> {
    let mut sharing = Sharing::Private;
    for line in BufReader::new(maps).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(['-', ' ']);
        let mut address = || usize::from_str_radix(fields.next()?, 16).ok();
        let (start, end) = address().zip(address()).ok_or(io::ErrorKind::InvalidData)?;
        if end <= range.start {
            continue;
        }
        let rights = line.split(' ').nth(1).unwrap_or_default();
        if start > range.start || !rights.contains(if writable { 'w' } else { 'r' }) {
            break;
        }
        if rights.ends_with('s') {
            sharing = Sharing::Shared;
        }
        range.start = end;
        if range.is_empty() {
            return Ok(Some(sharing));
        }
    }
    Ok(None)
}

/// Without `/proc`, rights are found out only when they are used.
fn is_mapped(range: Range<usize>) -> bool {
    let start = range.start - range.start % rustix::param::page_size();
    // SAFETY: an asynchronous `msync` does nothing but check the range.
    unsafe { msync(std::ptr::without_provenance_mut(start), range.end - start, MsyncFlags::ASYNC) }
        .is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::mapping::Mapping;

    #[test]
    fn the_listing_and_the_query_agree() {
        static READ_ONLY: [u8; 4] = [1; 4];
        let heap = vec![0_u8; 1 << 20];
        let of = |bytes: &[u8]| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let (file, _) = Mapping::<crate::shm::ring::Ring>::shared("test").unwrap();
        let cases = [
            (of(&heap), true, Some(Sharing::Private)),
            (of(&READ_ONLY), false, Some(Sharing::Private)),
            (file.address().addr()..file.address().addr() + 1, true, Some(Sharing::Shared)),
            (of(&READ_ONLY), true, None),
            (4096..8192, false, None),
            (of(&heap).start..usize::MAX / 2, false, None),
        ];
        for (range, writable, expected) in cases {
            let maps = File::open("/proc/self/maps").unwrap();
            assert_eq!(by_listing(maps, range.clone(), writable).unwrap(), expected, "{range:x?}");
            assert_eq!(inspect(range, writable), expected);
        }
    }
}
