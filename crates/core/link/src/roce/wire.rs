//! A device's share of the wire: its sending sockets, its flows, and its ties to the keeper.

use std::os::fd::AsFd;
use std::sync::Arc;

use softverbs_port::GidEntry;
use softverbs_port::mad::{MAD_LEN, MadPath};
use softverbs_port::udp::Path;
use softverbs_proto::cm::Slot;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Discard};
use softverbs_report::{Congestion, Result};
use softverbs_wire::roce::{Ecn, Envelope};
use softverbs_wire::{Gid, Qpn};

use super::deferred::DeferredQps;
use super::egress::Egress;
use super::flows::{Flow, Flows};
use super::held::HeldAcks;
use super::keeper::KeeperClient;
use super::receiver::Receiver;
use crate::environment::Environment;

pub(crate) struct DatagramRoute {
    pub(super) path: Path,
    pub(super) flow: Option<Arc<Flow>>,
}

pub struct Wire {
    pub(super) env: Arc<Environment>,
    pub keeper: Arc<KeeperClient>,
    pub(crate) deferred: Arc<DeferredQps>,
    pub(crate) held_acks: Arc<HeldAcks>,
    pub(super) egress: Arc<Egress>,
    pub(super) flows: Arc<Flows>,
}

impl Wire {
    pub(crate) fn new(
        env: &Arc<Environment>,
        receiver: &Arc<dyn Receiver>,
        slot: Slot,
        control: Option<&Arc<dyn AsFd + Send + Sync>>,
    ) -> Self {
        let egress = Egress::new(env, receiver);
        let flows = Flows::new(&egress, slot);
        Self {
            env: Arc::clone(env),
            keeper: KeeperClient::new(env, (receiver, &flows), slot, control),
            deferred: DeferredQps::new(env, receiver),
            held_acks: HeldAcks::new(env, receiver),
            egress,
            flows,
        }
    }

    /// It does not claim ECN, since a UD QP has no rate for each peer.
    pub(crate) fn datagram_route(
        &self,
        ends: (&GidEntry, Gid),
        address: &Address,
        qpn: Qpn,
    ) -> Result<DatagramRoute> {
        let mut path = self.egress.path(ends, address, qpn)?;
        path.envelope.set_ecn(Ecn::NotCapable);
        Ok(DatagramRoute { flow: self.flows.to(&path.envelope, qpn), path })
    }

    /// Sends all that waits for the program's next call. Returns whether there was any deferred work.
    #[inline]
    pub(crate) fn send_put_off(&self) -> bool {
        let has_worked = self.deferred.flush();
        self.held_acks.flush();
        has_worked
    }

    /// Like [`Self::send_put_off`], when the program may still be about to reply. Returns whether there
    /// was any deferred work.
    #[inline]
    pub(crate) fn take_over(&self) -> bool {
        self.held_acks.start_timer();
        self.deferred.flush()
    }

    /// Sends a CM message. Like any packet it may be lost.
    pub fn send_mad(&self, to: MadPath, mad: &[u8; MAD_LEN]) {
        // A DREQ must not overtake the last message or its ACK.
        self.send_put_off();
        let Some(path) = self.egress.plain_path((to.local, to.remote), Qpn::GSI) else {
            return self.env.counters.discard(Discard::Unsent);
        };
        let by = (&path, self.env.capture.as_deref());
        self.egress.send_with(&path, |batch| batch.push_mad(by, Qpn::GSI, mad));
    }

    /// Tells the QP `sender` that its packets came between these two addresses with a mark.
    #[cold]
    pub fn send_cnp(&self, arrival: &Envelope, sender: Qpn) {
        if let Some(mut path) =
            self.egress.plain_path((arrival.destination, arrival.source), sender)
        {
            path.envelope.infiniband = arrival.reversed().infiniband;
            let by = (&path, self.env.capture.as_deref());
            self.egress.send_with(&path, |batch| batch.push_cnp(by, sender));
            self.env.counters.count_congestion(Congestion::CnpSent);
        }
    }

    pub(crate) fn drain(&self) {
        self.keeper.endpoints().iter().for_each(|endpoint| endpoint.drain());
    }

    /// Sends what the process owes as it exits, as far as that is possible by `limit`.
    pub fn send_owed_responses(&self, limit: Time) {
        self.keeper.endpoints().iter().for_each(|endpoint| endpoint.await_batch(limit));
        self.deferred.flush_by(limit);
        self.held_acks.flush_by(limit);
        self.egress.drain(limit);
    }
}
