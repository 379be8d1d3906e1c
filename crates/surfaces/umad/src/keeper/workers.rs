//! The two threads that may wait: one answers for the host's adapters, and one for the switches.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::Duration;

use rustix::event::Timespec;
use softverbs_engine::time::Time;
use softverbs_mad::agents::{self, Answer};
use softverbs_mad::{Change, Class, Destination, Packet, Status, follow_directed_route};
use softverbs_os::wait::{Countdown, EventFd};
use softverbs_os::{self as os, Fd};

use super::host::{self, Host};
use super::port::Port;
use super::survey::{CLUSTER_TIMEOUT, Query, Surveyor};
use crate::call;

/// Beyond this a job is dropped, as a port with no receive drops a MAD.
const MAX_JOBS: usize = 4096;

pub enum AdapterJob {
    Request(Arc<Port>, Box<Packet>),
    PkeyViolation(Arc<Port>),
    /// The keeper of another host of the cluster has connected.
    ClusterQuery(Fd),
    /// A query has come for the ports that have the socket's address.
    NetworkQuery(Arc<UdpSocket>, SocketAddr, Query),
}

/// A port has sent a packet to its switch, or by a directed route.
pub struct SwitchJob {
    pub port: Arc<Port>,
    pub packet: Packet,
    /// When a program last opened a port. It sees all that had happened by then.
    pub not_before: Time,
}

pub enum Outcome {
    /// What the built-in agents of the port make of the packet.
    AdapterAnswer(Option<Answer>),
    SwitchAnswer(Answer),
    /// The packet's directed route leads to this LID.
    Routed(u16),
}

/// The GUID of the job's port, its packet, and what has become of that.
pub type Done = (u64, Packet, Outcome);

#[derive(Clone)]
struct Reporter {
    done: Sender<Done>,
    wake: Arc<EventFd>,
}

impl Reporter {
    fn report(&self, port: &Port, packet: Packet, outcome: Outcome) {
        let _ = self.done.send((port.guid(), packet, outcome));
        self.wake.notify();
    }
}

pub struct Workers {
    pub adapters: SyncSender<AdapterJob>,
    pub switches: SyncSender<SwitchJob>,
    pub done: Receiver<Done>,
    /// It is readable when `done` has something.
    pub wake: Arc<EventFd>,
}

impl Workers {
    pub fn start(host: &Arc<Host>) -> io::Result<Self> {
        let ((sender, done), wake) = (mpsc::channel(), Arc::new(EventFd::new()?));
        let reporter = Reporter { done: sender, wake: Arc::clone(&wake) };
        let (mut surveyor, host, other) =
            (Surveyor::new(Arc::clone(host)), Arc::clone(host), reporter.clone());
        let adapters = spawn("adapters", move |job| serve_adapter(&host, job, &reporter))?;
        let switches = spawn("switches", move |job| serve_switch(&mut surveyor, job, &other))?;
        Ok(Self { adapters, switches, done, wake })
    }
}

fn spawn<J: Send + 'static>(
    name: &str,
    mut serve: impl FnMut(J) + Send + 'static,
) -> io::Result<SyncSender<J>> {
    let (sender, jobs) = mpsc::sync_channel(MAX_JOBS);
    let work = move || loop {
        let limit = |timeout: Option<&Timespec>| timeout.and_then(|&it| it.try_into().ok());
        match os::sched::idle(None, |it| jobs.recv_timeout(limit(it).unwrap_or(Duration::MAX))) {
            Ok(job) => serve(job),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    };
    os::spawn(name, work).map(|()| sender)
}

/// The answer stands only if all its changes are made.
fn after_changes(
    request: &Packet,
    mut answer: Answer,
    make: impl FnMut((u8, Change)) -> bool,
) -> Answer {
    match std::mem::take(&mut answer.changes).into_iter().all(make) {
        true => answer,
        false => Answer::failure(&request.mad, Status::BUSY),
    }
}

fn serve_adapter(host: &Host, job: AdapterJob, reporter: &Reporter) {
    match job {
        AdapterJob::Request(port, packet) => {
            let mut ports = host.ports();
            ports.retain(|other| other.info.node_guid == port.info.node_guid);
            let detail = agents::detail_needed(&packet.mad, false);
            let node: Vec<_> = ports.iter().map(|port| host.describe(port, detail)).collect();
            let make = |(number, change)| {
                ports
                    .iter()
                    .find(|it| it.info.number == number)
                    .is_some_and(|it| host.apply(it, change))
            };
            let answer = agents::answer_as_adapter(&packet.mad, &node, port.info.number);
            let answer = answer.map(|answer| after_changes(&packet, answer, make));
            reporter.report(&port, *packet, Outcome::AdapterAnswer(answer));
        }
        AdapterJob::PkeyViolation(port) => host::count_pkey_violation(&port),
        AdapterJob::ClusterQuery(socket) => {
            let message = call::await_message(&socket, &mut Countdown::new(CLUSTER_TIMEOUT));
            if let Some(query) =
                message.ok().and_then(|it| serde_json::from_slice::<Query>(&it.bytes).ok())
            {
                let answer = query.answer(host, |port| port.interface == query.interface);
                let _ = call::send(&socket, 0, &answer, None);
            }
        }
        AdapterJob::NetworkQuery(socket, asker, query) => {
            let own = socket.local_addr().ok().map(|it| it.ip());
            let _ = socket.send_to(&query.answer(host, |port| Some(port.address) == own), asker);
        }
    }
}

fn serve_switch(surveyor: &mut Surveyor, job: SwitchJob, reporter: &Reporter) {
    let SwitchJob { port, mut packet, not_before } = job;
    let Some(view) = surveyor.view(&port, agents::detail_needed(&packet.mad, true), not_before)
    else {
        return;
    };
    let destination = match packet.mad.class() {
        Class::DIRECTED => {
            follow_directed_route(&mut packet.mad, &view.subnet, view.own_cable, packet.dlid)
        }
        _ => Some(Destination::Switch),
    };
    let outcome = match destination {
        None => None,
        Some(Destination::Lid(lid)) => Some(Outcome::Routed(lid)),
        Some(Destination::Switch) => {
            let answer = agents::answer_as_switch(&packet.mad, &view.subnet, view.own_cable);
            let make = |change| surveyor.change(&port, &view, change);
            answer.map(|answer| Outcome::SwitchAnswer(after_changes(&packet, answer, make)))
        }
    };
    if let Some(outcome) = outcome {
        reporter.report(&port, packet, outcome);
    }
}
