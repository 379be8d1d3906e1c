//! Device memory.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use softverbs_engine::DeviceMemory;
use softverbs_sys::*;

use super::context::{Object, UObject, context, destroy};
use super::memory::{Region, create_region, rights};
use super::objects::Pd;
use super::uobject::UObjectTable;
use crate::errno::{Errno, require};
use crate::export::{array, fast_errno, input, or_null};

type Dm = Object<ibv_dm, Arc<DeviceMemory>>;

pub(super) unsafe extern "C" fn alloc_dm(
    pointer: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    or_null(|| {
        // SAFETY: the caller passes a context and attributes.
        let (context, attr) = unsafe { (context(pointer), input(attr)?) };
        require(attr.comp_mask == 0, "comp_mask must be 0")?;
        let table = match context {
            Ok(context) => Arc::clone(&context.table),
            // The memory needs nothing of the device, so a forked child may have some too.
            Err(Errno(libc::EACCES)) => Arc::<UObjectTable>::default(),
            Err(errno) => return Err(errno),
        };
        table.create([], |id| {
            let public = ibv_dm {
                context: pointer,
                memcpy_to_dm: Some(copy_to),
                memcpy_from_dm: Some(copy_from),
                comp_mask: IBV_DM_MASK_HANDLE,
                handle: id,
            };
            let engine = DeviceMemory::new(attr.length, attr.log_align_req)?;
            let uobj = UObject { context: pointer, table: Arc::clone(&table), id, _device: None };
            Ok(Dm::parts(public, engine, (), uobj))
        })
    })
}

pub(super) unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: the caller gives up device memory.
    unsafe { destroy(dm.cast::<Dm>()) }
}

unsafe extern "C" fn copy_to(
    dm: *mut ibv_dm,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller passes device memory and that many bytes.
    fast_errno(|| unsafe { Ok(Dm::get(dm)?.engine.write(offset, array(from.cast(), len)?)?) })
}

unsafe extern "C" fn copy_from(
    into: *mut c_void,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
) -> c_int {
    // SAFETY: the caller passes device memory and room for that many bytes.
    fast_errno(|| unsafe {
        let into = match array(into.cast::<u8>(), len)? {
            [] => &mut [],
            _ => std::slice::from_raw_parts_mut(into.cast(), len),
        };
        Ok(Dm::get(dm)?.engine.read(offset, into)?)
    })
}

pub(super) unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    length: usize,
    flags: u32,
) -> *mut ibv_mr {
    or_null(|| {
        // SAFETY: the caller passes a PD and device memory.
        let (pd, dm) = unsafe { (Pd::get(pd)?, Dm::get(dm)?) };
        require(
            flags & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) == IBV_ACCESS_ZERO_BASED,
            "device memory needs IBV_ACCESS_ZERO_BASED, and cannot be paged on demand",
        )?;
        create_region(pd, Some(&dm.uobj), (null_mut(), length), || {
            let (range, access) = ((offset, length), rights(flags)?);
            Ok(Region::Device(pd.engine.register_device_memory(&dm.engine, range, access)?))
        })
    })
}
