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

mod atomic;
pub mod barrier;
mod biased;
mod choice;
mod clock;
mod contention;
pub mod fd_store;
pub mod files;
pub mod fork;
mod hint;
pub mod keeper;
pub mod mapped_vec;
pub mod mapping;
pub mod maps;
mod numbers;
mod output;
pub mod process;
pub mod reactor;
pub mod readiness;
pub mod route;
pub mod sched;
pub mod signals;
mod sync;
mod thread;
pub mod trust;
pub mod unix;
pub mod wait;
pub mod wakes;
mod worker;

pub use self::biased::{BiasedGuard, BiasedMutex};
pub use self::choice::Choice;
pub use self::clock::{now, sleep};
pub use self::contention::Contention;
pub use self::fork::{Epoch, Fd, PerProcess};
pub use self::hint::rarely;
pub use self::numbers::{random, stable_hash};
pub use self::output::{append, warn};
pub use self::process::user;
pub use self::route::source_towards;
pub use self::sched::await_release;
pub use self::sync::{Padded, lock, try_lock};
pub use self::thread::{spawn, thread_pointer};
pub use self::unix::{set_option, unread_by_peer};
pub use self::worker::Worker;
