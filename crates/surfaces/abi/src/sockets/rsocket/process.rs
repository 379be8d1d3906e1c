//! What the rsockets of a process share. It is dropped with the last of them.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use arc_swap::ArcSwapOption;
use libc::pollfd;
use softverbs_engine::{Epoch, devices};
use softverbs_os::lock;
use softverbs_os::wait::EventFd;
use softverbs_rsocket::Stack;

use crate::errno::Result;
use crate::sockets::common::watch;

/// It takes no lock, which a fork could leave held.
static CURRENT: ArcSwapOption<(Epoch, Weak<ProcessState>)> = ArcSwapOption::const_empty();

#[derive(Default)]
pub(super) struct ProcessState {
    stack: Mutex<Option<Arc<Stack>>>,
    /// The wake-ups that no thread is using.
    pub wakeups: Mutex<Vec<Wakeup>>,
}

fn upgrade(entry: &Option<Arc<(Epoch, Weak<ProcessState>)>>) -> Option<Arc<ProcessState>> {
    entry.as_ref().filter(|entry| !entry.0.is_inherited())?.1.upgrade()
}

impl ProcessState {
    pub fn current() -> Option<Arc<Self>> {
        upgrade(&CURRENT.load())
    }

    pub fn get_or_make() -> Arc<Self> {
        let new = Arc::default();
        loop {
            let old = CURRENT.load_full();
            if let Some(shared) = upgrade(&old) {
                return shared;
            }
            CURRENT
                .compare_and_swap(&old, Some(Arc::new((Epoch::current(), Arc::downgrade(&new)))));
        }
    }

    pub fn stack(&self) -> Result<Arc<Stack>> {
        match &mut *lock(&self.stack) {
            Some(stack) => Ok(Arc::clone(stack)),
            none => Ok(Arc::clone(none.insert(Stack::new(&devices::first()?)?))),
        }
    }
}

impl Drop for ProcessState {
    fn drop(&mut self) {
        // Otherwise the stack's thread could hold the last reference to it, and close the device
        // only after `rclose` has returned.
        lock(&self.stack).iter().for_each(|stack| stack.stop());
    }
}

/// What will end a thread's next sleep.
pub(super) struct Wakeup {
    eventfd: Arc<EventFd>,
    /// It notifies the eventfd.
    pub waker: Waker,
    /// The eventfd, and then any ordinary descriptors.
    pub fds: Vec<pollfd>,
}

impl Wakeup {
    pub fn new() -> Option<Self> {
        let eventfd = Arc::new(EventFd::blocking().ok()?);
        Some(Self { waker: eventfd.clone().into(), eventfd, fds: Vec::new() })
    }

    pub fn is_inherited(&self) -> bool {
        self.eventfd.is_inherited()
    }

    /// Forgets the descriptors of the last sleep, and the notification that ended it.
    pub fn reset(&mut self) -> &mut Self {
        if self.fds.first().is_some_and(|eventfd| eventfd.revents != 0) {
            self.eventfd.clear();
        }
        self.fds.clear();
        self.fds.push(watch(self.eventfd.as_fd().as_raw_fd(), libc::POLLIN));
        self
    }
}
