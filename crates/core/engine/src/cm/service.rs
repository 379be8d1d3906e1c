//! The state that all ids of a device share, under one lock. Nothing on the data path takes it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use softverbs_proto::cm::{self as proto, Peer};
use softverbs_proto::time::Time;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad};

use super::channel::{ChannelKey, Queue};
use super::host::Host;
use super::ib::{Finder, Ib};
use super::ports::Ports;
use super::record::{Phase, Record};
use super::withhold::Withheld;
use super::{Error, IdKey, Result};
use crate::Device;
use crate::mad::{Agent, MAD_LEN, MadPath};
use crate::os::{self, lock};
use crate::progress::Wake;
use crate::shm::Slot;

pub(crate) struct Service(Mutex<State>);

pub(super) struct State {
    pub host: Host,
    pub ids: HashMap<IdKey, Record>,
    pub channels: HashMap<ChannelKey, Queue>,
    pub withheld: Withheld,
    pub ports: Ports,
    pub finder: Finder,
    pub ib: Option<Ib>,
    /// The iWARP listener that has most recently answered us.
    pub last_answered: Option<SocketAddr>,
    /// The events that are being reported follow from the death of a local peer.
    pub peer_died: bool,
    /// The earliest wake-up that has been asked for and is still to come.
    wake_at: Option<Time>,
}

/// A handle's way to the state. It keeps the device alive.
#[derive(Clone)]
pub(super) struct Access {
    pub device: Arc<Device>,
    pub service: Arc<Service>,
}

impl Access {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let node = device.node()?;
        node.wire.keeper.join_early(node);
        let service = node.cm.get_or_init(|| {
            let service =
                Arc::new_cyclic(|service| Service::new(Host::new(device, service.clone())));
            node.mailbox.agent.get_or_init(|| service.clone());
            service
        });
        Ok(Self { device: device.clone(), service: service.clone() })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.service, &other.service)
    }

    /// Fails in a forked child, where the lock may be held for ever.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.device.node()?;
        self.service.update(change)
    }
}

impl Service {
    fn new(host: Host) -> Self {
        Self(Mutex::new(State {
            host,
            ids: HashMap::new(),
            channels: HashMap::new(),
            withheld: Withheld::default(),
            ports: Ports::default(),
            finder: Finder::default(),
            ib: None,
            last_answered: None,
            peer_died: false,
            wake_at: None,
        }))
    }

    pub fn listeners(&self) -> Vec<SocketAddr> {
        let state = lock(&self.0);
        let listening = state.ids.values().filter(|record| record.phase == Phase::Listening);
        let mut addresses: Vec<_> = listening.filter_map(|record| record.route.source).collect();
        addresses.sort();
        addresses
    }

    /// Makes a change, and then sends, reports and schedules whatever follows from it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.0);
        let result = change(&mut state);
        state.ib_flush();
        if let Some(deadline) =
            state.ib_deadline().into_iter().chain(state.withheld.next_look).min()
            && state.wake_at.is_none_or(|asked| deadline < asked)
        {
            state.wake_at = Some(deadline);
            state.host.wake_at(deadline);
        }
        result
    }
}

impl Wake for Service {
    fn on_timer(self: Arc<Self>) {
        self.update(|state| {
            let now = os::now();
            state.wake_at.take_if(|asked| *asked <= now);
            state.ib_timeout(now);
            state.release_due(now);
        });
    }
}

impl Agent for Service {
    fn on_mad(&self, from: Option<Slot>, path: MadPath, mad: &[u8; MAD_LEN]) {
        let peer = from.map_or(Peer::Network, Peer::Process);
        let route = proto::Route { peer, local: path.local, remote: path.remote };
        if let Ok(mad) = Mad::parse(mad) {
            self.update(|state| state.ib_receive(route, mad));
        }
    }

    fn on_struck(&self, connection: CommId) {
        self.update(|state| state.ib_struck(connection, super::explain::Struck::Lost));
    }

    fn on_peer_exit(&self, slot: Slot) {
        self.update(|state| state.ib_peer_died(slot));
    }

    fn on_path_news(&self, qpn: Qpn) {
        self.update(|state| state.ib.iter_mut().for_each(|ib| ib.manager.handle_path_news(qpn)));
    }

    fn on_port_change(&self) {
        self.update(|state| state.ib.iter_mut().for_each(|ib| ib.manager.handle_port_change()));
    }
}

/// A number that has not been given before, by any device: an id may be in several.
pub(super) fn serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl State {
    pub fn insert(&mut self, record: Record) -> IdKey {
        let id = IdKey(serial());
        self.ids.insert(id, record);
        id
    }

    pub fn record(&self, id: IdKey) -> Result<&Record> {
        self.ids.get(&id).ok_or(Error::Closed)
    }

    pub fn record_mut(&mut self, id: IdKey) -> Result<&mut Record> {
        self.ids.get_mut(&id).ok_or(Error::Closed)
    }

    /// Ends an id, and with a listener the requests that nobody has seen.
    pub fn close(&mut self, id: IdKey) {
        for request in self.withdraw_events(id).into_iter().filter_map(|event| event.request) {
            self.close(request);
        }
        self.ib_stop_listening(id);
        self.ports.unbind(id);
        if let Some(record) = self.ids.remove(&id) {
            self.ib_release(&record.link);
        }
    }
}
