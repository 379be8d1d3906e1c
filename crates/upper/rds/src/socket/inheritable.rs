//! The descriptors that a socket needs besides its own.

use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};

use rustix::io::fcntl_dupfd_cloexec;

use crate::Result;

/// A descriptor that a forked child keeps. The child may close it unasked and use its number again,
/// so it is known by its inode.
pub struct Inheritable {
    /// `None` only while it is dropped.
    descriptor: Option<OwnedFd>,
    inode: (u64, u64),
}

fn inode(descriptor: impl AsFd) -> Result<(u64, u64)> {
    rustix::fs::fstat(descriptor).map(|status| (status.st_dev, status.st_ino))
}

impl Inheritable {
    pub fn duplicate(original: impl AsFd) -> Result<Self> {
        let descriptor = fcntl_dupfd_cloexec(original, 3)?;
        Ok(Self { inode: inode(&descriptor)?, descriptor: Some(descriptor) })
    }

    /// Whether its number still stands for the same file.
    pub fn is_intact(&self) -> bool {
        inode(self) == Ok(self.inode)
    }
}

impl AsFd for Inheritable {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_ref().expect("it has not been dropped").as_fd()
    }
}

impl Drop for Inheritable {
    fn drop(&mut self) {
        if !self.is_intact() {
            self.descriptor.take().map(IntoRawFd::into_raw_fd);
        }
    }
}
