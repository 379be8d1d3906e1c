//! The one context and default PD of each device that all ids share.
//!
//! librdmacm promises that its contexts stay valid. Ours do too, but they keep their devices open
//! only while the program has a channel, a list of them, or an object that was made from one.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Mutex;

use softverbs_os::{Epoch, PerProcess, lock};
use softverbs_sys::*;

use crate::errno::{Errno, Result};
use crate::export::{created, keeping_errno, or_null};
use crate::verbs::{
    Internal, ibv_alloc_pd, ibv_free_device_list, ibv_get_device_guid, ibv_get_device_list,
    internal_pd, internal_xrcd, open_xrcd, persistent_context,
};

#[derive(Clone, Copy)]
pub(super) struct DeviceHandles {
    guid: u64,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
}

struct CmDevice {
    guid: u64,
    context: *mut ibv_context,
    pd: Option<Internal<ibv_pd>>,
    xrcd: Option<Internal<ibv_xrcd>>,
}

// SAFETY: the objects of libibverbs may be used from any thread.
unsafe impl Send for CmDevice {}

impl CmDevice {
    fn open(&mut self) -> Result<DeviceHandles> {
        let Self { guid, context, ref mut pd, .. } = *self;
        // SAFETY: the table's contexts stay valid.
        let pd = retain_or_make(pd, || unsafe { internal_pd(created(ibv_alloc_pd(context))?) })?;
        Ok(DeviceHandles { guid, context, pd })
    }
}

#[derive(Default)]
struct Devices {
    all: Vec<CmDevice>,
    holds: usize,
}

static DEVICES: PerProcess<Mutex<Devices>> = PerProcess::new();
/// The results of `rdma_get_devices` that have not been freed, by address.
static LISTS: PerProcess<Mutex<HashMap<usize, DeviceGuard>>> = PerProcess::new();

/// While any exists, the default PDs are not destroyed, and so their devices stay open.
pub(super) struct DeviceGuard(Epoch);

impl DeviceGuard {
    pub fn new() -> Self {
        let mut devices = lock(DEVICES.get());
        devices.holds += 1;
        // The program may have kept the contexts and be about to read their `async_fd`. A device
        // that fails to open is reported by the call that needs it.
        devices.all.iter_mut().for_each(|device| _ = device.open());
        Self(Epoch::current())
    }
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            return;
        }
        let mut devices = lock(DEVICES.get());
        devices.holds -= 1;
        if devices.holds == 0 {
            for device in &devices.all {
                device.xrcd.iter().for_each(Internal::release);
                device.pd.iter().for_each(Internal::release);
            }
        }
    }
}

/// The object in `place`, which is made anew if it has been destroyed.
fn retain_or_make<C>(
    place: &mut Option<Internal<C>>,
    make: impl Fn() -> Result<Internal<C>>,
) -> Result<*mut C> {
    loop {
        if let Some(object) = place.as_ref().and_then(Internal::retain) {
            return Ok(object);
        }
        *place = Some(make()?);
    }
}

fn list_devices() -> Result<Vec<CmDevice>> {
    let describe = |&device| {
        let guid = u64::from_be(ibv_get_device_guid(device));
        Ok(CmDevice { guid, context: persistent_context(device)?, pd: None, xrcd: None })
    };
    let mut count = 0;
    // SAFETY: the list holds `count` devices, which stay valid after it is freed.
    unsafe {
        let list = created(ibv_get_device_list(&mut count))?;
        let all = std::slice::from_raw_parts(list, count as usize).iter().map(describe).collect();
        ibv_free_device_list(list);
        all
    }
}

/// The caller must have a [`DeviceGuard`].
fn all() -> Result<Vec<DeviceHandles>> {
    let all = &mut lock(DEVICES.get()).all;
    if all.is_empty() {
        *all = list_devices()?;
    }
    all.iter_mut().map(CmDevice::open).collect()
}

pub(super) fn with_guid(guid: u64) -> Result<DeviceHandles> {
    all()?
        .into_iter()
        .find(|device| device.guid == guid)
        .ok_or_else(|| Errno(libc::ENODEV).because("the id's device has gone"))
}

/// The XRC domain of ids on `context` that are given none.
pub(super) fn default_xrcd(context: *mut ibv_context) -> Result<*mut ibv_xrcd> {
    let mut devices = lock(DEVICES.get());
    let device = devices
        .all
        .iter_mut()
        .find(|device| device.context == context)
        .ok_or_else(|| Errno(libc::EINVAL).because("the id has no device yet"))?;
    retain_or_make(&mut device.xrcd, || {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
        // SAFETY: the table's contexts stay valid.
        unsafe { internal_xrcd(created(open_xrcd(context, &mut attr))?) }
    })
}

pub(crate) unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: the C caller passes null or a place for the count. The list is one longer than the
    // devices, and so ends in null.
    or_null(|| unsafe {
        let report = |devices: usize| count.as_mut().map(|count| *count = devices as c_int);
        report(0);
        let hold = DeviceGuard::new();
        let devices = all()?;
        let list = created(libc::calloc(devices.len() + 1, size_of::<*mut ibv_context>()))?
            .cast::<*mut ibv_context>();
        devices.iter().enumerate().for_each(|(at, device)| list.add(at).write(device.context));
        report(devices.len());
        lock(LISTS.get()).insert(list.addr(), hold);
        Ok(list)
    })
}

pub(crate) unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    keeping_errno(|| {
        lock(LISTS.get()).remove(&list.addr());
        // SAFETY: the C caller passes what `rdma_get_devices` allocated.
        unsafe { libc::free(list.cast()) };
    });
}
