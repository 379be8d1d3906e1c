//! Name lookups that end in an event, and events of the program's own.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use softverbs_os::lock;
use softverbs_sys::*;

use super::addrinfo::rdma_getaddrinfo;
use super::event::then_complete;
use super::state::{CmId, LookupResult};
use crate::errno::{Errno, null, require};
use crate::export::or_minus_one;

/// As in librdmacm, the resolver runs during the call, and only the report is an event.
pub(crate) unsafe extern "C-unwind" fn rdma_resolve_addrinfo(
    id: *mut rdma_cm_id,
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> c_int {
    // SAFETY: the C caller passes a live id, and what `rdma_getaddrinfo` takes.
    unsafe {
        then_complete(id, |id| {
            let (mut found, mut list) = (lock(&id.found), null_mut());
            if found.is_some() {
                return Err(Errno(libc::EBUSY)
                    .because("the result of the last lookup has not been fetched"));
            }
            let (event, status) = match rdma_getaddrinfo(node, service, hints, &mut list) {
                0 => (RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0),
                -1 => return Err(Errno::last()),
                libc::EAI_AGAIN => (RDMA_CM_EVENT_ADDRINFO_ERROR, -libc::ETIMEDOUT),
                _ => (RDMA_CM_EVENT_ADDRINFO_ERROR, -libc::ENOENT),
            };
            *found = (status == 0).then(|| LookupResult(list));
            Ok(id.engine.post(event, status, 0)?)
        })
    }
}

pub(crate) unsafe extern "C" fn rdma_query_addrinfo(
    id: *mut rdma_cm_id,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C caller passes a live id, and null or a place for the result.
        let (id, result) = unsafe { (CmId::get(id)?, result.as_mut().ok_or_else(null)?) };
        let mut found = lock(&id.found)
            .take()
            .ok_or_else(|| Errno(libc::ENOENT).because("no lookup has ended on the id"))?;
        *result = std::mem::take(&mut found.0);
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rdma_write_cm_event(
    id: *mut rdma_cm_id,
    event: u32,
    status: c_int,
    value: u64,
) -> c_int {
    or_minus_one(|| {
        require(event == RDMA_CM_EVENT_USER, "only RDMA_CM_EVENT_USER can be written")?;
        // SAFETY: the C caller passes a live id.
        Ok(unsafe { CmId::get(id) }?.engine.post(event, status, value)?)
    })
}
