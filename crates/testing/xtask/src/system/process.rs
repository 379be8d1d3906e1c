//! Child processes that keep their output and do not outlive their owner.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal,
    set_parent_process_death_signal,
};
use tempfile::NamedTempFile;

use super::{Line, interrupt};

/// How long a process may take to end after SIGTERM, before it is killed.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(10);

/// What one process has printed, or several that succeed each other.
#[derive(Clone)]
pub struct Log(Rc<NamedTempFile>);

impl Log {
    pub fn new() -> Result<Self> {
        Ok(Self(Rc::new(tempfile::Builder::new().append(true).tempfile()?)))
    }

    fn writer(&self) -> Result<File> {
        Ok(self.0.as_file().try_clone()?)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.0.path()).unwrap_or_default()).into_owned()
    }

    pub fn last_lines(&self, count: usize) -> String {
        let text = self.text();
        let lines = Vec::from_iter(text.lines());
        lines[lines.len().saturating_sub(count)..].join("\n")
    }
}

pub struct Process {
    line: Line,
    child: Child,
    pidfd: OwnedFd,
    last_signal: Signal,
    pub log: Log,
}

impl Process {
    /// Starts a process that gets SIGTERM when it is dropped.
    pub fn start(line: &Line) -> Result<Self> {
        Self::start_with(line, Log::new()?, Signal::TERM)
    }

    /// Starts a process that appends to `log`, and gets `last_signal` when it is dropped.
    pub fn start_with(line: &Line, log: Log, last_signal: Signal) -> Result<Self> {
        interrupt::check()?;
        let mut command = line.command();
        command.stdout(log.writer()?).stderr(log.writer()?);
        // No destructor runs if we are killed, so the kernel is asked to send the signal then.
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || Ok(set_parent_process_death_signal(Some(last_signal))?))
        };
        let child = command.spawn().with_context(|| format!("cannot start {line}"))?;
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        Ok(Self { line: line.clone(), child, pidfd, last_signal, log })
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.check_running()?;
        Ok(pidfd_send_signal(&self.pidfd, signal)?)
    }

    /// Blocks in the kernel, since a loop that polls would disturb what is being measured.
    fn ends_within(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], timeout.as_ref()) == Ok(1)
    }

    pub fn is_running(&self) -> bool {
        !self.ends_within(Duration::ZERO)
    }

    pub fn check_running(&self) -> Result<()> {
        ensure!(self.is_running(), "{} has ended: {}", self.line, self.log.last_lines(20));
        Ok(())
    }

    /// Waits for the process to succeed, and returns all that it has printed.
    pub fn finish(mut self, timeout: Duration) -> Result<String> {
        let start = Instant::now();
        while !self.ends_within(Duration::from_secs(1)) {
            interrupt::check()?;
            ensure!(start.elapsed() < timeout, "{} timed out: {}", self.line, self.log.text());
        }
        ensure!(self.child.wait()?.success(), "{} failed: {}", self.line, self.log.text());
        Ok(self.log.text())
    }

    /// A field of `/proc/PID/status`, such as `VmRSS`, in KiB.
    pub fn memory_kib(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        let value = value.with_context(|| format!("{} has no {field}", self.line))?;
        Ok(value.trim_end_matches("kB").trim().parse()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The group's number is ours only until its leader has been waited for.
        if let Ok(None) = self.child.try_wait() {
            let (group, start) = (Pid::from_child(&self.child), Instant::now());
            let _ = kill_process_group(group, self.last_signal);
            while !self.ends_within(Duration::from_secs(1)) && start.elapsed() < TERMINATION_TIMEOUT
            {
            }
            let _ = kill_process_group(group, Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn shell(script: &str) -> Process {
        Process::start(&Line::new("sh -c").arg(script)).unwrap()
    }

    #[test]
    fn a_failure_shows_the_output() {
        assert_eq!(shell("echo a; echo b >&2").finish(Duration::MAX).unwrap(), "a\nb\n");
        let error = shell("echo $((6 * 7)); false").finish(Duration::MAX).unwrap_err();
        assert!(error.to_string().ends_with("failed: 42\n"), "{error}");
    }

    #[test]
    fn a_process_that_times_out_is_ended() {
        let process = shell("exec sleep 100");
        let folder = format!("/proc/{}", process.child.id());
        assert!(process.finish(Duration::ZERO).unwrap_err().to_string().contains("timed out"));
        assert!(!Path::new(&folder).exists());
    }
}
