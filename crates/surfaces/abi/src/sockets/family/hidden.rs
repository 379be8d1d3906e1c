//! Descriptors that a socket of ours needs and the program does not know of. Unlike the engine's,
//! they stay open in a forked child.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::table::{self, Inode, inode};
use crate::errno::{Errno, Result};
use crate::sockets::common::DescriptorTable;

static HIDDEN: DescriptorTable<Inode> = DescriptorTable::new();

/// The inode is checked, since a raw system call may have closed ours and the number been reused.
pub(crate) fn contains(fd: c_int) -> bool {
    let known = HIDDEN.slot(fd).filter(|_| table::is_marked(fd)).and_then(|slot| slot.load_full());
    known.is_some_and(|known| inode(fd) == Ok(*known))
}

pub(crate) fn all() -> impl Iterator<Item = c_int> {
    HIDDEN.numbered().map(|it| it.0).filter(|&fd| contains(fd))
}

pub(crate) struct HiddenFd {
    fd: c_int,
    inode: Inode,
    is_closed: AtomicBool,
}

impl HiddenFd {
    /// Keeps a duplicate of `original`.
    pub fn new(original: BorrowedFd<'_>) -> Result<Self> {
        let inode = inode(original.as_raw_fd())?;
        let fd =
            table::fcntl(original.as_raw_fd(), libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1)?;
        let hidden = Self { fd, inode, is_closed: false.into() };
        HIDDEN.make_slot(fd)?.store(Some(Arc::new(inode)));
        table::set_mark(fd, true);
        Ok(hidden)
    }

    /// Fails if the number has become another file's.
    pub fn get(&self) -> Result<BorrowedFd<'_>> {
        if self.is_closed.load(Relaxed) || inode(self.fd) != Ok(self.inode) {
            return Err(
                Errno(libc::EBADF).because("a descriptor behind the listener has been closed")
            );
        }
        // SAFETY: it is open, and only this closes it.
        Ok(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }

    pub fn close(&self) {
        if self.get().is_ok() && !self.is_closed.swap(true, Relaxed) {
            HIDDEN.slot(self.fd).inspect(|slot| slot.store(None));
            table::set_mark(self.fd, false);
            // SAFETY: the descriptor is still ours, and is not given out again.
            unsafe { libc::syscall(libc::SYS_close, self.fd) };
        }
    }
}

impl Drop for HiddenFd {
    fn drop(&mut self) {
        self.close();
    }
}
