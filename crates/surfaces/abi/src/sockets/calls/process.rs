//! Calls that pass sockets to another program, or end the threads or descriptors that they need.
//!
//! Most only prepare for the call, which the loader then makes.

use std::ffi::{c_int, c_uint};

use softverbs_os::Fd;

use super::files::{self, before};
use super::watchdog;
use crate::errno::{Result, checked};
use crate::sockets::common::{NATIVE, offered};
use crate::sockets::family::{hidden, table};
use crate::sockets::rsocket::table as rsockets;
use crate::sockets::sdp::{exit, stacks};

fn pass_inheritable() {
    let is_inheritable = |fd| table::fcntl(fd, libc::F_GETFD, 0) == Ok(0);
    for (fd, open) in table::open_files().filter(|it| is_inheritable(it.0)) {
        if open.can_be_passed() {
            open.pass(fd);
        } else if table::find(fd).is_ok() {
            let _ = table::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
    }
}

/// Stands for each call that runs a program in a new process.
pub(crate) extern "C" fn spawn() -> isize {
    before(pass_inheritable)
}

/// Stands for each `exec`. Streams that it would close are handed over and not closed, since it may
/// fail.
pub(crate) extern "C" fn exec() -> isize {
    before(|| {
        pass_inheritable();
        exit::hand_over_all(false);
        rsockets::flush_all_at_exit();
    })
}

/// Stands for `daemon` and `quick_exit`, which end the process from inside the C library.
pub(crate) extern "C" fn detach() -> isize {
    before(|| {
        exit::hand_over_all(true);
        rsockets::flush_all_at_exit();
    })
}

pub(crate) extern "C" fn exit_at_once(status: c_int) -> isize {
    before(|| {
        if stacks::is_any_running() || rsockets::is_used() {
            watchdog::start(status);
            rsockets::flush_all_at_exit();
            exit::finish_all(|| ());
        }
    })
}

/// Closes the program's descriptors in a range, and leaves those that its other sockets need.
fn close_around_hidden(first: c_uint, last: c_uint) -> Result<isize> {
    let is_within = |&fd: &c_int| (first..=last).contains(&fd.cast_unsigned());
    table::open_files().map(|it| it.0).filter(is_within).for_each(|fd| _ = files::close(fd));
    let ours = if stacks::is_any_running() { Fd::all_ours() } else { Vec::new() };
    let mut kept: Vec<_> = hidden::all().chain(ours).filter(is_within).collect();
    if kept.is_empty() {
        return Err(NATIVE);
    }
    kept.sort_unstable();
    let mut next = first;
    for end in kept.into_iter().map(c_int::cast_unsigned).chain([last.saturating_add(1)]) {
        if next < end {
            // SAFETY: the program has asked for this.
            checked(unsafe { libc::syscall(libc::SYS_close_range, next, end - 1, 0) })?;
        }
        next = end.saturating_add(1);
    }
    Ok(0)
}

pub(crate) extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> isize {
    offered(|| if flags == 0 { close_around_hidden(first, last) } else { Err(NATIVE) })
}

pub(crate) extern "C" fn closefrom(first: c_int) -> isize {
    // The C library has another way for a kernel without `close_range`.
    offered(|| close_around_hidden(first.max(0).cast_unsigned(), c_uint::MAX).or(Err(NATIVE)))
}
