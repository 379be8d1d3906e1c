//! The code that is preloaded into every process under `softverbs run`.
//!
//! Most of those processes never touch RDMA, so this allocates nothing and
//! loads `libsoftverbs.so` only when a function is first called. The program's build compiles
//! this crate alone to an object and links it into each facade (`libibverbs.so.1` and the rest).
//! It must therefore need nothing from `core` at run time, which rules out panics.
//!
//! Each function of a facade is a stub that puts the addresses of its slot and of its key in two
//! scratch registers and jumps to [`softverbs_dispatch`]. Only jumps lie between the caller and
//! the real function, so thread cancellation and debuggers meet no frame of ours.

#![no_std]

#[macro_use]
mod dispatch;
mod dlerror;
#[cfg_attr(not(feature = "interpose"), expect(dead_code))]
mod elf;
#[cfg(feature = "interpose")]
#[expect(dead_code, reason = "the library uses the rest")]
mod hooks;
#[cfg(feature = "interpose")]
mod libiscsi;
mod locked;
#[cfg(feature = "interpose")]
mod memory;
#[cfg(feature = "interpose")]
mod next;
#[cfg(feature = "interpose")]
mod paths;
#[cfg(feature = "interpose")]
mod signals;
#[cfg(feature = "interpose")]
mod sockets;
#[cfg(feature = "interpose")]
mod start;

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering};

const LIBRARY: &CStr = c"libsoftverbs.so";
const PATH_MAX: usize = 4096;
const RTLD_NOW: c_int = 2;
const RTLD_NODELETE: c_int = 0x1000;

type Lookup = unsafe extern "C" fn(key: *const c_char) -> *mut c_void;

#[repr(C)]
struct DlInfo {
    file_name: *const c_char,
    rest: [*const c_void; 3],
}

unsafe extern "C" {
    fn dladdr(address: *const c_void, info: *mut DlInfo) -> c_int;
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn strrchr(text: *const c_char, byte: c_int) -> *const c_char;
    fn snprintf(buffer: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
    fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
    safe fn dlerror() -> *const c_char;
    safe fn __errno_location() -> *mut c_int;
    safe fn _exit(status: c_int) -> !;
}

/// The library's `softverbs_lookup`, once it is loaded. Threads that race store the same value.
static LOOKUP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// Ends the process as the dynamic loader does when lazy binding fails: there is no caller's
/// convention by which to report it.
fn fail(what: *const c_char) -> ! {
    // SAFETY: the format takes one string, and callers pass one.
    unsafe { dprintf(2, c"softverbs: cannot load %s\n".as_ptr(), what) };
    _exit(127)
}

/// Loads the library that lies beside this facade and returns its lookup function.
///
/// `$ORIGIN` would not do: sanitizers wrap `dlopen`, which makes it their own folder.
fn load() -> *mut c_void {
    let mut info = MaybeUninit::<DlInfo>::uninit();
    let mut path = MaybeUninit::<[c_char; PATH_MAX]>::uninit();
    let path = path.as_mut_ptr().cast::<c_char>();
    // SAFETY: `info` is read only once `dladdr` has filled it, `snprintf` stays inside `path` and
    // terminates it, and the other strings come from the C library.
    unsafe {
        if dladdr(LOOKUP.as_ptr().cast(), info.as_mut_ptr()) == 0 {
            fail(LIBRARY.as_ptr());
        }
        let facade = info.assume_init().file_name;
        let slash = strrchr(facade, c_int::from(b'/'));
        let folder = if slash.is_null() { 0 } else { slash.offset_from(facade) as c_int + 1 };
        snprintf(path, PATH_MAX, c"%.*s%s".as_ptr(), folder, facade, LIBRARY.as_ptr());

        let open = || dlopen(path, RTLD_NOW | RTLD_NODELETE);
        let handle =
            Some(open()).filter(|it| !it.is_null()).unwrap_or_else(|| locked::retry_unlocked(open));
        let lookup =
            if handle.is_null() { handle } else { dlsym(handle, c"softverbs_lookup".as_ptr()) };
        if lookup.is_null() {
            fail(dlerror());
        }
        lookup
    }
}

/// Fills `slot` with the function called `key`, leaving `errno` and `dlerror`'s state as they were.
///
/// # Safety
///
/// `key` must be a C string.
unsafe extern "C" fn bind(slot: &AtomicPtr<c_void>, key: *const c_char) -> *mut c_void {
    // SAFETY: the C library gives each thread an `errno` that lives as long as the thread.
    let errno = unsafe { __errno_location().read() };
    let function = dlerror::preserved(|| {
        let mut lookup = LOOKUP.load(Ordering::Acquire);
        if lookup.is_null() {
            lookup = load();
            LOOKUP.store(lookup, Ordering::Release);
        }
        // SAFETY: `softverbs_lookup` has this signature, and a stub's key is a C string.
        unsafe { core::mem::transmute::<*mut c_void, Lookup>(lookup)(key) }
    });
    if function.is_null() {
        fail(key);
    }
    slot.store(function, Ordering::Release);
    // SAFETY: as above.
    unsafe { __errno_location().write(errno) };
    function
}

/// Jumps to the function in a slot, first binding it by its key if it is empty.
///
/// # Safety
///
/// Only a facade's stubs may jump here, with the registers that `dispatch!` names.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn softverbs_dispatch() {
    dispatch!(bind)
}
