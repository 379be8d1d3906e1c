//! Gives programs `AF_RDS` and `AF_SDP`.
//!
//! Each function here stands in front of the C library's function of the same name. It offers the
//! call to `libsoftverbs.so` only if that has marked the descriptor, and the library may decline.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, AtomicU8, Ordering};

use crate::next::{Function, next};
use crate::{bind, dlerror};

const AF_RDS: c_int = 21;
const AF_SDP: c_int = 27;
/// These two are as in the library's `sockets` module.
const DECLINED: usize = isize::MIN as usize;
const MAX_DESCRIPTORS: u32 = 1 << 20;
const RULES: &CStr = c"SOFTVERBS_SDP";

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn __chk_fail() -> !;
}

/// The library's bit for each descriptor, once it may have set any.
static MARKS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

#[inline(always)]
fn is_marked(descriptor: usize) -> bool {
    let (marks, descriptor) = (MARKS.load(Ordering::Acquire).cast::<AtomicU8>(), descriptor as u32);
    !marks.is_null()
        && descriptor < MAX_DESCRIPTORS
        // SAFETY: the library's array has a bit for each such number, and is never unloaded.
        && unsafe { &*marks.add(descriptor as usize / 8) }.load(Ordering::Acquire) >> (descriptor % 8) & 1 != 0
}

fn is_our_family(domain: usize) -> bool {
    matches!(domain as c_int, AF_RDS | AF_SDP)
}

/// Whether `--sdp` may move TCP sockets. The answer is kept, as servers overwrite their environment.
fn has_rules() -> bool {
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Ordering::Relaxed) == UNKNOWN {
        // SAFETY: the name is a C string, and so is the value if there is one.
        let is_set = unsafe { getenv(RULES.as_ptr()).as_ref().is_some_and(|&first| first != 0) };
        ANSWER.store(is_set.into(), Ordering::Relaxed);
    }
    ANSWER.load(Ordering::Relaxed) == 1
}

/// Under `--sdp` any `connect` needs the library, and must not wait for the dynamic loader's lock.
pub fn load_for_rules() {
    if has_rules() {
        // SAFETY: the key is a C string.
        unsafe { bind(&MARKS, c"socket_marks".as_ptr()) };
    }
}

/// The library's function for the call `name`.
///
/// # Safety
///
/// `name` must be a C string.
unsafe fn handler(slot: &AtomicPtr<c_void>, name: *const c_char) -> Function {
    let mut function = slot.load(Ordering::Acquire);
    // SAFETY: both keys are C strings, and the library has a `Function` for each of our names.
    unsafe {
        if function.is_null() {
            bind(&MARKS, c"socket_marks".as_ptr());
            function = bind(slot, name);
        }
        core::mem::transmute::<*mut c_void, Function>(function)
    }
}

/// Defines functions that the library is offered when a test of their first three arguments holds.
macro_rules! interpose {
    ($(|$arguments:pat_param| $test:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            static OURS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
            let (next, $arguments) = (next!($name), [a, b, c]);
            // SAFETY: the caller keeps the contract of the C library's function, as both of these do.
            unsafe {
                if $test {
                    let result = dlerror::preserved(|| handler(&OURS, next.name())(a, b, c, d, e, f));
                    if result != DECLINED {
                        return result;
                    }
                }
                next.get()(a, b, c, d, e, f)
            }
        }
    )*)*};
}

/// The one call with seven arguments.
#[unsafe(no_mangle)]
unsafe extern "C" fn __recvfrom_chk(
    fd: usize,
    buffer: usize,
    len: usize,
    room: usize,
    flags: usize,
    from: usize,
    from_len: usize,
) -> usize {
    if len > room {
        __chk_fail();
    }
    // SAFETY: the caller keeps the contract of `recvfrom`.
    unsafe { calls::recvfrom(fd, buffer, len, flags, from, from_len) }
}

// Apart, because the name `bind` is taken here.
mod calls {
    use super::{
        AtomicPtr, DECLINED, c_void, dlerror, handler, has_rules, is_marked, is_our_family, next,
        null_mut,
    };

    interpose! {
        |[domain, ..]| is_our_family(domain) => socket;
        |[fd, ..]| is_marked(fd) || has_rules() => connect listen;
        |[fd, ..]| is_marked(fd) =>
            bind accept accept4 shutdown getsockname getpeername getsockopt setsockopt
            write writev send sendto sendmsg sendmmsg sendfile sendfile64
            read readv recv recvfrom recvmsg recvmmsg __read_chk __recv_chk
            ioctl fcntl fcntl64 dup close fdopen;
        |[_, _, _]| has_rules() => epoll_ctl;
        |[old, new, _]| is_marked(old) || is_marked(new) => dup2 dup3;
        |[from, _, to]| is_marked(from) || is_marked(to) => splice;
        |[_, fd, _]| is_marked(fd) => posix_spawn_file_actions_adddup2;
    }
}
