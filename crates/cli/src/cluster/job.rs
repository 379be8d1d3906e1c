//! Running a program on a host as if it were this process's own child.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;

use softverbs_cluster::{Cluster, Error, Host, Job, Outcome, Session, SignalRelay};
use softverbs_cluster::{die_by, library_folder};

use crate::failure::Failure;
use crate::launch;

pub fn spawn(
    cluster: &Cluster,
    host: Host,
    command: Vec<OsString>,
    session: Session,
    streams: [BorrowedFd<'_>; 3],
) -> Result<Job, Failure> {
    let mut spec = cluster.job(host, command, session);
    let libraries = launch::library_variables(library_folder());
    spec.variables.extend(libraries.into_iter().map(|(name, value)| (name.into(), value)));
    cluster.spawn(host, &spec, streams).map_err(|error| match error {
        Error::Exec(errno) => {
            launch::cannot_run(&spec.command[0], &io::Error::from_raw_os_error(errno))
        }
        other => other.into(),
    })
}

/// Runs it with this process's standard streams, and passes signals on until it ends.
pub fn run(
    cluster: &Cluster,
    relay: &SignalRelay,
    host: Host,
    command: Vec<OsString>,
    session: Session,
) -> Result<Outcome, Failure> {
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let job =
        spawn(cluster, host, command, session, [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
    Ok(relay.wait(vec![job])?[0])
}

/// Gives this process the same end.
pub fn end_like(outcome: Outcome) -> Result<(), Failure> {
    match outcome {
        Outcome::Ended(status) if status.success() => Ok(()),
        Outcome::Ended(status) => match status.signal() {
            Some(signal) => die_by(signal),
            None => Err(Failure::silent(status.code().unwrap_or(1))),
        },
        Outcome::Lost(host) => {
            Err(Failure::new(format!("{host} has gone down")).with_status(128 + libc::SIGKILL))
        }
    }
}
