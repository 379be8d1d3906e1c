//! Which link a connected QP's packets take.

use softverbs_port::{GidEntry, Topology};
use softverbs_proto::cm::Slot;
use softverbs_proto::ib::Shape;
use softverbs_proto::verbs::Address;
use softverbs_report::{Error, Result};
use softverbs_wire::roce::{DEFAULT_HOP_LIMIT, Envelope};
use softverbs_wire::{Gid, Lid, Qpn};

use crate::links::Links;
use crate::roce::WireRoute;
use crate::shm::{self, LocalRoute};

/// The routes of a QP's two paths.
#[derive(Default)]
pub struct Routes {
    pub current: Route,
    pub alternate: Route,
}

/// Where a connected QP's peer is.
#[derive(Default)]
pub enum Route {
    /// Nowhere: the QP is not connected, or is a UD QP.
    #[default]
    None,
    Local(LocalRoute),
    Wire(WireRoute),
    /// The QP is connected to a LID that no port has.
    Nowhere(Lid),
    /// A UD QP has met a full ring: these local processes still lack its multicast datagram.
    Group(Vec<Slot>),
    /// Its port is down, so nothing goes either way. This is the route for when it is back.
    Down(Box<Route>),
}

impl Route {
    /// No QP may be locked.
    pub fn to(links: &Links, topology: &Topology, address: &Address, peer: Qpn) -> Result<Self> {
        let (source, destination) = match topology.endpoints(address) {
            // As on an adapter, that shows only when nothing comes back.
            Err(Error::NoSuchLid(lid)) => return Ok(Self::Nowhere(lid)),
            ends => ends?,
        };
        let (fabric, wire) = links.join()?;
        if links.env.uses_shared_memory(topology, destination) {
            LocalRoute::new(fabric, local_envelope(topology, (source, destination), address), peer)
                .map(Self::Local)
        } else {
            WireRoute::new(wire, (source, destination), address, peer).map(Self::Wire)
        }
    }

    /// The link has every response that was recorded, or has lost it.
    #[inline]
    pub fn clear_pending(&mut self) {
        match self {
            Self::Local(route) => route.clear_pending(),
            Self::Wire(route) => route.clear_pending(),
            Self::Down(route) => route.clear_pending(),
            Self::None | Self::Nowhere(_) | Self::Group(_) => {}
        }
    }

    #[inline]
    pub fn is_down(&self) -> bool {
        matches!(self, Self::Down(_))
    }

    pub(crate) fn when_up(&self) -> &Self {
        if let Self::Down(route) = self { route } else { self }
    }

    /// `is_lossy` says that faults make even shared memory lose packets.
    #[inline]
    pub fn shape(&self, is_lossy: bool) -> Shape {
        match self.when_up() {
            Self::Wire(route) => route.shape,
            _ if is_lossy && !self.is_down() => shm::LOSSY_SHAPE,
            _ => shm::SHAPE,
        }
    }

    /// That of its packets.
    pub fn envelope(&self) -> Option<&Envelope> {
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
    pub fn is_sound(&self, topology: &Topology) -> bool {
        match self {
            Self::Local(route) => !topology.is_cut_off(route.envelope.destination),
            Self::Wire(route) => topology.has_carrier(route.path.envelope.source),
            _ => false,
        }
    }

    pub fn set_down(&mut self, down: bool) {
        *self = match (std::mem::take(self), down) {
            (Self::Down(route), false) => *route,
            (route @ Self::Down(_), true) | (route, false) => route,
            (route, true) => Self::Down(Box::new(route)),
        };
    }

    /// This route takes the place of `old`.
    pub(crate) fn succeed(&mut self, old: &Self) {
        match (self, old.when_up()) {
            (Self::Local(route), Self::Local(old)) => route.succeed(old),
            (Self::Wire(route), Self::Wire(old)) => route.succeed(old),
            (Self::Down(route), _) => route.succeed(old),
            _ => {}
        }
    }
}

/// The headers that a local packet would have had.
pub(crate) fn local_envelope(
    topology: &Topology,
    ends @ (source, destination): (&GidEntry, Gid),
    address: &Address,
) -> Envelope {
    Envelope {
        infiniband: topology.routing(address, ends),
        source: source.gid,
        destination,
        traffic_class: address.traffic_class,
        hop_limit: if address.hop_limit == 0 { DEFAULT_HOP_LIMIT } else { address.hop_limit },
        flow_label: address.flow_label,
        ..Envelope::default()
    }
}
