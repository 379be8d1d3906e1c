//! The one lock of a device's CM, and the progress thread's calls under it. Nothing on the data
//! path takes this lock.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use softverbs_link::progress::{Wake, Watch};
use softverbs_os::{self as os, Fd, lock};

use super::transport::Transport;
use crate::error::{Phase, Result};
use crate::host::Host;

/// How long a descriptor goes unwatched after its handler could not deal with it.
const BACKOFF: Duration = Duration::from_millis(100);

pub(crate) struct Locked<T>(Mutex<T>);

impl<T: Transport> Locked<T> {
    pub fn new(new: impl FnOnce(Weak<Self>) -> T) -> Arc<Self> {
        Arc::new_cyclic(|this| Self(Mutex::new(new(this.clone()))))
    }

    pub fn listeners(&self) -> Vec<SocketAddr> {
        let mut cm = lock(&self.0);
        let listening = cm.ids().records.values().filter(|it| it.phase == Phase::Listening);
        let mut addresses: Vec<_> = listening.filter_map(|record| record.route.source).collect();
        addresses.sort();
        addresses
    }

    /// Makes a change, and then sends, reports and schedules whatever follows from it.
    pub fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut T) -> R) -> R {
        let mut cm = lock(&self.0);
        let result = change(&mut cm);
        let (deadline, ids) = (cm.flush(), cm.ids());
        let checks = ids.resolving.iter().map(|it| it.next_check).chain(ids.held.next_check);
        if let Some(deadline) = checks.chain(deadline).min()
            && ids.wake_at.is_none_or(|asked| deadline < asked)
        {
            ids.wake_at = Some(deadline);
            ids.host.wake_at(deadline, self);
        }
        result
    }
}

impl<T: Transport> Wake for Locked<T> {
    fn on_timer(self: Arc<Self>) {
        self.update(|cm| {
            let now = os::now();
            cm.ids().wake_at.take_if(|asked| *asked <= now);
            cm.on_timeout(now);
            cm.ids().release_held(now);
            cm.ids().check_neighbours(now);
        });
    }
}

/// Calls `on_ready` under the lock whenever `fd` is ready. It returns false to back off.
pub(crate) fn watch<T: Transport>(
    host: &Host,
    cm: &Weak<Locked<T>>,
    fd: Fd,
    on_ready: impl Fn(&mut T, BorrowedFd) -> bool + Send + Sync + 'static,
) -> Result<WatchedFd> {
    let watch = Arc::new(host.watch(fd));
    let handler = Arc::new(Handler { cm: cm.clone(), watch: Arc::downgrade(&watch), on_ready });
    watch.start(&handler)?;
    Ok(WatchedFd { watch, _handler: handler })
}

/// The progress thread borrows the descriptor only under the CM's lock. So dropping this under the
/// lock closes it there and then, and a port is free as soon as its id has gone.
pub(crate) struct WatchedFd {
    watch: Arc<Watch>,
    _handler: Arc<dyn Wake>,
}

impl WatchedFd {
    pub fn set_interest(&self, interest: EventFlags) {
        self.watch.set_interest(interest);
    }
}

impl AsFd for WatchedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}

struct Handler<T, F> {
    cm: Weak<Locked<T>>,
    watch: Weak<Watch>,
    on_ready: F,
}

impl<T: Transport, F> Handler<T, F> {
    fn locked(&self, call: impl FnOnce(&mut T, &Watch)) {
        if let Some(cm) = self.cm.upgrade() {
            cm.update(|cm| self.watch.upgrade().map(|watch| call(cm, &watch)));
        }
    }
}

impl<T: Transport, F: Fn(&mut T, BorrowedFd) -> bool + Send + Sync + 'static> Wake
    for Handler<T, F>
{
    fn on_ready(self: Arc<Self>) {
        self.locked(|cm, watch| {
            if !(self.on_ready)(cm, watch.as_fd()) {
                watch.set_interest(EventFlags::empty());
                cm.ids().host.wake_at(os::now() + BACKOFF, &self);
            }
        });
    }

    fn on_timer(self: Arc<Self>) {
        self.locked(|_, watch| watch.set_interest(EventFlags::IN));
    }
}
