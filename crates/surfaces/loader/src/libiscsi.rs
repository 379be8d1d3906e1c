//! Keeps libiscsi 1.19 from crashing on its own uninitialised memory.
//!
//! It takes the state of an iSER connection from `malloc` and expects zeros, so whether it works
//! depends on what the program and its RDMA libraries have freed before. This stands in front of
//! the one function that allocates the state, and has the library clear it afterwards.

use core::ffi::{c_char, c_int, c_void};
use core::mem::MaybeUninit;

use crate::dlerror;
use crate::libc::{RTLD_NOW, dlopen, dlsym, snprintf};
use crate::next::RTLD_NEXT;
use crate::paths::LibraryFunction;

const RTLD_NOLOAD: c_int = 4;
const ISER_TRANSPORT: c_int = 1;
const LAST_SONAME: c_int = 32;

type Init = unsafe extern "C" fn(context: *mut c_void, transport: c_int) -> c_int;

unsafe extern "C" {
    fn dlclose(handle: *mut c_void) -> c_int;
}

/// libiscsi's own function. QEMU loads the library where `RTLD_NEXT` does not look.
fn hidden() -> Option<Init> {
    let symbol = c"iscsi_init_transport".as_ptr();
    let mut name = MaybeUninit::<[c_char; 32]>::uninit();
    let name = name.as_mut_ptr().cast::<c_char>();
    // SAFETY: `snprintf` stays inside `name` and terminates it. Our caller keeps the library
    // loaded, and the function has had this type in every release.
    unsafe {
        let (mut found, mut number) = (dlsym(RTLD_NEXT, symbol), 0);
        while found.is_null() && number <= LAST_SONAME {
            snprintf(name, 32, c"libiscsi.so.%d".as_ptr(), number);
            let library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
            if !library.is_null() {
                found = dlsym(library, symbol);
                dlclose(library);
            }
            number += 1;
        }
        core::mem::transmute::<*mut c_void, Option<Init>>(found)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iscsi_init_transport(context: *mut c_void, transport: c_int) -> c_int {
    let Some(init) = dlerror::preserved(hidden) else { return -1 };
    static CLEAR: LibraryFunction = LibraryFunction::new(c"clear_iser_state");
    // SAFETY: the caller keeps the contract of libiscsi's function, and ours takes these two.
    unsafe {
        let status = init(context, transport);
        if status == 0 && transport == ISER_TRANSPORT {
            CLEAR.call([context as usize, init as usize, 0, 0, 0, 0]);
        }
        status
    }
}
