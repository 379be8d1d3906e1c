//! Ids among several devices. Each device has a CM of its own, as if it were another process.
//!
//! A new id lives in the first, and moves to the device that has its address once that is known.
//! A wildcard listener has a record in each, under the same key.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use softverbs_device::Device;
use softverbs_os::route::source_towards;
use softverbs_proto::verbs::QpType;

use crate::common::{IdKey, QueuedEvent, Transport, endpoint_towards};
use crate::error::{Phase, Result};
use crate::host::Host;
use crate::service::Service;

/// A device's connection manager, as a handle holds it. It keeps the device alive.
pub(super) struct DeviceCm {
    pub device: Arc<Device>,
    pub service: Arc<Service>,
}

impl DeviceCm {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self { device: device.clone(), service: Service::of(device)? })
    }

    /// Fails in a forked child, where the lock may be held for ever.
    pub fn update<T>(&self, change: impl FnOnce(&mut dyn Transport) -> Result<T>) -> Result<T> {
        self.device.live()?;
        self.service.update(change)
    }

    /// iWARP's ports are the host's TCP ports, and the others' belong to a fabric.
    fn shares_ports_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.device.settings(), other.device.settings());
        ours.is_iwarp() == theirs.is_iwarp() && (ours.is_iwarp() || ours.fabric == theirs.fabric)
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let endpoints = self.update(|cm| Ok(cm.ids().host.endpoints())).unwrap_or_default();
        endpoints.iter().map(|endpoint| endpoint.gid.ip()).collect()
    }
}

pub(super) fn update_each(all: &[DeviceCm], change: impl Fn(&mut dyn Transport)) -> Result<()> {
    let update = |cm: &mut dyn Transport| {
        change(cm);
        Ok(())
    };
    all.iter().try_for_each(|device| device.update(update))
}

/// The devices that an id could use, with their indices in `all`.
fn candidates(all: &[DeviceCm], qp_type: QpType) -> impl Iterator<Item = (usize, &DeviceCm)> {
    all.iter()
        .enumerate()
        .filter(move |(_, it)| qp_type == QpType::Rc || !it.device.settings().is_iwarp())
}

/// The device in which a new id starts.
pub(super) fn first_for(all: &[DeviceCm], qp_type: QpType) -> usize {
    candidates(all, qp_type).next().map_or(0, |(index, _)| index)
}

/// The first device that has the `source` or, if that is a wildcard, that leads to `destination`.
pub(super) fn choose(
    all: &[DeviceCm],
    qp_type: QpType,
    source: Option<IpAddr>,
    destination: Option<SocketAddr>,
) -> Option<usize> {
    let first = |test: &dyn Fn(&Host) -> bool| {
        let passes =
            |device: &DeviceCm| device.update(|cm| Ok(test(&cm.ids().host))).unwrap_or(false);
        candidates(all, qp_type).find(|(_, device)| passes(device)).map(|(index, _)| index)
    };
    let having = |ip: IpAddr| first(&|host| host.has_address(ip));
    if let Some(ip) = source.filter(|ip| !ip.is_unspecified()) {
        return having(ip).or_else(|| first(&|host| host.endpoint(ip.into()).is_some()));
    }
    let Some(destination) = destination else { return Some(first_for(all, qp_type)) };
    having(destination.ip())
        .or_else(|| having(source_towards(destination).ok()?))
        .or_else(|| first(&|host| matches!(endpoint_towards(host, destination), Ok(Some(_)))))
}

/// Moves an id that has no address yet, or only a wildcard, which it is bound to again.
pub(super) fn relocate(id: IdKey, from: &DeviceCm, to: &DeviceCm) -> Result<()> {
    let (record, source, events) = from.update(|cm| {
        let record = cm.ids().record(id)?;
        let (record, source) = (record.unbound_copy(), record.route.source);
        let events = cm.ids().withdraw_events(id);
        cm.close(id);
        Ok((record, source, events))
    })?;
    let install = |cm: &mut dyn Transport, events: &[QueuedEvent]| {
        cm.ids().records.insert(id, record.unbound_copy());
        source.map_or(Ok(()), |source| cm.bind(id, source)).inspect_err(|_| cm.close(id))?;
        events.iter().for_each(|event| cm.ids().report(id, event.kind, &event.private_data));
        Ok(())
    };
    let moved = to.update(|cm| install(cm, &events));
    moved.inspect_err(|_| _ = from.update(|cm| install(cm, &events)))
}

/// Has the other devices take requests for a wildcard that listens on `all[home]`.
pub(super) fn listen_on_others(all: &[DeviceCm], home: usize, id: IdKey) -> Result<()> {
    let (record, source, backlog) = all[home].update(|cm| {
        let record = cm.ids().record(id)?;
        Ok((record.unbound_copy(), record.route.source, record.backlog))
    })?;
    let Some(source) = source.filter(|source| source.ip().is_unspecified()) else { return Ok(()) };
    let mut listening = vec![&all[home]];
    for (_, device) in candidates(all, record.qp_type).filter(|&(index, _)| index != home) {
        let sharing: Vec<_> = listening.iter().filter(|it| it.shares_ports_with(device)).collect();
        let taken: Vec<_> = sharing.iter().flat_map(|it| it.addresses()).collect();
        let own: Vec<_> = device.addresses().into_iter().filter(|ip| !taken.contains(ip)).collect();
        device.update(|cm| {
            cm.ids().records.insert(id, record.unbound_copy());
            if sharing.is_empty() {
                return cm.bind(id, source).and_then(|()| cm.listen(id, backlog));
            }
            if cm.listen_beside(id, source, &own)? {
                let record = cm.ids().record_mut(id)?;
                (record.phase, record.backlog) = (Phase::Listening, backlog);
                record.route.source = Some(source);
            }
            Ok(())
        })?;
        sharing.first().map_or(Ok(()), |first| first.service.accept_for(id, &device.service))?;
        listening.push(device);
    }
    Ok(())
}
