//! What the IB CM and MPA each do in their own way.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use softverbs_proto::cm::ReadDepths;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{QpAttr, QpMask, QpState};
use softverbs_report::explain::Leniency;
use softverbs_wire::cm::RejectReason;

use super::event::{ConnParam, EventKind, IdKey, Params};
use super::ids::Ids;
use super::queue::QueuedEvent;
use crate::error::Result;
use crate::host::Host;

/// How long a port may stay closed before a request is rejected. An adapter takes milliseconds to
/// set a client up, and programs rely on it: perftest tells its client to connect, and only then
/// listens. If the port was the last to be found open, its server is probably between listeners.
pub(crate) fn listen_grace(host: &Host, was_open: bool) -> Duration {
    if !host.grants(Leniency::LateListener) {
        return Duration::ZERO;
    }
    Duration::from_millis(if was_open { 1000 } else { 100 })
}

/// The connection manager of one device. A method named after one of `Id` does that call's work.
pub(crate) trait Transport: Send + 'static {
    fn ids(&mut self) -> &mut Ids;

    /// Returns the port, which is chosen here if the address has 0.
    fn reserve_port(&mut self, id: IdKey, address: SocketAddr, may_listen: bool) -> Result<u16>;

    /// Shows other processes that the id's port is taken, or unbinds it.
    fn publish_port(&mut self, _id: IdKey) -> Result<()> {
        Ok(())
    }

    /// Notes that the id will connect from `ip`, and so will never listen.
    fn set_source(&mut self, _id: IdKey, _ip: IpAddr) {}

    fn start_listening(&mut self, id: IdKey) -> Result<()>;

    /// Takes the requests to `addresses` for a wildcard that another device has bound. Returns
    /// false if the wildcard covers none of them.
    fn listen_beside(
        &mut self,
        id: IdKey,
        wildcard: SocketAddr,
        addresses: &[IpAddr],
    ) -> Result<bool>;

    fn qp_attributes(&mut self, id: IdKey, state: QpState) -> Result<(QpAttr, QpMask)>;

    fn connect(&mut self, id: IdKey, params: &Params) -> Result<()>;

    /// If the QP must be taken to RTS before `accept`, checks `params` and returns its read depths.
    fn prepare_accept(&mut self, id: IdKey, params: &Params) -> Result<Option<ReadDepths>>;

    fn accept(&mut self, id: IdKey, params: &Params) -> Result<()>;

    fn reject(&mut self, id: IdKey, reason: RejectReason, private_data: &[u8]) -> Result<()>;

    fn establish(&mut self, id: IdKey) -> Result<()>;

    fn notify_established(&mut self, id: IdKey) -> Result<()>;

    fn disconnect(&mut self, id: IdKey) -> Result<()>;

    /// Frees the port and the connection of an id that is being closed.
    fn release(&mut self, id: IdKey);

    /// Sends and reports what follows from a change, and returns when to call `on_timeout`.
    fn flush(&mut self) -> Option<Time> {
        None
    }

    fn on_timeout(&mut self, _now: Time) {}

    /// Tells a listener of the new id `request`, or closes that if the listener's channel has gone.
    fn report_request(&mut self, listener: IdKey, request: IdKey, param: ConnParam, data: Vec<u8>) {
        let kind = EventKind::ConnectRequest(param);
        let event = QueuedEvent { id: listener, kind, private_data: data, request: Some(request) };
        if !self.ids().enqueue(event) {
            self.close(request);
        }
    }

    /// Ends an id, and with a listener the requests that nobody has seen.
    fn close(&mut self, id: IdKey) {
        for request in self.ids().withdraw_events(id).into_iter().filter_map(|it| it.request) {
            self.close(request);
        }
        self.release(id);
        self.ids().records.remove(&id);
    }
}
