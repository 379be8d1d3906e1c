//! A connected QP's way to a peer on the wire.

use std::sync::Arc;

use softverbs_port::GidEntry;
use softverbs_port::mad::MadPath;
use softverbs_port::pending::Pending;
use softverbs_port::udp::{Path, PendingResponses};
use softverbs_proto::ib::Shape;
use softverbs_proto::verbs::Address;
use softverbs_report::Result;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Gid, Psn, Qpn};

use super::acks::ReplyPredictor;
use super::peers::{WirePeer, WirePeers};
use super::wire::Wire;

pub struct WireRoute {
    pub(crate) path: Path,
    pub(crate) shape: Shape,
    pub(crate) replies: ReplyPredictor,
    /// The end of a pid namespace's first process kills a keeper in that namespace at the same moment.
    keeper_outlives_us: bool,
    ifindex: u32,
    responses: Option<Arc<PendingResponses>>,
    pending: Pending,
    peer: Option<Arc<WirePeer>>,
}

impl WireRoute {
    /// Opens the RoCE port of the source address, if this process has not yet.
    pub(crate) fn new(
        wire: &Wire,
        ends: (&GidEntry, Gid),
        address: &Address,
        peer: Qpn,
    ) -> Result<Self> {
        let path = wire.path(ends, address, peer)?;
        let endpoint = wire.keeper.endpoint_at(ends.0)?;
        Ok(Self {
            path,
            shape: Shape::Lossy { window: endpoint.window() },
            replies: ReplyPredictor::default(),
            keeper_outlives_us: !rustix::process::getpid().is_init(),
            ifindex: ends.0.ifindex,
            responses: wire.keeper.pending().cloned(),
            pending: Pending::default(),
            peer: WirePeers::of(&wire.keeper, MadPath { local: ends.0.gid, remote: ends.1 }, peer),
        })
    }

    pub(crate) fn peer_has_exited(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.has_exited())
    }

    #[inline]
    pub(crate) fn record_response(&mut self, responder: Qpn, response: &Header) {
        if let Some(responses) = &self.responses {
            let path = || self.path.to_words(self.ifindex);
            self.pending.record(&responses.table, (responder, response), path);
        }
    }

    pub(crate) fn withdraw_response(&mut self, psn: Psn) {
        if let Some(responses) = &self.responses {
            self.pending.withdraw(&responses.table, psn);
        }
    }

    #[inline]
    pub(crate) fn clear_pending(&mut self) {
        if let Some(responses) = &self.responses {
            self.pending.clear(|index| responses.table.release(index));
        }
    }

    /// A lone Send has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub(crate) fn defers_ack(&mut self) -> bool {
        self.replies.on_message() && self.pending.has_ack() && self.keeper_outlives_us
    }

    /// Whether a packet came by this route, the other way.
    #[inline]
    pub(crate) fn brought(&self, arrival: &Envelope) -> bool {
        let ours = &self.path.envelope;
        (arrival.source, arrival.destination) == (ours.destination, ours.source)
    }
}
