//! The ledger: a keeper that remembers changes for processes that start later.
//!
//! The first change in a fabric starts it, and it ends with the last process. It is not the keeper
//! of the wire, whose clients it does not need: a device only reads it as it starts, and without
//! changes that costs a refused `connect`.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::ask::{await_any, devices};
use super::message::{self, Unreadable};
use super::{Change, own_user};
use crate::node::Node;
use crate::os::fork::Fd;
use crate::os::{self, lock, unix};
use crate::{Error, Result, keeper};

/// What a keeper's task begins with if it is to be the ledger. No fabric's name has a slash.
pub(crate) const TASK: &str = "ledger/";
/// How long a device waits for a ledger that is stopped, and a command for one that is starting.
const READ_PATIENCE: Duration = Duration::from_secs(1);
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 256;
/// The oldest make way.
const MAX_CHANGES: usize = 256;

fn socket_name(fabric: &str) -> String {
    format!("softverbs/{fabric}/ledger/{}", rustix::process::geteuid().as_raw())
}

/// Has `change` recorded, if there is one, and returns all that is.
fn exchange(socket: &Fd, change: Option<&Change>, patience: Duration) -> Option<Vec<Change>> {
    own_user(socket)?;
    message::send(socket, &change).ok()?;
    let deadline = os::now() + patience;
    while !await_any([socket], deadline - os::now()) && os::now() < deadline {}
    message::receive(socket).ok()
}

/// Makes the changes that the fabric has had. A device that is only looked at needs no faults.
pub(crate) fn catch_up(node: &Arc<Node>, with_faults: bool) {
    let socket = unix::connect(&socket_name(&node.settings.fabric));
    let log = socket.ok().and_then(|socket| exchange(&socket, None, READ_PATIENCE));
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
        if let Some(Err(error)) = listener.map(|it| keeper::launch(&format!("{TASK}{fabric}"), it))
        {
            return Err(failed(error));
        }
        if exchange(&socket, Some(change), WRITE_PATIENCE).is_some()
            || devices(fabric).next().is_none()
        {
            return Ok(());
        } else if !unix::has_hung_up(&socket) {
            break;
        }
    }
    Err(failed(io::Error::other("the keeper does not answer")))
}

/// Serves for as long as the fabric has a process.
pub(crate) fn run(fabric: &str, listener: &OwnedFd) {
    let (mut log, mut waiting) = (Vec::new(), VecDeque::new());
    // One at a time is enough to watch.
    while let Some(Ok((_, device))) = devices(fabric).next() {
        while !unix::has_hung_up(&device) {
            match unix::accept(listener) {
                Ok(socket) if own_user(&socket).is_some() => waiting.push_back(socket),
                Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) => return,
            }
            waiting.retain(|socket| !serve(socket, &mut log));
            waiting.drain(..waiting.len().saturating_sub(MAX_WAITING));
            let sockets = waiting.iter().map(AsFd::as_fd).chain([listener.as_fd()]);
            let mut fds: Vec<_> =
                sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            fds.push(PollFd::new(&device, PollFlags::empty()));
            let _ = os::sched::idle(None, |timeout| poll(&mut fds, timeout));
        }
    }
}

/// Returns `false` if the request has not come yet.
fn serve(socket: &Fd, log: &mut Vec<Change>) -> bool {
    match message::receive::<Option<Change>>(socket) {
        Err(Unreadable::NotYet) => return false,
        Err(_) => {}
        Ok(change) => {
            change.into_iter().for_each(|change| change.record(log));
            log.drain(..log.len().saturating_sub(MAX_CHANGES));
            let _ = message::send(socket, log);
        }
    }
    true
}
