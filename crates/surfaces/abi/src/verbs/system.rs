//! The calls that concern the process rather than a device: `fork` support and sysfs.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use softverbs_sys::IBV_FORK_UNNEEDED;

use crate::errno::{Errno, null};
use crate::export::guarded;
use crate::paths::{Intent, real_path};

// No page is pinned, so copy-on-write after `fork` cannot part a region from its memory and there
// is nothing to prepare.

pub(crate) extern "C" fn ibv_fork_init() -> c_int {
    0
}

pub(crate) extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

pub(crate) extern "C" fn ibv_dontfork_range(_base: *mut c_void, _size: usize) -> c_int {
    0
}

pub(crate) use ibv_dontfork_range as ibv_dofork_range;

pub(crate) extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Reads `dir/file` as a C string without its last newline, and returns its length or -1.
pub(crate) unsafe extern "C" fn ibv_read_sysfs_file(
    dir: *const c_char,
    file: *const c_char,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    guarded(|| {
        if dir.is_null() || file.is_null() {
            return Err(null());
        }
        // SAFETY: the caller passes two C strings.
        let (dir, file) = unsafe { (CStr::from_ptr(dir), CStr::from_ptr(file)) };
        let path = [dir.to_bytes(), file.to_bytes()].join(&b'/');
        let path = real_path(&path, Intent::Read)?.unwrap_or(path);
        let mut text = Vec::new();
        File::open(OsStr::from_bytes(&path))?.take(size as u64).read_to_end(&mut text)?;
        text.pop_if(|last| *last == b'\n');
        text.push(0);
        if text.len() > size {
            return Err(Errno(libc::ERANGE).because("the file is longer than the buffer"));
        }
        // SAFETY: the caller's buffer holds `size` bytes.
        unsafe { buffer.copy_from(text.as_ptr().cast(), text.len()) };
        Ok(text.len() as c_int - 1)
    })
    .unwrap_or(-1)
}
