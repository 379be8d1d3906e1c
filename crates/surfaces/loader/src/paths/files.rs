//! The calls that open a path, look at it or report one, and those that read a live file again.

use core::ffi::{c_char, c_int};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::redirect::{
    AT_FDCWD, Buffer, ask, bytes, forget_working_directory, intent_of_flags, redirected,
};
use super::terms::{Intent, ROOT, SERVED_DEVICE, after, contains, starts_with};
use crate::libc::{errno, set_errno};
use crate::next::{Next, next};

const O_NOFOLLOW: usize = if cfg!(target_arch = "x86_64") { 0o400000 } else { 0o100000 };
const SEEK_CUR: c_int = 1;
const FAILED: usize = usize::MAX;

unsafe extern "C" {
    fn fileno(stream: usize) -> c_int;
    safe fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    fn memmove(to: usize, from: *const u8, len: usize) -> usize;
}

/// By descriptor, whether it may stand for one of a port's files. Others are not kept current.
static MAY_BE_LIVE: [AtomicBool; 4096] = [const { AtomicBool::new(false) }; _];

fn live_flag(fd: usize) -> Option<&'static AtomicBool> {
    MAY_BE_LIVE.get(fd as u32 as usize)
}

/// # Safety
///
/// `real` must be a C string.
unsafe fn note_opened(fd: usize, real: usize) {
    // SAFETY: the caller's promise.
    let is_of_port = contains(unsafe { bytes(real as *const c_char) }, b"/ports/");
    live_flag(fd).inspect(|flag| flag.store(is_of_port, Relaxed));
}

/// sysfs makes a file's text anew for each read from its start, and so does the library. With no
/// `offset`, the read begins at the descriptor's position.
#[inline(always)]
pub fn before_read(fd: usize, offset: Option<usize>) {
    #[inline(never)]
    fn refresh(fd: c_int, offset: Option<usize>) -> Option<usize> {
        let (mut buffer, saved) = (Buffer::new(), errno());
        let offset = offset.unwrap_or_else(|| lseek(fd, 0, SEEK_CUR) as usize);
        set_errno(saved);
        if offset != 0 && offset != FAILED {
            return Some(0);
        }
        // SAFETY: the buffer holds a C string.
        unsafe { ask(buffer.path_of(fd, None)?, Intent::Reread) }
    }
    if let Some(flag) = live_flag(fd).filter(|flag| flag.load(Relaxed)) {
        // The number may have come to stand for another file.
        flag.store(refresh(fd as c_int, offset).is_some(), Relaxed);
    }
}

/// Takes our private folder off the front of a path that a call has returned.
///
/// # Safety
///
/// `path` must be null or a C string that may be written.
unsafe fn as_programs_see(path: usize) -> usize {
    // SAFETY: the caller's promise. The rest is moved with its null byte.
    unsafe {
        let text = (path != 0).then(|| bytes(path as *const c_char));
        if let Some(rest) = text.and_then(|it| after(it, ROOT)).filter(|it| starts_with(it, b"/")) {
            memmove(path, rest.as_ptr(), rest.len() + 1);
        }
    }
    path
}

/// Makes a call whose path is at `position`, and follows a descriptor if `is_at`.
///
/// # Safety
///
/// The arguments must suit the function, as for the other calls below.
#[inline(always)]
pub(super) unsafe fn look(
    next: &Next,
    mut words: [usize; 6],
    position: usize,
    is_at: bool,
) -> usize {
    let before = words.get(position.wrapping_sub(1)).filter(|_| is_at);
    let folder = before.map_or(AT_FDCWD, |&folder| folder as c_int);
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(path) = words.get_mut(position) {
            *path = redirected(folder, *path, Intent::Look).unwrap_or(*path);
        }
        let [a, b, c, d, e, f] = words;
        next.get()(a, b, c, d, e, f)
    }
}

/// `call` is given the path and the flags.
#[inline(always)]
unsafe fn open_with(
    [folder, path, flags]: [usize; 3],
    call: impl Fn(usize, usize) -> usize,
) -> usize {
    // SAFETY: the caller's promise, and the library returns a C string.
    unsafe {
        match redirected(folder as c_int, path, intent_of_flags(flags)) {
            None => call(path, flags),
            Some(0) => FAILED,
            Some(real) if starts_with(bytes(real as *const c_char), SERVED_DEVICE) => {
                crate::sockets::open_served_device(flags)
            }
            // The stand-in for a file that fails to be read may be a link.
            Some(real) if starts_with(bytes(real as *const c_char), b"/proc/") => {
                call(real, flags & !O_NOFOLLOW)
            }
            Some(real) => {
                let fd = call(real, flags);
                note_opened(fd, real);
                fd
            }
        }
    }
}

#[inline(always)]
unsafe fn open_stream(next: &Next, [path, mode, stream]: [usize; 3]) -> usize {
    // SAFETY: the caller's promise, and the library returns a C string.
    unsafe {
        let mode_text = if mode == 0 { &[] } else { bytes(mode as *const c_char) };
        let only_reads = starts_with(mode_text, b"r") && !contains(mode_text, b"+");
        match redirected(AT_FDCWD, path, if only_reads { Intent::Read } else { Intent::Write }) {
            None => next.get()(path, mode, stream, 0, 0, 0),
            Some(0) => 0,
            Some(real) => {
                let stream = next.get()(real, mode, stream, 0, 0, 0);
                if stream != 0 {
                    note_opened(fileno(stream) as usize, real);
                }
                stream
            }
        }
    }
}

/// glibc 2.28 lacks this function, and nothing can stand in for it. So the facade's build exports it in
/// a version that programs can be linked to, and that `dlsym` and weak symbols pass over.
#[unsafe(export_name = "softverbs_linked_posix_spawn_file_actions_addchdir_np")]
unsafe extern "C" fn add_chdir(actions: usize, path: usize) -> usize {
    let next = next!(posix_spawn_file_actions_addchdir_np);
    // SAFETY: the caller keeps the contract of the C library's function.
    unsafe { look(next, [actions, path, 0, 0, 0, 0], 1, false) }
}

/// Defines functions by what they do with their next definition and their arguments.
macro_rules! interpose {
    ($($($name:ident)* => |$next:ident, $arguments:pat_param| $body:expr;)*) => {$(
        interpose!(@ $next, $arguments, $body, $($name)*);
    )*};
    (@ $next:ident, $arguments:pat_param, $body:expr, $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            let ($next, $arguments) = (next!($name), [a, b, c, d, e, f]);
            // SAFETY: the caller keeps the contract of the C library's function.
            unsafe { $body }
        }
    )*};
}
pub(super) use interpose;

interpose! {
    stat stat64 lstat lstat64 statfs statfs64 statvfs statvfs64 pathconf access eaccess euidaccess
    readlink __readlink_chk getxattr lgetxattr listxattr llistxattr
        => |next, words| look(next, words, 0, false);
    __xstat __xstat64 __lxstat __lxstat64 inotify_add_watch
        => |next, words| look(next, words, 1, false);
    fstatat fstatat64 statx faccessat readlinkat __readlinkat_chk
        => |next, words| look(next, words, 1, true);
    __fxstatat __fxstatat64 => |next, words| look(next, words, 2, true);

    realpath __realpath_chk canonicalize_file_name
        => |next, words| as_programs_see(look(next, words, 0, false));
    getcwd __getcwd_chk get_current_dir_name
        => |next, [a, b, c, ..]| as_programs_see(next.get()(a, b, c, 0, 0, 0));
    chdir => |next, words| (look(next, words, 0, false), forget_working_directory()).0;
    fchdir => |next, [fd, ..]| (next.get()(fd, 0, 0, 0, 0, 0), forget_working_directory()).0;

    open open64 __open_2 __open64_2 => |next, [path, flags, mode, ..]| {
        open_with([AT_FDCWD as usize, path, flags], |path, flags| next.get()(path, flags, mode, 0, 0, 0))
    };
    openat openat64 __openat_2 __openat64_2 => |next, [folder, path, flags, mode, ..]| {
        open_with([folder, path, flags], |path, flags| next.get()(folder, path, flags, mode, 0, 0))
    };
    posix_spawn_file_actions_addopen => |next, [actions, fd, path, flags, mode, _]| {
        match redirected(AT_FDCWD, path, intent_of_flags(flags)) {
            Some(0) => errno() as usize,
            real => next.get()(actions, fd, real.unwrap_or(path), flags, mode, 0),
        }
    };
    fopen fopen64 freopen freopen64 => |next, [a, b, c, ..]| open_stream(next, [a, b, c]);

    pread pread64 __pread_chk __pread64_chk => |next, [fd, b, c, offset, e, _]| {
        before_read(fd, Some(offset));
        next.get()(fd, b, c, offset, e, 0)
    };
    // A stream reads from inside the C library, so its return to the start is what we can see.
    rewind => |next, [stream, ..]| {
        before_read(fileno(stream) as usize, Some(0));
        next.get()(stream, 0, 0, 0, 0, 0)
    };
    fseek fseeko fseeko64 => |next, [stream, offset, whence, ..]| {
        let saved = errno();
        let fd = fileno(stream);
        set_errno(saved);
        before_read(fd as usize, Some(offset | whence as u32 as usize));
        next.get()(stream, offset, whence, 0, 0, 0)
    };
}
