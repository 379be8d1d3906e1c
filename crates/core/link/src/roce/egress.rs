//! A device's sending sockets, and the QPs that wait for room in them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use softverbs_os::{self as os, lock};
use softverbs_port::GidEntry;
use softverbs_port::udp::{Binding, OutboundBatch, Path, RunLender, Sender, Senders};
use softverbs_proto::ib::flow::QpQueue;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Discard};
use softverbs_report::{Error, Result};
use softverbs_wire::roce::{DEFAULT_HOP_LIMIT, Ecn};
use softverbs_wire::{Gid, Qpn};

use super::multicast::ip_group;
use super::receiver::Receiver;
use crate::environment::Environment;
use crate::progress::{Wake, Watch};

const DRAIN_INTERVAL: Duration = Duration::from_micros(500);

pub(super) struct Egress {
    pub env: Arc<Environment>,
    pub receiver: Arc<dyn Receiver>,
    senders: Senders,
    /// For the senders that have ever been full, by source address and port.
    writers: Mutex<HashMap<(Gid, u16), Arc<Writers>>>,
    /// Batches that are not in use. There are as many as threads have ever sent at once.
    #[expect(clippy::vec_box, reason = "a batch is handed about, and is large")]
    spare: Mutex<Vec<Box<OutboundBatch>>>,
}

impl Egress {
    pub fn new(env: &Arc<Environment>, receiver: &Arc<dyn Receiver>) -> Arc<Self> {
        let (senders, writers, spare) = Default::default();
        let (env, receiver) = (Arc::clone(env), Arc::clone(receiver));
        Arc::new(Self { env, receiver, senders, writers, spare })
    }

    /// The path from `source` to the QP `qpn` that `address` describes.
    pub fn path(&self, ends: (&GidEntry, Gid), address: &Address, qpn: Qpn) -> Result<Path> {
        if !self.env.settings.is_infiniband() {
            return self.ip_path(ends, address, qpn);
        }
        let (topology, (source, to)) = (self.env.ports.topology(), ends);
        let destination = if to.ip().is_multicast() { ip_group(to, source.gid) } else { to };
        // The GRH's hop limit counts InfiniBand's routers, and not IP's.
        let mut path =
            self.ip_path((source, destination), &Address { hop_limit: 0, ..*address }, qpn)?;
        path.envelope.infiniband = topology.routing(address, ends);
        path.link_mtu = topology.link_mtu(source, destination);
        Ok(path)
    }

    fn ip_path(
        &self,
        (source, destination): (&GidEntry, Gid),
        address: &Address,
        qpn: Qpn,
    ) -> Result<Path> {
        if source.gid.ip().is_ipv4() != destination.ip().is_ipv4() {
            return Err(Error::Invalid("one GID is an IPv4 address and the other an IPv6 address"));
        }
        let from = Binding::new(source, self.env.settings.udp_port);
        let hop_limit = if address.hop_limit == 0 { DEFAULT_HOP_LIMIT } else { address.hop_limit };
        let path = self.senders.path(from, source.ifindex, (destination, qpn), hop_limit);
        let mut path = path.map_err(Error::os("open a UDP socket"))?;
        path.envelope.traffic_class = address.traffic_class;
        // Only a switch may say that there is congestion.
        if path.envelope.ecn() == Ecn::CongestionExperienced {
            path.envelope.set_ecn(Ecn::Capable0);
        }
        Ok(path)
    }

    /// The path with no options from one of our addresses, unless that has gone.
    pub fn plain_path(&self, (source, destination): (Gid, Gid), qpn: Qpn) -> Option<Path> {
        let topology = self.env.ports.topology();
        self.ip_path((topology.entry(source)?, destination), &Address::default(), qpn).ok()
    }

    #[inline]
    pub fn take_batch(&self) -> Box<OutboundBatch> {
        lock(&self.spare).pop().unwrap_or_default()
    }

    /// Sends a batch, and takes it back. Returns its lender.
    #[inline]
    pub fn send(&self, mut batch: Box<OutboundBatch>, path: &Path) -> Option<Box<RunLender>> {
        if let unsent @ 1.. = batch.flush(path) {
            self.env.counters.discard_many(Discard::Unsent, unsent);
        }
        let lender = batch.lender.take();
        batch.fills = false;
        lock(&self.spare).push(batch);
        if path.sender.is_full() {
            self.await_room(path, None);
        }
        lender
    }

    /// Sends at once what `fill` adds to a batch.
    pub fn send_with(&self, path: &Path, fill: impl FnOnce(&mut OutboundBatch)) {
        let mut batch = self.take_batch();
        fill(&mut batch);
        self.send(batch, path);
    }

    /// Has what the path's socket holds sent once there is room, and then `waiter` resumed.
    #[cold]
    pub fn await_room(&self, path: &Path, waiter: Option<Qpn>) {
        let mut all = lock(&self.writers);
        let writers = match all.entry((path.envelope.source, path.envelope.source_port)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Arc::new(Writers {
                env: Arc::clone(&self.env),
                receiver: Arc::clone(&self.receiver),
                socket: self.env.reactor.watch(Arc::clone(&path.sender)),
                state: Mutex::default(),
            })),
        };
        let mut state = lock(&writers.state);
        waiter.into_iter().for_each(|qpn| state.waiting.push_back(qpn));
        writers.watch(&mut state);
    }

    /// Sends what the sockets hold, as far as that is possible by `limit`.
    pub fn drain(&self, limit: Time) {
        while self.senders.send_held() && os::now() < limit {
            os::sleep(DRAIN_INTERVAL);
        }
    }
}

/// The QPs that wait for one socket. They are resumed in turn, each until the socket is full again.
struct Writers {
    env: Arc<Environment>,
    receiver: Arc<dyn Receiver>,
    socket: Watch<Arc<Sender>>,
    state: Mutex<WritersState>,
}

#[derive(Default)]
struct WritersState {
    waiting: QpQueue,
    is_started: bool,
    is_watched: bool,
}

impl Writers {
    /// Has the progress thread woken once, when the socket is writable.
    fn watch(self: &Arc<Self>, state: &mut WritersState) {
        state.is_started = state.is_started || self.socket.start(self).is_ok();
        if state.is_started && !std::mem::replace(&mut state.is_watched, true) {
            self.socket.set_interest(EventFlags::OUT | EventFlags::ONESHOT);
        }
    }
}

impl Wake for Writers {
    fn on_ready(self: Arc<Self>) {
        let sender = self.socket.get();
        lock(&self.state).is_watched = false;
        self.env.counters.discard_many(Discard::Unsent, sender.send_held());
        while !sender.is_full() {
            let Some(qpn) = lock(&self.state).waiting.pop_front() else { return };
            self.receiver.send_pending(qpn, None);
        }
        self.watch(&mut lock(&self.state));
    }
}
