//! The operating system, as a guest in someone else's process must use it.
//!
//! ```
//! use softverbs_os::Worker;
//! use softverbs_os::wait::{EventFd, Poller};
//!
//! let (poller, stop) = (Poller::new()?, EventFd::new()?);
//! poller.add_waker(&stop, 0)?;
//! // The thread takes none of the program's signals, and a forked child keeps neither descriptor.
//! let worker = Worker::spawn("example", move || {
//!     while poller.wait(None).is_ok_and(|tokens| tokens.is_empty()) {}
//! })?;
//! stop.notify();
//! worker.join();
//! # std::io::Result::Ok(())
//! ```
//!
//! The data path's system calls go through `rustix`, which makes them directly: none is a
//! cancellation point, and none passes through a program's own wrappers.

pub mod fd_store;
pub mod fork;
pub mod keeper;
pub mod mapped_vec;
pub mod mapping;
pub mod maps;
pub mod process;
pub mod readiness;
pub mod route;
pub mod sched;
pub mod signals;
mod thread;
pub mod trust;
pub mod unix;
pub mod wait;
pub mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_gettime};
use softverbs_proto::time::Time;

pub use self::fork::{Epoch, Fd};
pub use self::route::source_towards;
pub use self::sched::idle;
pub use self::thread::spawn;
pub use self::worker::Worker;

/// Locks without regard to poisoning: a panic is reported at the C boundary, and must not turn
/// every later call into another.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Waits until the mutex is seen free, or gives up at `limit` and returns `false`.
pub fn await_release<T>(mutex: &Mutex<T>, limit: Time) -> bool {
    while try_lock(mutex).is_none() {
        if now() >= limit {
            return false;
        }
        sched::yield_now();
    }
    true
}

#[inline]
pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    Time::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The effective uid, which the program may change at any time.
#[inline]
pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Sleeps, perhaps for less if a signal comes.
pub fn sleep(time: std::time::Duration) {
    let _ = rustix::thread::nanosleep(&time.try_into().unwrap_or_default());
}

/// The bytes that a TCP peer has not acknowledged, or the memory of what a Unix peer has not read.
pub fn unread_by_peer(socket: impl std::os::fd::AsFd) -> usize {
    // SAFETY: `SIOCOUTQ`, which has the number of `TIOCOUTQ`, stores an `int`.
    let count = unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, i32>::new()) };
    count.unwrap_or(0) as usize
}

/// An unpredictable number, which a forked child does not repeat.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    match rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty())) {
        Ok(8) => u64::from_ne_bytes(bytes),
        // A sandbox may deny the call. The standard library has other sources.
        _ => std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), now()),
    }
}

/// FNV-1a, for names and identifiers: unlike the standard library's hash it never changes.
pub fn stable_hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// Keeps a value off the cache lines of its neighbours, and off the pair that is fetched with them.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Padded<T>(pub T);

impl<T> std::ops::Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Appends to a file by one write, or fails with `EFBIG` if that would go beyond `ulimit -f`.
pub fn append(file: &fork::Fd, bytes: &[u8]) -> rustix::io::Result<usize> {
    let limit = mapping::max_file_len();
    if limit != usize::MAX && rustix::fs::fstat(file)?.st_size as usize + bytes.len() > limit {
        return Err(rustix::io::Errno::FBIG);
    }
    rustix::io::retry_on_intr(|| rustix::io::write(file, bytes))
}

/// Writes one line to standard error: for a failure of something that the user asked for, which no
/// errno could explain.
pub fn warn(message: std::fmt::Arguments<'_>) {
    let _ = rustix::io::write(std::io::stderr(), format!("softverbs: {message}\n").as_bytes());
}
