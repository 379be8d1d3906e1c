//! The active side: getting a request to the process that listens, on this host or another.

use std::os::fd::BorrowedFd;

use softverbs_os as os;
use softverbs_proto::cm::{Event, Peer, Route, Slot};
use softverbs_proto::time::Time;
use softverbs_report::explain::Leniency;
use softverbs_wire::cm::CommId;

use super::names::{self, PortName, Query};
use super::outgoing::{OutgoingRequest, Target, check_alternate};
use super::state::IbCm;
use crate::common::{IdKey, Params, listen_grace, watch, wildcard_like};
use crate::error::{Phase, Result};

impl IbCm {
    pub(super) fn start_connecting(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let (host, record) = (&self.ids.host, self.ids.record(id)?);
        record.require(Phase::RouteResolved, "connect")?;
        let request = OutgoingRequest::new(record, params)?;
        let (space, (_, destination)) = (record.space, record.ends("connect")?);
        let is_local = host.uses_shared_memory(destination.ip().into());
        if !is_local {
            host.open_wire(record.endpoint("connect")?.gid)?;
        }
        record.options.alternate.map_or(Ok(()), |ends| check_alternate(host, record, ends))?;
        self.start()?;
        self.ids.record_mut(id)?.phase = Phase::Connecting;
        self.unsent.insert(id, request);
        if is_local {
            let target = (space, (destination.ip().to_canonical(), destination.port()).into());
            if self.lookups.add(&self.ids.host, target, id) {
                self.look_up(target);
            }
        } else {
            let host = &self.ids.host;
            let retries = self.retries.last_answered == Some(destination)
                && host.grants(Leniency::SwallowedReject);
            let until = retries.then(|| os::now() + listen_grace(host, true));
            self.send_request(id, Peer::Network, until);
        }
        Ok(())
    }

    /// Does nothing if the id has been closed meanwhile. A request that finds no listener is sent
    /// again until `retry_until`.
    fn send_request(&mut self, id: IdKey, peer: Peer, retry_until: Option<Time>) {
        if let (Ok(record), Some(manager)) = (self.ids.record(id), &mut self.manager)
            && let Some(request) = self.unsent.remove(&id)
            && let Some(connection) = request.send((manager, &self.ids.host), record, peer)
        {
            if let (Peer::Network, Some((path, _))) = (peer, &record.route.path) {
                let route = Route { peer, local: path.local_gid, remote: path.remote_gid };
                self.await_answer(connection, route);
            }
            self.add_connection(id, connection);
            self.retries.sent.extend(retry_until.map(|until| (connection, (request, until))));
        }
    }

    fn look_up(&mut self, target: Target) {
        let (host, (space, address)) = (&self.ids.host, target);
        // Another device of this process may listen beside a wildcard of ours.
        if self.listener(space, address).is_some() && host.has_address(address.ip()) {
            return self.finish_lookup(target, host.join().ok());
        }
        let on_answer = move |cm: &mut Self, socket: BorrowedFd| {
            names::read_answer(socket).inspect(|&listener| cm.finish_lookup(target, listener));
            true
        };
        for ip in [address.ip(), wildcard_like(address.ip())] {
            let name = PortName::Port(space, (ip, address.port()).into());
            let socket = match names::query(host, name) {
                Ok(Query::Unclaimed) => continue,
                Ok(Query::Waiting(socket)) => watch(host, &self.this, socket, on_answer).ok(),
                Ok(Query::Busy) | Err(_) => None,
            };
            return self.lookups.wait(target, socket);
        }
        self.finish_lookup(target, None);
    }

    /// With no listener, a request that is out of time goes to this process, which rejects it.
    fn finish_lookup(&mut self, target: Target, listener: Option<Slot>) {
        let ids = self.lookups.finish(target, listener.is_some());
        let Some(slot) = listener.or(self.ids.host.join().ok()) else { return };
        ids.into_iter().for_each(|id| self.send_request(id, Peer::Process(slot), None));
    }

    pub(super) fn repeat_lookups(&mut self, now: Time) {
        self.lookups.take_due(now).into_iter().for_each(|target| self.look_up(target));
    }

    /// Returns true if the event is a REJ to hide, because the request will be sent again.
    pub(super) fn retries_after(&mut self, id: IdKey, connection: CommId, event: &Event) -> bool {
        let Ok(record) = self.ids.record(id) else { return false };
        let request = self.retries.on_event(id, connection, record.route.destination, event);
        let Some(request) = request else { return false };
        self.unsent.insert(id, request);
        self.release_connection(id);
        true
    }

    pub(super) fn repeat_requests(&mut self, now: Time) {
        while let Some(retry) = self.retries.waiting.pop_front_if(|retry| retry.due <= now) {
            self.send_request(retry.id, Peer::Network, Some(retry.grace_end));
        }
    }
}
