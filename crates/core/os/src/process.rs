//! What can be learnt of other processes. After a change of root there may be no `/proc`.

use std::os::unix::fs::MetadataExt;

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
