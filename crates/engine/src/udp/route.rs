//! A connected QP's way to a peer on the wire.

use std::sync::Arc;

use softverbs_proto::ib::Shape;
use softverbs_proto::verbs::Address;
use softverbs_wire::roce::Envelope;
use softverbs_wire::{Gid, Qpn};

use super::acks::Habit;
use super::{Path, Wire};
use crate::node::Node;
use crate::{GidEntry, Result};

pub(crate) struct WireRoute {
    pub path: Path,
    pub shape: Shape,
    pub habit: Habit,
}

impl WireRoute {
    /// Opens the RoCE port of the source address, if this process has not yet.
    pub fn new(
        node: &Arc<Node>,
        ends: (&GidEntry, Gid),
        address: &Address,
        peer: Qpn,
    ) -> Result<Self> {
        let path = Wire::path(node, ends, address, peer)?;
        let endpoint = node.wire.keeper.require(node, ends.0)?;
        Ok(Self {
            path,
            shape: Shape::Lossy { window: endpoint.window() },
            habit: Habit::default(),
        })
    }

    /// Whether a packet came by this route, the other way.
    #[inline]
    pub(super) fn brought(&self, arrival: &Envelope) -> bool {
        let ours = &self.path.envelope;
        (arrival.source, arrival.destination) == (ours.destination, ours.source)
    }
}
