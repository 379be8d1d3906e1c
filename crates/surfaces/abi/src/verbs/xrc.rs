//! XRC domains.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use softverbs_engine::OpenMode;
use softverbs_sys::*;

use super::context::{Internal, context, destroy};
use super::objects::Xrcd;
use crate::errno::{Errno, Result, require};
use crate::export::{input, or_null};

pub(crate) unsafe extern "C" fn open_xrcd(
    pointer: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    or_null(|| {
        // SAFETY: the caller passes a context and attributes.
        let (context, attr) = unsafe { (context(pointer)?, input(attr)?) };
        require(
            attr.comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            "comp_mask must have IBV_XRCD_INIT_ATTR_FD and IBV_XRCD_INIT_ATTR_OFLAGS",
        )?;
        let mode = match (attr.oflags & libc::O_CREAT, attr.oflags & libc::O_EXCL) {
            (0, _) => OpenMode::Existing,
            (_, 0) => OpenMode::Create,
            _ => OpenMode::CreateNew,
        };
        let file = match attr.fd {
            -1 => None,
            // SAFETY: the caller keeps the descriptor open during the call.
            fd @ 0.. => Some((unsafe { BorrowedFd::borrow_raw(fd) }, mode)),
            _ => return Err(Errno(libc::EBADF).because("fd must be a descriptor or -1")),
        };
        context.create_object(&[], |uobj| {
            let engine = context.engine.open_xrcd(file)?;
            Ok(Xrcd::parts(ibv_xrcd { context: pointer }, engine, (), uobj))
        })
    })
}

pub(super) unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the caller gives up a domain.
    unsafe { destroy(xrcd.cast::<Xrcd>()) }
}

/// For an XRC domain that the library keeps for itself.
pub(crate) unsafe fn internal_xrcd(xrcd: *mut ibv_xrcd) -> Result<Internal<ibv_xrcd>> {
    // SAFETY: the caller passes an XRC domain.
    unsafe { Xrcd::get(xrcd) }.map(Internal::new)
}
