//! Finding out what is cabled to a port's switch, by asking the other hosts' keepers.
//!
//! A cluster's hosts are asked through its folder, so a host that is off is known at once, and one
//! whose cable is pulled still answers. Elsewhere the question goes by UDP to each host that the
//! configuration lists, and by broadcast to the IP subnet.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use softverbs_config::cluster;
use softverbs_engine::time::Time;
use softverbs_mad::{Change, Detail, EndPort, Subnet};
use softverbs_os::wait::Countdown;
use softverbs_os::{self as os, Fd};

use super::host::Host;
use super::port::Port;
use crate::call;

/// How long a host of a cluster may take. Only one that is stopped needs so long.
pub const CLUSTER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long we listen for hosts that we do not know, and for those that we do. The tools wait a second.
const DISCOVERY_TIME: Duration = Duration::from_millis(150);
const KNOWN_TIMEOUT: Duration = Duration::from_millis(600);
const REPEAT_INTERVAL: Duration = Duration::from_millis(75);
/// The answers are used for this many times as long as it took to get them.
const LIFE_FACTOR: u32 = 10;
const MAX_LIFE: Duration = Duration::from_secs(2);
pub const MAX_DATAGRAM: usize = 1 << 16;

/// What one keeper asks another. The answer is a list of [`EndPort`]s. Both are JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Query {
    /// The asker's port, and its interface, whose name is the same on all hosts of a cluster.
    pub lid: u16,
    pub interface: String,
    pub detail: Detail,
    /// With a change, the answer has only the port with that GUID, and only if the change is made.
    pub change: Option<(u64, Change)>,
}

impl Query {
    fn json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// The answer of those of the host's ports that `is_asked`.
    pub fn answer(&self, host: &Host, is_asked: impl Fn(&Port) -> bool) -> Vec<u8> {
        let is_changed = |port: &Port| {
            self.change
                .clone()
                .is_none_or(|(guid, change)| guid == port.guid() && host.apply(port, change))
        };
        let ports = host.ports().into_iter().filter(|port| is_asked(port) && is_changed(port));
        let ports: Vec<_> = ports.map(|port| host.describe(&port, self.detail)).collect();
        serde_json::to_vec(&ports).unwrap_or_default()
    }
}

fn parse_answer(json: &[u8]) -> Vec<EndPort> {
    let ports: Vec<EndPort> = serde_json::from_slice(json).unwrap_or_default();
    ports.into_iter().filter(EndPort::is_well_formed).collect()
}

/// The names of a cluster's hosts, or none outside one.
pub fn cluster_hosts() -> Vec<String> {
    let list = std::fs::read_to_string(cluster::HOSTFILE).unwrap_or_default();
    list.lines().map(Into::into).collect()
}

pub fn own_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Where the keeper of a cluster's host listens.
pub fn cluster_socket(host: &str, fabric: &str) -> PathBuf {
    Path::new(cluster::SOCKETS).join(format!("{host}+{fabric}"))
}

pub fn unix_socket() -> rustix::io::Result<Fd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Fd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))
}

#[derive(Clone, PartialEq, Eq)]
enum Contact {
    Own,
    Cluster(String),
    Network(IpAddr),
}

/// Hosts with their ports.
type Found = Vec<(Contact, Vec<EndPort>)>;

fn ask_cluster(hosts: &[String], fabric: &str, query: &Query) -> Found {
    let ask = |host: &String| {
        let socket = unix_socket().ok()?;
        net::connect(&socket, &SocketAddrUnix::new(cluster_socket(host, fabric)).ok()?).ok()?;
        call::send(&socket, 0, &query.json(), None).ok().map(|()| socket)
    };
    // All are asked before any is waited for. A host that is off gets no socket.
    let own = own_name();
    let sockets: Vec<_> =
        hosts.iter().map(|host| Some(host).filter(|it| **it != own).and_then(ask)).collect();
    let mut countdown = Countdown::new(CLUSTER_TIMEOUT);
    let hear = |(host, socket): (&String, Option<Fd>)| {
        if *host == own {
            return (Contact::Own, Vec::new());
        }
        let answer = socket.and_then(|socket| call::await_message(&socket, &mut countdown).ok());
        (Contact::Cluster(host.clone()), answer.map_or(Vec::new(), |it| parse_answer(&it.bytes)))
    };
    hosts.iter().zip(sockets).map(hear).collect()
}

/// Asks the `known` hosts until they answer, and everybody else too if it `discovers`. A host makes
/// itself known with an empty datagram, since its answer may take a while.
fn ask_network(
    port: &Port,
    known: &[IpAddr],
    discovers: bool,
    query: &Query,
) -> io::Result<HashMap<IpAddr, Vec<EndPort>>> {
    let mut own = port.keeper_at(port.address);
    own.set_port(0);
    let (socket, json, start) = (UdpSocket::bind(own)?, query.json(), os::now());
    socket.set_broadcast(true)?;
    let mut known: BTreeSet<_> = known.iter().copied().collect();
    let (mut answers, mut buffer, mut repeat_at) = (HashMap::new(), vec![0; MAX_DATAGRAM], start);
    loop {
        let now = os::now();
        let silent: Vec<_> = known.iter().copied().filter(|it| !answers.contains_key(it)).collect();
        let listens = discovers && now < start + DISCOVERY_TIME;
        if !listens && (silent.is_empty() || now >= start + KNOWN_TIMEOUT) {
            return Ok(answers);
        } else if now >= repeat_at {
            let everybody = listens.then_some(Ipv4Addr::BROADCAST.into());
            silent
                .into_iter()
                .chain(everybody)
                .for_each(|to| _ = socket.send_to(&json, port.keeper_at(to)));
            repeat_at = now + REPEAT_INTERVAL;
        }
        socket.set_read_timeout(Some(repeat_at - now))?;
        match socket.recv_from(&mut buffer) {
            Ok((0, source)) => _ = known.insert(source.ip()),
            Ok((len, source)) => {
                let mut ports = parse_answer(&buffer[..len]);
                ports.retain(|other| port.may_come_from(other.lid, source));
                answers.insert(source.ip(), ports);
            }
            Err(_) => {}
        }
    }
}

/// A subnet as one of our ports sees it.
pub struct View {
    pub subnet: Subnet,
    /// The switch's port that leads to ours.
    pub own_cable: u8,
    /// Who answers for the far end of each cable.
    contacts: Vec<Contact>,
}

/// What the other hosts last said to one port.
struct Heard {
    found: Found,
    detail: Detail,
    at: Time,
    until: Time,
}

pub struct Surveyor {
    host: Arc<Host>,
    cluster: Vec<String>,
    /// By the port's GUID.
    heard: HashMap<u64, Heard>,
}

impl Surveyor {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, cluster: cluster_hosts(), heard: HashMap::new() }
    }

    fn query(port: &Port, detail: Detail, change: Option<(u64, Change)>) -> Query {
        Query { lid: port.info.lid, interface: port.interface.clone(), detail, change }
    }

    fn ask_others(&self, port: &Port, detail: Detail) -> Found {
        let query = Self::query(port, detail, None);
        if port.rail.is_some() {
            return ask_cluster(&self.cluster, &self.host.fabric, &query);
        }
        let listed: Vec<_> = port.settings.subnet.lids.iter().map(|it| it.0).collect();
        let earlier = self.heard.get(&port.guid()).into_iter().flat_map(|heard| &heard.found);
        let earlier = earlier.filter_map(|(contact, _)| match contact {
            Contact::Network(address) => Some(*address),
            _ => None,
        });
        let is_other = |it: &IpAddr| *it != port.address && it.is_ipv4() == port.address.is_ipv4();
        let known: Vec<_> = listed.iter().copied().chain(earlier).filter(is_other).collect();
        let discovers = port.address.is_ipv4() && !port.address.is_loopback();
        let mut answers = ask_network(port, &known, discovers, &query).unwrap_or_default();
        // A listed host that is silent keeps its place on the switch.
        answers.retain(|_, ports| !ports.is_empty());
        listed
            .into_iter()
            .chain([port.address])
            .for_each(|address| _ = answers.entry(address).or_default());
        let mut answers: Vec<_> = answers.into_iter().collect();
        answers.sort_by_key(|it| it.0);
        let contact = |address| {
            if address == port.address { Contact::Own } else { Contact::Network(address) }
        };
        answers.into_iter().map(|(address, ports)| (contact(address), ports)).collect()
    }

    /// The subnet of `port`. The other hosts are asked again unless they have answered since
    /// `not_before`, recently and in enough detail.
    pub fn view(&mut self, port: &Port, detail: Detail, not_before: Time) -> Option<View> {
        let start = os::now();
        let is_good = |it: &Heard| {
            it.at >= not_before && start < it.until && [Detail::Basic, it.detail].contains(&detail)
        };
        if !self.heard.get(&port.guid()).is_some_and(is_good) {
            let found = self.ask_others(port, detail);
            let until = os::now() + MAX_LIFE.min((os::now() - start) * LIFE_FACTOR);
            self.heard.insert(port.guid(), Heard { found, detail, at: start, until });
        }
        let own_ports = self.host.ports().into_iter().filter(|other| other.is_beside(port));
        let own_ports: Vec<_> = own_ports.map(|it| self.host.describe(&it, detail)).collect();
        let own = own_ports.iter().find(|it| it.guid == port.guid())?;

        // A host's first port has the switch's port of the host's place in the list, so the numbers
        // stay the same when a host is off. Further ports come after those of all hosts.
        let (mut cables, mut more) = (Vec::new(), Vec::new());
        for (contact, ports) in &self.heard.get(&port.guid())?.found {
            let is_other = |it: &&EndPort| own_ports.iter().all(|own| own.guid != it.guid);
            let mut ports: Vec<_> = match contact {
                Contact::Own => own_ports.iter().collect(),
                _ => ports.iter().filter(is_other).collect(),
            };
            ports.sort_by_key(|it| it.lid);
            let mut ends = ports.into_iter().map(|it| (contact.clone(), Some(it.clone())));
            cables.push(ends.next().unwrap_or((contact.clone(), None)));
            more.extend(ends);
        }
        let (contacts, cables): (Vec<_>, Vec<_>) = cables.into_iter().chain(more).unzip();
        let place =
            cables.iter().position(|it| it.as_ref().is_some_and(|it| it.guid == own.guid))?;
        let description =
            port.rail.map_or("softverbs switch".into(), |rail| format!("rail{rail} switch"));
        let mut subnet = Subnet::new(own, port.switch_guid(), description, cables);
        subnet.activity = (os::now() - Time::default()).as_secs() as u32;
        Some(View { subnet, own_cable: u8::try_from(place + 1).ok()?, contacts })
    }

    /// Has the port at the far end of `cable` changed, and returns whether that has worked.
    pub fn change(&mut self, port: &Port, view: &View, (cable, change): (u8, Change)) -> bool {
        let Some(target) = view.subnet.cabled_to(cable) else { return false };
        let query = Self::query(port, Detail::Basic, Some((target.guid, change)));
        let contact = &view.contacts[usize::from(cable) - 1];
        if *contact != Contact::Own {
            self.heard.values_mut().for_each(|heard| heard.until = Time::default());
        }
        let changed = match contact {
            Contact::Own => parse_answer(&query.answer(&self.host, |_| true)),
            Contact::Cluster(name) => {
                let found = ask_cluster(std::slice::from_ref(name), &self.host.fabric, &query);
                found.into_iter().flat_map(|it| it.1).collect()
            }
            Contact::Network(address) => {
                let answers = ask_network(port, &[*address], false, &query).unwrap_or_default();
                answers.into_values().flatten().collect()
            }
        };
        !changed.is_empty()
    }
}
