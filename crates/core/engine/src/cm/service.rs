//! The connection manager of one device, on the transport that the device uses.

use std::net::SocketAddr;
use std::sync::Arc;

use softverbs_proto::cm::{self as proto, Peer, Slot};
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad};

use crate::Device;
use crate::cm::Result;
use crate::cm::common::{IdKey, InjectedFault, Locked, Transport};
use crate::cm::host;
use crate::cm::ib::IbCm;
use crate::cm::iwarp::IwarpCm;
use crate::mad::{Agent, MAD_LEN, MadPath};

pub(crate) enum Service {
    Ib(Arc<Locked<IbCm>>),
    Iwarp(Arc<Locked<IwarpCm>>),
}

impl Service {
    pub(crate) fn of(device: &Device) -> Result<Arc<Self>> {
        host::service_of(device, |host| {
            if device.settings().is_iwarp() {
                Self::Iwarp(Locked::new(|this| IwarpCm::new(host, this)))
            } else {
                Self::Ib(Locked::new(|this| IbCm::new(host, this)))
            }
        })
    }

    pub fn listeners(&self) -> Vec<SocketAddr> {
        match self {
            Self::Ib(cm) => cm.listeners(),
            Self::Iwarp(cm) => cm.listeners(),
        }
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut dyn Transport) -> R) -> R {
        match self {
            Self::Ib(cm) => cm.update(|cm| change(cm)),
            Self::Iwarp(cm) => cm.update(|cm| change(cm)),
        }
    }

    /// For what only the IB CM has: MADs, alternate paths and ECE.
    pub(crate) fn update_ib<R>(&self, change: impl FnOnce(&mut IbCm) -> R) -> Option<R> {
        if let Self::Ib(cm) = self { Some(cm.update(change)) } else { None }
    }

    /// Has the wildcard listener `id` pass on the TCP connections to the addresses of `other`.
    /// RoCE needs no such thing, since each device claims its own addresses.
    pub(crate) fn accept_for(&self, id: IdKey, other: &Self) -> Result<()> {
        let (Self::Iwarp(cm), Self::Iwarp(other)) = (self, other) else { return Ok(()) };
        cm.update(|cm| cm.accept_for(id, Arc::downgrade(other)))
    }
}

impl Agent for Service {
    fn on_mad(&self, from: Option<Slot>, path: MadPath, mad: &[u8; MAD_LEN]) {
        let peer = from.map_or(Peer::Network, Peer::Process);
        let route = proto::Route { peer, local: path.local, remote: path.remote };
        if let Ok(mad) = Mad::parse(mad) {
            self.update_ib(|cm| cm.receive(route, mad));
        }
    }

    fn on_struck(&self, connection: CommId) {
        self.update_ib(|cm| cm.note_injected(connection, InjectedFault::Lost));
    }

    fn on_peer_exit(&self, slot: Slot) {
        self.update_ib(|cm| cm.on_peer_death(slot));
    }

    fn on_path_news(&self, qpn: Qpn) {
        self.update_ib(|cm| cm.manager.iter_mut().for_each(|it| it.handle_path_news(qpn)));
    }

    fn on_port_change(&self) {
        self.update_ib(|cm| cm.manager.iter_mut().for_each(|it| it.handle_port_change()));
    }
}
