//! Which link a QP's packets take.

use std::sync::Arc;

use softverbs_proto::ib::{Link, SendError, Shape, Shortcut, Silence, Transport};
use softverbs_proto::verbs::{Address, Core, Discard, KeyError};
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Mtu, Qpn};

use super::QpShared;
use crate::Result;
use crate::node::Node;
use crate::port::Topology;
use crate::shm::{self, LocalRoute, Slot, Turn};

/// Where a connected QP's peer is.
#[derive(Default)]
pub(crate) enum Route {
    /// Nowhere: the QP is not connected, or is a UD QP.
    #[default]
    None,
    Local(LocalRoute),
}

impl Route {
    pub(super) fn to(
        node: &Arc<Node>,
        topology: &Topology,
        address: &Address,
        peer: Qpn,
    ) -> Result<Self> {
        let (_, destination) = topology.endpoints(address)?;
        if topology.is_local(destination) {
            LocalRoute::new(node.join()?, peer).map(Self::Local)
        } else {
            Err(crate::Error::os("reach another host")(rustix::io::Errno::NETUNREACH))
        }
    }
}

/// A QP's link, for as long as the QP is locked.
pub(crate) struct QpLink<'a> {
    qp: &'a QpShared,
    route: &'a mut Route,
    turn: Turn<'a>,
}

impl<'a> QpLink<'a> {
    #[inline]
    pub(super) fn new(qp: &'a QpShared, route: &'a mut Route, mtu: Mtu) -> Self {
        Self { qp, route, turn: Turn::new(qp, mtu) }
    }

    /// The route, if the QP is connected through shared memory.
    #[inline]
    pub fn local(&mut self) -> Option<&mut LocalRoute> {
        match self.route {
            Route::Local(route) => Some(route),
            Route::None => None,
        }
    }

    pub(super) fn reroute(&mut self, route: Route) {
        *self.route = route;
    }

    /// Tells a local peer how the QP stands now.
    #[inline]
    pub(super) fn finish(self, core: &Core, transport: &Transport) {
        if let (Route::Local(_), Some(fabric)) = (self.route, self.qp.node.fabric())
            && let Some(expected) = transport.open_to_shortcuts(core)
        {
            fabric.open_gate(core, expected);
        }
    }
}

impl Link for QpLink<'_> {
    #[inline]
    fn shape(&self) -> Shape {
        shm::SHAPE
    }

    #[inline]
    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        match self.route {
            Route::Local(route) => route.send(&mut self.turn, header, len, fill),
            Route::None => Ok(()),
        }
    }

    fn send_to(
        &mut self,
        address: &Address,
        header: &Header,
        len: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let node = &self.qp.node;
        let topology = node.ports.topology();
        if let Ok((source, destination)) = topology.endpoints(address)
            && topology.is_local(destination)
            && let Some((fabric, slot)) = node.fabric().zip(Slot::of_qp(header.dest_qp))
            && let Ok(Some(outbound)) = fabric.outbound(slot)
        {
            let envelope = Envelope {
                source: source.gid,
                destination,
                traffic_class: address.traffic_class,
                hop_limit: address.hop_limit,
                flow_label: address.flow_label,
                ..Envelope::default()
            };
            return outbound.send_datagram(&mut self.turn, &envelope, header, len, fill);
        }
        node.counters.discard(Discard::Unsent);
        shm::discard_payload(len, fill)
    }

    #[inline]
    fn datagram_mtu(&self, port: u8) -> Mtu {
        self.qp.node.ports.topology().port(port).map_or(Mtu::B256, |port| port.mtu)
    }

    fn silence(&mut self) -> Silence {
        self.local().map_or(Silence::Lost, LocalRoute::silence)
    }

    #[inline]
    fn shortcut(&mut self, request: &Shortcut<'_>) -> bool {
        match self.route {
            Route::Local(route) => route.shortcut(&self.turn, request),
            Route::None => false,
        }
    }
}
