//! `repoll`: a list of descriptors that each wait polls. `EPOLLET` is taken as level-triggered,
//! which reports more often and never less.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_short};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use libc::{epoll_event, pollfd};
use softverbs_engine::guest::lock;

use super::poll::{look, milliseconds, step};
use super::sleep::{Alarm, Manner, drive};
use super::table::{self, BAD_DESCRIPTOR, Entry, Object};
use crate::export::{Errno, Result, guarded, input, or_minus_one};
use crate::reason::invalid;

struct Member {
    event: epoll_event,
    /// False once `EPOLLONESHOT` has had its shot.
    enabled: bool,
    /// Tells an rsocket from a later one with the same number.
    socket: Option<Weak<Entry>>,
}

#[derive(Default)]
struct Members {
    by_number: BTreeMap<c_int, Member>,
    /// Where the next report begins, so that all have their turn.
    next: c_int,
    waiters: Vec<Waker>,
}

#[derive(Default)]
pub(super) struct Set(Mutex<Members>);

impl Member {
    fn is_closed(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.strong_count() == 0)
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
        alarm: Option<&mut Alarm>,
        report: impl Fn(usize, epoll_event),
    ) -> Result<usize> {
        let Members { by_number, next, waiters } = &mut *lock(&self.0);
        if let Some(Alarm { waker, .. }) = alarm.as_deref()
            && !waiters.iter().any(|known| known.will_wake(waker))
        {
            waiters.push(waker.clone());
        }
        by_number.retain(|_, member| !member.is_closed());
        let in_turn = by_number.range(*next..).chain(by_number.range(..*next));
        // The low bits mean the same to `poll`.
        let mut fds: Vec<_> = (in_turn.filter(|(_, member)| member.enabled))
            .map(|(&fd, member)| pollfd { fd, events: member.event.events as c_short, revents: 0 })
            .collect();
        look(&mut fds, alarm)?;
        let mut count = 0;
        for &pollfd { fd, revents, .. } in fds.iter().filter(|answer| answer.revents != 0) {
            if revents & libc::POLLNVAL != 0 {
                by_number.remove(&fd);
            } else if let Some(member) = by_number.get_mut(&fd).filter(|_| count < max) {
                member.enabled = member.event.events & libc::EPOLLONESHOT as u32 == 0;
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
        let members = &mut lock(&set.0).by_number;
        match (operation, members.get(&fd).is_some_and(|member| !member.is_closed())) {
            (libc::EPOLL_CTL_ADD, true) => return Err(Errno(libc::EEXIST)),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false) => return Err(Errno(libc::ENOENT)),
            (libc::EPOLL_CTL_DEL, _) => members.remove(&fd),
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _) => {
                // SAFETY: the C caller passes null or an event.
                let (event, socket) =
                    (*unsafe { input(event) }?, socket.as_ref().map(Arc::downgrade));
                members.insert(fd, Member { event, enabled: true, socket })
            }
            _ => return Err(invalid("the operation is not known")),
        };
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
