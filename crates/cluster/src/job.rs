//! A command that runs on a host, and the client that stands for it.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::error::{Context, Result};
use crate::layout::Host;
use crate::linux::process;
use crate::linux::signals::{self, Received, SignalFd};
use crate::message::{self, Session, ToInit};

/// What a terminal sends to its whole foreground process group.
const FROM_TERMINAL: [i32; 4] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH];
/// What concerns the client itself.
const NOT_RELAYED: [i32; 12] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGCHLD,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGPIPE,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGXFSZ,
];

pub struct Job {
    pub(crate) socket: OwnedFd,
    pub(crate) host: Host,
    pub(crate) session: Session,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ended(ExitStatus),
    /// The job's host was killed, or the cluster was stopped.
    Lost(Host),
}

impl Outcome {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Ended(status) if status.success())
    }
}

impl Job {
    pub fn wait(self) -> Outcome {
        let status = message::receive(&self.socket).map(ExitStatus::from_raw);
        status.map_or(Outcome::Lost(self.host), Outcome::Ended)
    }

    fn pass_on(&self, &Received { signal, is_from_kernel }: &Received) {
        let has_it =
            self.session == Session::Shared && is_from_kernel && FROM_TERMINAL.contains(&signal);
        if !has_it {
            let _ = message::send(&self.socket, &ToInit::Signal(signal), &[]);
        }
    }
}

/// Passes this process's signals on to jobs.
pub struct SignalRelay {
    signals: SignalFd,
}

impl SignalRelay {
    /// From now on signals wait for [`Self::wait`]. Call it before starting any thread.
    pub fn new() -> Result<Self> {
        let is_relayed =
            |signal: &i32| !NOT_RELAYED.contains(signal) && !signals::is_ignored(*signal);
        let signals = SignalFd::new(signals::all().filter(is_relayed)).to("watch for signals")?;
        Ok(Self { signals })
    }

    /// Waits for all jobs, and returns their outcomes in the order in which they came.
    pub fn wait(&self, mut jobs: Vec<Job>) -> Result<Vec<Outcome>> {
        let shares_terminal = jobs.iter().any(|job| job.session == Session::Shared);
        let mut outcomes = Vec::new();
        while !jobs.is_empty() {
            let sockets = jobs.iter().map(|job| job.socket.as_fd());
            let fds: Vec<_> = sockets.chain([self.signals.as_fd()]).collect();
            let mut has_ended = message::readable(&fds, None).to("wait for a job")?.into_iter();
            outcomes.extend(jobs.extract_if(.., |_| has_ended.next() == Some(true)).map(Job::wait));
            while let Some(received) = self.signals.next() {
                jobs.iter().for_each(|job| job.pass_on(&received));
                if received.signal == libc::SIGTSTP {
                    signals::take_action(libc::SIGTSTP);
                    // The stop may have been ignored, and then no SIGCONT follows.
                    let resume = Received { signal: libc::SIGCONT, is_from_kernel: false };
                    jobs.iter().for_each(|job| job.pass_on(&resume));
                }
            }
        }
        if shares_terminal {
            // A shell in the cluster cannot give it back, since it cannot name our process group.
            process::take_abandoned_terminal();
        }
        Ok(outcomes)
    }
}
