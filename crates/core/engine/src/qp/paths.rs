//! A QP's two paths: the state of their ports, and what the connection manager does with them.

use softverbs_proto::cm::QpPaths;
use softverbs_proto::ib::{Context, Packet, Shape, Transport};
use softverbs_proto::verbs::{
    Address, AlternatePath, Discard, Host, MigState, QpAttr, QpType, Steward,
};
use softverbs_wire::roce::Envelope;
use softverbs_wire::{Gid, Qpn};

use super::{QpLink, QpShared, Route};
use crate::port::Topology;
use crate::{Error, Result, shm};

type Cx<'a, 'b> = Context<'a, QpShared, QpLink<'b>>;

impl Route {
    pub(super) fn when_up(&self) -> &Self {
        if let Self::Down(route) = self { route } else { self }
    }

    #[cold]
    pub(super) fn shape_when_up(&self) -> Shape {
        match self.when_up() {
            Self::Wire(route) => route.shape,
            _ => shm::SHAPE,
        }
    }

    fn envelope(&self) -> Option<&Envelope> {
        match self.when_up() {
            Self::Local(route) => Some(&route.envelope),
            Self::Wire(route) => Some(&route.path.envelope),
            _ => None,
        }
    }

    /// The addresses of this end and of the peer.
    pub fn ends(&self) -> Option<(Gid, Gid)> {
        self.envelope().map(|envelope| (envelope.source, envelope.destination))
    }

    /// Whether nothing is known against it. A port may be up while one of its interfaces is not.
    fn is_sound(&self, topology: &Topology) -> bool {
        match self {
            Self::Local(route) => !topology.is_cut_off(route.envelope.destination),
            Self::Wire(route) => topology.has_carrier(route.path.envelope.source),
            _ => false,
        }
    }

    fn set_down(&mut self, down: bool) {
        *self = match (std::mem::take(self), down) {
            (Self::Down(route), false) => *route,
            (route @ Self::Down(_), true) | (route, false) => route,
            (route, true) => Self::Down(Box::new(route)),
        };
    }

    /// This route takes the place of `old`.
    pub(super) fn succeed(&mut self, old: &Self) {
        match (self, old.when_up()) {
            (Self::Local(route), Self::Local(old)) => route.succeed(old),
            (Self::Down(route), _) => route.succeed(old),
            _ => {}
        }
    }
}

impl QpShared {
    /// Acts on a change of the ports.
    pub fn follow_ports(&self) {
        if self.node.settings.is_iwarp() {
            self.enter_iwarp(|attachment, core| {
                // TCP sees to an interface that is down, but knows nothing of our switch.
                if self.node.ports.topology().is_disabled(core.attr().port) {
                    attachment.cut();
                }
            });
        } else {
            self.enter(follow_ports);
        }
    }

    /// `None` unless the QP is in service and connected to `peer`.
    pub fn paths(&self, peer: Qpn) -> Option<QpPaths> {
        self.enter(|transport, cx| {
            let serves = cx.core.state().receives() && cx.core.attr().dest_qp == peer;
            let (local, remote) = cx.link.route.ends().filter(|_| serves)?;
            Some(QpPaths {
                local,
                remote,
                protected: cx.core.is_armed()
                    && cx.link.alternate.is_sound(&self.node.ports.topology()),
                stalled: transport.is_stalled(self),
            })
        })
    }

    /// Loads a path that the CM has agreed on. No QP may be locked.
    pub fn load_alternate(&self, address: Address, timeout: u8, steward: Steward) -> Result<()> {
        let QpAttr { dest_qp: peer, path_mtu, .. } = self.enter(|_, cx| *cx.core.attr());
        let topology = self.node.ports.topology();
        if topology.port(address.port)?.mtu < path_mtu {
            return Err(Error::Invalid("the alternate port's MTU is too small"));
        }
        let route = Route::to(&self.node, &topology, &address, peer)?;
        self.enter(|transport, cx| {
            let attr = cx.core.attr();
            if !attr.state.receives() || attr.dest_qp != peer {
                return Err(Error::Invalid("the QP is no longer connected"));
            }
            let is_failover = steward == Steward::Failover;
            if is_failover
                && cx.core.steward() != steward
                && attr.path_mig_state != MigState::Migrated
            {
                return Err(Error::Busy("the program has given the QP an alternate path"));
            }
            // Failover changes nothing of the program's choice but the addresses.
            let timeout = if is_failover { attr.timeout } else { timeout };
            set_alternate(cx, route, address.port);
            let path = AlternatePath { address, port: address.port, pkey_index: 0, timeout };
            transport.load_alternate(cx, path, steward);
            follow_ports(transport, cx);
            Ok(())
        })
    }

    /// Migrates, if the QP is armed.
    pub fn migrate(&self) {
        self.enter(|transport, cx| transport.migrate(cx));
    }
}

pub(super) fn set_alternate(cx: &mut Cx<'_, '_>, mut route: Route, port: u8) {
    route.set_down(!cx.host.node.ports.topology().is_active(port));
    *cx.link.alternate = route;
}

/// The ports are read under the QP's lock, so whoever comes last sees the latest.
pub(super) fn follow_ports(transport: &mut Transport, cx: &mut Cx<'_, '_>) {
    let (attr, topology) = (cx.core.attr(), cx.host.node.ports.topology());
    let port = if cx.core.spec().kind == QpType::Ud { attr.port } else { attr.address.port };
    let down = attr.state.receives() && !topology.is_active(port);
    if down {
        cx.host.shut_out_peers();
    }
    cx.link.route.set_down(down);
    if cx.link.alternate.envelope().is_some() {
        cx.link.alternate.set_down(!topology.is_active(attr.alternate.port));
        if !cx.link.route.is_sound(&topology) && cx.link.alternate.is_sound(&topology) {
            transport.migrate(cx);
        }
    }
}

/// Acts on a packet that did not come by the QP's current route.
pub(crate) fn receive_off_path(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    packet: &Packet<'_>,
    by_alternate: bool,
) -> Result<(), Discard> {
    // It may have come to a port that is down, and then it has not come at all.
    if !by_alternate && (cx.link.is_down() || matches!(cx.link.alternate, Route::Down(_))) {
        return Err(Discard::PortDown);
    }
    if by_alternate && cx.host.faults.are_lossy() {
        let ends = cx.link.alternate.ends();
        if crate::fault::stops_arrival(cx.link, ends, packet) {
            return Ok(());
        }
    }
    transport.receive_off_path(cx, packet, by_alternate)
}
