//! Telling the paths that may be ours from the rest, and asking the library about them.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use super::terms::{Intent, ROOT, after, contains, has_keyword, starts_with};
use crate::dlerror;
use crate::libc::{errno, getenv, set_errno, snprintf, strlen, syscall};
use crate::library::bind_if_possible;

pub const AT_FDCWD: c_int = -100;
pub const AT_SYMLINK_NOFOLLOW: usize = 0x100;
const IS_X86: bool = cfg!(target_arch = "x86_64");
const GETCWD: isize = if IS_X86 { 79 } else { 17 };
const READLINKAT: isize = if IS_X86 { 267 } else { 78 };
pub const FSTATAT: isize = if IS_X86 { 262 } else { 79 };
const OPENAT: isize = if IS_X86 { 257 } else { 56 };
const STATX: isize = if IS_X86 { 332 } else { 291 };
const FACCESSAT: isize = if IS_X86 { 269 } else { 48 };
const O_ACCMODE: usize = 3;
const O_PATH: usize = 0o10000000;

/// Whether the library has given out a path, so that a descriptor may stand for a folder of ours.
pub static IS_IN_USE: AtomicBool = AtomicBool::new(false);
/// Whether the working directory is in `/sys` or is one of ours.
static IS_NEAR: AtomicU8 = AtomicU8::new(UNKNOWN);
const UNKNOWN: u8 = 2;

/// Room for a path on the stack. A longer one is not ours.
pub struct Buffer(MaybeUninit<[u8; Self::LEN]>);

impl Buffer {
    const LEN: usize = 1024;

    pub const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    /// The path of the file at `fd`, followed by a slash and `name` if there is one. It is a C string.
    pub fn path_of(&mut self, fd: c_int, name: Option<*const c_char>) -> Option<*const c_char> {
        let (start, saved) = (self.0.as_mut_ptr().cast::<c_char>(), errno());
        let mut link = [0; 32];
        // SAFETY: each call is given the room that its buffer has left, and `name` is a C string.
        let fits = unsafe {
            let len = if fd == AT_FDCWD {
                syscall(GETCWD, start, Self::LEN) - 1
            } else {
                snprintf(link.as_mut_ptr(), link.len(), c"/proc/self/fd/%d".as_ptr(), fd);
                syscall(READLINKAT, AT_FDCWD as isize, link.as_ptr(), start, Self::LEN)
            };
            (1..Self::LEN as isize).contains(&len) && {
                let (end, room) = (start.offset(len), Self::LEN - len as usize);
                end.write(0);
                name.is_none_or(|name| (snprintf(end, room, c"/%s".as_ptr(), name) as usize) < room)
            }
        };
        set_errno(saved);
        fits.then_some(start.cast_const())
    }
}

/// # Safety
///
/// `text` must be a C string.
pub unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { core::slice::from_raw_parts(text.cast(), strlen(text)) }
}

/// Only a configuration file can give a device a PCI address.
pub fn may_name_pci_function(path: &[u8]) -> bool {
    // SAFETY: the name is a C string.
    contains(path, b"pci") && !unsafe { getenv(c"SOFTVERBS_CONFIG".as_ptr()) }.is_null()
}

fn may_be_ours(absolute: &[u8]) -> bool {
    let in_sysfs = |rest| has_keyword(rest) || may_name_pci_function(rest);
    contains(absolute, ROOT)
        || after(absolute, b"/sys/").is_some_and(in_sysfs)
        || after(absolute, b"/dev/").is_some_and(|rest| contains(rest, b"infiniband"))
}

pub fn forget_working_directory() {
    IS_NEAR.store(UNKNOWN, Relaxed);
}

#[inline(never)]
pub fn is_working_directory_near() -> bool {
    if IS_NEAR.load(Relaxed) == UNKNOWN {
        let mut buffer = Buffer::new();
        // SAFETY: the buffer holds a C string.
        let path = buffer.path_of(AT_FDCWD, None).map(|path| unsafe { bytes(path) });
        let is_near = path.is_some_and(|path| starts_with(path, b"/sys") || contains(path, ROOT));
        IS_NEAR.store(is_near.into(), Relaxed);
    }
    IS_NEAR.load(Relaxed) == 1
}

/// One of the library's functions. A program that cannot load it sees no device.
pub struct LibraryFunction(AtomicPtr<c_void>, &'static CStr);

impl LibraryFunction {
    pub const fn new(key: &'static CStr) -> Self {
        Self(AtomicPtr::new(null_mut()), key)
    }

    /// # Safety
    ///
    /// The arguments must be those that the function takes.
    pub unsafe fn call(&self, [a, b, c, d, e, f]: [usize; 6]) -> Option<usize> {
        let mut function = self.0.load(Acquire);
        // SAFETY: the key is a C string, and the rest is the caller's promise.
        unsafe {
            if function.is_null() {
                function = bind_if_possible(&self.0, self.1.as_ptr());
            }
            let function =
                core::mem::transmute::<*mut c_void, Option<crate::next::Function>>(function)?;
            Some(dlerror::preserved(|| function(a, b, c, d, e, f)))
        }
    }
}

/// # Safety
///
/// `absolute` must be a C string.
pub unsafe fn ask(absolute: *const c_char, intent: Intent) -> Option<usize> {
    static REDIRECT: LibraryFunction = LibraryFunction::new(c"redirect_path");
    // SAFETY: the function takes a C string and an intent.
    let real = unsafe {
        may_be_ours(bytes(absolute)).then_some(())?;
        REDIRECT.call([absolute as usize, intent as usize, 0, 0, 0, 0])?
    };
    (real != absolute as usize).then_some(real).inspect(|_| IS_IN_USE.store(true, Relaxed))
}

/// # Safety
///
/// `path` must be a C string.
#[inline(never)]
unsafe fn ask_relative(folder: c_int, path: *const c_char, intent: Intent) -> Option<usize> {
    // SAFETY: the buffer holds a C string.
    unsafe { ask(Buffer::new().path_of(folder, Some(path))?, intent) }
}

/// The absolute path to use in place of `path`, if the library has one. It is null, with `errno`
/// set, if the call must fail.
///
/// # Safety
///
/// `path` must be null or a C string.
pub unsafe fn redirected(folder: c_int, path: usize, intent: Intent) -> Option<usize> {
    let path = (path != 0).then_some(path as *const c_char)?;
    // SAFETY: the caller's promise.
    unsafe {
        let text = bytes(path);
        if *text.first()? == b'/' {
            return ask(path, intent);
        }
        let is_near =
            if folder == AT_FDCWD { is_working_directory_near() } else { IS_IN_USE.load(Relaxed) };
        (is_near || has_keyword(text)).then(|| ask_relative(folder, path, intent))?
    }
}

pub fn intent_of_flags(flags: usize) -> Intent {
    match flags & O_ACCMODE {
        _ if flags & O_PATH != 0 => Intent::Look,
        0 => Intent::Read,
        _ => Intent::Write,
    }
}

/// The path for a call that is made through `syscall`, as libuv makes `statx`.
///
/// # Safety
///
/// The arguments must suit the call.
#[inline(always)]
pub unsafe fn for_system_call(number: usize, [folder, path, flags]: [usize; 3]) -> usize {
    let intent = match number as isize {
        OPENAT => intent_of_flags(flags),
        STATX | FSTATAT | FACCESSAT => Intent::Look,
        _ => return path,
    };
    // SAFETY: the caller's promise.
    unsafe { redirected(folder as c_int, path, intent) }.filter(|&real| real != 0).unwrap_or(path)
}
