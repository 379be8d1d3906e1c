//! The end of a TCP connection, which outlasts its QP.
//!
//! Closing a socket with unread data resets the connection, and the peer would lose what we have
//! sent last: requests that have completed here, or a Terminate. So we say that we are done, and
//! read until the peer says so too.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::iwarp::{Closed, Pipe};

use super::socket::Tcp;
use super::tap::Tap;
use crate::progress::{Reactor, Wake, Watch};

/// After this the kernel goes on alone.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a device that is closed waits for the end of peers that have all our data.
const FIN_TIMEOUT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// The connections that are closing, by descriptor.
pub struct Closings {
    reactor: Arc<Reactor>,
    all: Mutex<HashMap<RawFd, Arc<Closing>>>,
}

impl Closings {
    pub(crate) fn new(reactor: &Arc<Reactor>) -> Arc<Self> {
        Arc::new(Self { reactor: Arc::clone(reactor), all: Mutex::default() })
    }

    /// Takes over a connection whose QP has finished with it.
    pub fn close(self: &Arc<Self>, socket: Fd, tap: Tap, unsent: Vec<u8>) {
        let closing = Arc::new(Closing {
            list: Arc::downgrade(self),
            socket: self.reactor.watch(socket),
            remains: Mutex::new(Remains { tap, unsent: Some(unsent) }),
        });
        lock(&self.all).insert(closing.socket.as_fd().as_raw_fd(), Arc::clone(&closing));
        // Without the watch, the deadline still ends it.
        let _ = closing.socket.start(&closing);
        self.reactor.wake_at(os::now() + CLOSE_TIMEOUT, Arc::<Closing>::downgrade(&closing));
        closing.on_ready();
    }

    /// Waits, for at most [`CLOSE_TIMEOUT`], until closing the sockets would lose nothing.
    pub(crate) fn await_all(&self) {
        let start = os::now();
        let matters =
            |closing: &Arc<Closing>| os::now() - start < FIN_TIMEOUT || closing.has_undelivered();
        while os::now() - start < CLOSE_TIMEOUT && lock(&self.all).values().any(matters) {
            os::sleep(POLL_INTERVAL);
        }
    }
}

struct Closing {
    list: Weak<Closings>,
    socket: Watch,
    remains: Mutex<Remains>,
}

struct Remains {
    tap: Tap,
    /// `None` once we have shut down.
    unsent: Option<Vec<u8>>,
}

impl Closing {
    fn advance(&self) -> Result<(), Closed> {
        let Remains { tap, unsent } = &mut *lock(&self.remains);
        let mut tcp = Tcp { socket: self.socket.as_fd(), tap };
        if let Some(bytes) = unsent {
            bytes.drain(..tcp.send(bytes)?);
            let mut interest = EventFlags::IN | EventFlags::OUT;
            if bytes.is_empty() {
                tcp.shut_down();
                (*unsent, interest) = (None, EventFlags::IN);
            }
            self.socket.set_interest(interest);
        }
        tcp.receive(&mut vec![0; 64 << 10]).map(drop)
    }

    fn has_undelivered(&self) -> bool {
        lock(&self.remains).unsent.is_some() || os::unread_by_peer(&self.socket) > 0
    }

    fn forget(&self) {
        if let Some(list) = self.list.upgrade() {
            lock(&list.all).remove(&self.socket.as_fd().as_raw_fd());
        }
    }
}

impl Wake for Closing {
    fn on_ready(self: Arc<Self>) {
        if self.advance().is_err() {
            self.forget();
        }
    }

    fn on_timer(self: Arc<Self>) {
        self.forget();
    }
}
