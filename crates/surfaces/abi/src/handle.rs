//! Objects that C callers hold: the public structure, followed by our own state.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Deref;

use softverbs_engine::{Epoch, Error, explain};

use crate::destroyed;
use crate::errno::{Errno, Result};
use crate::export::input;

/// A pointer to `C` that we gave out is also a pointer to this.
#[repr(C)]
pub(crate) struct Handle<C, T> {
    /// Callers write to some of its fields, so no reference to it is ever held.
    public: UnsafeCell<C>,
    /// `None` once the state has been dropped.
    epoch: Option<Epoch>,
    state: T,
}

impl<C, T> Handle<C, T> {
    pub(crate) fn create(public: C, state: T) -> *mut C {
        let epoch = Some(Epoch::current());
        Box::into_raw(Box::new(Self { public: UnsafeCell::new(public), epoch, state })).cast()
    }

    /// Refuses null, and a handle that is defunct or was inherited through `fork`.
    ///
    /// # Safety
    ///
    /// `pointer` must be null or come from [`Self::create`], and not be destroyed during `'a`.
    #[inline]
    pub(crate) unsafe fn get<'a>(pointer: *mut C) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let handle = unsafe { input(pointer.cast::<Self>()) }?;
        match handle.epoch {
            Some(epoch) if epoch.is_inherited() => Err(Error::Inherited.into()),
            Some(_) => Ok(handle),
            None => Err(Self::refuse_defunct(pointer)),
        }
    }

    #[cold]
    fn refuse_defunct(pointer: *mut C) -> Errno {
        Errno(libc::EBADF).because(match destroyed::report_use(pointer) {
            true => "the object has been destroyed",
            false => "the object's device has been closed",
        })
    }

    /// Whether its state has been dropped.
    pub(crate) fn is_defunct(&self) -> bool {
        self.epoch.is_none()
    }

    /// Like [`Self::get`], for a caller that reports no reason.
    ///
    /// # Safety
    ///
    /// As for [`Self::get`].
    #[inline(always)]
    pub(crate) unsafe fn live<'a>(pointer: *mut C) -> Option<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { pointer.cast::<Self>().as_ref() }
            .filter(|handle| handle.epoch.is_some_and(|it| !it.is_inherited()))
    }

    /// For an argument that may be null.
    ///
    /// # Safety
    ///
    /// As for [`Self::get`].
    pub(crate) unsafe fn optional<'a>(pointer: *mut C) -> Result<Option<&'a Self>> {
        // SAFETY: the caller's promise.
        (!pointer.is_null()).then(|| unsafe { Self::get(pointer) }).transpose()
    }

    /// # Safety
    ///
    /// `pointer` must come from [`Self::create`] and not be defunct, and nothing may use it
    /// afterwards. If it came through `fork`, its state must hold nothing of a device.
    pub(crate) unsafe fn destroy(pointer: *mut C) {
        // SAFETY: the caller's promise.
        unsafe {
            if explain::is_strict() {
                Self::make_defunct(pointer);
            } else {
                drop(Box::from_raw(pointer.cast::<Self>()));
            }
        }
    }

    /// Drops the state but leaves the public structure readable, for a caller who still holds it.
    /// Under `--strict` a later use is a finding.
    ///
    /// # Safety
    ///
    /// [`Self::get`] must accept `pointer`, and no borrow of the handle may be in use.
    pub(crate) unsafe fn make_defunct(pointer: *mut C) {
        let handle = pointer.cast::<Self>();
        // SAFETY: the caller's promise. `get` never again lends the dropped state.
        unsafe {
            (*handle).epoch = None;
            (&raw mut (*handle).state).drop_in_place();
            if explain::is_strict() {
                destroyed::keep(pointer, Self::free_defunct);
            }
        }
    }

    /// # Safety
    ///
    /// `pointer` must be that of a defunct handle, which nothing uses afterwards.
    unsafe fn free_defunct(pointer: *mut c_void) {
        // SAFETY: the caller's promise. The state has been dropped already.
        drop(unsafe { Box::from_raw(pointer.cast::<ManuallyDrop<Self>>()) });
    }

    #[inline]
    pub(crate) fn public(&self) -> *mut C {
        self.public.get()
    }
}

impl<C, T> Deref for Handle<C, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.state
    }
}
