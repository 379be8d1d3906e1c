//! `repoll`: a list of descriptors that each wait polls. Only the kernel can detect the edges of an
//! ordinary descriptor, so those with `EPOLLET` are put in a real epoll set.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use libc::{epoll_event, pollfd};
use softverbs_os::lock;
use softverbs_os::wait::Poller;

use super::poll::{milliseconds, poll_once, step};
use super::process::Wakeup;
use super::table::{self, BAD_DESCRIPTOR, FileKind, RsocketFile};
use super::wait::{CallKind, block_on};
use crate::errno::{Errno, Result, checked, invalid};
use crate::export::{guarded, input, or_minus_one};
use crate::sockets::common::{BlockingCall, watch};

const EDGE_TRIGGERED: u32 = libc::EPOLLET as u32;

struct EpollItem {
    event: epoll_event,
    /// False once an event has been reported under `EPOLLONESHOT`.
    enabled: bool,
    /// Tells an rsocket from a later one with the same number.
    socket: Option<Weak<RsocketFile>>,
    /// For `EPOLLET`: the events that have been reported and still hold, and the socket's count of
    /// changes at the time.
    reported: c_short,
    changes: u64,
}

#[derive(Default)]
struct EpollItems {
    by_number: BTreeMap<c_int, EpollItem>,
    /// The descriptor at which the next report begins, so that none is starved.
    next: c_int,
    waiters: Vec<Waker>,
    /// The edge-triggered ordinary descriptors.
    kernel_set: Option<Poller>,
}

#[derive(Default)]
pub(super) struct EpollSet(Mutex<EpollItems>);

impl EpollItem {
    fn is_closed(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.strong_count() == 0)
    }

    fn is_in_kernel_set(&self) -> bool {
        self.socket.is_none() && self.event.events & EDGE_TRIGGERED != 0
    }

    fn changes(&self) -> u64 {
        let file = self.socket.as_ref().filter(|_| self.event.events & EDGE_TRIGGERED != 0);
        file.and_then(|file| Some(file.upgrade()?.socket().ok()?.changes())).unwrap_or(0)
    }
}

impl EpollItems {
    fn change_kernel_set(
        &mut self,
        operation: c_int,
        fd: c_int,
        mut event: epoll_event,
    ) -> Result<()> {
        let set = self.kernel_set.take().map_or_else(Poller::new, Ok)?;
        let set = self.kernel_set.insert(set).as_fd().as_raw_fd();
        // SAFETY: the event is valid for the call.
        checked(unsafe { libc::epoll_ctl(set, operation, fd, &mut event) }).map(drop)
    }

    /// Takes up to `max` events from the kernel's set.
    fn take_kernel_events(&self, max: usize, wakeup: Option<&mut Wakeup>) -> Vec<epoll_event> {
        let Some(fd) = self.kernel_set.as_ref().map(|set| set.as_fd().as_raw_fd()) else {
            return Vec::new();
        };
        wakeup.into_iter().for_each(|wakeup| wakeup.fds.push(watch(fd, libc::POLLIN)));
        let mut events = vec![epoll_event { events: 0, u64: 0 }; max.min(self.by_number.len())];
        // SAFETY: there is room for that many.
        let count = unsafe { libc::epoll_wait(fd, events.as_mut_ptr(), events.len() as c_int, 0) };
        events.truncate(count.try_into().unwrap_or(0));
        events
    }
}

impl EpollSet {
    pub fn wake_all(&self) {
        lock(&self.0).waiters.drain(..).for_each(Waker::wake);
    }

    /// Hands what is ready to `report`, with its place, up to `max` times. Returns how many.
    fn collect(
        &self,
        max: usize,
        mut wakeup: Option<&mut Wakeup>,
        report: impl Fn(usize, epoll_event),
    ) -> Result<usize> {
        let items = &mut *lock(&self.0);
        let EpollItems { by_number, next, waiters, .. } = items;
        if let Some(Wakeup { waker, .. }) = wakeup.as_deref()
            && !waiters.iter().any(|known| known.will_wake(waker))
        {
            waiters.push(waker.clone());
        }
        by_number.retain(|_, item| !item.is_closed());
        let in_turn = by_number.range(*next..).chain(by_number.range(..*next));
        let polled = in_turn.filter(|(_, item)| item.enabled && !item.is_in_kernel_set());
        // The low bits mean the same to `poll`.
        let mut fds: Vec<_> =
            polled.map(|(&fd, it)| watch(fd, it.event.events as c_short)).collect();
        poll_once(&mut fds, wakeup.as_deref_mut())?;
        // These come first, since ready sockets could fill every report and an edge comes once.
        let edges = items.take_kernel_events(max, wakeup);
        let (EpollItems { by_number, next, .. }, mut count) = (items, edges.len());
        edges.into_iter().enumerate().for_each(|(place, event)| report(place, event));
        for pollfd { fd, revents, .. } in fds {
            if revents & libc::POLLNVAL != 0 {
                by_number.remove(&fd);
            }
            let Some(item) = by_number.get_mut(&fd) else { continue };
            item.reported &= revents;
            let changes = item.changes();
            let is_new = item.event.events & EDGE_TRIGGERED == 0
                || (revents, changes) != (item.reported, item.changes);
            if revents != 0 && is_new && count < max {
                item.enabled = item.event.events & libc::EPOLLONESHOT as u32 == 0;
                (item.reported, item.changes) = (revents, changes);
                let events = revents.cast_unsigned().into();
                report(count, epoll_event { events, ..item.event });
                (count, *next) = (count + 1, fd.saturating_add(1));
            }
        }
        Ok(count)
    }
}

pub(super) fn as_set(entry: &RsocketFile) -> Option<&EpollSet> {
    if let FileKind::EpollSet(set) = &entry.kind { set.downcast_ref() } else { None }
}

fn with_set<T>(fd: c_int, call: impl FnOnce(&EpollSet) -> Result<T>) -> Result<T> {
    let entry = table::get(fd)?;
    call(as_set(&entry).ok_or_else(|| invalid("the descriptor is no repoll set"))?)
}

/// librspreload passes `epoll_create`'s size here too, so unknown bits are no error.
pub(crate) extern "C" fn repoll_create(flags: c_int) -> c_int {
    guarded(|| table::insert(flags, |_| Ok(FileKind::EpollSet(Box::<EpollSet>::default()))))
        .unwrap_or(-1)
}

pub(crate) unsafe extern "C" fn repoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    let change = |set: &EpollSet| {
        let socket = table::find(fd).transpose()?;
        match &socket {
            Some(entry) => {
                _ = entry.socket().map_err(|_| invalid("a repoll set cannot hold another"))?
            }
            // SAFETY: the command takes no argument.
            None if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 => return Err(BAD_DESCRIPTOR),
            None => {}
        }
        let items = &mut *lock(&set.0);
        let old = items.by_number.get(&fd).filter(|item| !item.is_closed());
        // The kernel has forgotten a member that was closed, and the number may be a new file's.
        let has_old = match old.map(|it| (it.is_in_kernel_set(), it.event)) {
            Some((true, _)) if operation != libc::EPOLL_CTL_ADD => true,
            Some((true, event)) => items.change_kernel_set(libc::EPOLL_CTL_MOD, fd, event).is_ok(),
            old => old.is_some(),
        };
        let new = match (operation, has_old) {
            (libc::EPOLL_CTL_ADD, true) => return Err(Errno(libc::EEXIST)),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false) => return Err(Errno(libc::ENOENT)),
            (libc::EPOLL_CTL_DEL, _) => None,
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _) => {
                // SAFETY: the C caller passes null or an event.
                let (event, socket) =
                    (*unsafe { input(event) }?, socket.as_ref().map(Arc::downgrade));
                Some(EpollItem { event, enabled: true, socket, reported: 0, changes: 0 })
            }
            _ => return Err(invalid("the operation is not known")),
        };
        if let Some(old) =
            items.by_number.remove(&fd).filter(|old| has_old && old.is_in_kernel_set())
        {
            items.change_kernel_set(libc::EPOLL_CTL_DEL, fd, old.event)?;
        }
        if let Some(new) = new.as_ref().filter(|new| new.is_in_kernel_set()) {
            items.change_kernel_set(libc::EPOLL_CTL_ADD, fd, new.event)?;
        }
        items.by_number.extend(new.map(|new| (fd, new)));
        Ok(())
    };
    or_minus_one(|| with_set(set, |set| change(set).inspect(|()| set.wake_all())))
}

pub(crate) unsafe extern "C-unwind" fn repoll_wait(
    set: c_int,
    events: *mut epoll_event,
    max: c_int,
    timeout: c_int,
) -> c_int {
    let attempt = |wakeup: Option<&mut Wakeup>| {
        if events.is_null() || max <= 0 {
            return Err(invalid("there is no room for events"));
        }
        // SAFETY: the C caller passes room for `max` events.
        let report = |place, event| unsafe { events.add(place).write(event) };
        let count = with_set(set, |set| set.collect(max as usize, wakeup, report))?;
        Ok(step(count, milliseconds(timeout)))
    };
    block_on(&BlockingCall::default(), CallKind::Poll, attempt) as c_int
}
