//! Child processes that have a time limit, keep their output and never outlive their test.

use std::cell::RefCell;
use std::fmt::Write;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::summary;

/// The longest that anything may take, unless a test says otherwise.
const TIME_LIMIT: Duration = Duration::from_secs(90);

/// Waits until `probe` yields something.
#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} in vain for {what}");
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(20)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_within(TIME_LIMIT, what, || condition().then_some(()));
}

/// A command line, with all that it has printed.
struct Record {
    title: String,
    file: File,
}

impl Record {
    fn output(&self) -> String {
        let bytes = std::fs::read(format!("/proc/self/fd/{}", self.file.as_raw_fd())).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

thread_local! {
    static TRANSCRIPT: RefCell<Vec<Rc<Record>>> = RefCell::default();
}

/// The end of the output of each process that this thread's test started.
pub fn take_transcript() -> String {
    let mut text = String::new();
    for record in TRANSCRIPT.take() {
        let output = record.output();
        let lines: Vec<_> = output.lines().collect();
        if !lines.is_empty() {
            writeln!(text, "$ {}", record.title).unwrap();
        }
        for line in &lines[lines.len().saturating_sub(20)..] {
            writeln!(text, "    {line}").unwrap();
        }
    }
    text
}

pub struct Process {
    child: Child,
    record: Rc<Record>,
    /// What ends the process and its group if the test does not wait for it.
    pub last_signal: Signal,
    /// Whether its output shows that a failure is a peer's known bug. Each use is reported.
    pub is_excused: fn(&str) -> bool,
}

impl Process {
    pub fn start(title: String, command: &mut Command) -> Self {
        let file = tempfile::tempfile().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file.try_clone().unwrap())
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {title}: {error}"));
        let record = Rc::new(Record { title, file });
        TRANSCRIPT.with_borrow_mut(|all| all.push(record.clone()));
        Process { child, record, last_signal: Signal::KILL, is_excused: |_| false }
    }

    pub fn output(&self) -> String {
        self.record.output()
    }

    /// The length of the output so far.
    pub fn printed(&self) -> u64 {
        self.record.file.metadata().unwrap().len()
    }

    /// Whether the main thread is blocked.
    pub fn is_asleep(&self) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id()));
        stat.is_ok_and(|stat| stat.contains(") S "))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits for `condition`, which cannot come true once the process has ended.
    #[track_caller]
    pub fn reaches(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        wait_until(what, || {
            let status = self.status();
            let reached = condition(self);
            assert!(reached || status.is_none(), "`{}` ended before {what}", self.record.title);
            reached
        });
    }

    #[track_caller]
    pub fn prints(&mut self, text: &str) {
        self.reaches(&format!("printing {text:?}"), |process| process.output().contains(text));
    }

    #[track_caller]
    pub fn ends_within(&mut self, limit: Duration) -> ExitStatus {
        wait_within(limit, &format!("the end of `{}`", self.record.title), || self.status())
    }

    #[track_caller]
    pub fn ends(&mut self) -> ExitStatus {
        self.ends_within(TIME_LIMIT)
    }

    /// Waits for success and returns the output.
    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        let (status, output) = (self.ends(), self.output());
        let is_well = status.success() || (self.is_excused)(&output);
        assert!(is_well, "`{}` ended with {status}", self.record.title);
        if !status.success() {
            let title = &self.record.title;
            summary::excuse(format!("`{title}` ended with {status}, by a known bug of the peer"));
        }
        output
    }
}

/// Waits for all to succeed, but stops at the first failure, which may leave the others hanging.
#[track_caller]
pub fn all_succeed<const N: usize>(mut processes: [Process; N]) -> [String; N] {
    wait_until("the programs to end", || {
        let ended =
            processes.iter_mut().filter_map(|process| process.status().map(|_| process.succeeds()));
        ended.count() == N
    });
    processes.map(|process| process.output())
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), self.last_signal);
            let _ = self.child.wait();
        }
    }
}
