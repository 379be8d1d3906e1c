//! When a context has its device open.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use softverbs_engine::{self as engine, Profile};
use softverbs_os::lock;
use softverbs_sys::ibv_context;

use crate::export::Result;

/// One stretch of time for which a context has its device open.
pub(super) struct Opening {
    pub engine: Arc<engine::Context>,
    /// The `cmd_fd` and `async_fd` of a context that outlives this.
    shown_in: Option<[&'static AtomicI32; 2]>,
    /// The status flags of `async_fd`, such as `O_NONBLOCK`, which pass on to the next opening.
    flags: Arc<AtomicI32>,
}

impl Opening {
    pub fn async_fd(&self) -> c_int {
        self.engine.events().as_fd().as_raw_fd()
    }

    pub fn is_on_demand(&self) -> bool {
        self.shown_in.is_some()
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        // SAFETY: the call only reads the flags.
        self.flags.store(unsafe { libc::fcntl(self.async_fd(), libc::F_GETFL) }.max(0), Relaxed);
        // The number is about to be free for the program's own files. The next opening may have
        // begun already.
        for field in self.shown_in.iter().flatten() {
            let _ = field.compare_exchange(self.async_fd(), -1, Relaxed, Relaxed);
        }
    }
}

pub(super) enum Openings {
    /// From `ibv_open_device` to `ibv_close_device`.
    One(Arc<Opening>),
    /// Whenever an object or a call needs the device.
    OnDemand { current: Mutex<Weak<Opening>>, flags: Arc<AtomicI32> },
}

impl Openings {
    pub fn one(profile: &Arc<Profile>) -> Result<Self> {
        let engine = profile.device()?.open()?;
        Ok(Self::One(Arc::new(Opening { engine, shown_in: None, flags: Arc::default() })))
    }

    pub fn on_demand() -> Self {
        Self::OnDemand { current: Mutex::default(), flags: Arc::default() }
    }

    pub fn are_on_demand(&self) -> bool {
        matches!(self, Self::OnDemand { .. })
    }

    /// What a new context shows.
    pub fn async_fd(&self) -> c_int {
        if let Self::One(opening) = self { opening.async_fd() } else { -1 }
    }

    /// # Safety
    ///
    /// `public` must be the context that has these openings, and if they are on demand it must
    /// never be freed.
    pub unsafe fn get_or_open(
        &self,
        profile: &Arc<Profile>,
        public: *mut ibv_context,
    ) -> Result<Arc<Opening>> {
        let (mut current, flags) = match self {
            Self::One(opening) => return Ok(Arc::clone(opening)),
            Self::OnDemand { current, flags } => (lock(current), Arc::clone(flags)),
        };
        if let Some(opening) = current.upgrade() {
            return Ok(opening);
        }
        // SAFETY: the caller's promise. The fields are aligned, and the program only reads them.
        let fields = unsafe {
            [&raw mut (*public).cmd_fd, &raw mut (*public).async_fd]
                .map(|it| AtomicI32::from_ptr(it))
        };
        let opening =
            Arc::new(Opening { engine: profile.device()?.open()?, shown_in: Some(fields), flags });
        // SAFETY: the call only sets the flags, of a descriptor that nobody has seen yet.
        unsafe { libc::fcntl(opening.async_fd(), libc::F_SETFL, opening.flags.load(Relaxed)) };
        fields.iter().for_each(|field| field.store(opening.async_fd(), Relaxed));
        *current = Arc::downgrade(&opening);
        Ok(opening)
    }
}
