//! Memory that we allocate for a program to register.

use std::ptr::{self, NonNull};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags};
use softverbs_os::Epoch;
use softverbs_os::mapping::READ_WRITE;
use softverbs_report::{Error, Result};

use crate::{arena, pinning};

/// Zeroed memory in pages of its own, for registering. Local peers reach it faster than any other.
#[derive(Debug)]
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// The process in whose arena it lies, if it lies in one. A child has a private copy.
    arena: Option<Epoch>,
}

// SAFETY: it owns its bytes, and lends out only a raw pointer.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn zeroed(len: usize) -> Result<Self> {
        let failed = || Error::os("allocate memory");
        let len = len.max(1).checked_next_multiple_of(rustix::param::page_size());
        let len = len.ok_or_else(|| failed()(Errno::NOMEM))?;
        let (start, arena) = match arena::allocate(len) {
            Some(address) => (ptr::with_exposed_provenance_mut(address), Some(Epoch::current())),
            None => {
                // SAFETY: a new mapping at an address of the kernel's choosing.
                let mapped = unsafe {
                    mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE)
                };
                (mapped.map_err(failed())?.cast(), None)
            }
        };
        Ok(Self { start: NonNull::new(start).expect("it is mapped"), len, arena })
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

/// A region that is still registered keeps its pages, as it does when the program unmaps them.
impl Drop for Pages {
    fn drop(&mut self) {
        let start = self.start.as_ptr();
        let range = start.addr()..start.addr() + self.len;
        // SAFETY: the pages are ours alone, and this is their last use.
        unsafe {
            if self.arena.is_some_and(|epoch| !epoch.is_inherited()) {
                pinning::punch(range.clone(), || {
                    arena::free(range);
                    true
                });
            } else {
                pinning::unmap(range, || mm::munmap(start.cast(), self.len).is_ok());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    #[test]
    fn the_arenas_file_is_as_long_as_its_use() {
        let pages = Pages::zeroed(4096).unwrap();
        let start = pages.start().addr().get();
        let name = arena::place_of(&(start..start + 4096)).unwrap().name;
        let file = std::fs::metadata(format!("/proc/self/fd/{}", name.descriptor)).unwrap();
        assert!(file.len() < 1 << 30);
    }

    #[test]
    fn a_forked_child_sees_the_pages_as_they_were() {
        let (pages, (mut reader, mut writer)) =
            (Pages::zeroed(1).unwrap(), std::io::pipe().unwrap());
        let byte = pages.start().as_ptr();
        // SAFETY: the byte is ours. The child only reads, and ends without running the tests' code.
        unsafe {
            byte.write_volatile(1);
            let child = libc::fork();
            if child == 0 {
                let _ = reader.read(&mut [0]);
                libc::_exit(byte.read_volatile().into());
            }
            byte.write_volatile(2);
            writer.write_all(&[0]).unwrap();
            let mut status = 0;
            assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
            assert_eq!(ExitStatus::from_raw(status).code(), Some(1));
        }
    }

    #[test]
    fn reused_pages_are_zeroed() {
        let _keeps_the_chunk = Pages::zeroed(1).unwrap();
        for _ in 0..3 {
            let pages = Pages::zeroed(77_777).unwrap();
            // SAFETY: the byte lies within the pages, which are ours.
            assert_eq!(unsafe { pages.start().add(77_776).replace(1) }, 0);
        }
    }
}
