//! Surviving `fork`. The child has none of our threads, and if it kept our descriptors open, peers
//! would not see the parent die. So the child closes them all, and what it inherited is disowned.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, Once};

use super::lock;

/// How many forks lie between this process and the one that loaded us.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// Held while a descriptor is opened or closed, and over a fork. It has the highest number so far.
static OPENING: Mutex<RawFd> = Mutex::new(0);
/// Whether each descriptor, by number, is ours. It is written under that lock, and read without it.
static OURS: [AtomicBool; 1 << 20] = [const { AtomicBool::new(false) }; _];
static HELD_OVER_FORK: Held = Held(UnsafeCell::new(None));

struct Held(UnsafeCell<Option<MutexGuard<'static, RawFd>>>);

// SAFETY: only the thread that holds `OPENING` touches the cell.
unsafe impl Sync for Held {}

/// Tells the process that made something from a child that inherited it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u32);

impl Epoch {
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are sound at any fork, and this library is never unloaded.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A static that is made on first use, and anew in a forked child. The parent's value is leaked
/// there, since its locks may be held for ever.
pub struct PerProcess<T>(AtomicPtr<(Epoch, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let old = self.0.load(Acquire);
            // SAFETY: a value that has been stored is never freed.
            if let Some((_, value)) = unsafe { old.as_ref() }.filter(|it| !it.0.is_inherited()) {
                return value;
            }
            let new = Box::into_raw(Box::new((Epoch::current(), T::default())));
            if self.0.compare_exchange(old, new, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

extern "C" fn before_fork() {
    let guard = lock(&OPENING);
    // SAFETY: we hold `OPENING`.
    unsafe { *HELD_OVER_FORK.0.get() = Some(guard) };
}

fn take_held() -> Option<MutexGuard<'static, RawFd>> {
    // SAFETY: called only after `before_fork` on the same thread, which still holds `OPENING`.
    unsafe { (*HELD_OVER_FORK.0.get()).take() }
}

extern "C" fn in_parent() {
    drop(take_held());
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Some(highest) = take_held() else { return };
    for (fd, is_ours) in (0..=*highest).zip(&OURS) {
        if is_ours.swap(false, Relaxed) {
            // SAFETY: the descriptor is ours, and its `Fd`, now inherited, will not close it again.
            unsafe { rustix::io::close(fd) };
        }
    }
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Fd {
    fd: ManuallyDrop<OwnedFd>,
    epoch: Epoch,
}

impl Fd {
    /// Runs `open`, which must set close-on-exec and not block, with forks held off.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        Self::open_several(|adopt| open().map(adopt))
    }

    /// Like [`Self::open`], for a call that yields any number of descriptors. It must not drop an `Fd`.
    pub fn open_several<T>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        let epoch = Epoch::current();
        let mut highest = lock(&OPENING);
        open(&mut |fd| {
            *highest = fd.as_raw_fd().max(*highest);
            OURS.get(fd.as_raw_fd() as usize).inspect(|is_ours| is_ours.store(true, Relaxed));
            Self { fd: ManuallyDrop::new(fd), epoch }
        })
    }

    pub fn is_inherited(&self) -> bool {
        self.epoch.is_inherited()
    }

    /// Whether one of these has the number. It takes no lock.
    pub fn is_ours(number: RawFd) -> bool {
        OURS.get(number as usize).is_some_and(|is_ours| is_ours.load(Relaxed))
    }

    /// The numbers of them all.
    pub fn all_ours() -> Vec<RawFd> {
        let highest = lock(&OPENING);
        (0..=*highest).filter(|&number| Self::is_ours(number)).collect()
    }
}

/// For a descriptor that no fork can have copied since it was opened, or where a copy does no harm.
impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Self {
        Self::open_several(|adopt| adopt(fd))
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let _opening = lock(&OPENING);
            OURS.get(self.fd.as_raw_fd() as usize).inspect(|is_ours| is_ours.store(false, Relaxed));
            // SAFETY: we own the descriptor, and `ManuallyDrop` keeps it from being closed again.
            unsafe { rustix::io::close(self.fd.as_raw_fd()) };
        }
    }
}
