//! `rdma_getaddrinfo`. Its results come from `malloc`, since programs replace and free parts.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use libc::{addrinfo, sockaddr, socklen_t};
use softverbs_sys::*;

use crate::errno::{Result, invalid, unsupported};
use crate::export::{created, guarded, keeping_errno, output};

/// Returns 0, an `EAI_` code from the resolver, or -1 with `errno` set.
pub(crate) unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    let has_name = !node.is_null() || !service.is_null();
    // SAFETY: the C caller passes null or valid pointers, and addresses of the stated lengths.
    let code = guarded(|| unsafe {
        if result.is_null() || !has_name && hints.is_null() {
            return Err(invalid(
                "a node, a service or hints are needed, and a place for the result",
            ));
        }
        let hints = hints.as_ref().copied().unwrap_or_default();
        if hints.ai_flags & RAI_SA != 0 || hints.ai_family == AF_IB {
            return Err(unsupported("the device has neither an SA nor AF_IB addresses"));
        }
        let mut found = null_mut();
        if has_name {
            let code = libc::getaddrinfo(node, service, &resolver_hints(&hints), &mut found);
            if code != 0 {
                return Ok(code);
            }
        }
        let copied = allocate(&describe(hints, found.as_ref()));
        if has_name {
            libc::freeaddrinfo(found);
        }
        output(result, copied?).map(|()| 0)
    });
    code.unwrap_or(-1)
}

fn resolver_hints(hints: &rdma_addrinfo) -> addrinfo {
    let flag = |ours, theirs| if hints.ai_flags & ours != 0 { theirs } else { 0 };
    let is_datagram = match (hints.ai_qp_type.cast_unsigned(), hints.ai_port_space.cast_unsigned())
    {
        (0, space) => matches!(space, RDMA_PS_UDP | RDMA_PS_IPOIB),
        (qp_type, _) => qp_type == IBV_QPT_UD,
    };
    addrinfo {
        ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: hints.ai_family,
        ai_socktype: if is_datagram { libc::SOCK_DGRAM } else { libc::SOCK_STREAM },
        // SAFETY: all zeros is a valid `addrinfo`.
        ..unsafe { std::mem::zeroed() }
    }
}

/// The result, with its addresses still borrowed from the hints and from what was found.
fn describe(hints: rdma_addrinfo, found: Option<&addrinfo>) -> rdma_addrinfo {
    let rdma_addrinfo { ai_flags, ai_qp_type, ai_port_space, .. } = hints;
    let mut info = rdma_addrinfo { ai_flags, ai_qp_type, ai_port_space, ..Default::default() };
    (info.ai_src_addr, info.ai_src_len) = (hints.ai_src_addr, hints.ai_src_len);
    let Some(found) = found else {
        (info.ai_dst_addr, info.ai_dst_len) = (hints.ai_dst_addr, hints.ai_dst_len);
        return rdma_addrinfo { ai_family: hints.ai_family, ..info };
    };
    let (qp_type, space) = match found.ai_socktype {
        libc::SOCK_DGRAM => (IBV_QPT_UD, RDMA_PS_UDP),
        _ => (IBV_QPT_RC, RDMA_PS_TCP),
    };
    let or = |hint: c_int, default: u32| if hint != 0 { hint } else { default.cast_signed() };
    (info.ai_qp_type, info.ai_port_space) = (or(ai_qp_type, qp_type), or(ai_port_space, space));
    (info.ai_family, info.ai_flags) = (found.ai_family, ai_flags & RAI_PASSIVE);
    if info.ai_flags == RAI_PASSIVE {
        (info.ai_src_addr, info.ai_src_len) = (found.ai_addr, found.ai_addrlen);
    } else {
        (info.ai_dst_addr, info.ai_dst_len) = (found.ai_addr, found.ai_addrlen);
    }
    info
}

/// # Safety
///
/// The addresses must have their stated lengths.
unsafe fn allocate(info: &rdma_addrinfo) -> Result<*mut rdma_addrinfo> {
    // SAFETY: the caller's promise. `copy` is freed whole if one of its parts cannot be had.
    unsafe {
        let copy = created(libc::malloc(size_of::<rdma_addrinfo>()))?.cast::<rdma_addrinfo>();
        copy.write(rdma_addrinfo { ai_src_addr: null_mut(), ai_dst_addr: null_mut(), ..*info });
        let parts = duplicate(info.ai_src_addr, info.ai_src_len, &mut (*copy).ai_src_addr)
            .and_then(|()| duplicate(info.ai_dst_addr, info.ai_dst_len, &mut (*copy).ai_dst_addr));
        parts.map(|()| copy).inspect_err(|_| rdma_freeaddrinfo(copy))
    }
}

/// # Safety
///
/// `address` must be null or `len` bytes long.
unsafe fn duplicate(
    address: *const sockaddr,
    len: socklen_t,
    copy: &mut *mut sockaddr,
) -> Result<()> {
    if len > 0 && !address.is_null() {
        // SAFETY: the caller's promise, and the new block is as long.
        unsafe {
            *copy = created(libc::malloc(len as usize))?.cast();
            copy.cast::<u8>().copy_from_nonoverlapping(address.cast(), len as usize);
        }
    }
    Ok(())
}

pub(crate) unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: the C caller passes a list whose entries and parts came from `malloc`.
    keeping_errno(|| unsafe {
        while let Some(&info) = list.as_ref() {
            libc::free(info.ai_src_canonname.cast());
            libc::free(info.ai_dst_canonname.cast());
            libc::free(info.ai_src_addr.cast());
            libc::free(info.ai_dst_addr.cast());
            libc::free(info.ai_route);
            libc::free(info.ai_connect);
            libc::free(list.cast());
            list = info.ai_next;
        }
    });
}
