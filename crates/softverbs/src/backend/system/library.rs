//! The system's libraries, loaded on first use and never unloaded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use libc::sockaddr;
use softverbs_os::Epoch;
use softverbs_sys::*;

use crate::{Error, Result};

fn unavailable(what: &CStr) -> Error {
    // SAFETY: a message from `dlerror` is a C string that lasts until this thread's next call.
    let reason = unsafe { NonNull::new(libc::dlerror()).map(|it| CStr::from_ptr(it.as_ptr())) };
    let (what, reason) = (what.to_string_lossy(), reason.unwrap_or_default().to_string_lossy());
    Error::unsupported(format!("cannot load {what}; install rdma-core: {reason}"))
}

/// Declares a library's functions, and `$get`, which loads them.
macro_rules! library {
    ($name:ident, $get:ident, $file:literal; $(fn $call:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct $name {
            $(pub $call: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        pub fn $get() -> Result<&'static $name> {
            // SAFETY: the library is the one whose functions are declared here, and stays loaded.
            static LOADED: LazyLock<Result<$name>> = LazyLock::new(|| unsafe {
                let library = libc::dlopen($file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
                NonNull::new(library).ok_or_else(|| unavailable($file))?;
                Ok($name {$($call: {
                    let name = concat!(stringify!($call), "\0").as_ptr().cast();
                    let symbol = NonNull::new(libc::dlsym(library, name));
                    std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                        symbol.ok_or_else(|| unavailable($file))?,
                    )
                },)*})
            });
            LOADED.as_ref().map_err(Clone::clone)
        }
    };
}

library! {
    Verbs, verbs, c"libibverbs.so.1";
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, u32);
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    fn ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
}

library! {
    Manager, manager, c"librdmacm.so.1";
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_establish(*mut rdma_cm_id) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    fn rdma_notify(*mut rdma_cm_id, u32) -> c_int;
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
}

/// For a call that returns an errno, or -1 with one in `errno`.
#[inline]
pub fn check(result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(Error::os(io::Error::last_os_error())),
        errno => Err(Error::os(io::Error::from_raw_os_error(errno.saturating_abs()))),
    }
}

/// A C object that any thread may use, as all those of both libraries are.
pub struct Handle<T>(NonNull<T>);

// SAFETY: the libraries lock what needs it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// For a call that returns null with an errno.
    pub fn new(made: *mut T) -> Result<Self> {
        NonNull::new(made).map(Self).ok_or_else(|| Error::os(io::Error::last_os_error()))
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// A C object that is destroyed when this is dropped, except in a forked child.
pub struct Owned<T, R = c_int> {
    raw: Handle<T>,
    destroy: unsafe extern "C" fn(*mut T) -> R,
    epoch: Epoch,
}

impl<T, R> Owned<T, R> {
    /// # Safety
    ///
    /// `made` must be a new object for `destroy`, or null with an errno. The result must be dropped
    /// after all that uses it and before what it was made from, so it goes first in a struct.
    pub unsafe fn new(made: *mut T, destroy: unsafe extern "C" fn(*mut T) -> R) -> Result<Self> {
        Ok(Self { raw: Handle::new(made)?, destroy, epoch: Epoch::current() })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.raw.get()
    }
}

impl<T, R> Drop for Owned<T, R> {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            // SAFETY: the promise made to `new`.
            unsafe { (self.destroy)(self.get()) };
        }
    }
}

/// # Safety
///
/// `fd` must be open.
pub unsafe fn make_nonblocking(fd: c_int) -> Result<()> {
    // SAFETY: the caller's promise.
    check(unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
    })
}
