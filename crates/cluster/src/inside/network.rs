//! The switches, which are bridges, and the cables, which are veth pairs.

use std::io;
use std::time::Duration;

use rustix::io::Errno;
use softverbs_os::wait::Countdown;
use softverbs_rtnetlink::Socket;
use softverbs_rtnetlink::packet::{NLM_F_CREATE, NLM_F_EXCL};
use softverbs_rtnetlink::route::link::{
    InfoBridge, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkHeader, LinkInfo,
    LinkMessage,
};
use softverbs_rtnetlink::route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use softverbs_rtnetlink::route::{AddressFamily, RouteNetlinkMessage};

use crate::layout::{Host, Layout, Rail};

const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;
const LOOPBACK_INDEX: u32 = 1;
/// The kernel acts on a change of carrier a moment later, in a thread of its own.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(10);
const CARRIER_INTERVAL: Duration = Duration::from_micros(200);

/// The index of a rail's bridge among the switches' interfaces, and of its interface on a host.
fn rail_index(rail: Rail) -> u32 {
    LOOPBACK_INDEX + u32::from(rail.0)
}

/// The index of a cable's end at the switch. It differs from that of the other end, or the kernel would
/// take up to a second to report a change of carrier.
fn port_index(host: Host, rail: Rail) -> u32 {
    1000 * u32::from(rail.0) + u32::from(host.0)
}

fn link(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    (link.header.index, link.attributes) = (index, attributes);
    link
}

fn kind(kind: InfoKind, data: InfoData) -> LinkAttribute {
    LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)])
}

fn set_up(socket: &mut Socket, index: u32, up: bool) -> Result<(), Errno> {
    let mut link = link(index, Vec::new());
    link.header.change_mask = LinkFlags::Up;
    link.header.flags.set(LinkFlags::Up, up);
    socket.change(RouteNetlinkMessage::SetLink(link), 0)
}

/// Waits until the interface passes packets if it has a carrier, and none if it has not.
fn await_carrier(socket: &mut Socket, index: u32) -> Result<(), Errno> {
    let mut countdown = Countdown::new(CARRIER_TIMEOUT);
    while !countdown.has_run_out() {
        let request = RouteNetlinkMessage::GetLink(link(index, Vec::new()));
        let header = socket.request(request, 0, |reply| LinkHeader::parse(reply).ok())?.pop();
        let flags = header.ok_or(Errno::NODEV)?.flags;
        if flags.contains(LinkFlags::Running) == flags.contains(LinkFlags::LowerUp) {
            return Ok(());
        }
        std::thread::sleep(CARRIER_INTERVAL);
    }
    Err(Errno::TIMEDOUT)
}

/// Changes a setting of this network namespace, which the kernel need not have.
fn try_to_set(name: &str, value: &str) {
    let _ = std::fs::write(format!("/proc/sys/net/{name}"), value);
}

/// Interfaces that are made from now on have no IPv6. Its addresses would appear only seconds later, and
/// change the GID tables of running programs.
fn leave_out_ipv6() {
    try_to_set("ipv6/conf/default/disable_ipv6", "1");
}

/// The network namespace of the switches.
pub struct Switches(Socket);

impl Switches {
    /// Call it within that namespace. The result stays with it.
    pub fn open() -> io::Result<Self> {
        Ok(Self(Socket::open()?))
    }

    pub fn build(&mut self, layout: Layout) -> io::Result<()> {
        leave_out_ipv6();
        try_to_set("bridge/bridge-nf-call-iptables", "0");
        for rail in layout.rails() {
            // With no router to ask for reports, a switch that snoops would forget multicast groups.
            let floods = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
            let name = LinkAttribute::IfName(format!("rail{}", rail.0));
            let bridge = link(rail_index(rail), vec![name, kind(InfoKind::Bridge, floods)]);
            self.0.change(RouteNetlinkMessage::NewLink(bridge), NEW)?;
            set_up(&mut self.0, rail_index(rail), true)?;
        }
        Ok(())
    }

    /// Lays a cable, not yet plugged in, to the network namespace of the calling init.
    fn lay_cable(&mut self, host: Host, rail: Rail, mtu: u16) -> io::Result<()> {
        let mtu = LinkAttribute::Mtu(mtu.into());
        let at_host = vec![
            LinkAttribute::IfName(rail.interface()),
            LinkAttribute::Address(host.mac_address(rail).into()),
            LinkAttribute::NetNsPid(std::process::id()),
            mtu.clone(),
        ];
        let peer = InfoVeth::Peer(link(rail_index(rail), at_host));
        let at_switch = vec![
            LinkAttribute::IfName(host.name_on(rail)),
            LinkAttribute::Controller(rail_index(rail)),
            kind(InfoKind::Veth, InfoData::Veth(peer)),
            mtu,
        ];
        let cable = link(port_index(host, rail), at_switch);
        Ok(self.0.change(RouteNetlinkMessage::NewLink(cable), NEW)?)
    }

    /// Plugs a cable into its switch, or pulls it out.
    pub fn plug(&mut self, host: Host, rail: Rail, up: bool) -> io::Result<()> {
        set_up(&mut self.0, port_index(host, rail), up)?;
        Ok(await_carrier(&mut self.0, port_index(host, rail))?)
    }

    /// The kernel would remove a dead host's cable too, but only some time later.
    pub fn remove_cable(&mut self, host: Host, rail: Rail) -> io::Result<()> {
        let cable = link(port_index(host, rail), Vec::new());
        match self.0.change(RouteNetlinkMessage::DelLink(cable), 0) {
            Ok(()) | Err(Errno::NODEV) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// The network namespace of one host.
pub struct Interfaces {
    socket: Socket,
    layout: Layout,
}

impl Interfaces {
    /// Connects the calling init's new namespace to the switches, but for the rails that are `pulled`.
    pub fn connect(
        switches: &mut Switches,
        layout: Layout,
        host: Host,
        pulled: &[Rail],
    ) -> io::Result<Self> {
        leave_out_ipv6();
        let group = rustix::process::getegid().as_raw();
        try_to_set("ipv4/ping_group_range", &format!("{group} {group}"));
        // By these errors rdma_cm learns that no program on a host uses the wire.
        try_to_set("ipv4/icmp_ratemask", "0");
        let mut interfaces = Self { socket: Socket::open()?, layout };
        set_up(&mut interfaces.socket, LOOPBACK_INDEX, true)?;
        for rail in layout.rails() {
            switches.lay_cable(host, rail, layout.mtu)?;
            interfaces.configure(host, rail)?;
            switches.plug(host, rail, !pulled.contains(&rail))?;
        }
        interfaces.await_carriers().map(|()| interfaces)
    }

    fn configure(&mut self, host: Host, rail: Rail) -> io::Result<()> {
        let index = rail_index(rail);
        self.socket.add_address(index, host.address(rail).into(), Rail::PREFIX_LEN)?;
        set_up(&mut self.socket, index, true)?;
        // All namespaces share one small table for the neighbours that ARP finds.
        for peer in self.layout.hosts().filter(|&peer| peer != host) {
            let mut entry = NeighbourMessage::default();
            (entry.header.family, entry.header.ifindex) = (AddressFamily::Inet, index);
            entry.header.state = NeighbourState::Permanent;
            entry.attributes = vec![
                NeighbourAttribute::Destination(NeighbourAddress::Inet(peer.address(rail))),
                NeighbourAttribute::LinkLayerAddress(peer.mac_address(rail).into()),
            ];
            self.socket.change(RouteNetlinkMessage::NewNeighbour(entry), NEW)?;
        }
        Ok(())
    }

    pub fn await_carriers(&mut self) -> io::Result<()> {
        let mut rails = self.layout.rails();
        Ok(rails.try_for_each(|rail| await_carrier(&mut self.socket, rail_index(rail)))?)
    }
}
