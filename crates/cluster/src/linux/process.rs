//! Making processes and namespaces.

use std::ffi::{CStr, c_int};
use std::fs::OpenOptions;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};

use super::{check, signals};

/// Runs `body` in a copy of this process that has new `namespaces`, and which ends when that returns.
///
/// # Panics
/// If this process has other threads, since the copy might then find one of their locks held.
pub fn fork_into(namespaces: c_int, body: impl FnOnce()) -> io::Result<Pid> {
    let threads = std::fs::read_dir("/proc/self/task")?.count();
    assert_eq!(threads, 1, "a cluster must be started before any thread");
    // SAFETY: with no stack given this is a fork, and there is only one thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone, namespaces | libc::SIGCHLD, 0, 0, 0, 0) };
    check(pid)?;
    if let Some(child) = Pid::from_raw(pid as i32) {
        return Ok(child);
    }
    let status = if catch_unwind(AssertUnwindSafe(body)).is_ok() { 0 } else { 1 };
    // SAFETY: the call has no precondition. The parent's exit handlers are not this process's to run.
    unsafe { libc::_exit(status) }
}

pub fn unshare(namespaces: c_int) -> io::Result<()> {
    assert_eq!(namespaces & libc::CLONE_FILES, 0);
    // SAFETY: the table of descriptors stays as it is.
    check(unsafe { libc::unshare(namespaces) })
}

/// Waits for the end of a child.
pub fn reap(child: Pid) {
    let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
}

pub fn set_host_name(name: &str) -> io::Result<()> {
    // SAFETY: the kernel reads the bytes of `name`.
    check(unsafe { libc::sethostname(name.as_ptr().cast(), name.len()) })
}

/// Sets what `ps` shows of this process. It would otherwise pass for the command that the cluster runs.
pub fn set_name(name: &CStr) {
    let _ = rustix::thread::set_name(name);
    let overwrite_arguments = || {
        let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
        // Fields 48 and 49 say where they lie, and the third follows the name.
        let mut fields = stat.rsplit(')').next()?.split_whitespace().skip(48 - 3);
        let [start, end]: [u64; 2] = [fields.next()?.parse().ok()?, fields.next()?.parse().ok()?];
        let mut text = name.to_bytes().to_vec();
        text.resize(end.checked_sub(start + 1)? as usize, 0);
        let memory = OpenOptions::new().write(true).open("/proc/self/mem").ok()?;
        memory.write_all_at(&text, start).ok()
    };
    overwrite_arguments();
}

/// Makes this process's group the terminal's foreground group, if the present one has no process left.
pub fn take_abandoned_terminal() {
    // SAFETY: none of the calls has a precondition.
    unsafe {
        let foreground = libc::tcgetpgrp(libc::STDIN_FILENO);
        let is_abandoned = foreground > 0 && libc::kill(-foreground, 0) != 0;
        if is_abandoned && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH) {
            libc::signal(libc::SIGTTOU, libc::SIG_IGN);
            libc::tcsetpgrp(libc::STDIN_FILENO, libc::getpgrp());
        }
    }
}

/// Which descriptors [`close_descriptors`] closes.
#[derive(Clone, Copy, PartialEq)]
pub enum Close {
    All,
    /// Those that a program would not inherit.
    Private,
}

/// Points the standard streams at `/dev/null`, and closes other descriptors.
///
/// # Safety
/// Nothing may use or drop those afterwards. That holds in the body of [`fork_into`] for all that it does
/// not refer to, since it never returns to their owners.
pub unsafe fn close_descriptors(which: Close, keep: &[BorrowedFd<'_>]) -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2 && keep.iter().all(|it| it.as_raw_fd() != fd)) {
        // SAFETY: as the caller promises.
        unsafe {
            if which == Close::All || libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC {
                libc::close(fd);
            }
        }
    }
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Opens `/dev/null` in place of a closed standard stream, whose number a socket would otherwise get.
pub fn fill_standard_streams() {
    let open = || rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty()).ok();
    std::iter::from_fn(open).take_while(|fd| fd.as_raw_fd() <= 2).for_each(std::mem::forget);
}

/// Lets this process open as many files as it may, and returns the limit that it had.
pub fn raise_file_limit() -> Rlimit {
    let limit = process::getrlimit(Resource::Nofile);
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
}

/// What a child is given between `fork` and `exec`.
pub struct Inheritance {
    pub own_session: bool,
    pub umask: u32,
    pub ignored_signals: Vec<c_int>,
    pub file_limit: Rlimit,
}

impl Inheritance {
    pub fn give_to(self, command: &mut Command) {
        let prepare = move || {
            if self.own_session {
                process::setsid()?;
            }
            process::umask(Mode::from_raw_mode(self.umask));
            process::setrlimit(Resource::Nofile, self.file_limit)?;
            signals::reset(&self.ignored_signals);
            Ok(())
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(prepare) };
    }
}
