//! The device list, and opening and closing devices.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use softverbs_engine::limits::MAX_DEVICES;
use softverbs_engine::{self as engine, Profile};
use softverbs_sys::*;

use super::context::{ContextHandle, ContextState, handle_of};
use super::convert::c_text;
use super::open_device::OpenPolicy;
use super::{cq, cq_ex, device_memory, domains, memory, post, qp, query, srq, window, xrc};
use crate::errno::{Errno, Result};
use crate::export::{guarded, or_minus_one, or_null, output};

/// A device in the list. It lasts as long as the process and stays valid across `fork`.
#[repr(C)]
struct ListedDevice {
    public: ibv_device,
    /// Providers look here for a pointer to their own tables, to tell whether a device is theirs.
    provider_area: [u8; 256],
}

/// The process's devices. A mistake in their configuration is printed once, since no errno could
/// describe it.
pub(crate) fn profiles() -> Result<Vec<Arc<Profile>>> {
    static TOLD: AtomicBool = AtomicBool::new(false);
    Ok(softverbs_engine::devices::profiles().inspect_err(|error| {
        if matches!(error, engine::Error::Config(_)) && !TOLD.swap(true, Relaxed) {
            softverbs_os::warn(format_args!("{error}"));
        }
    })?)
}

fn list_device(index: usize, device: &Profile) -> usize {
    let iwarp = device.settings().is_iwarp();
    let public = ibv_device {
        node_type: if iwarp { IBV_NODE_RNIC } else { IBV_NODE_CA },
        transport_type: if iwarp { IBV_TRANSPORT_IWARP } else { IBV_TRANSPORT_IB },
        name: c_text(device.name()),
        dev_name: c_text(&format!("uverbs{index}")),
        dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
        ibdev_path: c_text(&format!("/sys/class/infiniband/{}", device.name())),
        ..ibv_device::default()
    };
    Box::into_raw(Box::new(ListedDevice { public, provider_area: [0; _] })).expose_provenance()
}

/// In the order of [`profiles`].
fn listed() -> Result<impl ExactSizeIterator<Item = *mut ibv_device>> {
    static LISTED: OnceLock<Vec<usize>> = OnceLock::new();
    let devices = profiles()?;
    let addresses = LISTED.get_or_init(|| {
        devices.iter().enumerate().map(|(index, device)| list_device(index, device)).collect()
    });
    Ok(addresses.iter().map(|&address| std::ptr::with_exposed_provenance_mut(address)))
}

type List = [*mut ibv_device; MAX_DEVICES + 1];

pub(crate) unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: `count` is null or writable.
    let report = |devices| _ = unsafe { output(count, devices) };
    report(0);
    or_null(|| {
        let mut devices = listed()?;
        report(devices.len() as c_int);
        let list: List = std::array::from_fn(|_| devices.next().unwrap_or(null_mut()));
        Ok(Box::into_raw(Box::new(list)).cast())
    })
}

pub(crate) unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: `ibv_get_device_list` made it.
        drop(unsafe { Box::from_raw(list.cast::<List>()) });
    }
}

pub(crate) extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    or_null(|| {
        index_of(device)?;
        Ok(device.wrapping_byte_add(offset_of!(ibv_device, name)).cast())
    })
}

fn unlisted() -> Errno {
    Errno(libc::ENODEV).because("the device is not one of ibv_get_device_list")
}

fn index_of(device: *mut ibv_device) -> Result<usize> {
    listed()?.position(|listed| listed == device).ok_or_else(unlisted)
}

/// A forked child reads the configuration again, and may find fewer devices.
fn profile_of(device: *mut ibv_device) -> Result<Arc<Profile>> {
    profiles()?.get(index_of(device)?).cloned().ok_or_else(unlisted)
}

pub(crate) extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> be64 {
    guarded(|| Ok(profile_of(device)?.guid().to_be())).unwrap_or(0)
}

pub(crate) extern "C" fn ibv_get_device_index(device: *mut ibv_device) -> c_int {
    guarded(|| index_of(device)).map_or(-1, |index| index as c_int)
}

/// The header's inline functions treat an empty slot as unsupported.
fn function_tables(device: *mut ibv_device, async_fd: c_int) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(query::ibv_query_device),
        _compat_query_port: Some(query::ibv_query_port),
        poll_cq: Some(cq::poll_cq),
        req_notify_cq: Some(cq::req_notify_cq),
        post_srq_recv: Some(post::dispatch_srq_recv),
        post_send: Some(post::dispatch_send),
        post_recv: Some(post::dispatch_recv),
        alloc_mw: Some(window::alloc_mw),
        bind_mw: Some(window::bind_mw),
        dealloc_mw: Some(window::dealloc_mw),
        ..ibv_context_ops::default()
    };
    verbs_context {
        alloc_buf: Some(memory::ibv_alloc_buf),
        free_buf: Some(memory::ibv_free_buf),
        reg_mr_ex: Some(memory::ibv_reg_mr_ex),
        query_port: Some(query::query_port),
        query_device_ex: Some(query::query_device_ex),
        create_cq_ex: Some(cq_ex::create_cq_ex),
        modify_cq: Some(cq::modify_cq),
        create_qp_ex: Some(qp::create_qp_ex),
        open_qp: Some(qp::open_qp),
        create_srq_ex: Some(srq::create_srq_ex),
        get_srq_num: Some(srq::get_srq_num),
        open_xrcd: Some(xrc::open_xrcd),
        close_xrcd: Some(xrc::close_xrcd),
        advise_mr: Some(memory::advise_mr),
        alloc_null_mr: Some(memory::alloc_null_mr),
        alloc_dm: Some(device_memory::alloc_dm),
        free_dm: Some(device_memory::free_dm),
        reg_dm_mr: Some(device_memory::reg_dm_mr),
        alloc_parent_domain: Some(domains::alloc_parent_domain),
        alloc_td: Some(domains::alloc_td),
        dealloc_td: Some(domains::dealloc_td),
        query_rt_values: Some(cq_ex::query_rt_values),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops,
            // No command is ever written, but programs duplicate it and set its flags.
            cmd_fd: async_fd,
            async_fd,
            num_comp_vectors: cq::completion_vectors(),
            abi_compat: VERBS_ABI_IS_EXTENDED,
            ..ibv_context::default()
        },
        ..verbs_context::default()
    }
}

fn create_context(device: *mut ibv_device, policy: OpenPolicy) -> Result<*mut ibv_context> {
    let public = function_tables(device, policy.async_fd());
    let state = ContextState { profile: profile_of(device)?, table: Arc::default(), policy };
    let handle = ContextHandle::create(public, state);
    Ok(handle.wrapping_byte_add(offset_of!(verbs_context, context)).cast())
}

/// A context for librdmacm, which stays valid for ever but has its device open only while in use.
pub(crate) fn persistent_context(device: *mut ibv_device) -> Result<*mut ibv_context> {
    create_context(device, OpenPolicy::on_demand())
}

pub(crate) extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    or_null(|| create_context(device, OpenPolicy::always(&profile_of(device)?)?))
}

pub(crate) unsafe extern "C" fn ibv_close_device(pointer: *mut ibv_context) -> c_int {
    or_minus_one(|| {
        // SAFETY: the caller gives up the context and everything in it.
        unsafe {
            let handle = ContextHandle::get(handle_of(pointer)?)?;
            // A context of librdmacm's is not the program's to close, and other ids may be using
            // it.
            if !handle.policy.is_on_demand() {
                handle.table.release_all();
                ContextHandle::destroy(handle.public());
            }
        }
        Ok(())
    })
}
