//! The change log: a keeper that remembers changes for processes that start later.
//!
//! The first change in a fabric starts it, and it ends with the last process. It is not the keeper
//! of the wire, whose clients it does not need: a device only reads it as it starts, and without
//! changes that costs a refused `connect`.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};
use softverbs_device::Management;
use softverbs_os::keeper::Entry;
use softverbs_os::wait::Countdown;
use softverbs_os::{self as os, Fd, keeper_constructor, unix};
use softverbs_proto::time::Time;
use softverbs_report::{Error, Result};

use super::ask::devices;
use super::message::{self, Unreadable};
use super::{Change, Request, own_user};

/// How long a device waits for a change log that is stopped, and a command for one that is starting.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 256;
/// Beyond this the oldest changes are forgotten.
const MAX_CHANGES: usize = 256;

/// In a keeper's argument, this follows the fabric's name if the change log is to last.
const LASTING: &str = "lasting";

// SAFETY: the constructor below enters it.
static KEEPER: Entry = unsafe { Entry::new("changes/", run) };
keeper_constructor!(KEEPER, "00101");

fn socket_name(fabric: &str) -> String {
    format!("softverbs/{fabric}/changes/2/{}", os::user())
}

/// The answer to each is all that has been recorded.
#[derive(Serialize, Deserialize)]
enum Query {
    Read,
    Record(Change),
    /// The change log is to go on when the fabric has no process.
    Last,
    /// The listener follows the answer, and the change log ends.
    TakeOver,
}

fn await_answer(socket: &Fd, limit: Duration) {
    Countdown::new(limit).wait_for(socket, PollFlags::IN);
}

fn exchange(socket: &Fd, query: &Query, limit: Duration) -> Option<Vec<Change>> {
    own_user(socket)?;
    message::send(socket, query).ok()?;
    await_answer(socket, limit);
    message::receive(socket).ok()
}

/// Makes the changes that the fabric has had. Faults are for a device that is being opened, and
/// that heard commands itself until `heard_until`.
pub(super) fn catch_up(device: &Management, heard_until: Option<Time>) {
    let mut log = None;
    // A change log that hands over hangs up on those whom it has not heard yet.
    for _ in 0..2 {
        let Ok(socket) = unix::connect(&socket_name(&device.env().settings.fabric)) else { break };
        log = exchange(&socket, &Query::Read, READ_TIMEOUT);
        if log.is_some() || !unix::has_hung_up(&socket) {
            break;
        }
    }
    let is_due = |change: &Change| match *change {
        Change::Link { .. } | Change::Speed { .. } => true,
        // It concerns only the faults that a closed device had at the time.
        Change::ClearFaults { at, .. } => heard_until.is_some_and(|until| at > until.as_nanos()),
        Change::AddFaults { .. } => heard_until.is_some(),
    };
    log.into_iter().flatten().filter(is_due).for_each(|change| _ = change.apply(device));
}

/// If there is no change log, one is started only if the change `is_news`.
pub(super) fn record(fabric: &str, change: &Change, is_news: bool) -> Result<()> {
    let (name, failed) = (socket_name(fabric), Error::os("record the change for later processes"));
    // A change log may be ending just as we come.
    for _ in 0..3 {
        let listener = unix::listen(&name).ok();
        if listener.is_some() && !is_news {
            return Ok(());
        }
        let Ok(socket) = unix::connect(&name) else { continue };
        if let Some(Err(error)) = listener.map(|it| launch(fabric, &it)) {
            return Err(failed(error));
        }
        if exchange(&socket, &Query::Record(change.clone()), WRITE_TIMEOUT).is_some()
            || devices(fabric).next().is_none()
        {
            return Ok(());
        } else if !unix::has_hung_up(&socket) {
            break;
        }
    }
    Err(failed(io::Error::other("the keeper does not answer")))
}

/// Sees to it that there is a change log, and that it lasts.
pub(super) fn start_lasting(fabric: &str) -> Result<()> {
    let launch = |listener: Fd| launch(&format!("{fabric}/{LASTING}"), &listener);
    let failed = Error::os("record the change for later processes");
    // A change log may be ending just as we come.
    for _ in 0..3 {
        match os::keeper::connect_or_launch(&socket_name(fabric), launch) {
            Ok(socket) if exchange(&socket, &Query::Last, WRITE_TIMEOUT).is_some() => return Ok(()),
            Ok(_) => {}
            Err(error) => return Err(failed(error)),
        }
    }
    Err(failed(io::Error::other("the keeper does not answer")))
}

/// The changes that a process would get if it started now.
pub fn recorded(fabric: &str) -> Vec<Change> {
    let socket = unix::connect(&socket_name(fabric)).ok();
    socket.and_then(|socket| exchange(&socket, &Query::Read, READ_TIMEOUT)).unwrap_or_default()
}

/// For a device that the change log has asked.
pub(super) fn start_successor(fabric: &str) -> io::Result<()> {
    launch(&format!("{fabric}/{}", std::process::id()), &unix::connect(&socket_name(fabric))?)
}

fn launch(argument: &str, socket: &Fd) -> io::Result<()> {
    std::hint::black_box(&CONSTRUCTOR);
    KEEPER.launch(argument, socket, Vec::new())
}

/// `argument` is the fabric's name, and for a successor a slash and the pid that has started it.
fn run(argument: &str, listener: Fd) {
    match argument.split_once('/') {
        Some((fabric, LASTING)) => {
            ChangeLog { lasts: true, ..ChangeLog::new(listener, Vec::new()) }.serve(fabric, None)
        }
        Some((fabric, pid)) => succeed(fabric, listener, pid.parse().unwrap_or_default()),
        None => ChangeLog::new(listener, Vec::new()).serve(argument, None),
    }
}

/// Takes the place of the change log at the other end of `predecessor`.
fn succeed(fabric: &str, predecessor: Fd, launcher: i32) {
    let Some(log) = exchange(&predecessor, &Query::TakeOver, WRITE_TIMEOUT) else { return };
    await_answer(&predecessor, WRITE_TIMEOUT);
    let received = unix::receive(&predecessor, &mut [0], RecvFlags::empty());
    if let Some(listener) = received.ok().and_then(|(_, mut fds)| fds.pop()) {
        ChangeLog::new(listener, log).serve(fabric, Some(launcher));
    }
}

struct ChangeLog {
    listener: Fd,
    log: Vec<Change>,
    waiting: VecDeque<Fd>,
    lasts: bool,
}

impl ChangeLog {
    fn new(listener: Fd, log: Vec<Change>) -> Self {
        // Callers check who listens, and whoever began to may be gone by then.
        unix::renew_credentials(&listener);
        Self { listener, log, waiting: VecDeque::new(), lasts: false }
    }

    /// Serves for as long as the fabric has a process, or until a successor has come.
    fn serve(mut self, fabric: &str, launcher: Option<i32>) {
        let mut asked = None;
        while !self.lasts {
            let mut all: Vec<_> = devices(fabric).map_while(Result::ok).collect();
            let justifies = |pid| Some(pid) == launcher || os::keeper::keeps_parent_waiting(pid);
            let found = all.iter().position(|&(pid, _)| justifies(pid));
            // One at a time is enough to watch.
            let Some((pid, device)) = all.drain(..).nth(found.unwrap_or(0)) else { return };
            if found.is_none() && asked.replace(pid) != Some(pid) {
                let _ = message::send(&device, &Request::StartChangeLog);
                // This connection will be hung up, so another is needed for watching.
                continue;
            }
            while !unix::has_hung_up(&device) {
                if !self.serve_callers() {
                    return;
                }
                self.await_caller(Some(&device));
            }
        }
        while self.serve_callers() {
            self.await_caller(None);
        }
    }

    /// The wait also ends if `device` hangs up.
    fn await_caller(&self, device: Option<&Fd>) {
        let sockets = self.waiting.iter().chain([&self.listener]).map(AsFd::as_fd);
        let mut fds: Vec<_> =
            sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        fds.extend(device.map(|device| PollFd::new(device, PollFlags::empty())));
        let _ = os::sched::idle(None, |timeout| poll(&mut fds, timeout));
    }

    /// Returns whether to go on.
    fn serve_callers(&mut self) -> bool {
        match unix::accept(&self.listener) {
            Ok(socket) if own_user(&socket).is_some() => self.waiting.push_back(socket),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(_) => return false,
        }
        let mut successor = None;
        for socket in std::mem::take(&mut self.waiting) {
            match message::receive(&socket) {
                Err(Unreadable::NotYet) => self.waiting.push_back(socket),
                Err(_) => {}
                Ok(Query::TakeOver) => successor = Some(socket),
                Ok(query) => {
                    self.lasts |= matches!(query, Query::Last);
                    if let Query::Record(change) = query {
                        change.record(&mut self.log);
                        self.log.drain(..self.log.len().saturating_sub(MAX_CHANGES));
                    }
                    let _ = message::send(&socket, &self.log);
                }
            }
        }
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING));
        !successor.is_some_and(|socket| {
            message::send(&socket, &self.log).is_ok()
                && unix::send(&socket, &[0], &[self.listener.as_fd()]).is_ok()
        })
    }
}
