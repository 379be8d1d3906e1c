//! The state of the IB CM in one device.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Weak;

use softverbs_os as os;
use softverbs_proto::cm::Manager;
use softverbs_wire::cm::{CommId, PortSpace};

use super::faults::DelayedMads;
use super::names;
use super::outgoing::{Lookups, OutgoingRequest, Retries};
use super::ports::Ports;
use super::silence::SilentHosts;
use crate::common::{IdKey, Ids, Locked};
use crate::error::{Phase, Result};
use crate::host::Host;

pub(crate) struct IbCm {
    pub(super) this: Weak<Locked<Self>>,
    pub(super) ids: Ids,
    pub(super) ports: Ports,
    /// The protocol's state machines. They need a slot, so they are made on first use.
    pub manager: Option<Manager>,
    /// The requests that wait for their listener to be found, or to be sent again.
    pub(super) unsent: HashMap<IdKey, OutgoingRequest>,
    /// Each id's connection. `owners` is the inverse.
    pub(super) connections: HashMap<IdKey, CommId>,
    pub(super) owners: HashMap<CommId, IdKey>,
    pub(super) lookups: Lookups,
    pub(super) retries: Retries,
    pub(super) silent_hosts: SilentHosts,
    pub(super) delayed: DelayedMads,
}

impl IbCm {
    pub fn new(host: Host, this: Weak<Locked<Self>>) -> Self {
        let (ids, cm) = (Ids::new(host.clone()), this.clone());
        let listens = |cm: &Self, space, address| cm.listener(space, address).is_some();
        let ports = Ports::new(Box::new(move |name| names::claim(&host, &cm, name, listens)));
        Self {
            this,
            ids,
            ports,
            manager: None,
            unsent: HashMap::new(),
            connections: HashMap::new(),
            owners: HashMap::new(),
            lookups: Lookups::default(),
            retries: Retries::default(),
            silent_hosts: SilentHosts::default(),
            delayed: DelayedMads::default(),
        }
    }

    /// Joins the fabric and makes the manager, unless that has been done.
    pub(super) fn start(&mut self) -> Result<&mut Manager> {
        let slot = self.ids.host.join()?;
        Ok(self.manager.get_or_insert_with(|| Manager::new(slot, || os::random() as u32)))
    }

    pub(super) fn connection(
        &mut self,
        id: IdKey,
        action: &'static str,
    ) -> Result<(&mut Manager, CommId)> {
        let wrong_phase = self.ids.record(id)?.wrong_phase(action);
        self.manager.as_mut().zip(self.connections.get(&id).copied()).ok_or(wrong_phase)
    }

    pub(super) fn add_connection(&mut self, id: IdKey, connection: CommId) {
        self.connections.insert(id, connection);
        self.owners.insert(connection, id);
    }

    pub(super) fn release_connection(&mut self, id: IdKey) {
        if let Some((connection, manager)) = self.connections.remove(&id).zip(self.manager.as_mut())
        {
            self.owners.remove(&connection);
            self.retries.sent.remove(&connection);
            manager.release(os::now(), connection);
        }
    }

    pub(super) fn listener(&self, space: PortSpace, address: SocketAddr) -> Option<IdKey> {
        let ip = address.ip().to_canonical();
        let covering = self.ports.on_port(space, address.port()).filter(|it| it.covers(ip));
        covering.map(|binding| binding.id).find(|&id| self.is_listening(id))
    }

    pub(super) fn is_listening(&self, id: IdKey) -> bool {
        self.ids.record(id).is_ok_and(|record| record.phase == Phase::Listening)
    }
}
