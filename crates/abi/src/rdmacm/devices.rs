//! The one context and default PD of each device that all ids share. They last as long as the
//! process.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use softverbs_engine::Epoch;
use softverbs_sys::*;

use super::{created, lock};
use crate::export::{Errno, Result, or_null, quietly};

use crate::verbs::{
    ibv_alloc_pd, ibv_free_device_list, ibv_get_device_guid, ibv_get_device_list, ibv_open_device,
    keep_pd, keep_xrcd, open_xrcd,
};

#[derive(Clone, Copy)]
pub(super) struct Shared {
    guid: u64,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    /// Null until an id needs it.
    xrcd: *mut ibv_xrcd,
}

struct Table {
    epoch: Epoch,
    devices: Mutex<Vec<Shared>>,
}

/// A forked child gets a new table, because the old one's lock may be held for ever.
fn table() -> &'static Table {
    static TABLE: AtomicPtr<Table> = AtomicPtr::new(null_mut());
    loop {
        let current = TABLE.load(Ordering::Acquire);
        // SAFETY: a table that has been stored is never freed.
        if let Some(table) = unsafe { current.as_ref() }.filter(|table| !table.epoch.is_inherited())
        {
            return table;
        }
        let new =
            Box::into_raw(Box::new(Table { epoch: Epoch::current(), devices: Mutex::default() }));
        if TABLE.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: nobody else has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
    }
}

fn all() -> Result<Vec<Shared>> {
    let mut devices = lock(&table().devices);
    if devices.is_empty() {
        let mut count = 0;
        // SAFETY: the list holds `count` devices, which stay valid once they are open.
        unsafe {
            let list = created(ibv_get_device_list(&mut count))?;
            let open = |&device| {
                let context = created(ibv_open_device(device))?;
                let guid = u64::from_be(ibv_get_device_guid(device));
                Ok(Shared {
                    guid,
                    context,
                    pd: keep_pd(created(ibv_alloc_pd(context))?)?,
                    xrcd: null_mut(),
                })
            };
            let opened: Result<_> =
                std::slice::from_raw_parts(list, count as usize).iter().map(open).collect();
            ibv_free_device_list(list);
            *devices = opened?;
        }
    }
    Ok(devices.clone())
}

pub(super) fn with_guid(guid: u64) -> Result<Shared> {
    all()?
        .into_iter()
        .find(|device| device.guid == guid)
        .ok_or_else(|| Errno(libc::ENODEV).because("the id's device has gone"))
}

/// The XRC domain of ids on `context` that are given none.
pub(super) fn default_xrcd(context: *mut ibv_context) -> Result<*mut ibv_xrcd> {
    let mut devices = lock(&table().devices);
    let device = devices
        .iter_mut()
        .find(|device| device.context == context)
        .ok_or_else(|| Errno(libc::EINVAL).because("the id has no device yet"))?;
    if device.xrcd.is_null() {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: the table's contexts stay open.
        device.xrcd = unsafe { keep_xrcd(created(open_xrcd(context, &mut attr))?) }?;
    }
    Ok(device.xrcd)
}

pub(crate) unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: the C caller passes null or a place for the count. The list is one longer than the
    // devices, and so ends in null.
    or_null(|| unsafe {
        let report = |devices: usize| count.as_mut().map(|count| *count = devices as c_int);
        report(0);
        let devices = all()?;
        let list = created(libc::calloc(devices.len() + 1, size_of::<*mut ibv_context>()))?
            .cast::<*mut ibv_context>();
        devices.iter().enumerate().for_each(|(at, device)| list.add(at).write(device.context));
        report(devices.len());
        Ok(list)
    })
}

pub(crate) unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    quietly(|| {
        // SAFETY: the C caller passes what `rdma_get_devices` allocated.
        unsafe { libc::free(list.cast()) };
        Ok(())
    });
}
