//! The device as the connection manager sees it. No other file here uses the device's internals.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::io::Errno;
use softverbs_config::fault::{Direction, Occasion};
use softverbs_device::fault::{FaultTable, FaultVerdict};
use softverbs_device::{Connection, Device, Dice, PortMonitor, QpContext, QpTable, warn_of_clash};
use softverbs_link::progress::{Wake, Watch};
use softverbs_link::roce::Wire;
use softverbs_link::tcp::{self, Tap};
use softverbs_link::{Links, Notice};
use softverbs_os::Fd;
use softverbs_port::mad::MadPath;
use softverbs_port::{Neighbour, closed_port};
use softverbs_proto::cm::{self as proto, Adapter, Peer, QpPaths, Slot, Transmit};
use softverbs_proto::explain::{Cause, Diagnosis};
use softverbs_proto::iwarp::{self, Options};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Discard, PathOwner};
use softverbs_report::explain::Leniency;
use softverbs_wire::cm::{AprStatus, CommId, Mad, Path, ServiceId, Spares};
use softverbs_wire::infiniband::{FULL_MEMBER, pkeys_match};
use softverbs_wire::{Gid, Lid, Mtu, Qpn};

use crate::error::{Error, Result};

/// The port and GID that an id's address stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The device's.
    pub guid: u64,
    pub port: u8,
    pub gid_index: u8,
    pub gid: Gid,
    pub mtu: Mtu,
    pub ifindex: u32,
    /// The most that the device allows.
    pub read_depths: proto::ReadDepths,
    /// The port's, on InfiniBand.
    pub lid: Option<Lid>,
    /// The port's, as a path record has it.
    pub rate: u8,
    pub pkey: u16,
    pub pkey_index: u16,
}

impl Endpoint {
    /// Gives a link-local address this interface as its scope.
    pub(crate) fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.ifindex);
        }
        address
    }

    /// The address vector of a path that begins here.
    pub(crate) fn address_of(&self, path: &Path) -> Address {
        if self.lid.is_some() {
            let (dlid, sl, static_rate) = (path.remote_lid, path.service_level, path.packet_rate);
            return Address { dlid, sl, static_rate, port: self.port, ..Address::default() };
        }
        Address {
            dgid: path.remote_gid,
            flow_label: path.flow_label,
            sgid_index: self.gid_index,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            is_global: true,
            sl: path.service_level,
            port: self.port,
            ..Address::default()
        }
    }
}

#[derive(Clone)]
pub(crate) struct Host {
    /// Only for starting it, which a call on a handle does, and so while it is open.
    device: Weak<Device>,
    links: Arc<Links>,
    ports: Arc<PortMonitor>,
    faults: Arc<FaultTable>,
    qps: Arc<QpTable>,
    guid: u64,
    pub strict: bool,
    pub mpa_options: Options,
    /// How long each step of MPA's start-up may take.
    pub mpa_timeout: Duration,
}

impl Host {
    pub fn new(device: &Arc<Device>) -> Self {
        let settings = device.settings();
        Self {
            device: Arc::downgrade(device),
            links: Arc::clone(device.links()),
            ports: Arc::clone(device.ports()),
            faults: Arc::clone(device.fault_table()),
            qps: Arc::clone(device.qps()),
            guid: device.guid(),
            strict: settings.strict,
            mpa_options: settings.mpa_options(),
            mpa_timeout: settings.iwarp.timeout,
        }
    }

    /// Returns the device's slot. The first call joins the fabric and starts the progress thread.
    pub fn join(&self) -> Result<Slot> {
        match self.links.fabric() {
            Some(fabric) => Ok(fabric.slot()),
            None => Ok(self.device.upgrade().ok_or(Error::Closed)?.join()?),
        }
    }

    fn wire(&self) -> Result<&Wire> {
        self.join().and_then(|_| self.links.wire().ok_or(Error::Closed))
    }

    /// The name of the abstract Unix socket that stands for `name` in the device's fabric.
    pub fn socket_name(&self, name: impl Display) -> Result<String> {
        self.join().map(|_| format!("softverbs/{}/cm/{name}", self.links.env.settings.fabric))
    }

    pub fn watch(&self, fd: Fd) -> Watch {
        self.links.env.reactor.watch(fd)
    }

    /// Has the progress thread call `target` at `deadline`, unless it has been dropped by then.
    pub fn wake_at(&self, deadline: Time, target: &Arc<impl Wake + 'static>) {
        self.links.env.reactor.wake_at(deadline, Arc::downgrade(target) as _);
    }

    /// Acts on what has arrived on the QPs' connections, within a bound in case more keeps coming.
    pub fn read_connections(&self) {
        let _ = (0..4).all(|_| self.links.poll());
    }

    pub fn explain(&self, diagnosis: &Diagnosis) {
        self.links.env.explain(diagnosis);
    }

    /// The entries of the P_Key table that are in use, each after its index.
    fn pkeys(&self) -> impl Iterator<Item = (u16, u16)> {
        let table = (0..).zip(self.links.env.settings.pkeys().iter().copied());
        table.filter(|&(_, pkey)| pkey & !FULL_MEMBER != 0)
    }

    /// Every address of the device, the best first, in the first partition. rdma_cm uses only RoCEv2
    /// entries.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let (mut all, (pkey_index, pkey)) = (Vec::new(), self.pkeys().next().unwrap_or_default());
        for (port, attr) in (1..).zip(&self.ports.fresh_topology().ports) {
            let entries =
                (0..).zip(&attr.gids).filter_map(|(index, entry)| Some((index, entry.as_ref()?)));
            let entries = entries.filter(|(_, entry)| !entry.is_roce_v1);
            all.extend(entries.map(|(gid_index, entry)| Endpoint {
                guid: self.guid,
                port,
                gid_index,
                gid: entry.gid,
                mtu: attr.mtu,
                ifindex: entry.ifindex,
                read_depths: self.links.env.settings.limits.read_depths(),
                lid: attr.infiniband.map(|it| it.lid),
                rate: attr.rate.code(),
                pkey,
                pkey_index,
            }));
        }
        all
    }

    /// The same endpoint in the partition of a request, if the port is a member that may answer it.
    /// As on Linux, full membership is preferred.
    pub fn in_partition(&self, endpoint: Endpoint, sent: u16) -> Option<Endpoint> {
        let matching = self.pkeys().filter(|&(_, own)| pkeys_match(own, sent));
        let found = matching.min_by_key(|&(_, own)| own & FULL_MEMBER == 0);
        found.map(|(pkey_index, pkey)| Endpoint { pkey, pkey_index, ..endpoint })
    }

    /// The LID of the port at `address`, on InfiniBand.
    pub fn lid_at(&self, address: Gid) -> Option<Lid> {
        self.links.env.ports.topology().port_at(address).map(|(lid, _)| lid)
    }

    /// Gives an InfiniBand path the LIDs of its addresses.
    pub fn with_lids(&self, path: Path) -> Path {
        let Some((ours, theirs)) = self.lid_at(path.local_gid).zip(self.lid_at(path.remote_gid))
        else {
            return path;
        };
        Path { local_lid: ours.0, remote_lid: theirs.0, subnet_local: true, ..path }
    }

    /// Makes sure that QPs which are given only the peer's `lid` get to its `address`.
    pub fn lead_to(&self, from: &Endpoint, lid: Lid, address: Gid) -> Result<()> {
        let (ports, wire) = (&self.links.env.ports, !self.uses_shared_memory(address));
        let outcome = ports.learn(from.port, lid, (from.gid, address), wire);
        if let Err(softverbs_report::Error::LidClash { lid, first, second }) = outcome {
            warn_of_clash(Cause::LidClash { lid, first, second });
        }
        Ok(outcome?)
    }

    /// Has packets for the LID of `address` taken as ours.
    pub fn answer_to(&self, address: Gid) {
        self.links.env.ports.answer_to(address);
    }

    /// Whether a port has this very address.
    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.ports.fresh_topology().entry(ip.into()).is_some()
    }

    /// 127.0.0.1 stands in for the rest of its network, where Debian puts the host's own name.
    pub fn endpoint(&self, gid: Gid) -> Option<Endpoint> {
        let all = self.endpoints();
        let find = |ip| all.iter().copied().find(|endpoint| endpoint.gid.ip() == ip);
        let is_loopback = gid.ip().is_ipv4() && gid.ip().is_loopback();
        find(gid.ip()).or_else(|| find(Ipv4Addr::LOCALHOST.into()).filter(|_| is_loopback))
    }

    /// As on Linux, loopback reaches a device whose ports lack it, at its first address of that family.
    pub fn endpoint_reached_at(&self, ip: IpAddr) -> Option<Endpoint> {
        let ip = ip.to_canonical();
        let stands_in = |own: &Endpoint| ip.is_loopback() && own.gid.ip().is_ipv4() == ip.is_ipv4();
        self.endpoint(ip.into()).or_else(|| self.endpoints().into_iter().find(stands_in))
    }

    pub fn is_up(&self, endpoint: &Endpoint) -> bool {
        self.links.env.ports.topology().is_active(endpoint.port)
    }

    /// Whether a port that is down lies on `route`, at this end or, on one host, at the other.
    pub fn is_cut(&self, route: &proto::Route) -> bool {
        let topology = self.links.env.ports.topology();
        topology.is_cut_off(route.local) || topology.is_cut_off(route.remote)
    }

    pub fn solicit_neighbour(&self, from: &Endpoint, to: IpAddr) -> Result<Option<Neighbour>> {
        Ok(Neighbour::solicit(&self.ports.fresh_topology(), from.gid, to.into())?)
    }

    /// Whether this host has the address, on a port or not.
    pub fn is_local(&self, gid: Gid) -> bool {
        self.ports.fresh_topology().is_local(gid)
    }

    /// Whether a connection to `gid` is with a process of this fabric, and not over the wire.
    pub fn uses_shared_memory(&self, gid: Gid) -> bool {
        self.links.env.uses_shared_memory(&self.ports.fresh_topology(), gid)
    }

    /// Has the keeper receive RoCEv2 packets for `source`, so that answers to a request arrive.
    pub fn open_wire(&self, source: Gid) -> Result<()> {
        let (keeper, topology) = (&self.wire()?.keeper, self.links.env.ports.topology());
        let entry = topology.entry(source).ok_or(Error::NoDevice(source.ip()))?;
        if self.links.env.settings.failover {
            // The peer's probes may come to any address.
            keeper.open_all()?;
        }
        Ok(keeper.require(entry)?)
    }

    /// See [`closed_port::probe`]. Nothing is sent by a port that is down.
    pub fn probe_port(&self, route: &proto::Route) -> Option<Fd> {
        let (topology, port) = (self.links.env.ports.topology(), self.links.env.settings.udp_port);
        let source = topology.entry(route.local).filter(|_| !self.is_cut(route))?;
        closed_port::probe(source, route.remote, port).ok()
    }

    /// Has the keeper pass this process the requests from the wire for `service` at `addresses`.
    pub fn listen_on_wire(&self, service: ServiceId, addresses: &[IpAddr]) -> Result<()> {
        let (keeper, no_shm) = (&self.wire()?.keeper, self.links.env.settings.no_shm);
        self.set_listening(service, addresses, true);
        let opened = match *addresses {
            [ip] if ip.is_loopback() && !no_shm => Ok(()),
            // Without the wire, local peers can still connect.
            [ip] if !ip.is_unspecified() => {
                self.open_wire(ip.into()).or_else(|error| if no_shm { Err(error) } else { Ok(()) })
            }
            _ => keeper.open_all().map_err(Error::from),
        };
        opened.inspect_err(|_| self.set_listening(service, addresses, false))
    }

    pub fn set_listening(&self, service: ServiceId, addresses: &[IpAddr], listening: bool) {
        if let Some(Wire { keeper, .. }) = self.links.wire() {
            addresses.iter().for_each(|&ip| keeper.set_listening(service, ip.into(), listening));
        }
    }

    /// Gives the keeper the messages to send for a connection if this process dies.
    pub fn set_exit_mads(&self, id: CommId, exit_mads: &[Transmit]) {
        if let Some(wire) = self.links.wire() {
            let exit_mads = exit_mads.iter().map(|each| (path_of(each), each.mad.bytes()));
            wire.keeper.set_exit_mads(id, exit_mads);
        }
    }

    /// A message that cannot be sent counts as lost, and the CM sends it again.
    pub fn send(&self, transmit: &Transmit) {
        let (path, mad) = (path_of(transmit), transmit.mad.bytes());
        match transmit.route.peer {
            Peer::Network => self.links.wire().into_iter().for_each(|it| it.send_mad(path, mad)),
            Peer::Process(slot) => {
                if let Some(Ok(false)) = self.links.fabric().map(|it| it.send_mad(slot, path, mad))
                {
                    // The notice queues behind the messages that the process sent before it exited.
                    self.links.env.notify_agent(Notice::PeerExit(slot));
                }
            }
        }
    }

    pub fn has_faults(&self) -> bool {
        self.faults.any()
    }

    /// What the injected faults do to a CM message of `len` bytes. Each call counts as a message.
    pub fn verdict(
        &self,
        direction: Direction,
        name: &'static str,
        ends: [Gid; 2],
        len: usize,
    ) -> FaultVerdict {
        let site = self.faults.site_between(ends[0], ends[1]);
        FaultVerdict::of(&self.faults, Occasion::Cm(direction, name), &site, len)
    }

    /// Counts a message in one of Linux's groups of CM counters, such as `cm_tx_msgs`.
    pub fn count_mad(&self, group: &str, route: &proto::Route, mad: &Mad) {
        let (env, Ok(message)) = (&self.links.env, mad.message()) else { return };
        let port = env.ports.topology().port_with(route.local).unwrap_or(1);
        env.counters.count_on_port(port, &format!("{group}/{}", message.name().to_lowercase()));
    }

    pub fn count_discard(&self, reason: Discard) {
        self.links.env.counters.discard(reason);
    }

    /// Tells the process in `slot` that a fault has lost or delayed a message of its `connection`.
    /// Returns false if the device has not joined the fabric.
    pub fn report_lost_mad(&self, slot: Slot, connection: CommId) -> bool {
        self.links.fabric().map(|fabric| fabric.report_lost_mad(slot, connection)).is_some()
    }

    pub fn grants(&self, leniency: Leniency) -> bool {
        leniency.is_granted(&self.links.env.settings)
    }

    /// See [`FaultTable::dice`].
    pub fn dice(&self) -> Option<Dice> {
        self.faults.dice()
    }

    /// Shows the completions of the QP that `--shake` has put off.
    pub fn release_completions(&self, qpn: Qpn) {
        self.qps.get(qpn).inspect(|qp| qp.release_late());
    }

    /// What this host knows to keep packets from `to`.
    pub fn obstacle(&self, from: &Endpoint, to: IpAddr) -> Option<Cause> {
        Neighbour::obstacle(&self.links.env.ports.topology(), (from.gid, to.into()), None)
    }

    /// Whether the QP has completions that came after the program found its CQ empty.
    pub fn has_unpolled_completions(&self, qpn: Qpn) -> bool {
        self.qps.get(qpn).is_some_and(|qp| qp.has_news())
    }

    pub fn idle_qp(&self, qpn: Qpn) -> Result<IdleQp> {
        let qp = self.qps.get(qpn).filter(|qp| qp.is_idle());
        let invalid =
            softverbs_report::Error::Invalid("the QP does not exist, or has been connected before");
        Ok(IdleQp(Arc::downgrade(&*qp.ok_or(invalid)?)))
    }

    /// Starts to record a TCP connection in the capture, if there is one.
    pub fn tap(&self, socket: impl AsFd, is_initiator: bool) -> Tap {
        Tap::new(self.links.env.capture.as_ref(), socket, is_initiator)
    }
}

/// Addresses of different kinds cannot reach the same peers.
fn kind_of(gid: Gid) -> (bool, bool, bool) {
    let ip = gid.ip();
    (ip.is_ipv4(), ip.is_loopback(), matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
}

/// The device as the IB CM's path migration and failover see it.
impl Adapter for Host {
    fn paths(&mut self, qpn: Qpn, peer: Qpn) -> Option<QpPaths> {
        self.qps.get(qpn)?.paths(peer)
    }

    fn load(&mut self, qpn: Qpn, path: &Path, path_owner: PathOwner) -> Result<(), AprStatus> {
        let endpoint = self.endpoint(path.local_gid).ok_or(AprStatus::INVALID_GID)?;
        let remote = path.remote_gid.ip();
        if remote.is_ipv4() != endpoint.gid.ip().is_ipv4()
            || remote.is_unspecified()
            || remote.is_multicast()
        {
            return Err(AprStatus::INVALID_GID);
        }
        let path = &self.with_lids(path.clone());
        self.lead_to(&endpoint, Lid(path.remote_lid), path.remote_gid)
            .or(Err(AprStatus::INVALID_LID))?;
        self.qps
            .get(qpn)
            .ok_or(AprStatus::INVALID_QPN)?
            .load_alternate(endpoint.address_of(path), path.local_ack_timeout, path_owner)
            .or(Err(AprStatus::REJECTED))
    }

    fn migrate(&mut self, qpn: Qpn) {
        if let Some(qp) = self.qps.get(qpn) {
            qp.migrate();
        }
    }

    /// One address of each other port and, on the wire, of each other interface of a port.
    fn spares(&mut self, route: proto::Route, mtu: Mtu) -> Option<Spares> {
        self.links.env.settings.failover.then_some(())?;
        let on_wire = route.peer == Peer::Network;
        let place = |own: &Endpoint| (own.port, on_wire.then_some(own.ifindex));
        let suits = |own: &Endpoint| {
            own.mtu >= mtu && (kind_of(own.gid) == kind_of(route.local) || !on_wire)
        };
        let mut taken = vec![place(&self.endpoint(route.local)?)];
        let mut spares = Spares::default();
        for own in self.endpoints().into_iter().filter(suits) {
            if own.gid.ip().is_ipv4() == route.local.ip().is_ipv4() && !taken.contains(&place(&own))
            {
                taken.push(place(&own));
                spares.0.push(own.gid);
            }
        }
        Some(spares)
    }

    fn can_try(&mut self, route: proto::Route, first: proto::Route) -> bool {
        let topology = self.links.env.ports.topology();
        // Both hosts may have the same private address, as on a container bridge.
        topology.is_local(route.remote) == topology.is_local(first.remote)
            && (first.peer != Peer::Network || kind_of(route.remote) == kind_of(first.remote))
            && topology.has_carrier(route.local)
            && !topology.is_cut_off(route.remote)
    }
}

/// An iWARP QP that has never been connected. The program may destroy it at any time.
pub(crate) struct IdleQp(Weak<QpContext>);

impl IdleQp {
    /// Gives the QP a duplicate of `socket`, and the tap. `observer` is woken when the state of the
    /// stream changes.
    pub fn connect(
        &self,
        terms: iwarp::Negotiated,
        socket: impl AsFd,
        tap: &mut Tap,
        observer: Weak<dyn Wake>,
    ) -> Result<Arc<Connection>> {
        let qp = self.0.upgrade().ok_or(Errno::INVAL)?;
        Ok(Connection::open(&qp, terms, (tcp::duplicate(socket)?, std::mem::take(tap)), observer)?)
    }
}

fn path_of(transmit: &Transmit) -> MadPath {
    MadPath { local: transmit.route.local, remote: transmit.route.remote }
}
