//! The kernel's mappings (VMAs) that a range of addresses lies in, found out without touching it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::mm::{MsyncFlags, msync};
use softverbs_os::maps::{self, Line};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Private,
    /// `MAP_SHARED`, or System V memory. `origin` is where the object's first byte is, or would be.
    Shared {
        origin: usize,
        inode: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vma {
    pub range: Range<usize>,
    /// `None` where there is no `/proc` to tell.
    pub sharing: Option<Sharing>,
    /// It may map a file, which may end before the mapping does.
    pub has_file: bool,
    readable: bool,
    writable: bool,
}

/// The parts of `range`, in order, or `None` unless all of it is mapped with the access asked for.
pub fn covering(range: Range<usize>, writable: bool) -> Option<Vec<Vma>> {
    let by_proc = File::open(maps::PATH).and_then(|maps| {
        by_query(&maps, range.clone()).or_else(|_| by_listing(maps, range.clone()))
    });
    let mut vmas = by_proc.unwrap_or_else(|_| by_msync(range.clone()).into_iter().collect());
    let mut next = range.start;
    for vma in &mut vmas {
        if vma.range.start > next || !if writable { vma.writable } else { vma.readable } {
            return None;
        }
        vma.range = next..vma.range.end.min(range.end);
        next = vma.range.end;
    }
    (next == range.end).then_some(vmas)
}

fn sharing(is_shared: bool, start: usize, (inode, file_offset): (u64, usize)) -> Option<Sharing> {
    let origin = start.wrapping_sub(file_offset);
    Some(if is_shared { Sharing::Shared { origin, inode } } else { Sharing::Private })
}

/// `struct procmap_query` of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: usize,
    query_flags: u64,
    query_addr: usize,
    vma_start: usize,
    vma_end: usize,
    vma_flags: u64,
    vma_page_size: u64,
    vma_offset: usize,
    inode: u64,
    /// The kernel would take less, but valgrind reads the size from the ioctl's number.
    unused: [u64; 4],
}

const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as libc::Ioctl;
const VMA_READABLE: u64 = 1;
const VMA_WRITABLE: u64 = 2;
const VMA_SHARED: u64 = 8;

/// Stops at the first hole.
fn by_query(maps: &File, mut range: Range<usize>) -> io::Result<Vec<Vma>> {
    let mut vmas = Vec::new();
    while !range.is_empty() {
        let mut query =
            Query { size: size_of::<Query>(), query_addr: range.start, ..Query::default() };
        // SAFETY: the kernel reads and writes no more than `query.size` bytes.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } != 0 {
            let error = io::Error::last_os_error();
            return if error.raw_os_error() == Some(libc::ENOENT) { Ok(vmas) } else { Err(error) };
        }
        let is_shared = query.vma_flags & VMA_SHARED != 0;
        vmas.push(Vma {
            range: query.vma_start..query.vma_end,
            sharing: sharing(is_shared, query.vma_start, (query.inode, query.vma_offset)),
            has_file: query.inode != 0,
            readable: query.vma_flags & VMA_READABLE != 0,
            writable: query.vma_flags & VMA_WRITABLE != 0,
        });
        range.start = query.vma_end;
    }
    Ok(vmas)
}

/// The lines are in order of address.
fn by_listing(maps: File, range: Range<usize>) -> io::Result<Vec<Vma>> {
    let mut vmas = Vec::new();
    for line in BufReader::new(maps).split(b'\n') {
        let vma = parse(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        if vma.range.start >= range.end {
            break;
        } else if vma.range.end > range.start {
            vmas.push(vma);
        }
    }
    Ok(vmas)
}

fn parse(line: &str) -> Option<Vma> {
    let Line { range, rights, offset, inode, .. } = Line::parse(line)?;
    Some(Vma {
        sharing: sharing(rights.ends_with('s'), range.start, (inode, offset)),
        range,
        has_file: inode != 0,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
    })
}

/// Without `/proc`, rights are found out only when they are used.
fn by_msync(range: Range<usize>) -> Option<Vma> {
    let start = range.start - range.start % rustix::param::page_size();
    // SAFETY: an asynchronous `msync` does nothing but check the range.
    unsafe { msync(std::ptr::without_provenance_mut(start), range.end - start, MsyncFlags::ASYNC) }
        .ok()?;
    Some(Vma { range, sharing: None, has_file: true, readable: true, writable: true })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::regions::pages::Pages;

    fn of(bytes: &[u8]) -> Range<usize> {
        bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
    }

    static READ_ONLY: [u8; 4] = [1; 4];

    #[test]
    fn a_range_must_be_mapped_throughout_with_the_access() {
        let heap = vec![0_u8; 1 << 20];
        let cases = [
            (of(&heap), true, true),
            (of(&READ_ONLY), false, true),
            (of(&READ_ONLY), true, false),
            (4096..8192, false, false),
            (of(&heap).start..usize::MAX / 2, false, false),
        ];
        for (range, writable, expected) in cases {
            assert_eq!(covering(range.clone(), writable).is_some(), expected, "{range:x?}");
        }
    }

    #[test]
    fn the_listing_and_the_query_agree() {
        if by_query(&File::open(maps::PATH).unwrap(), of(&READ_ONLY)).is_err() {
            crate::skip::skip("comparing the listing with PROCMAP_QUERY needs Linux 6.11");
        }
        let (heap, shared) = (Box::new(0_u8), Pages::zeroed(1).unwrap());
        for address in [&raw const *heap, READ_ONLY.as_ptr(), shared.start().as_ptr()] {
            let range = address.addr()..address.addr() + 1;
            let listed = by_listing(File::open("/proc/self/maps").unwrap(), range.clone()).unwrap();
            let listed = Vma { range: range.clone(), ..listed[0].clone() };
            assert_eq!(covering(range, false), Some(vec![listed]));
        }
    }
}
