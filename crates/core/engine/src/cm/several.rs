//! Ids among several devices. Each device has a CM of its own, as if it were another process.
//!
//! A new id lives in the first, and moves to the device that has its address once that is known.
//! A wildcard listener has a record in each, under the same key.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use softverbs_proto::verbs::QpType;

use super::channel::Queued;
use super::ports::Binding;
use super::record::{Phase, Record};
use super::{Access, IdKey, Result, State};
use crate::os::route::source_towards;

/// The devices that an id could use, by their places among `all`.
fn able(all: &[Access], qp_type: QpType) -> impl Iterator<Item = (usize, &Access)> {
    all.iter()
        .enumerate()
        .filter(move |(_, it)| qp_type == QpType::Rc || !it.device.settings().is_iwarp())
}

/// Where a new id lives.
pub(super) fn first_for(all: &[Access], qp_type: QpType) -> usize {
    able(all, qp_type).next().map_or(0, |(index, _)| index)
}

/// The first device that has the `source` or, if that is a wildcard, that leads to `destination`.
pub(super) fn choose(
    all: &[Access],
    qp_type: QpType,
    source: Option<IpAddr>,
    destination: Option<SocketAddr>,
) -> Option<usize> {
    let first = |test: &dyn Fn(&State) -> bool| {
        let passes = |access: &Access| access.update(|state| Ok(test(state))).unwrap_or(false);
        able(all, qp_type).find(|(_, access)| passes(access)).map(|(index, _)| index)
    };
    let having = |ip: IpAddr| first(&|state| state.host.has(ip));
    if let Some(ip) = source.filter(|ip| !ip.is_unspecified()) {
        return having(ip).or_else(|| first(&|state| state.host.endpoint(ip.into()).is_some()));
    }
    let Some(destination) = destination else { return Some(first_for(all, qp_type)) };
    having(destination.ip())
        .or_else(|| having(source_towards(destination).ok()?))
        .or_else(|| first(&|state| matches!(state.endpoint_towards(destination), Ok(Some(_)))))
}

/// Moves an id that has no address yet, or only a wildcard, which it is bound to again.
pub(super) fn relocate(id: IdKey, from: &Access, to: &Access) -> Result<()> {
    let (record, source, events) = from.update(|state| {
        let (record, source) = (state.record(id)?.unbound_copy(), state.record(id)?.route.source);
        let events = state.withdraw_events(id);
        state.close(id);
        Ok((record, source, events))
    })?;
    let settle = |state: &mut State, events: &[Queued]| {
        state.ids.insert(id, record.unbound_copy());
        source.map_or(Ok(()), |source| state.bind(id, source)).inspect_err(|_| state.close(id))?;
        events.iter().for_each(|event| state.report(id, event.kind, &event.private_data));
        Ok(())
    };
    let moved = to.update(|state| settle(state, &events));
    moved.inspect_err(|_| _ = from.update(|state| settle(state, &events)))
}

/// Has the other devices take requests for a wildcard that listens on `all[home]`.
pub(super) fn listen_on_others(all: &[Access], home: usize, id: IdKey) -> Result<()> {
    let (record, source, backlog) = all[home].update(|state| {
        let record = state.record(id)?;
        Ok((record.unbound_copy(), record.route.source, record.backlog))
    })?;
    let Some(source) = source.filter(|source| source.ip().is_unspecified()) else { return Ok(()) };
    let mut listening = vec![&all[home]];
    for (_, access) in able(all, record.qp_type).filter(|&(index, _)| index != home) {
        let rivals: Vec<_> = listening.iter().filter(|it| it.shares_ports_with(access)).collect();
        let taken: Vec<_> = rivals.iter().flat_map(|it| it.addresses()).collect();
        let own: Vec<_> = access.addresses().into_iter().filter(|ip| !taken.contains(ip)).collect();
        access.update(|state| {
            state.ids.insert(id, record.unbound_copy());
            if rivals.is_empty() {
                state.bind(id, source).and_then(|()| state.listen(id, backlog))
            } else {
                state.listen_beside(id, source, &own, backlog)
            }
        })?;
        if let Some(first) = rivals.first().filter(|_| access.device.settings().is_iwarp()) {
            first.update(|state| state.iwarp_share(id, Arc::downgrade(&access.service)))?;
        }
        listening.push(access);
    }
    Ok(())
}

impl Access {
    /// iWARP's ports are the host's TCP ports, and RoCE's belong to a fabric.
    fn shares_ports_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.device.settings(), other.device.settings());
        ours.transport == theirs.transport && (ours.is_iwarp() || ours.fabric == theirs.fabric)
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let endpoints = self.update(|state| Ok(state.host.endpoints())).unwrap_or_default();
        endpoints.iter().map(|endpoint| endpoint.gid.ip()).collect()
    }
}

impl Record {
    fn unbound_copy(&self) -> Self {
        Self { options: self.options, ..Self::new(self.channel, self.space, self.qp_type) }
    }
}

impl State {
    /// Listens where another device holds the wildcard. On RoCE that is done at each of `addresses`,
    /// which requests try before the wildcard. On iWARP the other device passes connections on.
    fn listen_beside(
        &mut self,
        id: IdKey,
        wildcard: SocketAddr,
        addresses: &[IpAddr],
        backlog: usize,
    ) -> Result<()> {
        if self.host.is_iwarp() {
            self.iwarp_listen_beside(id)?;
        } else {
            let binding = Binding { shared: false, ..self.binding(id, wildcard)? };
            if !self.ports.publish_beside(&self.host, binding, addresses)? {
                return Ok(());
            }
            self.ib_listen(id)?;
        }
        let record = self.record_mut(id)?;
        (record.phase, record.backlog) = (Phase::Listening, backlog);
        record.route.source = Some(wildcard);
        Ok(())
    }
}
