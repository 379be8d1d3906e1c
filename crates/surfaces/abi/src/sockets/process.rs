//! Calls that take sockets to another program, or take our threads and descriptors from them.
//!
//! Most only prepare for the call, which the loader then makes.

use std::ffi::{c_int, c_uint};

use softverbs_os::Fd;

use super::sdp::{leaving, stacks};
use super::table::{self, offered};
use super::{NATIVE, files, kept, watchdog};
use crate::errno::{Result, checked};
use crate::rsocket::table as rsockets;

/// A type of socket that does not exist.
pub(super) const NO_TYPE: c_int = 0xf;

/// Has the loader offer us these calls from now on, as it does after any `socket` of our families.
pub(crate) fn hear_of_departures() {
    // SAFETY: the call has no precondition, and fails.
    unsafe { libc::socket(super::sdp::AF_SDP, NO_TYPE, 0) };
}

fn before(prepare: impl FnOnce()) -> isize {
    offered(|| {
        prepare();
        Err(NATIVE)
    })
}

fn pass_inheritable() {
    let is_inheritable = |fd| table::control(fd, libc::F_GETFD, 0) == Ok(0);
    for (fd, open) in table::opens().filter(|it| is_inheritable(it.0)) {
        if open.can_be_passed() {
            open.pass(fd);
        } else if table::find(fd).is_ok() {
            let _ = table::control(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
    }
}

/// Stands for each call that runs a program in a new process.
pub(super) extern "C" fn spawn() -> isize {
    before(pass_inheritable)
}

/// Stands for each `exec`. Streams that it will close are handed over too, since it may fail.
pub(super) extern "C" fn exec() -> isize {
    before(|| {
        pass_inheritable();
        leaving::hand_over_all(false);
        rsockets::leave_all();
    })
}

/// Stands for `daemon` and `quick_exit`, which end the process from inside the C library.
pub(super) extern "C" fn detach() -> isize {
    before(|| {
        leaving::hand_over_all(true);
        rsockets::leave_all();
    })
}

pub(super) extern "C" fn exit_at_once(status: c_int) -> isize {
    before(|| {
        if stacks::is_any_running() || rsockets::is_used() {
            watchdog::start(status);
            rsockets::leave_all();
            leaving::before_immediate_exit();
        }
    })
}

/// Whether the number is one that the program does not know of, and its sockets need.
pub(super) fn is_hidden(fd: c_int) -> bool {
    kept::is_kept(fd) || (Fd::is_ours(fd) && stacks::is_any_running())
}

/// The program is about to put a file at this number. Its sockets then do without ours.
pub(super) fn vacate(fd: c_int) {
    if kept::is_kept(fd) {
        table::opens().for_each(|(fd, open)| open.pass(fd));
    }
    if is_hidden(fd) {
        leaving::hand_over_all(true);
    }
}

/// Closes the program's descriptors in a range, and leaves those that its other sockets need.
fn close_around_hidden(first: c_uint, last: c_uint) -> Result<isize> {
    let is_within = |&fd: &c_int| (first..=last).contains(&fd.cast_unsigned());
    table::opens().map(|it| it.0).filter(is_within).for_each(|fd| _ = files::close(fd));
    let ours = if stacks::is_any_running() { Fd::all_ours() } else { Vec::new() };
    let mut hidden: Vec<_> = kept::all().chain(ours).filter(is_within).collect();
    if hidden.is_empty() {
        return Err(NATIVE);
    }
    hidden.sort_unstable();
    let mut next = first;
    for end in hidden.into_iter().map(c_int::cast_unsigned).chain([last.saturating_add(1)]) {
        if next < end {
            // SAFETY: the program has asked for this.
            checked(unsafe { libc::syscall(libc::SYS_close_range, next, end - 1, 0) })?;
        }
        next = end.saturating_add(1);
    }
    Ok(0)
}

pub(super) extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> isize {
    offered(|| if flags == 0 { close_around_hidden(first, last) } else { Err(NATIVE) })
}

pub(super) extern "C" fn closefrom(first: c_int) -> isize {
    // The C library has another way for a kernel without `close_range`.
    offered(|| close_around_hidden(first.max(0).cast_unsigned(), c_uint::MAX).or(Err(NATIVE)))
}
