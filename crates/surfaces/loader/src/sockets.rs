//! Gives programs `AF_RDS`, `AF_SDP` and RDMA netlink.
//!
//! Each function here stands in front of the C library's function of the same name. It offers the
//! call to `libsoftverbs.so` only if that has marked the descriptor, and the library may decline.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, AtomicU8, Ordering};

use crate::dlerror;
use crate::libc::{errno, getenv, set_errno, syscall};
use crate::library::bind;
use crate::next::{Function, Next, next};

const AF_INET: c_int = 2;
const AF_INET6: c_int = 10;
const AF_NETLINK: c_int = 16;
const NETLINK_RDMA: c_int = 20;
const AF_RDS: c_int = 21;
const AF_SDP: c_int = 27;
const SOCK_STREAM: c_int = 1;
const IPPROTO_TCP: c_int = 6;
const SOL_SOCKET: c_int = 1;
const SO_LINGER: c_int = 13;
const SO_ACCEPTCONN: c_int = 30;
const SO_PROTOCOL: c_int = 38;
const SO_DOMAIN: c_int = 39;
const EINVAL: c_int = 22;
const EOPNOTSUPP: c_int = 95;
/// How the peer's address begins if a descriptor is a shared SDP socket: `AF_UNIX` and an abstract
/// name.
const SHARED_NAME: [u8; 17] = *b"\x01\0\0softverbs/sdp/";
/// These two have the same values as in the library's `sockets::common`.
const DECLINED: usize = isize::MIN as usize;
const MAX_DESCRIPTORS: u32 = 1 << 20;
const RULES: &CStr = c"SOFTVERBS_SDP";

unsafe extern "C" {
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

/// Whether the program has had a socket of ours.
#[inline(always)]
fn has_marks() -> bool {
    !MARKS.load(Ordering::Acquire).is_null()
}

fn is_tcp([domain, kind, protocol]: [usize; 3]) -> bool {
    matches!(domain as c_int, AF_INET | AF_INET6)
        && kind as c_int & 0xf == SOCK_STREAM
        && matches!(protocol as c_int, 0 | IPPROTO_TCP)
}

/// Whether a Unix socket's value for the option differs from a TCP socket's.
fn tells_family(level: usize, name: usize) -> bool {
    level as c_int == SOL_SOCKET && matches!(name as c_int, SO_ACCEPTCONN | SO_PROTOCOL | SO_DOMAIN)
}

fn is_linger(level: usize, name: usize) -> bool {
    (level as c_int, name as c_int) == (SOL_SOCKET, SO_LINGER)
}

/// If `fd` is a shared SDP socket that came from another program, has the library adopt it. Returns
/// whether it was new to the library. The mark cannot tell, since it outlasts a close that we
/// missed.
fn recognise(fd: usize) -> bool {
    const GETPEERNAME: isize = if cfg!(target_arch = "x86_64") { 52 } else { 205 };
    static OURS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let (mut name, mut len) = ([0_u8; SHARED_NAME.len()], SHARED_NAME.len() as u32);
    // SAFETY: `name` has that length, and the key is a C string.
    unsafe {
        let saved = errno();
        syscall(GETPEERNAME, fd, &raw mut name, &raw mut len);
        let is_ours = name == SHARED_NAME
            && dlerror::preserved(|| handler(&OURS, c"recognise".as_ptr())(fd, 0, 0, 0, 0, 0)) == 0;
        set_errno(saved);
        is_ours
    }
}

fn is_our_family([domain, _, protocol]: [usize; 3]) -> bool {
    matches!(
        (domain as c_int, protocol as c_int),
        (AF_RDS | AF_SDP, _) | (AF_NETLINK, NETLINK_RDMA)
    )
}

/// Whether `--sdp` may move TCP sockets. The answer is kept, as servers overwrite their
/// environment.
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

/// Has the library open the device whose path it has just been asked about.
#[inline(never)]
pub fn open_served_device(flags: usize) -> usize {
    static OURS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: the key is a C string, and the function takes only the flags.
    dlerror::preserved(|| unsafe {
        handler(&OURS, c"open_served_device".as_ptr())(flags, 0, 0, 0, 0, 0)
    })
}

/// A transfer through `syscall` needs a descriptor that carries the data, as `fdopen` does.
#[inline(always)]
pub fn before_system_call(number: usize, fd: usize) {
    /// `read`, `write`, their vectors, `sendfile`, and the three forms each of sending and
    /// receiving.
    const TRANSFERS: [usize; 11] = if cfg!(target_arch = "x86_64") {
        [0, 1, 19, 20, 40, 44, 45, 46, 47, 299, 307]
    } else {
        [63, 64, 65, 66, 71, 206, 207, 211, 212, 243, 269]
    };
    static OURS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    if is_marked(fd) && TRANSFERS.contains(&number) {
        // SAFETY: the key is a C string, and the function looks only at the descriptor.
        dlerror::preserved(|| unsafe { handler(&OURS, c"fdopen".as_ptr())(fd, 0, 0, 0, 0, 0) });
    }
}

/// Defines functions that the library is offered when a test of their first three arguments holds.
/// With `after ERRNO`, a call that fails so is made again if its descriptor can be recognised.
macro_rules! interpose {
    ($(|$arguments:pat_param| $test:expr $(, after $refusal:expr)? => $($name:ident)*;)*) => {$(
        interpose!(@ $arguments, $test, 0 $(+ $refusal)?, $($name)*);
    )*};
    (@ $arguments:pat_param, $test:expr, $refusal:expr, $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            static OURS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
            let (next, $arguments) = (next!($name), [a, b, c]);
            // SAFETY: the caller keeps the contract of the C library's function, as both of these
            // do.
            unsafe {
                if $test {
                    let result = dlerror::preserved(|| handler(&OURS, next.name())(a, b, c, d, e, f));
                    if result != DECLINED {
                        return result;
                    }
                }
                let result = next.get()(a, b, c, d, e, f);
                if $refusal != 0 && is_refused_unrecognised(result, $refusal, a) {
                    return $name(a, b, c, d, e, f);
                }
                result
            }
        }
    )*};
}

fn is_refused_unrecognised(result: usize, refusal: c_int, fd: usize) -> bool {
    result as c_int == -1 && errno() == refusal && recognise(fd)
}

/// A function with any number of arguments, for which the library can only prepare.
#[repr(C)]
struct Variadic {
    /// It stays empty, so that each call is resolved.
    slot: AtomicPtr<c_void>,
    ours: AtomicPtr<c_void>,
    next: Next,
    test: fn(usize) -> bool,
}

/// Offers a call to the library, and returns the C library's function.
extern "C" fn prepare(call: &Variadic, _key: usize, first: usize) -> *mut c_void {
    if (call.test)(first) {
        // `errno` is kept because a format's `%m` prints it.
        // SAFETY: the library's function looks only at the first argument.
        dlerror::preserved(|| unsafe {
            let saved = errno();
            handler(&call.ours, call.next.name())(first, 0, 0, 0, 0, 0);
            set_errno(saved);
        });
    }
    call.next.address()
}

#[unsafe(naked)]
unsafe extern "C" fn dispatch_variadic() {
    dispatch!(prepare)
}

macro_rules! interpose_variadic {
    ($($test:expr => $($name:ident)*;)*) => {$($(
        const _: () = {
            static CALL: Variadic = Variadic {
                slot: AtomicPtr::new(null_mut()),
                ours: AtomicPtr::new(null_mut()),
                next: Next::new(concat!(stringify!($name), "\0")),
                test: $test,
            };

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                core::arch::naked_asm!(
                    #[cfg(target_arch = "x86_64")]
                    "lea r11, [rip + {call}]; jmp {dispatch}",
                    #[cfg(target_arch = "aarch64")]
                    "adr x9, {call}; b {dispatch}",
                    call = sym CALL,
                    dispatch = sym dispatch_variadic,
                )
            }
        };
    )*)*};
}

interpose_variadic! {
    is_marked => dprintf __dprintf_chk;
    |_| has_marks() => execl execle execlp;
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

// This is a module of its own because the name `bind` is taken here.
mod calls {
    use super::*;

    interpose! {
        |call| is_our_family(call) || (is_tcp(call) && has_rules()) => socket;
        |[fd, ..]| is_marked(fd) =>
            bind connect shutdown write writev send sendto sendfile sendfile64
            readv recv recvfrom recvmsg recvmmsg __recv_chk
            ioctl fcntl fcntl64 dup fdopen vdprintf __vdprintf_chk
            preadv2 pwritev2 preadv64v2 pwritev64v2;
        |[fd, ..]| (crate::paths::before_read(fd, None), is_marked(fd)).1 => read __read_chk;
        |[fd, ..]| recognise(fd) || is_marked(fd) => getsockname getpeername;
        |[fd, ..]| is_marked(fd), after EINVAL => listen accept accept4;
        |[fd, level, name]| (tells_family(level, name) && recognise(fd)) || is_marked(fd),
            after EOPNOTSUPP => getsockopt;
        |[fd, level, name]| (is_linger(level, name) && recognise(fd)) || is_marked(fd),
            after EOPNOTSUPP => setsockopt;
        |[_, _, _]| has_marks() =>
            sendmsg sendmmsg close dup2 dup3 close_range closefrom _exit _Exit quick_exit daemon
            execve execv execvp execvpe execveat fexecve posix_spawn posix_spawnp system popen
            poll __poll_chk ppoll __ppoll_chk select pselect epoll_wait epoll_pwait epoll_pwait2;
        |[_, _, fd]| has_rules() || is_marked(fd) => epoll_ctl;
        |[from, _, to]| is_marked(from) || is_marked(to) => splice;
        |[_, fd, _]| is_marked(fd) => posix_spawn_file_actions_adddup2;
    }
}
