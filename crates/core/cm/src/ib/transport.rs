//! The calls of an id, on the IB CM.

use std::net::{IpAddr, SocketAddr};

use softverbs_os as os;
use softverbs_proto::cm::{self as proto, Ece, Offer, ReadDepths};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{QpAttr, QpMask, QpState, QpType};
use softverbs_wire::Lid;
use softverbs_wire::cm::{RejectReason, SidrStatus};

use super::attributes::qp_attributes;
use super::outgoing::{alternate_path, check_alternate, offer};
use super::ports::Binding;
use super::state::IbCm;
use crate::common::{DATAGRAM_QKEY, IdKey, Ids, Params, PathEnds, Route, Transport};
use crate::error::{Error, Phase, Result};
use crate::host::Endpoint;

impl IbCm {
    pub fn remote_ece(&mut self, id: IdKey) -> Ece {
        let connection = self.connection(id, "query").ok();
        let agreement = connection.and_then(|(manager, connection)| manager.agreement(connection));
        agreement.map(|agreement| agreement.remote_ece).unwrap_or_default()
    }

    pub fn load_alternate_path(&mut self, id: IdKey, ends: PathEnds) -> Result<()> {
        check_alternate(&self.ids.host, self.ids.record(id)?, ends)?;
        let host = self.ids.host.clone();
        let (manager, connection) = self.connection(id, "give an alternate path to")?;
        let agreement = manager.agreement(connection).ok_or(proto::Error::Unknown(connection))?;
        let path = alternate_path(&host, ends, &agreement.path);
        Ok(manager.load_alternate(os::now(), connection, path)?)
    }

    pub fn notify_migrated(&mut self, id: IdKey) -> Result<()> {
        let (manager, connection) = self.connection(id, "notify")?;
        Ok(manager.notify_migrated(connection)?)
    }

    /// Makes the binding exclusive, and visible to other processes.
    fn publish(&mut self, id: IdKey) -> Result<()> {
        let record = self.ids.record(id)?;
        let source = record.route.source.ok_or(record.wrong_phase("listen on"))?;
        self.ports.publish(&self.ids.host, Binding::new(id, record, source))
    }

    fn listen_on_wire(&mut self, id: IdKey) -> Result<()> {
        self.start()?;
        let (service, addresses) = self.ports.service_of(id).ok_or(Error::Closed)?;
        self.ids.host.listen_on_wire(service, &addresses)
    }
}

impl Transport for IbCm {
    fn ids(&mut self) -> &mut Ids {
        &mut self.ids
    }

    /// Binds within this process. Other processes' names are checked, and none is claimed.
    fn reserve_port(&mut self, id: IdKey, address: SocketAddr, may_listen: bool) -> Result<u16> {
        let record = self.ids.record(id)?;
        let shared = record.options.reuse_address;
        let binding = Binding { shared, may_listen, ..Binding::new(id, record, address) };
        self.ports.bind(&self.ids.host, binding)
    }

    fn publish_port(&mut self, id: IdKey) -> Result<()> {
        let Err(error) = self.publish(id) else { return Ok(()) };
        self.ports.unbind(id);
        let record = self.ids.record_mut(id)?;
        (record.phase, record.route) = (Phase::Unbound, Route::default());
        Err(error)
    }

    fn set_source(&mut self, id: IdKey, ip: IpAddr) {
        self.ports.set_source(id, ip);
    }

    fn start_listening(&mut self, id: IdKey) -> Result<()> {
        self.publish(id).and_then(|()| self.listen_on_wire(id))
    }

    fn listen_beside(&mut self, id: IdKey, wildcard: SocketAddr, own: &[IpAddr]) -> Result<bool> {
        let binding = Binding::new(id, self.ids.record(id)?, wildcard);
        Ok(self.ports.publish_beside(binding, own)? && self.listen_on_wire(id).map(|()| true)?)
    }

    fn qp_attributes(&mut self, id: IdKey, state: QpState) -> Result<(QpAttr, QpMask)> {
        let connection = self.manager.as_ref().zip(self.connections.get(&id).copied());
        let record = self.ids.record(id)?;
        // A later connection may have taught the device another way to the same LID.
        if let (Some(from @ Endpoint { lid: Some(_), .. }), Some((path, _))) =
            (&record.route.endpoint, &record.route.path)
        {
            self.ids.host.lead_to(from, Lid(path.remote_lid), path.remote_gid)?;
        }
        qp_attributes(record, connection, state)
    }

    fn connect(&mut self, id: IdKey, params: &Params) -> Result<()> {
        self.start_connecting(id, params)
    }

    fn prepare_accept(&mut self, id: IdKey, params: &Params) -> Result<Option<ReadDepths>> {
        if self.ids.record(id)?.qp_type == QpType::Ud {
            return Ok(None);
        }
        let (manager, connection) = self.connection(id, "accept")?;
        let wanted = manager.agreement(connection).map(|it| it.depths).unwrap_or_default();
        manager.check_accept(connection, params.private_data)?;
        self.ids.record(id)?.read_depths(params, wanted).map(Some)
    }

    fn accept(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let (record, private_data) = (self.ids.record(id)?, params.private_data);
        if record.qp_type == QpType::Ud {
            let (manager, request) = self.connection(id, "accept")?;
            let service = Ok((params.qpn, DATAGRAM_QKEY));
            return Ok(manager.answer_resolution(request, service, private_data)?);
        }
        // `params` have both depths by now, from `prepare_accept`.
        let mut offer = offer(record, params, ReadDepths::default())?;
        offer.ece.vendor_id = self.remote_ece(id).vendor_id;
        let (manager, connection) = self.connection(id, "accept")?;
        Ok(manager.accept(os::now(), connection, &Offer { private_data, ..offer })?)
    }

    fn reject(&mut self, id: IdKey, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        let (now, qp_type) = (os::now(), self.ids.record(id)?.qp_type);
        let (manager, connection) = self.connection(id, "reject")?;
        Ok(match qp_type {
            QpType::Ud => {
                manager.answer_resolution(connection, Err(SidrStatus::REJECTED), private_data)
            }
            _ => manager.reject(now, connection, reason, private_data),
        }?)
    }

    fn establish(&mut self, id: IdKey) -> Result<()> {
        let (manager, connection) = self.connection(id, "establish")?;
        Ok(manager.confirm(connection)?)
    }

    fn notify_established(&mut self, id: IdKey) -> Result<()> {
        let (manager, connection) = self.connection(id, "notify")?;
        if manager.state(connection) == Some(proto::State::Established) {
            return Err(Error::AlreadyEstablished);
        }
        Ok(manager.notify_established(os::now(), connection)?)
    }

    fn disconnect(&mut self, id: IdKey) -> Result<()> {
        if let Ok((manager, connection)) = self.connection(id, "disconnect") {
            // As on Linux, it is no error that there is nothing to disconnect yet.
            let _ = manager.disconnect(os::now(), connection);
        }
        Ok(())
    }

    fn release(&mut self, id: IdKey) {
        if self.is_listening(id)
            && let Some((service, addresses)) = self.ports.service_of(id)
        {
            self.ids.host.set_listening(service, &addresses, false);
        }
        self.ports.unbind(id);
        self.unsent.remove(&id);
        self.release_connection(id);
    }

    fn flush(&mut self) -> Option<Time> {
        self.drain_manager();
        let resend = self.manager.as_ref()?.next_deadline();
        let retry = self.retries.waiting.front().map(|retry| retry.due);
        let (delayed, probe) = (self.delayed.next_due(), self.silent_hosts.next_due());
        [resend, retry, delayed, probe, self.lookups.retry_at].into_iter().flatten().min()
    }

    fn on_timeout(&mut self, now: Time) {
        self.repeat_lookups(now);
        self.deliver_delayed(now);
        self.repeat_requests(now);
        self.probe_silent_hosts(now);
        self.manager.iter_mut().for_each(|manager| manager.handle_timeout(now));
    }
}
