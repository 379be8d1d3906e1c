//! A host's first process. It sets the host up, starts its jobs and reaps its orphans.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;

use rustix::fs::Access;
use rustix::process::{Pid, Rlimit, WaitOptions};

use super::device_files::DeviceFiles;
use super::identity;
use super::network::{Interfaces, Switches};
use crate::error::{Context, Error, Result};
use crate::folder;
use crate::layout::{Host, Rail};
use crate::linux::process::{self, Inheritance};
use crate::linux::signals::{self, SignalFd};
use crate::linux::user;
use crate::message::{self, JobSpec, Reply, Session, ToInit};
use crate::plan::Plan;

const NAMESPACES: i32 =
    libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;

/// What a host is started with.
pub struct Boot<'a> {
    pub plan: &'a Plan,
    pub cluster_id: u128,
    pub host: Host,
    pub pulled: &'a [Rail],
    /// The limit on open files that jobs get.
    pub file_limit: Rlimit,
}

struct RunningJob {
    pid: Pid,
    session: Session,
}

impl RunningJob {
    fn signal(&self, signal: i32) {
        match self.session {
            Session::Shared => signals::send(self.pid.as_raw_pid(), signal),
            // A process group with no parent in its session ignores the terminal's way of stopping it.
            Session::Own { .. } if signal == libc::SIGTSTP => self.signal(libc::SIGSTOP),
            Session::Own { .. } => signals::send(-self.pid.as_raw_pid(), signal),
        }
    }
}

struct Client {
    socket: OwnedFd,
    job: Option<RunningJob>,
}

struct Init {
    host: Host,
    file_limit: Rlimit,
    interfaces: Interfaces,
    device_files: DeviceFiles,
    keep_services: fn(bool),
    listener: OwnedFd,
    child_signals: SignalFd,
}

/// Runs the host, in a process that has a new pid namespace. Says on `report` whether it has come up.
pub fn run(boot: &Boot<'_>, report: OwnedFd) {
    process::set_name(c"softverbs-init");
    match Init::new(boot) {
        Ok(mut init) => {
            let _ = message::send(report, &Reply::Ok(()), &[]);
            let mut clients = Vec::new();
            while init.serve(&mut clients).is_ok() {}
        }
        Err(error) => _ = message::send(report, &Reply::Err(error), &[]),
    }
}

impl Init {
    fn new(&Boot { plan, cluster_id, host, pulled, file_limit }: &Boot<'_>) -> Result<Self> {
        let layout = plan.description.layout;
        let mut switches = Switches::open().to("reach the switches")?;
        process::unshare(NAMESPACES).to("make a host's namespaces")?;
        identity::assume(layout, host, cluster_id)?;
        let interfaces = Interfaces::connect(&mut switches, layout, host, pulled)
            .to("connect a host to a switch")?;
        let device_files = DeviceFiles::mount(&plan.driver).to("install the devices")?;
        user::drop_capabilities().to("drop the capabilities")?;
        let listener = message::listen(&folder::path(folder::socket(Some(host)))).to("listen")?;
        let child_signals = SignalFd::new([libc::SIGCHLD]).to("watch for children")?;
        let keep_services = plan.driver.keep_services;
        keep_services(true);
        Ok(Self {
            host,
            file_limit,
            interfaces,
            device_files,
            keep_services,
            listener,
            child_signals,
        })
    }

    /// Waits until something happens, and deals with it.
    fn serve(&mut self, clients: &mut Vec<Client>) -> io::Result<()> {
        (self.keep_services)(false);
        let timeout = self.device_files.keep_fresh();
        let own = [self.listener.as_fd(), self.child_signals.as_fd()];
        let sockets = clients.iter().map(|client| client.socket.as_fd());
        let fds: Vec<BorrowedFd<'_>> = own.into_iter().chain(sockets).collect();
        let readable = message::readable(&fds, Some(timeout))?;
        let mut has_spoken = readable[2..].iter();
        clients.retain_mut(|client| has_spoken.next() == Some(&false) || self.hear(client));
        if readable[0] {
            clients
                .extend(message::accept(&self.listener).map(|socket| Client { socket, job: None }));
        }
        while self.child_signals.next().is_some() {}
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let has_ended =
                |client: &mut Client| client.job.as_ref().is_some_and(|job| job.pid == pid);
            for client in clients.extract_if(.., has_ended) {
                let _ = message::send(client.socket, &status.as_raw(), &[]);
            }
        }
        Ok(())
    }

    /// Carries out a client's request. Returns whether the client is still there.
    fn hear(&mut self, client: &mut Client) -> bool {
        let reply = match (message::receive_with_fds(&client.socket), &client.job) {
            (Ok((ToInit::Run, fds)), None) => self.start(fds).map(|job| client.job = Some(job)),
            (Ok((ToInit::Refresh, _)), None) => (self.interfaces.await_carriers())
                .map(|()| (self.keep_services)(true))
                .and_then(|()| self.device_files.refresh())
                .to("refresh the devices' files"),
            (Ok((ToInit::Signal(signal), _)), Some(job)) => {
                job.signal(signal);
                return true;
            }
            (_, Some(job @ RunningJob { session: Session::Own { on_hangup }, .. })) => {
                job.signal(*on_hangup);
                job.signal(libc::SIGCONT);
                return false;
            }
            _ => return false,
        };
        // If the client has gone, the next read says so.
        let _ = message::send(&client.socket, &reply, &[]);
        true
    }

    fn start(&self, fds: Vec<OwnedFd>) -> Result<RunningJob> {
        let [spec, stdin, stdout, stderr] = <[_; 4]>::try_from(fds)
            .map_err(|_| Error::Refused(format!("{} has too many jobs", self.host)))?;
        let spec = JobSpec::from_file(spec).to("read the job")?;
        let (program, arguments) = spec.command.split_first().ok_or(Error::Exec(libc::ENOENT))?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(spec.variables.iter().cloned());
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        if let Some(folder) = spec.folder() {
            match rustix::fs::access(&folder, Access::EXEC_OK) {
                Ok(()) => _ = command.current_dir(folder),
                // The user may be in a folder that they could not enter again, and then so are we.
                Err(_) if std::env::current_dir().is_ok_and(|ours| ours == folder) => {}
                Err(error) => Err(error).to(format_args!("enter {folder:?} on {}", self.host))?,
            }
        }
        let JobSpec { session, umask, ignored_signals, .. } = spec;
        let own_session = session != Session::Shared;
        Inheritance { own_session, umask, ignored_signals, file_limit: self.file_limit }
            .give_to(&mut command);
        match command.spawn() {
            Ok(child) => Ok(RunningJob { pid: Pid::from_child(&child), session }),
            Err(error) => Err(Error::Exec(error.raw_os_error().unwrap_or(libc::EINVAL))),
        }
    }
}
