//! Descriptors that a socket of ours keeps out of sight, and that a forked child needs too.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::table::{self, Inode, inode};
use crate::descriptors::Table;
use crate::errno::{Errno, Result};

static KEPT: Table<Inode> = Table::new();

/// A bare system call may have closed it, and the program may have the number again.
pub(super) fn is_kept(fd: c_int) -> bool {
    let known = KEPT.slot(fd).filter(|_| table::is_marked(fd)).and_then(|slot| slot.load_full());
    known.is_some_and(|known| inode(fd) == Ok(*known))
}

pub(super) fn all() -> impl Iterator<Item = c_int> {
    KEPT.numbered().map(|it| it.0).filter(|&fd| is_kept(fd))
}

pub(super) struct Kept {
    fd: c_int,
    inode: Inode,
    is_closed: AtomicBool,
}

impl Kept {
    /// Keeps a duplicate of `original`.
    pub fn new(original: BorrowedFd<'_>) -> Result<Self> {
        let inode = inode(original.as_raw_fd())?;
        let fd =
            table::control(original.as_raw_fd(), libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1)?;
        let kept = Self { fd, inode, is_closed: false.into() };
        KEPT.make_slot(fd)?.store(Some(Arc::new(inode)));
        table::set_mark(fd, true);
        Ok(kept)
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

    pub fn duplicate(&self) -> Result<Self> {
        Self::new(self.get()?.as_fd())
    }

    pub fn close(&self) {
        if self.get().is_ok() && !self.is_closed.swap(true, Relaxed) {
            KEPT.slot(self.fd).inspect(|slot| slot.store(None));
            table::set_mark(self.fd, false);
            // SAFETY: the descriptor is still ours, and is not given out again.
            unsafe { libc::syscall(libc::SYS_close, self.fd) };
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.close();
    }
}
