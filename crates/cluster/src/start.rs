//! Starting a cluster.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use softverbs_os::unix;

use crate::cluster::Cluster;
use crate::denial::Denial;
use crate::error::{Context, Error, Result};
use crate::folder;
use crate::inside::supervisor;
use crate::linux::process::{self, Close};
use crate::linux::{signals, user};
use crate::message::{self, Reply};
use crate::plan::Plan;

const NAMESPACES: i32 =
    libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWNET;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// The cluster ends with this process, however that ends.
    Attached,
    /// It stays until it is stopped.
    Detached,
}

/// The supervisor of a cluster that this process has started. Dropping it ends an attached cluster, and
/// waits until all its processes have gone.
pub struct Supervisor {
    pid: Pid,
    lifetime: Lifetime,
}

impl Supervisor {
    /// Returns when all hosts are up. Call it before starting any thread.
    pub fn start(plan: &Plan, lifetime: Lifetime) -> Result<Self> {
        Self::try_to_start(plan, lifetime).map_err(|error| match &error {
            Error::System { action, errno: Some(errno), .. } => {
                Denial::explain(action, *errno).map_or(error, Error::Denied)
            }
            _ => error,
        })
    }

    fn try_to_start(plan: &Plan, lifetime: Lifetime) -> Result<Self> {
        process::fill_standard_streams();
        let name = plan.description.name.as_deref().map(claim).transpose()?;
        let (ours, theirs) = message::pair().to("start the cluster")?;
        let pid = process::fork_into(NAMESPACES, || supervise(plan, lifetime, name, theirs));
        // Until the cluster is up, a failure ends it.
        let mut supervisor =
            Self { pid: pid.to("make a user namespace")?, lifetime: Lifetime::Attached };
        user::map_ids(supervisor.pid).to("map the user")?;
        message::send(&ours, &(), &[]).to("start the cluster")?;
        message::receive::<Reply>(&ours).to("start the cluster")??;
        supervisor.lifetime = lifetime;
        Ok(supervisor)
    }

    pub fn cluster(&self) -> Result<Cluster> {
        Cluster::of_supervisor(self.pid.as_raw_pid())
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if self.lifetime == Lifetime::Attached {
            signals::send(self.pid.as_raw_pid(), libc::SIGKILL);
            process::reap(self.pid);
        }
    }
}

fn claim(name: &str) -> Result<OwnedFd> {
    match unix::listen(&(folder::name_prefix() + name)) {
        Err(Errno::ADDRINUSE) => Err(Error::Refused(format!(
            "the cluster {name} is running already; `softverbs cluster stop {name}` ends it"
        ))),
        outcome => (outcome.map_err(Into::into))
            .and_then(|socket| socket.as_fd().try_clone_to_owned())
            .to("name the cluster"),
    }
}

/// The life of the new process.
fn supervise(plan: &Plan, lifetime: Lifetime, name: Option<OwnedFd>, starter: OwnedFd) {
    let (close, stop_signals) = match lifetime {
        Lifetime::Attached => {
            let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
            // Signals for the starter's process group are the command's to deal with.
            (Close::Private, &[][..])
        }
        Lifetime::Detached => {
            let _ = rustix::process::setsid();
            let _ = rustix::process::chdir("/");
            (Close::All, &[libc::SIGTERM, libc::SIGINT][..])
        }
    };
    let keep: Vec<_> = name.iter().chain([&starter]).map(AsFd::as_fd).collect();
    // SAFETY: the supervisor refers to no other descriptor of the starter's.
    let closed = unsafe { process::close_descriptors(close, &keep) };
    // The starter speaks once it has mapped the user. If it has died by now, this fails.
    if closed.and_then(|()| message::receive::<()>(&starter)).is_err() {
        return;
    }
    match supervisor::Supervisor::new(plan, name) {
        Ok(supervisor) => {
            let reported = message::send(starter, &Reply::Ok(()), &[]);
            let _ = reported.and_then(|()| supervisor.serve(stop_signals));
        }
        Err(error) => _ = message::send(starter, &Reply::Err(error), &[]),
    }
}
