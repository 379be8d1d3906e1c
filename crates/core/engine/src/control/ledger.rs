//! The ledger: a keeper that remembers changes for processes that start later.
//!
//! The first change in a fabric starts it, and it ends with the last process. It is not the keeper
//! of the wire, whose clients it does not need: a device only reads it as it starts, and without
//! changes that costs a refused `connect`.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};

use super::ask::{await_any, devices};
use super::message::{self, Unreadable};
use super::{Change, Request, own_user};
use crate::keeper::Task;
use crate::node::Node;
use crate::os::fork::Fd;
use crate::os::{self, lock, unix};
use crate::{Error, Result, keeper};

/// How long a device waits for a ledger that is stopped, and a command for one that is starting.
const READ_PATIENCE: Duration = Duration::from_secs(1);
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 256;
/// The oldest make way.
const MAX_CHANGES: usize = 256;

fn socket_name(fabric: &str) -> String {
    format!("softverbs/{fabric}/ledger/2/{}", os::user())
}

/// The answer to each is all that has been recorded.
#[derive(Serialize, Deserialize)]
enum Query {
    Read,
    Record(Change),
    /// The listener follows the answer, and the ledger ends.
    TakeOver,
}

fn await_answer(socket: &Fd, patience: Duration) {
    let deadline = os::now() + patience;
    while !await_any([socket], deadline - os::now()) && os::now() < deadline {}
}

fn exchange(socket: &Fd, query: &Query, patience: Duration) -> Option<Vec<Change>> {
    own_user(socket)?;
    message::send(socket, query).ok()?;
    await_answer(socket, patience);
    message::receive(socket).ok()
}

/// Makes the changes that the fabric has had. A device that is only looked at needs no faults.
pub(crate) fn catch_up(node: &Arc<Node>, with_faults: bool) {
    let mut log = None;
    // A ledger that hands over hangs up on those whom it has not heard yet.
    for _ in 0..2 {
        let Ok(socket) = unix::connect(&socket_name(&node.settings.fabric)) else { break };
        log = exchange(&socket, &Query::Read, READ_PATIENCE);
        if log.is_some() || !unix::has_hung_up(&socket) {
            break;
        }
    }
    let heard_until = lock(&node.history.heard_until).as_nanos();
    let is_due = |change: &Change| match *change {
        Change::Link { .. } => true,
        // It concerns only the faults that a closed device had at the time.
        Change::ClearFaults { at, .. } => with_faults && at > heard_until,
        Change::AddFaults { .. } => with_faults,
    };
    log.into_iter().flatten().filter(is_due).for_each(|change| _ = change.apply(node));
}

/// If there is no ledger, one is started only if the change `is_news`.
pub(super) fn record(fabric: &str, change: &Change, is_news: bool) -> Result<()> {
    let (name, failed) = (socket_name(fabric), Error::os("record the change for later processes"));
    // A ledger may be ending just as we come.
    for _ in 0..3 {
        let listener = unix::listen(&name).ok();
        if listener.is_some() && !is_news {
            return Ok(());
        }
        let Ok(socket) = unix::connect(&name) else { continue };
        if let Some(Err(error)) = listener.map(|it| keeper::launch(Task::Ledger(fabric), it)) {
            return Err(failed(error));
        }
        if exchange(&socket, &Query::Record(change.clone()), WRITE_PATIENCE).is_some()
            || devices(fabric).next().is_none()
        {
            return Ok(());
        } else if !unix::has_hung_up(&socket) {
            break;
        }
    }
    Err(failed(io::Error::other("the keeper does not answer")))
}

/// For a device that the ledger has asked.
pub(super) fn start_successor(fabric: &str) -> io::Result<()> {
    let task = Task::NextLedger(fabric, std::process::id().cast_signed());
    keeper::launch(task, unix::connect(&socket_name(fabric))?)
}

pub(crate) fn run(fabric: &str, listener: Fd) {
    Ledger { listener, log: Vec::new(), waiting: VecDeque::new() }.serve(fabric, None);
}

/// Takes the place of the ledger at the other end of `predecessor`.
pub(crate) fn succeed(fabric: &str, predecessor: Fd, launcher: i32) {
    let Some(log) = exchange(&predecessor, &Query::TakeOver, WRITE_PATIENCE) else { return };
    await_answer(&predecessor, WRITE_PATIENCE);
    let received = unix::receive(&predecessor, &mut [0], RecvFlags::empty());
    if let Some(listener) = received.ok().and_then(|(_, mut fds)| fds.pop()) {
        Ledger { listener, log, waiting: VecDeque::new() }.serve(fabric, Some(launcher));
    }
}

struct Ledger {
    listener: Fd,
    log: Vec<Change>,
    waiting: VecDeque<Fd>,
}

impl Ledger {
    /// Serves for as long as the fabric has a process, or until a successor has come.
    fn serve(mut self, fabric: &str, launcher: Option<i32>) {
        let mut asked = None;
        loop {
            let mut all: Vec<_> = devices(fabric).map_while(Result::ok).collect();
            let justifies = |pid| Some(pid) == launcher || os::keeper::keeps_parent_waiting(pid);
            let found = all.iter().position(|&(pid, _)| justifies(pid));
            // One at a time is enough to watch.
            let Some((pid, device)) = all.drain(..).nth(found.unwrap_or(0)) else { return };
            if found.is_none() && asked.replace(pid) != Some(pid) {
                let _ = message::send(&device, &Request::StartLedger);
                // This connection will be hung up, so another is needed for watching.
                continue;
            }
            while !unix::has_hung_up(&device) {
                if !self.serve_callers() {
                    return;
                }
                let sockets = self.waiting.iter().chain([&self.listener]).map(AsFd::as_fd);
                let mut fds: Vec<_> =
                    sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                fds.push(PollFd::new(&device, PollFlags::empty()));
                let _ = os::sched::idle(None, |timeout| poll(&mut fds, timeout));
            }
        }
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
