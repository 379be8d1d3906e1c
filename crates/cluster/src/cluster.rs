//! A running cluster, as its clients see it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use serde::Serialize;
use softverbs_config::cluster::FOLDER;
use softverbs_os::unix;

use crate::error::{Context, Error, Result};
use crate::folder::{self, DESCRIPTION, Description, HOSTFILE, PROGRAMS};
use crate::job::Job;
use crate::layout::{Host, Layout, Rail};
use crate::linux::{process, signals};
use crate::message::{self, JobSpec, Reply, Session, ToInit, ToSupervisor};

/// What `execvp` searches where there is no `PATH`, and the folders of administrators' tools.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub struct Cluster {
    /// The cluster's folder, by a path that leads there from this process.
    folder: PathBuf,
    description: Description,
}

impl Cluster {
    fn open(folder: PathBuf) -> io::Result<Self> {
        let description = serde_json::from_slice(&std::fs::read(folder.join(DESCRIPTION))?)?;
        process::fill_standard_streams();
        Ok(Self { folder, description })
    }

    /// The cluster that this process is in.
    pub fn current() -> Result<Option<Self>> {
        match Self::open(FOLDER.into()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some).to("read the cluster's description"),
        }
    }

    pub(crate) fn of_supervisor(pid: i32) -> Result<Self> {
        Self::open(format!("/proc/{pid}/root{FOLDER}").into()).to("reach the cluster")
    }

    /// This user's cluster of that name, from outside it.
    pub fn named(name: &str) -> Result<Self> {
        let socket = unix::connect(&(folder::name_prefix() + name)).ok();
        // The supervisor accepts once the cluster is up, and then hangs up.
        let socket = socket.filter(|socket| unix::is_own_user(socket));
        socket.iter().for_each(|socket| drop(message::readable(&[socket.as_fd()], None)));
        match socket.map(unix::credentials) {
            Some(Ok(supervisor)) => Self::of_supervisor(supervisor.pid),
            _ => Err(Error::Refused(format!("no cluster of yours is named {name:?}"))),
        }
    }

    /// The names of this user's clusters.
    pub fn names() -> BTreeSet<String> {
        let table = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
        let (table, prefix) =
            (String::from_utf8_lossy(&table), format!(" @{}", folder::name_prefix()));
        table.lines().filter_map(|line| Some(line.split_once(&prefix)?.1.into())).collect()
    }

    pub fn name(&self) -> Option<&str> {
        self.description.name.as_deref()
    }

    /// Where this process finds a file that has the absolute `path` on the hosts.
    pub fn reach(&self, path: &Path) -> PathBuf {
        path.strip_prefix(FOLDER).map_or(path.into(), |name| self.folder.join(name))
    }

    pub fn layout(&self) -> Layout {
        self.description.layout
    }

    pub fn keeps_counters(&self) -> bool {
        self.description.keeps_counters
    }

    fn is_inside(&self) -> bool {
        self.folder == Path::new(FOLDER)
    }

    /// The host that this process is on, unless it is outside the cluster.
    pub fn own_host(&self) -> Option<Host> {
        let name = std::fs::read_to_string("/etc/hostname").ok().filter(|_| self.is_inside())?;
        self.layout().host(name.trim()).ok()
    }

    pub fn is_on(&self, host: Host) -> bool {
        self.connect(Some(host)).is_ok()
    }

    /// Connects to a host's init, or else to the supervisor.
    fn connect(&self, host: Option<Host>) -> Result<OwnedFd> {
        match (message::connect(&self.folder.join(folder::socket(host))), host) {
            (Err(error), Some(host)) if error.kind() == ErrorKind::ConnectionRefused => {
                Err(Error::Off(host))
            }
            (outcome, _) => outcome.to("reach the cluster"),
        }
    }

    fn request(
        &self,
        to: Option<Host>,
        request: &impl Serialize,
        fds: &[BorrowedFd<'_>],
    ) -> Result<OwnedFd> {
        let socket = self.connect(to)?;
        let reply =
            message::send(&socket, request, fds).and_then(|()| message::receive::<Reply>(&socket));
        match (reply, to) {
            (Err(_), Some(host)) if unix::has_hung_up(&socket) => Err(Error::Off(host)),
            (reply, _) => reply.to("reach the cluster")?.map(|()| socket),
        }
    }

    /// Plugs cables in or pulls them. When this returns, the host's interfaces and files show it.
    pub fn set_cables(&self, host: Host, rails: Vec<Rail>, up: bool) -> Result<()> {
        self.request(None, &ToSupervisor::Link { host, rails, up }, &[])?;
        self.refresh(host)
    }

    /// Brings the files of a host's devices up to date, unless it is off.
    pub fn refresh(&self, host: Host) -> Result<()> {
        match self.request(Some(host), &ToInit::Refresh, &[]) {
            Ok(_) | Err(Error::Off(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Cuts a host's power, unless it is off.
    pub fn kill(&self, host: Host) -> Result<()> {
        self.request(None, &ToSupervisor::Kill(host), &[]).map(drop)
    }

    /// Starts a host, unless it is on.
    pub fn start(&self, host: Host) -> Result<()> {
        self.request(None, &ToSupervisor::Start(host), &[]).map(drop)
    }

    /// When this returns, the hosts' processes have gone and the name is free.
    pub fn stop(&self) -> Result<()> {
        self.request(None, &ToSupervisor::Stop, &[]).map(drop)
    }

    /// A job for `host` that has this process's folder, variables, umask and ignored signals.
    pub fn job(&self, host: Host, command: Vec<OsString>, session: Session) -> JobSpec {
        let umask = rustix::process::umask(Mode::from_raw_mode(0o077));
        rustix::process::umask(umask);
        JobSpec {
            command,
            variables: self.variables(host).into_iter().collect(),
            session,
            folder: std::env::current_dir().ok().map(Into::into),
            umask: umask.as_raw_mode(),
            ignored_signals: signals::all().filter(|&signal| signals::is_ignored(signal)).collect(),
        }
    }

    fn variables(&self, host: Host) -> BTreeMap<OsString, OsString> {
        let Description { layout, default_variables, replaced_variables, .. } = &self.description;
        let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
        if !self.is_inside() {
            variables.retain(|name, _| replaced_variables.iter().all(|it| name != it.as_str()));
        }
        for (name, value) in default_variables {
            variables.entry(name.into()).or_insert(value.into());
        }
        let (programs, path) = (folder::path(PROGRAMS), variables.remove(&OsString::from("PATH")));
        let path = path.unwrap_or(DEFAULT_PATH.into());
        let others = std::env::split_paths(&path).filter(|folder| *folder != programs);
        let path = std::env::join_paths([programs.clone()].into_iter().chain(others));
        let hosts: Vec<_> = layout.hosts().map(|host| host.to_string()).collect();
        let own: [(&str, OsString); 4] = [
            ("PATH", path.expect("the entries have come from one variable")),
            ("SOFTVERBS_HOST", host.to_string().into()),
            ("SOFTVERBS_HOSTS", hosts.join(",").into()),
            ("SOFTVERBS_HOSTFILE", HOSTFILE.into()),
        ];
        variables.extend(own.map(|(name, value)| (name.into(), value)));
        variables.entry("HOSTNAME".into()).and_modify(|name| *name = host.to_string().into());
        variables
    }

    /// Starts a job with these standard streams.
    pub fn spawn(&self, host: Host, spec: &JobSpec, streams: [BorrowedFd<'_>; 3]) -> Result<Job> {
        let (file, [stdin, stdout, stderr]) = (spec.to_file().to("write down the job")?, streams);
        let socket =
            self.request(Some(host), &ToInit::Run, &[file.as_fd(), stdin, stdout, stderr])?;
        Ok(Job { socket, host, session: spec.session })
    }
}
