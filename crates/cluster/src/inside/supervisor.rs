//! The cluster's first process. It owns the switches, and the power of the hosts.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::Mode;
use rustix::process::{Pid, Rlimit, WaitOptions};
use softverbs_os::unix;
use softverbs_os::wait::Countdown;

use super::init::{self, Boot};
use super::network::Switches;
use super::{identity, install};
use crate::error::{Context, Error, Result};
use crate::folder;
use crate::layout::{Host, Rail};
use crate::linux::process::{self, Close};
use crate::linux::signals::{self, SignalFd};
use crate::message::{self, Reply, ToSupervisor};
use crate::plan::Plan;

/// How long a client that has connected may keep the others waiting for its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct HostState {
    /// `None` while the host is off.
    init: Option<Pid>,
    /// The cables that are out, which stay so when the host restarts.
    pulled: Vec<Rail>,
}

pub struct Supervisor<'a> {
    plan: &'a Plan,
    cluster_id: u128,
    file_limit: Rlimit,
    switches: Switches,
    hosts: BTreeMap<Host, HostState>,
    listener: OwnedFd,
    /// The socket that has the cluster's name.
    name: Option<OwnedFd>,
}

impl<'a> Supervisor<'a> {
    /// Builds the cluster, in a process that has new user, pid, mount and network namespaces.
    pub fn new(plan: &'a Plan, name: Option<OwnedFd>) -> Result<Self> {
        process::set_name(c"softverbs-cluster");
        signals::reset(&[]);
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let file_limit = process::raise_file_limit();
        name.iter().for_each(unix::renew_credentials);

        let layout = plan.description.layout;
        install::install(plan)?;
        let mut switches = Switches::open().to("make the switches")?;
        switches.build(layout).to("make the switches")?;
        let listener = message::listen(&folder::path(folder::socket(None))).to("listen")?;
        let (cluster_id, hosts) = (identity::random_id(), BTreeMap::new());
        let mut supervisor = Self { plan, cluster_id, file_limit, switches, hosts, listener, name };
        // The hosts come up side by side.
        let reports: Result<Vec<_>> = layout.hosts().map(|host| supervisor.boot(host)).collect();
        reports?.into_iter().try_for_each(await_report).map(|()| supervisor)
    }

    /// Starts a host, and returns the socket on which it reports.
    fn boot(&mut self, host: Host) -> Result<OwnedFd> {
        let (ours, theirs) = message::pair().to("start a host")?;
        let (Self { plan, cluster_id, file_limit, .. }, state) = (&*self, self.hosts.get(&host));
        let pulled = state.map_or(&[][..], |state| &state.pulled);
        let boot = Boot { plan, cluster_id: *cluster_id, host, pulled, file_limit: *file_limit };
        let init = process::fork_into(libc::CLONE_NEWPID, || {
            // SAFETY: the init refers to no other descriptor of the supervisor's.
            if unsafe { process::close_descriptors(Close::Private, &[theirs.as_fd()]) }.is_ok() {
                init::run(&boot, theirs);
            }
        });
        self.hosts.entry(host).or_default().init = Some(init.to("make a host's pid namespace")?);
        Ok(ours)
    }

    /// Serves requests until the cluster is stopped, by one of them or by one of the `stop_signals`.
    pub fn serve(mut self, stop_signals: &[i32]) -> io::Result<()> {
        let signals = SignalFd::new(stop_signals.iter().copied())?;
        loop {
            let mut fds = vec![self.listener.as_fd(), signals.as_fd()];
            fds.extend(self.name.as_ref().map(AsFd::as_fd));
            let readable = message::readable(&fds, None)?;
            if readable[1] {
                return Ok(());
            }
            // A client connects to the name only to learn our pid.
            self.name.iter().for_each(|name| drop(unix::accept(name)));
            if let Some((client, request)) = readable[0].then(|| self.next_request()).flatten() {
                let is_last = matches!(request, ToSupervisor::Stop);
                let _ = message::send(client, &self.carry_out(request), &[]);
                if is_last {
                    return Ok(());
                }
            }
        }
    }

    fn next_request(&self) -> Option<(OwnedFd, ToSupervisor)> {
        let client = message::accept(&self.listener).ok()?;
        Countdown::new(REQUEST_TIMEOUT).wait_for(&client, PollFlags::IN).then_some(())?;
        message::receive(&client).ok().map(|request| (client, request))
    }

    fn carry_out(&mut self, request: ToSupervisor) -> Reply {
        // Someone outside may have killed an init.
        while let Ok(Some((pid, _))) = rustix::process::wait(WaitOptions::NOHANG) {
            self.hosts.values_mut().for_each(|state| _ = state.init.take_if(|init| *init == pid));
        }
        match request {
            ToSupervisor::Link { host, rails, up } => self.set_cables(host, &rails, up),
            ToSupervisor::Kill(host) => self.kill(host),
            ToSupervisor::Start(host) => self.restart(host),
            ToSupervisor::Stop => {
                let inits = self.hosts.values().filter_map(|state| state.init);
                inits.clone().for_each(|init| signals::send(init.as_raw_pid(), libc::SIGKILL));
                inits.for_each(process::reap);
                self.name = None;
                Ok(())
            }
        }
    }

    fn state(&mut self, host: Host) -> Result<&mut HostState> {
        self.hosts.get_mut(&host).ok_or_else(|| Error::Refused(format!("there is no {host}")))
    }

    fn set_cables(&mut self, host: Host, rails: &[Rail], up: bool) -> Reply {
        let state = self.state(host)?;
        state.pulled.retain(|rail| !rails.contains(rail));
        state.pulled.extend(rails.iter().filter(|_| !up));
        if state.init.is_none() {
            return Ok(());
        }
        rails.iter().try_for_each(|&rail| self.switches.plug(host, rail, up)).to("change a link")
    }

    /// The cables go first, so that peers hear nothing of the dying programs, as when the power fails.
    fn kill(&mut self, host: Host) -> Reply {
        let Some(init) = self.state(host)?.init.take() else { return Ok(()) };
        let mut rails = self.plan.description.layout.rails();
        let unplugged = rails.try_for_each(|rail| self.switches.plug(host, rail, false));
        signals::send(init.as_raw_pid(), libc::SIGKILL);
        process::reap(init);
        unplugged.to("pull a host's cables")
    }

    fn restart(&mut self, host: Host) -> Reply {
        if self.state(host)?.init.is_some() {
            return Ok(());
        }
        let mut rails = self.plan.description.layout.rails();
        rails.try_for_each(|rail| self.switches.remove_cable(host, rail)).to("remove a cable")?;
        await_report(self.boot(host)?)
    }
}

fn await_report(report: OwnedFd) -> Reply {
    message::receive(report).to("start a host")?
}
