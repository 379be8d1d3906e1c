//! A trusted peer's arena, as this process maps it.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{self, Mode, OFlags};
use softverbs_os::Fd;
use softverbs_os::mapping::{self, View};

use super::chunks::{ArenaName, inode_of};

/// The whole file, as long as it was when it was mapped.
pub struct PeerArena {
    name: ArenaName,
    view: View,
}

impl PeerArena {
    /// Maps the arena of process `pid`.
    #[cold]
    pub fn map(pid: i32, name: ArenaName) -> io::Result<Self> {
        // Under `ulimit -v`, the address space is left to the program.
        if mapping::is_address_space_limited() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let open = |path: String, flags| {
            Fd::open(|| fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()))
        };
        // The pid may have come to name another program, whose file must not even be opened.
        let found = open(format!("/proc/{pid}/fd/{}", name.descriptor), OFlags::PATH)?;
        if inode_of(&found)? != name.inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file =
            open(format!("/proc/thread-self/fd/{}", found.as_fd().as_raw_fd()), OFlags::RDWR)?;
        Ok(Self { name, view: View::of_peer(&file)? })
    }

    /// The address of `range` of the arena `name`, if this is a mapping of that.
    #[inline]
    pub fn address_of(&self, name: ArenaName, range: &Range<usize>) -> Option<*mut u8> {
        (name == self.name && range.end <= self.view.len())
            .then(|| self.view.start().wrapping_add(range.start))
    }
}
