//! A QP's two paths: the state of their ports, and what the connection manager does with them.

use softverbs_config::fault::Direction;
use softverbs_link::Route;
use softverbs_proto::cm::QpPaths;
use softverbs_proto::ib::{Packet, Transport};
use softverbs_proto::verbs::{
    Address, AlternatePath, Discard, Host, MigState, PathOwner, QpAttr, QpType,
};
use softverbs_report::{Error, Result};
use softverbs_wire::Qpn;

use super::context::QpContext;
use super::ib::Cx;
use super::packet_faults;

impl QpContext {
    /// `None` unless the QP is in service and connected to `peer`.
    pub fn paths(&self, peer: Qpn) -> Option<QpPaths> {
        self.enter_ib(|transport, cx| {
            let serves = cx.core.state().receives() && cx.core.attr().dest_qp == peer;
            let (local, remote) = cx.link.tx.routes.current.ends().filter(|_| serves)?;
            Some(QpPaths {
                local,
                remote,
                protected: cx.core.is_armed()
                    && cx.link.tx.routes.alternate.is_sound(&self.host.links.env.ports.topology()),
                stalled: transport.is_stalled(cx.host),
            })
        })?
    }

    /// Loads a path that the CM has agreed on. No QP may be locked.
    pub fn load_alternate(
        &self,
        address: Address,
        timeout: u8,
        path_owner: PathOwner,
    ) -> Result<()> {
        let QpAttr { dest_qp: peer, path_mtu, pkey_index, .. } = self.query();
        let topology = self.host.links.env.ports.topology();
        if topology.port(address.port)?.mtu < path_mtu {
            return Err(Error::Invalid("the alternate port's MTU is too small"));
        }
        let route = Route::to(&self.host.links, &topology, &address, peer)?;
        self.enter_ib(|transport, cx| {
            let attr = cx.core.attr();
            if !attr.state.receives() || attr.dest_qp != peer {
                return Err(Error::Invalid("the QP is no longer connected"));
            }
            let is_failover = path_owner == PathOwner::Failover;
            if is_failover
                && cx.core.path_owner() != path_owner
                && attr.path_mig_state != MigState::Migrated
            {
                return Err(Error::Busy("the program has given the QP an alternate path"));
            }
            // Failover changes nothing of the program's choice but the addresses.
            let timeout = if is_failover { attr.timeout } else { timeout };
            set_alternate(cx, route, address.port);
            let path = AlternatePath { address, port: address.port, pkey_index, timeout };
            transport.load_alternate(cx, path, path_owner);
            follow_ports(transport, cx);
            Ok(())
        })
        .unwrap_or(Err(Error::Unsupported("iWARP has no path migration")))
    }

    /// Migrates, if the QP is armed.
    pub fn migrate(&self) {
        self.enter_ib(|transport, cx| transport.migrate(cx));
    }
}

pub(super) fn set_alternate(cx: &mut Cx<'_, '_>, mut route: Route, port: u8) {
    route.set_down(!cx.host.links.env.ports.topology().is_active(port));
    cx.link.tx.routes.alternate = route;
}

/// The ports are read under the QP's lock, so whoever comes last sees the latest.
pub(super) fn follow_ports(transport: &mut Transport, cx: &mut Cx<'_, '_>) {
    let (attr, topology) = (cx.core.attr(), cx.host.links.env.ports.topology());
    let port = if cx.core.spec().kind == QpType::Ud { attr.port } else { attr.address.port };
    let down = attr.state.receives() && !topology.is_active(port);
    if down {
        cx.host.shut_out_peers();
    }
    cx.link.tx.routes.current.set_down(down);
    if cx.link.tx.routes.alternate.ends().is_some() {
        cx.link.tx.routes.alternate.set_down(!topology.is_active(attr.alternate.port));
        if !cx.link.tx.routes.current.is_sound(&topology)
            && cx.link.tx.routes.alternate.is_sound(&topology)
        {
            transport.migrate(cx);
        }
    }
}

/// Acts on a packet that did not come by the QP's current route.
#[cold]
pub(crate) fn receive_off_path(
    transport: &mut Transport,
    cx: &mut Cx<'_, '_>,
    packet: &Packet<'_>,
    by_alternate: bool,
) -> Result<(), Discard> {
    // It may have come to a port that is down, and then it has not come at all.
    if !by_alternate && (cx.link.tx.is_down() || cx.link.tx.routes.alternate.is_down()) {
        return Err(Discard::PortDown);
    }
    if by_alternate && cx.host.faults.are_lossy() {
        let (ends, len) = (cx.link.tx.routes.alternate.ends(), packet.payload.len());
        // It would make the QP migrate, so a fault can lose it but not hold it up.
        if packet_faults::judge(cx.link, Direction::In, ends, &packet.header, len).never_arrives() {
            return Ok(());
        }
    }
    transport.receive_off_path(cx, packet, by_alternate)
}
