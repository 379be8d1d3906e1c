//! The command's end of the control channel.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use softverbs_os::wait::Countdown;
use softverbs_os::{Fd, unix};
use softverbs_port::names::control_sockets;
use softverbs_report::{Error, Result};

use super::message::{self, Unreadable};
use super::{Request, own_user};

/// How long a process that is not stopped may take.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// How often to look whether those that are silent have been stopped.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What one open device said. A process with several gives an answer for each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// 0 for a process outside our pid namespace.
    pub pid: i32,
    pub outcome: Result<Value, Unanswered>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Unanswered {
    /// The request waits for the process to resume.
    #[error("it is stopped")]
    Stopped,
    /// The request waits here too.
    #[error("it does not answer")]
    Silent,
    #[error("{0}")]
    Refused(String),
}

/// Connects to each device that this user has open in `fabric`, and gives its process's id.
pub(super) fn devices(fabric: &str) -> impl Iterator<Item = Result<(i32, Fd)>> {
    control_sockets(fabric).filter_map(|name| match unix::connect(&name) {
        Ok(socket) => own_user(&socket).map(|peer| Ok((peer.pid, socket))),
        // Nobody, a holder whose queue is full, or a socket that is not ours.
        Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::PROTOTYPE) => None,
        Err(error) => Some(Err(Error::os("reach the running processes")(error))),
    })
}

/// Whether this user has any device open in `fabric`, in this network namespace.
pub fn is_any_open(fabric: &str) -> bool {
    devices(fabric).next().is_some()
}

/// Puts `request` to every device that this user has open in `fabric`, in this network namespace.
/// Returns within two seconds, with the answers in the order of their pids.
pub fn ask(fabric: &str, request: &Request) -> Result<Vec<Answer>> {
    tell(fabric, None, request).map(gather)
}

/// Sends `request` to the devices of process `only`, or of all, and gives the sockets.
pub(super) fn tell(fabric: &str, only: Option<i32>, request: &Request) -> Result<Vec<(i32, Fd)>> {
    let mut waiting = Vec::new();
    for device in devices(fabric) {
        let (pid, socket) = device?;
        if only.is_some_and(|only| only != pid) {
            continue;
        }
        match message::send(&socket, request) {
            Ok(()) => waiting.push((pid, socket)),
            Err(_) if unix::has_hung_up(&socket) => {}
            Err(error) => return Err(Error::os("send to a running process")(error)),
        }
    }
    Ok(waiting)
}

pub(super) fn gather(mut waiting: Vec<(i32, Fd)>) -> Vec<Answer> {
    let (mut countdown, mut answers) = (Countdown::new(ANSWER_TIMEOUT), Vec::new());
    while !waiting.is_empty() {
        let quiet = !await_any(waiting.iter().map(|(_, socket)| socket), STOP_CHECK_INTERVAL);
        let late = countdown.has_run_out();
        waiting.retain(|&(pid, ref socket)| {
            let outcome = match message::receive::<Result<Value, String>>(socket) {
                Ok(answer) => answer.map_err(Unanswered::Refused),
                Err(Unreadable::NotYet) if quiet && is_stopped(pid) => Err(Unanswered::Stopped),
                Err(Unreadable::NotYet) if late => Err(Unanswered::Silent),
                Err(Unreadable::NotYet) => return true,
                Err(Unreadable::HungUp) => return false,
                Err(error) => Err(Unanswered::Refused(error.to_string())),
            };
            answers.push(Answer { pid, outcome });
            false
        });
    }
    answers.sort_by_key(|answer| answer.pid);
    answers
}

/// Returns whether any of `sockets` has become readable within `limit`.
pub(super) fn await_any<'a>(sockets: impl IntoIterator<Item = &'a Fd>, limit: Duration) -> bool {
    let mut fds: Vec<_> = sockets.into_iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    poll(&mut fds, Timespec::try_from(limit).ok().as_ref()).is_ok_and(|ready| ready > 0)
}

/// Whether a signal or a debugger holds every thread of the process.
pub fn is_stopped(pid: i32) -> bool {
    let is_held = |thread: std::fs::DirEntry| {
        let stat = std::fs::read(thread.path().join("stat")).unwrap_or_default();
        // The state follows the thread's name, which may hold any byte.
        matches!(stat.rsplit(|&byte| byte == b')').next(), Some([b' ', b'T' | b't', ..]))
    };
    std::fs::read_dir(format!("/proc/{pid}/task")).is_ok_and(|all| all.flatten().all(is_held))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{Context, Settings};

    fn fabric_with_a_device() -> (String, Arc<Context>) {
        let fabric = format!("test-{:x}", softverbs_os::random());
        let settings = Settings { fabric: fabric.clone(), ..Settings::default() };
        (fabric, crate::devices::create(settings).unwrap().open().unwrap())
    }

    fn outcomes(fabric: &str) -> Vec<Result<Value, Unanswered>> {
        ask(fabric, &Request::Version).unwrap().into_iter().map(|answer| answer.outcome).collect()
    }

    #[test]
    fn stalled_commands_do_not_keep_a_device_from_answering() {
        let (fabric, _context) = fabric_with_a_device();
        let _stalled: Vec<_> = (0..40).map(|_| devices(&fabric).next().unwrap()).collect();
        assert_eq!(outcomes(&fabric), [Ok(env!("CARGO_PKG_VERSION").into())]);
    }

    #[test]
    fn a_silent_process_does_not_hang_the_command() {
        let (fabric, _context) = fabric_with_a_device();
        let _silent = unix::listen(&control_sockets(&fabric).last().unwrap()).unwrap();
        assert!(matches!(outcomes(&fabric)[..], [Ok(_), Err(Unanswered::Silent)]));
    }

    #[test]
    fn another_version_and_an_unknown_request_are_refused() {
        let (fabric, _context) = fabric_with_a_device();
        let complaint = |send: &dyn Fn(&Fd)| {
            let (_, socket) = devices(&fabric).next().unwrap().unwrap();
            send(&socket);
            assert!(await_any([&socket], Duration::from_secs(20)));
            message::receive::<Result<Value, String>>(&socket).unwrap().unwrap_err()
        };
        let versions = complaint(&|socket| unix::send(socket, b"svc\xff{}", &[]).unwrap());
        assert!(versions.contains("different versions"));
        let long = "x".repeat(1 << 20);
        assert!(complaint(&|socket| message::send(socket, &long).unwrap()).contains(&long));
    }
}
