//! What comes before `poll`, `select` and `epoll_wait`.
//!
//! The kernel answers these calls, since each socket has a real descriptor. But news would reach that
//! by way of two of our threads. So the caller first attends to its active streams itself, and for a
//! moment goes on doing so while nothing is ready. Then the loader makes the call.

use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::ptr::null;
use std::time::Instant;

use libc::{nfds_t, pollfd, timespec, timeval};
use softverbs_sdp::HeldSignals;

use crate::errno::Errno;
use crate::sockets::common::{DECLINED, NATIVE, note_fruitful_spin, offered, spins_again, watch};
use crate::sockets::family::{active, epoll, table};

const AT_ONCE: timespec = timespec { tv_sec: 0, tv_nsec: 0 };
const WORD_BITS: usize = c_ulong::BITS as usize;

/// `watched` are the call's active descriptors, each with the events that would end it whenever they
/// show. `is_ready` says whether the call would return at once.
fn attend(
    watched: impl Iterator<Item = (c_int, c_short)> + Clone,
    may_sleep: bool,
    mut is_ready: impl FnMut() -> bool,
) -> isize {
    // The slower end of a stream never has to wait, and can least afford more system calls.
    let shows_all = |(fd, events): (c_int, c_short)| {
        let asked = events & (libc::POLLIN | libc::POLLOUT);
        asked != 0 && table::last_socket(fd).is_some_and(|it| it.shown_events() & asked == asked)
    };
    if watched.clone().all(shows_all) {
        return DECLINED;
    }
    let saved = Errno::last();
    let result = offered(|| {
        let (signals, start) = (HeldSignals::new(), Instant::now());
        let mut sockets: Vec<_> =
            watched.clone().map(|(fd, _)| (fd, table::last_socket(fd))).collect();
        let mut now = start;
        loop {
            sockets.retain(|(fd, socket)| {
                let is_attended = socket.as_ref().is_some_and(|it| it.attend(now, may_sleep));
                if may_sleep && !is_attended {
                    active::remove(*fd);
                }
                is_attended
            });
            let is_shown = || !sockets.is_empty() && watched.clone().all(shows_all);
            if !may_sleep || is_shown() || is_ready() {
                note_fruitful_spin(now - start);
                return Err(NATIVE);
            }
            now = Instant::now();
            if sockets.is_empty() || !spins_again(now - start) {
                break;
            }
        }
        sockets.iter().flat_map(|(_, socket)| socket).for_each(|socket| socket.stop_attending());
        // The sleep would not notice a signal that has come by now.
        Err(if signals.is_some_and(HeldSignals::release) { Errno(libc::EINTR) } else { NATIVE })
    });
    if result == DECLINED {
        saved.set();
    }
    result
}

/// Whether `poll` would return at once, if only with an error. This bypasses the loader.
///
/// # Safety
///
/// `fds` must have `count` entries, whose `revents` may be overwritten.
unsafe fn is_any_ready(fds: *mut pollfd, count: nfds_t) -> bool {
    let mut limit = AT_ONCE;
    // SAFETY: the caller's promise, and the time is valid for the call.
    unsafe { libc::syscall(libc::SYS_ppoll, fds, count, &raw mut limit, null::<c_void>(), 0) != 0 }
}

/// # Safety
///
/// `limit` must be null or valid.
unsafe fn allows_sleep(limit: *const timespec) -> bool {
    // SAFETY: the caller's promise.
    unsafe { limit.as_ref() }.is_none_or(|limit| (limit.tv_sec, limit.tv_nsec) != (0, 0))
}

pub(crate) unsafe extern "C" fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> isize {
    if fds.is_null() || active::all().next().is_none() {
        return DECLINED;
    }
    // SAFETY: the C caller passes `count` entries.
    unsafe {
        let asked = (0..count as usize).map(|index| *fds.add(index)).map(|it| (it.fd, it.events));
        attend(asked.filter(|it| active::contains(it.0)), timeout != 0, || is_any_ready(fds, count))
    }
}

pub(crate) unsafe extern "C" fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    limit: *const timespec,
) -> isize {
    // SAFETY: the C caller passes `count` entries, and null or a time.
    unsafe { poll(fds, count, allows_sleep(limit).into()) }
}

/// # Safety
///
/// Each set must be null or have `count` bits.
unsafe fn attend_sets(count: c_int, sets: [*const c_ulong; 3], may_sleep: bool) -> isize {
    // SAFETY: the caller's promise, and only numbers below `count` are looked up.
    let has = move |set: *const c_ulong, fd: c_int| unsafe {
        !set.is_null() && *set.add(fd as usize / WORD_BITS) >> (fd as usize % WORD_BITS) & 1 != 0
    };
    let asked = move |fd| {
        let meanings = sets.into_iter().zip([libc::POLLIN, libc::POLLOUT, libc::POLLPRI]);
        let events = meanings.filter(|&(set, _)| has(set, fd)).map(|(_, event)| event);
        Some((fd, events.reduce(|all, event| all | event)?))
    };
    // `select` would overwrite the sets, so they are probed by `poll`.
    let mut fds = Vec::new();
    attend(active::all().filter(|&fd| fd < count).filter_map(asked), may_sleep, || {
        if fds.is_empty() {
            fds.extend((0..count).filter_map(asked).map(|(fd, events)| watch(fd, events)));
        }
        // SAFETY: the entries are ours.
        unsafe { is_any_ready(fds.as_mut_ptr(), fds.len() as nfds_t) }
    })
}

pub(crate) unsafe extern "C" fn select(
    count: c_int,
    reading: *const c_ulong,
    writing: *const c_ulong,
    exceptional: *const c_ulong,
    limit: *const timeval,
) -> isize {
    // SAFETY: the C caller passes null or valid pointers, and sets of `count` bits.
    unsafe {
        let may_sleep = limit.as_ref().is_none_or(|it| (it.tv_sec, it.tv_usec) != (0, 0));
        attend_sets(count, [reading, writing, exceptional], may_sleep)
    }
}

pub(crate) unsafe extern "C" fn pselect(
    count: c_int,
    reading: *const c_ulong,
    writing: *const c_ulong,
    exceptional: *const c_ulong,
    limit: *const timespec,
) -> isize {
    // SAFETY: the C caller passes null or valid pointers, and sets of `count` bits.
    unsafe { attend_sets(count, [reading, writing, exceptional], allows_sleep(limit)) }
}

pub(crate) extern "C" fn epoll_wait(set: c_int, _: *mut c_void, _: c_int, timeout: c_int) -> isize {
    // A set is readable while it has events, and asking that takes none of them.
    // SAFETY: the entry is ours.
    let is_ready = || unsafe { is_any_ready(&mut watch(set, libc::POLLIN), 1) };
    let asked = |fd| {
        let events = epoll::last_events(set, fd)?;
        let is_level = events & (libc::EPOLLET | libc::EPOLLONESHOT).cast_unsigned() == 0;
        Some((fd, if is_level { events as c_short } else { 0 }))
    };
    attend(active::all().filter_map(asked), timeout != 0, is_ready)
}

pub(crate) unsafe extern "C" fn epoll_pwait2(
    set: c_int,
    events: *mut c_void,
    count: c_int,
    limit: *const timespec,
) -> isize {
    // SAFETY: the C caller passes null or a time.
    epoll_wait(set, events, count, unsafe { allows_sleep(limit) }.into())
}
