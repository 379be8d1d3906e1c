//! A device's share of the wire: its sending sockets, and its ties to the keeper.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use softverbs_os::lock;
use softverbs_port::GidEntry;
use softverbs_port::mad::{MAD_LEN, MadPath};
use softverbs_port::udp::{Binding, OutboundBatch, Path, Senders};
use softverbs_proto::cm::Slot;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Discard};
use softverbs_report::{Error, Result};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::Header;
use softverbs_wire::{Gid, Qpn};

use super::acks::LateAcks;
use super::endpoint::Receiver;
use super::keeper::KeeperClient;
use crate::environment::Environment;

pub struct Wire {
    pub(super) env: Arc<Environment>,
    pub keeper: Arc<KeeperClient>,
    pub(crate) late_acks: LateAcks,
    senders: Senders,
    /// Batches that are not in use. There are as many as threads have ever sent at once.
    #[expect(clippy::vec_box, reason = "a batch is handed about, and is large")]
    spare: Mutex<Vec<Box<OutboundBatch>>>,
}

impl Wire {
    pub(crate) fn new(
        env: &Arc<Environment>,
        receiver: &Arc<dyn Receiver>,
        slot: Slot,
        control: Option<&Arc<dyn AsFd + Send + Sync>>,
    ) -> Self {
        Self {
            env: Arc::clone(env),
            keeper: KeeperClient::new(env, receiver, slot, control),
            late_acks: LateAcks::new(receiver),
            senders: Senders::default(),
            spare: Mutex::default(),
        }
    }

    /// The path from `source` that `address` describes.
    pub(crate) fn path(
        &self,
        (source, destination): (&GidEntry, Gid),
        address: &Address,
        qpn: Qpn,
    ) -> Result<Path> {
        if source.gid.ip().is_ipv4() != destination.ip().is_ipv4() {
            return Err(Error::Invalid("one GID is an IPv4 address and the other an IPv6 address"));
        }
        let from = Binding::new(source, self.env.settings.udp_port);
        let path = self.senders.path(from, source.ifindex, destination, qpn);
        let mut path = path.map_err(Error::os("open a UDP socket"))?;
        path.envelope.traffic_class = address.traffic_class;
        if address.hop_limit != 0 {
            path.envelope.hop_limit = address.hop_limit;
        }
        Ok(path)
    }

    /// Sends a CM message. Like any packet it may be lost.
    pub fn send_mad(&self, to: MadPath, mad: &[u8; MAD_LEN]) {
        // A DREQ must not overtake the ACK of the last message.
        self.late_acks.flush();
        let path =
            self.env.ports.topology().entry(to.local).and_then(|source| {
                self.path((source, to.remote), &Address::default(), Qpn::GSI).ok()
            });
        let mut batch = self.take_batch();
        if !path.is_some_and(|path| batch.send_mad(&path, self.env.capture.as_deref(), mad)) {
            self.env.counters.discard(Discard::Unsent);
        }
        lock(&self.spare).push(batch);
    }

    pub(crate) fn drain(&self) {
        self.keeper.endpoints().iter().for_each(|endpoint| endpoint.drain());
    }

    /// Sends the responses that the process owes as it exits, as far as that is possible by `limit`.
    pub fn send_owed_responses(&self, limit: Time) {
        self.keeper.endpoints().iter().for_each(|endpoint| endpoint.await_batch(limit));
        self.late_acks.flush_by(limit);
    }

    fn take_batch(&self) -> Box<OutboundBatch> {
        lock(&self.spare).pop().unwrap_or_default()
    }
}

/// The packets that one QP has ready during one call.
#[derive(Default)]
pub(crate) struct Outgoing(Option<(Box<OutboundBatch>, Path)>);

impl Outgoing {
    #[inline]
    pub fn push<E>(
        &mut self,
        wire: &Wire,
        path: &Path,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.0.as_ref().is_some_and(|(_, current)| current != path) {
            self.flush(wire);
        }
        let (batch, _) = self.0.get_or_insert_with(|| (wire.take_batch(), path.clone()));
        batch.push((path, wire.env.capture.as_deref()), header, len as usize, fill)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn corrupt_last(&mut self) {
        self.0.iter_mut().for_each(|(batch, _)| batch.corrupt_last());
    }

    #[inline]
    pub fn flush(&mut self, wire: &Wire) {
        if let Some((mut batch, path)) = self.0.take() {
            if let unsent @ 1.. = batch.flush(&path) {
                wire.env.counters.discard_many(Discard::Unsent, unsent);
            }
            lock(&wire.spare).push(batch);
        }
    }
}
