//! How a context keeps its device open: throughout its life, or for librdmacm only while in use.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use softverbs_engine::{self as engine, Profile};
use softverbs_os::lock;
use softverbs_sys::ibv_context;

use crate::errno::Result;

/// A context's device, from one opening until it is closed again.
pub(super) struct OpenDevice {
    pub engine: Arc<engine::Context>,
    /// If the context outlives this, its `cmd_fd` and `async_fd` fields.
    fd_fields: Option<[&'static AtomicI32; 2]>,
    /// The status flags of `async_fd`, such as `O_NONBLOCK`, which pass on to the next opening.
    flags: Arc<AtomicI32>,
}

impl OpenDevice {
    pub fn async_fd(&self) -> c_int {
        self.engine.events().as_fd().as_raw_fd()
    }

    pub fn is_on_demand(&self) -> bool {
        self.fd_fields.is_some()
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        // SAFETY: the call only reads the flags.
        self.flags.store(unsafe { libc::fcntl(self.async_fd(), libc::F_GETFL) }.max(0), Relaxed);
        // The number is about to be free for the program's own files. The next opening may have
        // begun already.
        for field in self.fd_fields.iter().flatten() {
            let _ = field.compare_exchange(self.async_fd(), -1, Relaxed, Relaxed);
        }
    }
}

pub(super) enum OpenPolicy {
    /// From `ibv_open_device` to `ibv_close_device`.
    Always(Arc<OpenDevice>),
    /// Whenever an object or a call needs the device.
    OnDemand { current: Mutex<Weak<OpenDevice>>, flags: Arc<AtomicI32> },
}

impl OpenPolicy {
    pub fn always(profile: &Arc<Profile>) -> Result<Self> {
        let engine = profile.device()?.open()?;
        Ok(Self::Always(Arc::new(OpenDevice { engine, fd_fields: None, flags: Arc::default() })))
    }

    pub fn on_demand() -> Self {
        Self::OnDemand { current: Mutex::default(), flags: Arc::default() }
    }

    pub fn is_on_demand(&self) -> bool {
        matches!(self, Self::OnDemand { .. })
    }

    /// The `async_fd` of a new context.
    pub fn async_fd(&self) -> c_int {
        if let Self::Always(device) = self { device.async_fd() } else { -1 }
    }

    /// # Safety
    ///
    /// `public` must be the context that owns this. If that opens on demand, it must never be
    /// freed.
    pub unsafe fn get_or_open(
        &self,
        profile: &Arc<Profile>,
        public: *mut ibv_context,
    ) -> Result<Arc<OpenDevice>> {
        let (mut current, flags) = match self {
            Self::Always(device) => return Ok(Arc::clone(device)),
            Self::OnDemand { current, flags } => (lock(current), Arc::clone(flags)),
        };
        if let Some(device) = current.upgrade() {
            return Ok(device);
        }
        // SAFETY: the caller's promise. The fields are aligned, and the program only reads them.
        let fields = unsafe {
            [&raw mut (*public).cmd_fd, &raw mut (*public).async_fd]
                .map(|it| AtomicI32::from_ptr(it))
        };
        let device = Arc::new(OpenDevice {
            engine: profile.device()?.open()?,
            fd_fields: Some(fields),
            flags,
        });
        // SAFETY: the call only sets the flags, of a descriptor that nobody has seen yet.
        unsafe { libc::fcntl(device.async_fd(), libc::F_SETFL, device.flags.load(Relaxed)) };
        fields.iter().for_each(|field| field.store(device.async_fd(), Relaxed));
        *current = Arc::downgrade(&device);
        Ok(device)
    }
}
