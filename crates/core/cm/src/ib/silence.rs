//! Requests to other hosts that get no answer. They are rejected if the host has nothing on its RoCE
//! port, as it would itself reject them if it had an adapter.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use softverbs_os as os;
use softverbs_port::closed_port;
use softverbs_proto::cm::Route;
use softverbs_proto::time::Time;
use softverbs_wire::cm::CommId;

use super::state::IbCm;
use crate::common::{WatchedFd, listen_grace, watch};

/// Most requests have been answered by then, and cost no probe.
const MIN_SILENCE: Duration = Duration::from_millis(20);
/// Linux sends one ICMP error a second to each host, once it has sent a few.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct SilentHosts {
    /// Requests, oldest first, each with the time from which its silence counts.
    recent: VecDeque<(Time, CommId, Route)>,
    probes: HashMap<Route, Probe>,
}

/// All silent requests to one host share a probe, and so a descriptor.
#[derive(Default)]
struct Probe {
    requests: Vec<CommId>,
    socket: Option<WatchedFd>,
    repeat_at: Time,
}

impl SilentHosts {
    pub fn next_due(&self) -> Option<Time> {
        let repeats = self.probes.values().map(|probe| probe.repeat_at);
        self.recent.front().map(|&(due, ..)| due).into_iter().chain(repeats).min()
    }
}

impl IbCm {
    /// A request has been sent by `route`. It gets the longer grace, since a server that is late has
    /// yet to start its host's keeper.
    pub(super) fn await_answer(&mut self, request: CommId, route: Route) {
        let due = os::now() + listen_grace(&self.ids.host, true).max(MIN_SILENCE);
        self.silent_hosts.recent.push_back((due, request, route));
    }

    pub(super) fn probe_silent_hosts(&mut self, now: Time) {
        let Self { manager: Some(manager), silent_hosts, ids, owners, this, .. } = self else {
            return;
        };
        let SilentHosts { recent, probes } = silent_hosts;
        while let Some((_, request, route)) = recent.pop_front_if(|(due, ..)| *due <= now) {
            probes.entry(route).or_default().requests.push(request);
        }
        // A fault that has lost the request stands for a network that would lose the probe too.
        let is_silent = |request: &CommId| {
            let record = owners.get(request).and_then(|id| ids.records.get(id));
            manager.is_unanswered(*request) && record.is_some_and(|it| it.injected.is_none())
        };
        probes.retain(|_, probe| {
            probe.requests.retain(is_silent);
            !probe.requests.is_empty()
        });
        for (&route, probe) in probes.iter_mut().filter(|(_, probe)| probe.repeat_at <= now) {
            let on_error = move |cm: &mut Self, socket: BorrowedFd| {
                cm.end_probe(route, closed_port::is_reported(socket));
                true
            };
            let socket = ids.host.probe_port(&route);
            probe.socket = socket.and_then(|it| watch(&ids.host, this, it, on_error).ok());
            probe.repeat_at = now + PROBE_INTERVAL;
        }
    }

    fn end_probe(&mut self, route: Route, is_closed: bool) {
        let probes = &mut self.silent_hosts.probes;
        if !is_closed {
            probes.entry(route).and_modify(|probe| probe.socket = None);
        } else if let Some((probe, manager)) = probes.remove(&route).zip(self.manager.as_mut()) {
            probe.requests.into_iter().for_each(|it| manager.handle_closed_port(os::now(), it));
        }
    }
}
