//! The conventions between this library and the loader, which interposes the C library's calls.

use std::ffi::c_int;

use softverbs_sdp::HeldSignals;

use crate::errno::{Errno, Result};
use crate::export::guarded;

pub(crate) const AF_SDP: c_int = 27;
/// A type of socket that does not exist.
pub(crate) const NO_TYPE: c_int = 0xf;
/// The result that tells the loader to call the C library instead.
pub(crate) const DECLINED: isize = isize::MIN;
/// This is no failure, and becomes [`DECLINED`]: the call is to be made on the real descriptor.
pub(crate) const NATIVE: Errno = Errno(-1);

/// The panic barrier of an interposed call that does not wait.
pub(crate) fn offered(body: impl FnOnce() -> Result<isize>) -> isize {
    guarded(|| body().or_else(|errno| if errno == NATIVE { Ok(DECLINED) } else { Err(errno) }))
        .unwrap_or(-1)
}

/// Like [`offered`], for a call that takes a socket's locks or the device's. No signal handler runs
/// meanwhile, since one that exits or jumps away would leave them held.
pub(crate) fn uninterrupted(body: impl FnOnce() -> Result<isize>) -> isize {
    offered(|| {
        let _held = HeldSignals::new();
        body()
    })
}

/// Has the loader offer us `exec`, `_exit` and the like from now on, as it does after any `socket`
/// call for one of our families.
pub(crate) fn interpose_exec_and_exit() {
    // SAFETY: the call has no precondition, and fails.
    unsafe { libc::socket(AF_SDP, NO_TYPE, 0) };
}
