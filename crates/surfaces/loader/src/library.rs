//! Loading `libsoftverbs.so`, and finding its functions.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering};

use crate::libc::{
    _exit, DlInfo, RTLD_NOW, dladdr, dlerror, dlopen, dlsym, dprintf, errno, set_errno, snprintf,
    strrchr,
};
use crate::{dlerror, locked};

const LIBRARY: &CStr = c"libsoftverbs.so";
const PATH_MAX: usize = 4096;
const RTLD_NODELETE: c_int = 0x1000;

type Lookup = unsafe extern "C" fn(key: *const c_char) -> *mut c_void;

/// The library's `softverbs_lookup`, once it is loaded. Threads that race store the same value.
static LOOKUP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// Ends the process, as the dynamic loader does when lazy binding fails. A stub does not know how
/// its function reports errors.
fn fail(what: *const c_char) -> ! {
    // SAFETY: the format takes one string, and callers pass one.
    unsafe { dprintf(2, c"softverbs: cannot load %s\n".as_ptr(), what) };
    _exit(127)
}

/// Loads the library that lies beside this facade and returns its lookup function, or null.
///
/// `$ORIGIN` would not do: sanitizers wrap `dlopen`, which makes it their own folder.
fn load(on_failure: fn(*const c_char)) -> *mut c_void {
    let mut info = MaybeUninit::<DlInfo>::uninit();
    let mut path = MaybeUninit::<[c_char; PATH_MAX]>::uninit();
    let path = path.as_mut_ptr().cast::<c_char>();
    // SAFETY: `info` is read only once `dladdr` has filled it, `snprintf` stays inside `path` and
    // terminates it, and the other strings come from the C library.
    unsafe {
        if dladdr(LOOKUP.as_ptr().cast(), info.as_mut_ptr()) == 0 {
            on_failure(LIBRARY.as_ptr());
            return null_mut();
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
            on_failure(dlerror());
        }
        lookup
    }
}

/// Fills `slot` with the function called `key`, leaving `errno` and `dlerror`'s state as they were.
///
/// # Safety
///
/// `key` must be a C string.
pub unsafe extern "C" fn bind(slot: &AtomicPtr<c_void>, key: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    let function = unsafe { bind_or(slot, key, |what| fail(what)) };
    if function.is_null() { fail(key) } else { function }
}

/// Like [`bind`], for a call that can do without the library. It then returns null.
///
/// # Safety
///
/// `key` must be a C string.
#[cfg(feature = "interpose")]
pub unsafe fn bind_if_possible(slot: &AtomicPtr<c_void>, key: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { bind_or(slot, key, |_| ()) }
}

/// # Safety
///
/// `key` must be a C string.
unsafe fn bind_or(
    slot: &AtomicPtr<c_void>,
    key: *const c_char,
    on_failure: fn(*const c_char),
) -> *mut c_void {
    let saved = errno();
    let function = dlerror::preserved(|| {
        let mut lookup = LOOKUP.load(Ordering::Acquire);
        if lookup.is_null() {
            lookup = load(on_failure);
            LOOKUP.store(lookup, Ordering::Release);
        }
        // SAFETY: `softverbs_lookup` has this signature, and a stub's key is a C string.
        unsafe {
            let lookup = core::mem::transmute::<*mut c_void, Option<Lookup>>(lookup);
            lookup.map_or(null_mut(), |lookup| lookup(key))
        }
    });
    slot.store(function, Ordering::Release);
    set_errno(saved);
    function
}
