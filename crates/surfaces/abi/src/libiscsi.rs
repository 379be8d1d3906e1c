//! Clearing the state that libiscsi 1.19 allocates for an iSER connection and expects to be zeros.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;

use softverbs_engine::explain::{self, Leniency};

use crate::export::keeping_errno;

/// What the loader asks for.
pub(crate) const CALLS: &[(&str, *const c_void)] = &[("clear_iser_state", clear_iser_state as _)];

/// The names of the releases that have the fault, upstream and in Debian.
const SONAMES: [&str; 3] = ["libiscsi.so.7", "libiscsi.so.8", "libiscsi.so.9"];
const ISER_TRANSPORT: c_int = 1;

/// How a `struct iscsi_context` begins in those releases.
#[repr(C)]
struct Context {
    driver: *const c_void,
    state: *mut u8,
    transport: c_int,
}

fn is_in_faulty_release(function: *const c_void) -> bool {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is only compared, and on success `info` has the name of a loaded object.
    unsafe {
        libc::dladdr(function, info.as_mut_ptr()) != 0 && {
            let path = CStr::from_ptr(info.assume_init().dli_fname).to_string_lossy();
            SONAMES.iter().any(|name| path.contains(name))
        }
    }
}

/// # Safety
///
/// `init`, libiscsi's `iscsi_init_transport`, must just have readied `context` for iSER.
unsafe extern "C" fn clear_iser_state(context: *const Context, init: *const c_void) {
    keeping_errno(|| {
        // The program has yet to open a device, which would do this.
        let devices = softverbs_engine::Config::from_env().map(|it| it.devices).unwrap_or_default();
        devices.iter().for_each(|device| explain::enable(&device.explain, device.strict));
        if !Leniency::LibiscsiMemory.is_granted_to_process() || !is_in_faulty_release(init) {
            return;
        }
        // SAFETY: in these releases the context begins so, and its state is a new block of `malloc`.
        let state = unsafe {
            let Context { state, transport: ISER_TRANSPORT, .. } = *context else { return };
            let Some(state) = std::ptr::NonNull::new(state) else { return };
            std::slice::from_raw_parts_mut(
                state.as_ptr(),
                libc::malloc_usable_size(state.as_ptr().cast()),
            )
        };
        if explain::is_explaining() && state.iter().any(|&byte| byte != 0) {
            Leniency::LibiscsiMemory.note();
        }
        state.fill(0);
    });
}
