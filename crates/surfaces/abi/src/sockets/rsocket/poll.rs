//! `rpoll` and `rselect`, over rsockets and ordinary descriptors together.

use std::ffi::{c_int, c_short, c_ulong};
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, nfds_t, pollfd, timeval};

use super::options::duration;
use super::process::Wakeup;
use super::table::{self, BAD_DESCRIPTOR, RsocketFile};
use super::wait::{CallKind, block_on};
use crate::errno::{Errno, Result, invalid};
use crate::export::guarded;
use crate::sockets::common::{BlockingCall, Step, poll_ordinary, watch};

fn events_of(entry: &RsocketFile, wakeup: Option<&Wakeup>) -> Result<c_short> {
    let socket = entry.socket()?;
    if let Some(wakeup) = wakeup {
        socket.watch(&wakeup.waker);
    }
    let events = socket.readiness().bits().cast_signed();
    let also = |flag, alias| if events & flag == 0 { 0 } else { alias };
    Ok(events | also(POLLIN, libc::POLLRDNORM) | also(POLLOUT, libc::POLLWRNORM))
}

/// Fills in every `revents` without waiting, and returns how many are not 0.
pub(super) fn poll_once(fds: &mut [pollfd], wakeup: Option<&mut Wakeup>) -> Result<usize> {
    let (mut ordinary, mut places) = (Vec::new(), Vec::new());
    for (place, request) in fds.iter_mut().enumerate() {
        request.revents = 0;
        match table::find(request.fd) {
            Some(entry) => {
                let events = entry.and_then(|entry| events_of(&entry, wakeup.as_deref()));
                request.revents =
                    events.unwrap_or(POLLNVAL) & (request.events | POLLERR | POLLHUP | POLLNVAL);
            }
            None if request.fd >= 0 => {
                ordinary.push(*request);
                places.push(place);
            }
            None => {}
        }
    }
    if !ordinary.is_empty() && !poll_ordinary(&mut ordinary, Some(Duration::ZERO)) {
        return Err(Errno::last());
    }
    places.iter().zip(&ordinary).for_each(|(&place, answer)| fds[place].revents = answer.revents);
    if let Some(wakeup) = wakeup {
        wakeup.fds.extend(ordinary);
    }
    Ok(fds.iter().filter(|request| request.revents != 0).count())
}

/// The outcome of an attempt that has found `count` ready descriptors.
pub(super) fn step(count: usize, timeout: Option<Duration>) -> Step {
    if count > 0 { Step::Done(count) } else { Step::Pending(timeout) }
}

pub(super) fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

pub(crate) unsafe extern "C-unwind" fn rpoll(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
) -> c_int {
    let attempt = |wakeup: Option<&mut Wakeup>| {
        let fds = match count {
            0 => &mut [],
            _ if fds.is_null() => return Err(Errno(libc::EFAULT)),
            // SAFETY: the C caller passes `count` entries.
            _ => unsafe { std::slice::from_raw_parts_mut(fds, count as usize) },
        };
        Ok(step(poll_once(fds, wakeup)?, milliseconds(timeout)))
    };
    block_on(&BlockingCall::default(), CallKind::Poll, attempt) as c_int
}

/// For each of `select`'s sets: what it asks for, and what puts a descriptor in it.
const SELECT_EVENTS: [(c_short, c_short); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];
const WORD_BITS: usize = c_ulong::BITS as usize;

/// The three sets, each null or of at least `count` bits. A program may make them of any size.
#[derive(Clone, Copy)]
struct FdSets {
    words: [*mut c_ulong; 3],
    count: usize,
}

impl FdSets {
    fn each(self) -> impl Iterator<Item = (*mut c_ulong, (c_short, c_short))> {
        self.words.into_iter().zip(SELECT_EVENTS).filter(|(words, _)| !words.is_null())
    }

    /// # Safety
    ///
    /// The sets must be valid.
    unsafe fn requests(self) -> Vec<pollfd> {
        let request = |fd: usize| {
            // SAFETY: the caller's promise.
            let has = |words: *mut c_ulong| unsafe { *words.add(fd / WORD_BITS) } >> (fd % WORD_BITS) & 1 != 0;
            let events = self.each().filter(|set| has(set.0)).map(|(_, (asks, _))| asks).sum();
            (events != 0).then_some(watch(fd as c_int, events))
        };
        (0..self.count).filter_map(request).collect()
    }

    /// Makes the sets hold what is ready, and nothing else.
    ///
    /// # Safety
    ///
    /// The sets must be valid.
    unsafe fn report(self, answers: &[pollfd]) {
        for (words, meaning) in self.each() {
            // SAFETY: the caller's promise, and every answer is for a descriptor below `count`.
            unsafe {
                words.write_bytes(0, self.count.div_ceil(WORD_BITS));
                ready(answers, meaning)
                    .for_each(|fd| *words.add(fd / WORD_BITS) |= 1 << (fd % WORD_BITS));
            }
        }
    }
}

fn ready(answers: &[pollfd], (asks, means): (c_short, c_short)) -> impl Iterator<Item = usize> {
    let is_ready = move |answer: &&pollfd| answer.events & asks != 0 && answer.revents & means != 0;
    answers.iter().filter(is_ready).map(|answer| answer.fd as usize)
}

pub(crate) unsafe extern "C-unwind" fn rselect(
    count: c_int,
    reading: *mut c_ulong,
    writing: *mut c_ulong,
    exceptional: *mut c_ulong,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers, and sets of `count` bits.
    unsafe {
        let checked = guarded(|| {
            let count =
                count.try_into().map_err(|_| invalid("the count of descriptors is negative"))?;
            let limit = timeout.as_ref().copied().map(duration).transpose()?;
            Ok((FdSets { words: [reading, writing, exceptional], count }, limit, Instant::now()))
        });
        let Ok((sets, limit, start)) = checked else { return -1 };
        let result = block_on(&BlockingCall::default(), CallKind::Poll, |mut wakeup| {
            let mut fds = sets.requests();
            poll_once(&mut fds, wakeup.as_deref_mut())?;
            if fds.iter().any(|answer| answer.revents & POLLNVAL != 0) {
                return Err(BAD_DESCRIPTOR);
            }
            let found = SELECT_EVENTS.map(|meaning| ready(&fds, meaning).count()).iter().sum();
            if found > 0 {
                sets.report(&fds);
            } else if let Some(wakeup) = wakeup {
                // A hang-up that no set asks about would end every sleep at once.
                wakeup.fds.retain(|request| request.revents == 0);
            }
            Ok(step(found, limit))
        });
        if result == 0 {
            sets.report(&[]);
        }
        if let Some(left) = limit.map(|limit| limit.saturating_sub(start.elapsed())) {
            *timeout = timeval {
                tv_sec: left.as_secs().cast_signed(),
                tv_usec: left.subsec_micros().into(),
            };
        }
        result as c_int
    }
}
