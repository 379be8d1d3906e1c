//! A connected QP's way to a peer on the wire.

use std::sync::Arc;

use softverbs_proto::ib::Shape;
use softverbs_proto::verbs::Address;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Gid, Psn, Qpn};

use super::acks::Habit;
use super::peers::{WirePeer, WirePeers};
use super::{Path, PendingResponses, Wire};
use crate::mad::MadPath;
use crate::node::Node;
use crate::pending::Pending;
use crate::{GidEntry, Result};

pub(crate) struct WireRoute {
    pub path: Path,
    pub shape: Shape,
    pub habit: Habit,
    /// The end of a pid namespace's first process kills a keeper in that namespace at the same moment.
    keeper_outlives_us: bool,
    ifindex: u32,
    responses: Option<Arc<PendingResponses>>,
    pending: Pending,
    peer: Option<Arc<WirePeer>>,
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
            keeper_outlives_us: !rustix::process::getpid().is_init(),
            ifindex: ends.0.ifindex,
            responses: node.wire.pending().cloned(),
            pending: Pending::default(),
            peer: WirePeers::of(node, MadPath { local: ends.0.gid, remote: ends.1 }, peer),
        })
    }

    pub fn peer_has_exited(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.has_exited())
    }

    #[inline]
    pub fn record_response(&mut self, responder: Qpn, response: &Header) {
        if let Some(responses) = &self.responses {
            let path = || self.path.to_words(self.ifindex);
            self.pending.record(&responses.table, (responder, response), path);
        }
    }

    pub fn withdraw_response(&mut self, psn: Psn) {
        if let Some(responses) = &self.responses {
            self.pending.withdraw(&responses.table, psn);
        }
    }

    #[inline]
    pub fn clear_pending(&mut self) {
        if let Some(responses) = &self.responses {
            self.pending.clear(|index| responses.table.release(index));
        }
    }

    /// A lone Send has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub(super) fn defers_ack(&mut self) -> bool {
        self.habit.on_message() && self.pending.has_ack() && self.keeper_outlives_us
    }

    /// Whether a packet came by this route, the other way.
    #[inline]
    pub(super) fn brought(&self, arrival: &Envelope) -> bool {
        let ours = &self.path.envelope;
        (arrival.source, arrival.destination) == (ours.destination, ours.source)
    }
}
