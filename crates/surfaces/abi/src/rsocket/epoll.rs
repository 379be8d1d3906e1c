//! `repoll`: a list of descriptors that each wait polls. Only the kernel knows the edges of an
//! ordinary descriptor, so those with `EPOLLET` are in an epoll set of its own.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use libc::{epoll_event, pollfd};
use softverbs_os::{Fd, lock};

use super::poll::{look, milliseconds, step};
use super::sleep::{Alarm, Manner, drive};
use super::table::{self, BAD_DESCRIPTOR, Entry, Object};
use crate::errno::{Errno, Result, checked, invalid};
use crate::export::{guarded, input, or_minus_one};

const EDGES: u32 = libc::EPOLLET as u32;

struct Member {
    event: epoll_event,
    /// False once `EPOLLONESHOT` has had its shot.
    enabled: bool,
    /// Tells an rsocket from a later one with the same number.
    socket: Option<Weak<Entry>>,
    /// For `EPOLLET`: the events that have been reported and still hold, and the socket's count of
    /// changes at the time.
    reported: c_short,
    changes: u64,
}

#[derive(Default)]
struct Members {
    by_number: BTreeMap<c_int, Member>,
    /// Where the next report begins, so that all have their turn.
    next: c_int,
    waiters: Vec<Waker>,
    kernels: Option<Fd>,
}

#[derive(Default)]
pub(super) struct Set(Mutex<Members>);

impl Member {
    fn is_closed(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.strong_count() == 0)
    }

    fn is_kernels(&self) -> bool {
        self.socket.is_none() && self.event.events & EDGES != 0
    }

    fn changes(&self) -> u64 {
        let entry =
            self.socket.as_ref().filter(|_| self.event.events & EDGES != 0).and_then(Weak::upgrade);
        entry.and_then(|entry| Some(entry.socket().ok()?.changes())).unwrap_or(0)
    }
}

impl Members {
    fn change_kernels(
        &mut self,
        operation: c_int,
        fd: c_int,
        mut event: epoll_event,
    ) -> Result<()> {
        let open = || {
            // SAFETY: the call has no precondition, and its result is a new descriptor.
            unsafe {
                checked(libc::epoll_create1(libc::EPOLL_CLOEXEC)).map(|it| OwnedFd::from_raw_fd(it))
            }
        };
        let set = self.kernels.take().map_or_else(|| Fd::open(open), Ok)?;
        let set = self.kernels.insert(set).as_fd().as_raw_fd();
        // SAFETY: the event is valid for the call.
        checked(unsafe { libc::epoll_ctl(set, operation, fd, &mut event) }).map(drop)
    }

    /// Takes up to `max` events from the kernel's set.
    fn take_kernels(&self, max: usize, alarm: Option<&mut Alarm>) -> Vec<epoll_event> {
        let Some(fd) = self.kernels.as_ref().map(|set| set.as_fd().as_raw_fd()) else {
            return Vec::new();
        };
        alarm
            .into_iter()
            .for_each(|alarm| alarm.fds.push(pollfd { fd, events: libc::POLLIN, revents: 0 }));
        let mut events = vec![epoll_event { events: 0, u64: 0 }; max.min(self.by_number.len())];
        // SAFETY: there is room for that many.
        let count = unsafe { libc::epoll_wait(fd, events.as_mut_ptr(), events.len() as c_int, 0) };
        events.truncate(count.try_into().unwrap_or(0));
        events
    }
}

impl Set {
    pub fn wake_all(&self) {
        lock(&self.0).waiters.drain(..).for_each(Waker::wake);
    }

    /// Hands what is ready to `report`, with its place, up to `max` times. Returns how many.
    fn collect(
        &self,
        max: usize,
        mut alarm: Option<&mut Alarm>,
        report: impl Fn(usize, epoll_event),
    ) -> Result<usize> {
        let members = &mut *lock(&self.0);
        let Members { by_number, next, waiters, .. } = members;
        if let Some(Alarm { waker, .. }) = alarm.as_deref()
            && !waiters.iter().any(|known| known.will_wake(waker))
        {
            waiters.push(waker.clone());
        }
        by_number.retain(|_, member| !member.is_closed());
        let in_turn = by_number.range(*next..).chain(by_number.range(..*next));
        // The low bits mean the same to `poll`.
        let mut fds: Vec<_> = (in_turn
            .filter(|(_, member)| member.enabled && !member.is_kernels()))
        .map(|(&fd, member)| pollfd { fd, events: member.event.events as c_short, revents: 0 })
        .collect();
        look(&mut fds, alarm.as_deref_mut())?;
        // These come first, since ready sockets could fill every report and an edge comes once.
        let edges = members.take_kernels(max, alarm);
        let (Members { by_number, next, .. }, mut count) = (members, edges.len());
        edges.into_iter().enumerate().for_each(|(place, event)| report(place, event));
        for pollfd { fd, revents, .. } in fds {
            if revents & libc::POLLNVAL != 0 {
                by_number.remove(&fd);
            }
            let Some(member) = by_number.get_mut(&fd) else { continue };
            member.reported &= revents;
            let changes = member.changes();
            let is_news = member.event.events & EDGES == 0
                || (revents, changes) != (member.reported, member.changes);
            if revents != 0 && is_news && count < max {
                member.enabled = member.event.events & libc::EPOLLONESHOT as u32 == 0;
                (member.reported, member.changes) = (revents, changes);
                report(
                    count,
                    epoll_event { events: revents.cast_unsigned().into(), ..member.event },
                );
                (count, *next) = (count + 1, fd.saturating_add(1));
            }
        }
        Ok(count)
    }
}

fn with_set<T>(fd: c_int, call: impl FnOnce(&Set) -> Result<T>) -> Result<T> {
    if let Object::Set(set) = &table::get(fd)?.object {
        call(set)
    } else {
        Err(invalid("the descriptor is no repoll set"))
    }
}

/// librspreload passes `epoll_create`'s size here too, so unknown bits are no error.
pub(crate) extern "C" fn repoll_create(flags: c_int) -> c_int {
    guarded(|| table::insert(flags, |_| Ok(Object::Set(Set::default())))).unwrap_or(-1)
}

pub(crate) unsafe extern "C" fn repoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    let change = |set: &Set| {
        let socket = table::find(fd).transpose()?;
        match &socket {
            Some(entry) => {
                _ = entry.socket().map_err(|_| invalid("a repoll set cannot hold another"))?
            }
            // SAFETY: the command takes no argument.
            None if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 => return Err(BAD_DESCRIPTOR),
            None => {}
        }
        let members = &mut *lock(&set.0);
        let old = members.by_number.get(&fd).filter(|member| !member.is_closed());
        // The kernel has forgotten a member that was closed, and the number may be a new file's.
        let has_old = match old.map(|it| (it.is_kernels(), it.event)) {
            Some((true, _)) if operation != libc::EPOLL_CTL_ADD => true,
            Some((true, event)) => members.change_kernels(libc::EPOLL_CTL_MOD, fd, event).is_ok(),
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
                Some(Member { event, enabled: true, socket, reported: 0, changes: 0 })
            }
            _ => return Err(invalid("the operation is not known")),
        };
        if let Some(old) = members.by_number.remove(&fd).filter(|old| has_old && old.is_kernels()) {
            members.change_kernels(libc::EPOLL_CTL_DEL, fd, old.event)?;
        }
        if let Some(new) = new.as_ref().filter(|new| new.is_kernels()) {
            members.change_kernels(libc::EPOLL_CTL_ADD, fd, new.event)?;
        }
        members.by_number.extend(new.map(|new| (fd, new)));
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
    let attempt = |alarm: Option<&mut Alarm>| {
        if events.is_null() || max <= 0 {
            return Err(invalid("there is no room for events"));
        }
        // SAFETY: the C caller passes room for `max` events.
        let report = |place, event| unsafe { events.add(place).write(event) };
        Ok(step(
            with_set(set, |set| set.collect(max as usize, alarm, report))?,
            milliseconds(timeout),
        ))
    };
    drive(Manner::Poll, attempt) as c_int
}
