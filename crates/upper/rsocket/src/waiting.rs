//! Waking those who wait for a socket.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use softverbs_engine::Cq;
use softverbs_os::lock;

use crate::error::{Error, Result};
use crate::socket::Socket;

/// Everyone who waits for one socket. A reader and a writer may, and share its one CQ.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    /// Adds `waker`, and has the next completion on `cq` wake everyone.
    pub fn add(self: &Arc<Self>, waker: &Waker, cq: Option<&Cq>) {
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        drop(wakers);
        if let Some(cq) = cq {
            cq.wake_on_completion(Arc::clone(self).into());
        }
    }

    pub fn wake_all(&self) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

struct Parked(Thread);

impl Wake for Parked {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Repeats a call on `socket` for as long as it would block, up to `limit`. Signals do not end
/// this.
pub fn wait<T>(
    socket: &dyn Socket,
    limit: Duration,
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    let (start, waker) = (Instant::now(), Waker::from(Arc::new(Parked(thread::current()))));
    loop {
        socket.watch(&waker);
        match (call(), limit.checked_sub(start.elapsed())) {
            (Err(Error::WouldBlock), Some(left)) => thread::park_timeout(left),
            (outcome, _) => return outcome,
        }
    }
}
