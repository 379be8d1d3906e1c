//! The connection manager of one device, on the transport that the device uses.

use std::net::SocketAddr;
use std::sync::Arc;

use softverbs_device::Device;
use softverbs_link::{Agent, Notice};
use softverbs_proto::cm::{self as proto, Peer};
use softverbs_report::resources::CmId;
use softverbs_wire::cm::Mad;

use crate::common::{IdKey, InjectedFault, Locked, Transport};
use crate::error::Result;
use crate::host::Host;
use crate::ib::IbCm;
use crate::iwarp::IwarpCm;

pub(crate) enum Service {
    Ib(Arc<Locked<IbCm>>),
    Iwarp(Arc<Locked<IwarpCm>>),
}

impl Service {
    pub(crate) fn of(device: &Arc<Device>) -> Result<Arc<Self>> {
        device.join_keeper_early();
        Ok(device.connection_manager(|| {
            Arc::new(if device.settings().is_iwarp() {
                Self::Iwarp(Locked::new(|this| IwarpCm::new(Host::new(device), this)))
            } else {
                Self::Ib(Locked::new(|this| IbCm::new(Host::new(device), this)))
            })
        })?)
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
    fn on_notice(&self, notice: Notice) {
        self.update_ib(|cm| match notice {
            Notice::Mad { from, path, mad } => {
                let peer = from.map_or(Peer::Network, Peer::Process);
                let route = proto::Route { peer, local: path.local, remote: path.remote };
                Mad::parse(&mad[..]).into_iter().for_each(|mad| cm.receive(route, mad));
            }
            Notice::InjectedLoss(connection) => cm.note_injected(connection, InjectedFault::Lost),
            Notice::PeerExit(slot) => cm.on_peer_death(slot),
            Notice::Path(qpn) => cm.manager.iter_mut().for_each(|it| it.handle_path_news(qpn)),
            Notice::Ports => cm.manager.iter_mut().for_each(|it| it.handle_port_change()),
        });
    }

    fn ids(&self) -> Vec<(u32, CmId)> {
        self.update(|cm| {
            let records = cm.ids().records.iter();
            records.filter_map(|(id, record)| Some((id.0 as u32, record.describe()?))).collect()
        })
    }

    fn listeners(&self) -> Vec<SocketAddr> {
        match self {
            Self::Ib(cm) => cm.listeners(),
            Self::Iwarp(cm) => cm.listeners(),
        }
    }
}
