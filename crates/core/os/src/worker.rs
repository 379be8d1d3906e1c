//! A thread of ours whose end can be waited for, so that releasing something leaves no thread.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::process::getpid;
use rustix::thread::{Pid, gettid};

use super::fork::Epoch;
use super::process::has_thread;
use super::{lock, now, thread};

/// The thread may need a lock that the waiting one holds, such as one that a waker takes.
const JOIN_TIMEOUT: Duration = Duration::from_secs(2);
const EXIT_POLL_INTERVAL: Duration = Duration::from_micros(20);

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    #[default]
    Starting,
    Running(Pid),
    Returned(Pid),
}

#[derive(Debug, Default)]
struct Shared {
    phase: Mutex<Phase>,
    returned: Condvar,
}

#[derive(Debug)]
pub struct Worker {
    shared: Arc<Shared>,
    epoch: Epoch,
}

impl Worker {
    /// Starts the thread as [`spawn`](crate::spawn) does.
    pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let worker = Self { shared: Arc::clone(&shared), epoch: Epoch::current() };
        thread::spawn(name, move || {
            *lock(&shared.phase) = Phase::Running(gettid());
            body();
            *lock(&shared.phase) = Phase::Returned(gettid());
            shared.returned.notify_all();
        })?;
        Ok(worker)
    }

    /// Whether the caller is this very thread.
    pub fn is_current(&self) -> bool {
        matches!(*lock(&self.shared.phase), Phase::Running(id) if id == gettid())
    }

    /// Waits until the body, which must have been told to return, has dropped all that it holds and
    /// the kernel no longer counts the thread. The thread itself and a forked child do not wait.
    pub fn join(&self) {
        if self.epoch.is_inherited() || self.is_current() {
            return;
        }
        let (Shared { phase, returned }, deadline) = (&*self.shared, now() + JOIN_TIMEOUT);
        let runs = |phase: &mut Phase| !matches!(phase, Phase::Returned(_));
        let waited = returned.wait_timeout_while(lock(phase), JOIN_TIMEOUT, runs);
        let Phase::Returned(id) = *waited.unwrap_or_else(PoisonError::into_inner).0 else { return };
        // `pthread_join` would return earlier than this, too early for `unshare` or `setns`.
        while has_thread(getpid().as_raw_pid(), id.as_raw_pid()) && now() < deadline {
            super::sleep(EXIT_POLL_INTERVAL);
        }
    }
}
