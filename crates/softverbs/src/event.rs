//! Waiting for events.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::{Device, Error, ErrorKind, Event, Result};

/// The events of an open device, oldest first. Each goes to one reader, and none needs an answer.
///
/// They are kept from the time that the device was opened, up to the latest 131,072. Those of a
/// queue pair vanish when it is dropped. The descriptor is readable while one waits.
#[derive(Clone)]
pub struct Events(Device);

impl Device {
    /// What happens to the device and its objects outside any call.
    ///
    /// # Errors
    ///
    /// If the thread that gathers events cannot be started.
    pub fn events(&self) -> Result<Events> {
        self.agent().start().map(|()| Events(self.clone()))
    }
}

impl Events {
    /// Takes the oldest event, if there is one. It never waits.
    pub fn poll(&self) -> Option<Event> {
        let agent = self.0.agent();
        agent.events.try_get().or_else(|| {
            agent.gather();
            agent.events.try_get()
        })
    }

    /// Takes the oldest event, sleeping until there is one. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`].
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        let event = self.poll().or_else(|| self.0.agent().events.get(timeout.into()));
        event.ok_or_else(|| Error::new(ErrorKind::TimedOut, "no event came in time"))
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.agent().events.as_fd()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Events").field(&self.0).finish()
    }
}
