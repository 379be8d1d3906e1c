//! What can be learnt of processes. After a change of root there may be no `/proc`.

use std::fmt::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use arrayvec::ArrayString;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, read};
use rustix::process::getpid;

/// A `/proc` of another pid namespace would describe some other process under each number.
pub fn proc_is_ours() -> bool {
    let ours = getpid().as_raw_nonzero().to_string();
    std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == ours.as_str())
}

/// Its effective uid, which may have changed since a socket recorded it.
pub fn uid_of(pid: i32) -> Option<u32> {
    std::fs::metadata(format!("/proc/{pid}")).ok().map(|folder| folder.uid())
}

pub fn has_thread(pid: i32, thread: i32) -> bool {
    // SAFETY: signal 0 is not sent.
    let status = unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, 0) };
    status == 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM)
}

/// Its parent, and whether that one's `wait` sees it.
fn parent_of(pid: i32) -> Option<(i32, bool)> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields from the third on follow the name, which may hold any byte.
    let rest = std::str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse().ok();
    Some((field(4)?, field(38)? == libc::SIGCHLD))
}

/// Whether `pid` is or descends from a child that the `wait` of `ancestor` sees. A pid of 0 stands for
/// a process outside our pid namespace.
pub fn is_descendant(pid: i32, ancestor: i32) -> bool {
    if !proc_is_ours() {
        return ancestor == 1 && pid > 1;
    }
    std::iter::successors(parent_of(pid), |&(pid, _)| parent_of(pid))
        .any(|it| it == (ancestor, true))
}

/// The effective uid, which the program may change at any time.
#[inline]
pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The letter by which `/proc` gives the state of a thread. This does not allocate, so it may run inside
/// `malloc`.
pub fn thread_state(pid: i32, thread: i32) -> rustix::io::Result<u8> {
    state_of(format_args!("{pid}/task/{thread}"))
}

fn state_of(folder: fmt::Arguments<'_>) -> rustix::io::Result<u8> {
    let mut path = ArrayString::<64>::new();
    let _ = write!(path, "/proc/{folder}/stat");
    // The state comes early, and only numbers follow it.
    let mut stat = [0; 128];
    let file = open(path.as_str(), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let len = read(file, &mut stat)?;
    // The state follows the name, which is in parentheses and may hold anything.
    match stat[..len].rsplit(|&byte| byte == b')').next() {
        Some(&[b' ', state, ..]) => Ok(state),
        _ => Err(Errno::SRCH),
    }
}

/// Whether this process's main thread is running, or waiting for a processor.
pub fn is_main_thread_runnable() -> bool {
    state_of(format_args!("self")) == Ok(b'R')
}

/// How long this process's main thread has run.
pub fn main_thread_time() -> Duration {
    // This is how Linux numbers the scheduler's clock of a thread.
    let clock = !getpid().as_raw_nonzero().get() << 3 | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
