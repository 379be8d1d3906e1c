//! The system calls that rustix lacks. This is the crate's only unsafe code.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The part of a file that a lock covers.
#[derive(Clone, Copy)]
pub enum Extent {
    Byte(u8),
    Whole,
}

/// Runs a command on open file description locks, and returns the kind of lock that it left.
fn lock_command(file: &File, command: c_int, kind: c_int, extent: Extent) -> io::Result<c_int> {
    // SAFETY: the structure has only integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    if let Extent::Byte(offset) = extent {
        (lock.l_start, lock.l_len) = (offset.into(), 1);
    }
    // SAFETY: both callers' commands use one `flock`, and keep no pointer to it.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Takes a read lock, which lasts until the file is closed.
pub fn lock_shared(file: &File, extent: Extent) -> io::Result<()> {
    lock_command(file, libc::F_OFD_SETLK, libc::F_RDLCK, extent).map(drop)
}

/// Whether another opener of the file holds a `fcntl` lock there.
pub fn is_locked(file: &File, extent: Extent) -> bool {
    let found = lock_command(file, libc::F_OFD_GETLK, libc::F_WRLCK, extent);
    found.is_ok_and(|kind| kind != libc::F_UNLCK)
}

/// Whether anyone else has the file open, which Linux shows by refusing a write lease. It tells
/// only the file's owner.
pub fn has_other_openers(file: &File) -> Option<bool> {
    const F_SETSIG: c_int = 10;
    // SAFETY: the commands below take an integer.
    let control = |command, value: c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // Whoever opens the file during the lease signals us, and SIGIO would end the process.
    if control(F_SETSIG, libc::SIGURG) == 0 && control(libc::F_SETLEASE, libc::F_WRLCK) == 0 {
        control(libc::F_SETLEASE, libc::F_UNLCK);
        return Some(false);
    }
    (io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock).then_some(true)
}

/// The device and inode numbers of the file behind a loop device.
pub fn backing_inode(device: &File) -> Option<(u64, u64)> {
    const LOOP_GET_STATUS64: u16 = 0x4c05;
    // `struct loop_info64` has 232 bytes, and begins with those two numbers.
    let mut info = [0u64; 29];
    // SAFETY: the request fills in one such structure.
    let status =
        unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64.into(), info.as_mut_ptr()) };
    (status == 0).then_some((info[0], info[1]))
}

/// The handle by which NFS knows a file.
pub fn file_handle(path: &Path) -> Option<Vec<u8>> {
    const MAX_LEN: usize = 128;
    #[repr(C)]
    struct Handle {
        len: u32,
        kind: c_int,
        bytes: [u8; MAX_LEN],
    }
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    let mut handle = Handle { len: MAX_LEN as u32, kind: 0, bytes: [0; MAX_LEN] };
    let mut mount: c_int = 0;
    // SAFETY: the path is a C string, and the handle has the room that it declares.
    let status = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            libc::AT_FDCWD,
            path.as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_SYMLINK_FOLLOW,
        )
    };
    handle.bytes.get(..handle.len as usize).filter(|_| status == 0).map(Vec::from)
}
