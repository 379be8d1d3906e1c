//! Small files that the processes of one user share.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{SocketFlags, SocketType};

use crate::{now, sleep, unix, user};

const OTHERS_WRITE: u32 = 0o022;
/// A lock is held for microseconds, unless its holder has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_millis(250);
const LOCK_INTERVAL: Duration = Duration::from_micros(200);
const SO_NETNS_COOKIE: i32 = 71;

/// Creates `folder` if need be, and checks that only this user can write to it.
pub fn private_folder(folder: PathBuf) -> io::Result<PathBuf> {
    let found = fs::symlink_metadata(&folder).or_else(|_| {
        let _ = DirBuilder::new().mode(0o755).create(&folder);
        fs::symlink_metadata(&folder)
    })?;
    let ours = found.is_dir() && found.uid() == user() && found.mode() & OTHERS_WRITE == 0;
    if ours { Ok(folder) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

/// Where this user's folder may be, best first. No variable moves it, so all processes agree.
pub fn user_folders() -> [PathBuf; 2] {
    ["/tmp", "/dev/shm"].map(|place| format!("{place}/softverbs-{}", user()).into())
}

/// All of a memory file that another process has sent, unless it has more than `max_len` bytes.
pub fn read_memory_file(file: impl AsFd, max_len: usize) -> rustix::io::Result<Vec<u8>> {
    // Only a memory file has seals. Reading any other kind could block.
    rustix::fs::fcntl_get_seals(&file)?;
    let len = usize::try_from(rustix::fs::fstat(&file)?.st_size).ok().filter(|&len| len <= max_len);
    let mut bytes = vec![0; len.ok_or(Errno::MSGSIZE)?];
    rustix::io::pread(&file, &mut bytes[..], 0).map(|_| bytes)
}

/// Runs `work` with `file` locked. Fails with `WouldBlock` if another process keeps the lock.
pub fn with_lock<T>(file: impl AsFd, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let deadline = now() + LOCK_TIMEOUT;
    loop {
        match flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if now() < deadline => sleep(LOCK_INTERVAL),
            outcome => break outcome?,
        }
    }
    let outcome = work();
    // Closing would not be enough, as a forked child may have a copy of the descriptor.
    flock(&file, FlockOperation::Unlock)?;
    outcome
}

/// Tells this network namespace from all others since the machine started. Before Linux 5.14 a
/// namespace may get the number of one that has ended.
pub fn network_namespace() -> u64 {
    let cookie = || {
        let [socket, _] = unix::pair(SocketType::DGRAM, SocketFlags::empty()).ok()?;
        let (mut cookie, mut len) = (0_u64, size_of::<u64>() as libc::socklen_t);
        let (fd, value) = (socket.as_fd().as_raw_fd(), (&raw mut cookie).cast());
        // SAFETY: `cookie` has the `len` bytes that the option fills.
        let status =
            unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut len) };
        (status == 0).then_some(cookie)
    };
    cookie().or_else(|| Some(fs::metadata("/proc/thread-self/ns/net").ok()?.ino())).unwrap_or(0)
}
