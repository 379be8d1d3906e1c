//! The calls that list folders. A folder of the machine's, such as `/sys/class`, gains our entries.
//!
//! `scandir`, `glob`, `nftw` and `fts` read folders from inside the C library, where no preload
//! sees them, so each needs help of its own.

use core::ffi::{c_char, c_int};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::files::{interpose, look};
use super::redirect::{
    AT_FDCWD, AT_SYMLINK_NOFOLLOW, Buffer, FSTATAT, IS_IN_USE, LibraryFunction, bytes,
    is_working_directory_near, may_name_pci_function, redirected,
};
use super::terms::{DEVICE_LIST, Intent, contains, ends_with, has_keyword, starts_with};
use crate::libc::{errno, set_errno, syscall};
use crate::next::{Next, next};

const GLOB_ALTDIRFUNC: c_int = 1 << 9;

unsafe extern "C" {
    fn dirfd(stream: usize) -> c_int;
}

static NEXT_ENTRY: LibraryFunction = LibraryFunction::new(c"next_added_entry");
static FORGET: LibraryFunction = LibraryFunction::new(c"forget_listing");
static SCAN: LibraryFunction = LibraryFunction::new(c"scan_folder");
static WALK: LibraryFunction = LibraryFunction::new(c"walk_folder");
static OPEN_TREES: LibraryFunction = LibraryFunction::new(c"open_trees");

fn may_have_additions(folder: &[u8]) -> bool {
    const ENDS: [&[u8]; 5] = [b"/class", b"/misc", b"/virtual", b"/devices", b"/bus"];
    let in_sysfs = || {
        ENDS.iter().any(|end| ends_with(folder, end))
            || contains(folder, b"/net/")
            || may_name_pci_function(folder)
    };
    folder.len() == 4 && starts_with(folder, b"/dev") || starts_with(folder, b"/sys/") && in_sysfs()
}

/// # Safety
///
/// `stream` must be an open folder.
#[inline(never)]
unsafe fn added_entry(stream: usize) -> Option<usize> {
    let mut buffer = Buffer::new();
    // SAFETY: the caller's promise. The function takes the stream and its path.
    unsafe {
        let path =
            buffer.path_of(dirfd(stream), None).filter(|&it| may_have_additions(bytes(it)))?;
        IS_IN_USE.store(true, Relaxed);
        NEXT_ENTRY.call([stream, path as usize, 0, 0, 0, 0])
    }
}

/// By descriptor, whether it is that of a stream of [`DEVICE_LIST`], whose entries the library gives.
static LISTS_DEVICES: [AtomicBool; 4096] = [const { AtomicBool::new(false) }; _];

/// # Safety
///
/// `stream` must be null or an open folder, here and in the next two functions.
#[inline(always)]
unsafe fn list_flag(stream: usize) -> Option<&'static AtomicBool> {
    (stream != 0 && IS_IN_USE.load(Relaxed)).then_some(())?;
    // SAFETY: the caller's promise.
    LISTS_DEVICES.get(unsafe { dirfd(stream) } as u32 as usize)
}

#[inline(never)]
unsafe fn note_opened(stream: usize, path: usize) {
    let mut buffer = Buffer::new();
    // SAFETY: the caller's promise, and a folder has been opened by the path, so that is a C string.
    unsafe {
        let Some(flag) = list_flag(stream) else { return };
        let may_be = has_keyword(bytes(path as *const c_char));
        let real = may_be.then(|| buffer.path_of(dirfd(stream), None)).flatten();
        flag.store(real.is_some_and(|real| ends_with(bytes(real), DEVICE_LIST)), Relaxed);
    }
}

#[inline(always)]
unsafe fn next_device(stream: usize) -> Option<usize> {
    // SAFETY: the caller's promise. With no path, the function lists the devices.
    unsafe {
        list_flag(stream).filter(|flag| flag.load(Relaxed))?;
        NEXT_ENTRY.call([stream, 0, 0, 0, 0, 0])
    }
}

/// # Safety
///
/// `stream` must be null or an open folder, and `position` what `next` takes after it.
unsafe fn after_forgetting(next: &Next, stream: usize, position: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        if IS_IN_USE.load(Relaxed) {
            let saved = errno();
            FORGET.call([stream, 0, 0, 0, 0, 0]);
            set_errno(saved);
        }
        next.get()(stream, position, 0, 0, 0, 0)
    }
}

/// Whether a path or a pattern could reach our files.
///
/// # Safety
///
/// `path` must be null or a C string.
unsafe fn may_lead_to_ours(path: usize) -> bool {
    // SAFETY: the caller's promise.
    let path = if path == 0 { return false } else { unsafe { bytes(path as *const c_char) } };
    contains(path, b"/sys")
        || contains(path, b"/dev")
        || has_keyword(path)
        || !starts_with(path, b"/") && is_working_directory_near()
}

/// `glob_t`.
#[repr(C)]
struct Glob {
    results: [usize; 3],
    flags: c_int,
    /// Its `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const (); 5],
}

/// Older versions of the C library have no function called `stat`.
unsafe extern "C" fn stat_with<const FLAGS: usize>(path: usize, status: usize) -> c_int {
    // SAFETY: `glob` passes a path and room for its status. Our `syscall` redirects the path.
    unsafe { syscall(FSTATAT, AT_FDCWD as isize, path, status, FLAGS) as c_int }
}

/// Has `glob` read folders by our functions, unless the program has given it its own.
///
/// # Safety
///
/// The arguments must be those of `glob`.
unsafe fn expand(next: &Next, [pattern, flags, on_error, results]: [usize; 4]) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        let glob = results as *mut Glob;
        if glob.is_null() || flags as c_int & GLOB_ALTDIRFUNC != 0 || !may_lead_to_ours(pattern) {
            return next.get()(pattern, flags, on_error, results, 0, 0);
        }
        let (lstat, stat) = (stat_with::<AT_SYMLINK_NOFOLLOW>, stat_with::<0>);
        (*glob).functions = [closedir as _, readdir as _, opendir as _, lstat as _, stat as _];
        let status = next.get()(pattern, flags | GLOB_ALTDIRFUNC as usize, on_error, results, 0, 0);
        (*glob).flags &= !GLOB_ALTDIRFUNC;
        status
    }
}

/// # Safety
///
/// The arguments must be those of `scandirat`.
unsafe fn scan([folder, path, list, filter, compare]: [usize; 5]) -> Option<usize> {
    // SAFETY: the caller's promise. The library's function has the same arguments.
    unsafe {
        let text = (path != 0).then(|| bytes(path as *const c_char))?;
        let is_ours = redirected(folder as c_int, path, Intent::Look).is_some()
            || may_have_additions(text.strip_suffix(b"/").unwrap_or(text));
        is_ours.then(|| SCAN.call([folder, path, list, filter, compare, 0]))?
    }
}

/// # Safety
///
/// The arguments must be those of `nftw`, or of `ftw` if not `has_position`.
unsafe fn walk(next: &Next, [path, visit, limit, flags]: [usize; 4], has_position: bool) -> usize {
    // SAFETY: the caller's promise. The library's function calls `next` with such arguments.
    unsafe {
        let words = [path, visit, limit, flags, next.address() as usize, has_position.into()];
        let ours = redirected(AT_FDCWD, path, Intent::Look).and_then(|_| WALK.call(words));
        ours.unwrap_or_else(|| next.get()(path, visit, limit, flags, 0, 0))
    }
}

interpose! {
    opendir => |next, words @ [path, ..]| {
        let stream = look(next, words, 0, false);
        note_opened(stream, path);
        stream
    };
    readdir readdir64 => |next, [stream, ..]| {
        next_device(stream).unwrap_or_else(|| match next.get()(stream, 0, 0, 0, 0, 0) {
            0 => added_entry(stream).unwrap_or(0),
            entry => entry,
        })
    };
    closedir => |next, [stream, ..]| {
        list_flag(stream).inspect(|flag| flag.store(false, Relaxed));
        after_forgetting(next, stream, 0)
    };
    rewinddir seekdir => |next, [stream, position, ..]| after_forgetting(next, stream, position);
    scandir scandir64 => |next, [a, b, c, d, ..]| {
        scan([AT_FDCWD as usize, a, b, c, d]).unwrap_or_else(|| next.get()(a, b, c, d, 0, 0))
    };
    scandirat scandirat64 => |next, [a, b, c, d, e, _]| {
        scan([a, b, c, d, e]).unwrap_or_else(|| next.get()(a, b, c, d, e, 0))
    };
    glob glob64 => |next, [a, b, c, d, ..]| expand(next, [a, b, c, d]);
    nftw nftw64 => |next, [a, b, c, d, ..]| walk(next, [a, b, c, d], true);
    ftw ftw64 => |next, [a, b, c, ..]| walk(next, [a, b, c, 0], false);
    fts_open fts64_open => |next, [paths, options, compare, ..]| {
        let all = (0..usize::MAX).map(|index| (paths as *const usize).add(index).read());
        let mut all = all.take_while(|&path| path != 0);
        let has_ours = all.any(|path| redirected(AT_FDCWD, path, Intent::Look).is_some());
        let words = [paths, options, compare, next.address() as usize, 0, 0];
        let ours = if has_ours { OPEN_TREES.call(words) } else { None };
        ours.unwrap_or_else(|| next.get()(paths, options, compare, 0, 0, 0))
    };
}
