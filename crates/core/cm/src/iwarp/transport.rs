//! The calls of an id, on MPA.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use rustix::net::sockopt;
use softverbs_link::tcp;
use softverbs_proto::cm::ReadDepths;
use softverbs_proto::verbs::{Access, QpAttr, QpMask, QpState, QpType};
use softverbs_wire::cm::{PortSpace, RejectReason};

use super::state::{IdSocket, IwarpCm};
use crate::common::{IdKey, Ids, Params, Transport};
use crate::error::{Error, Phase, Result};

impl Transport for IwarpCm {
    fn ids(&mut self) -> &mut Ids {
        &mut self.ids
    }

    /// The kernel decides who may have the port.
    fn reserve_port(&mut self, id: IdKey, address: SocketAddr, _: bool) -> Result<u16> {
        let record = self.ids.record(id)?;
        if record.qp_type != QpType::Rc || record.space != PortSpace::Tcp {
            return Err(Error::PortSpace(record.space));
        }
        let family_only = record.is_family_only(address.ip());
        let socket = tcp::bind(address, family_only).map_err(|errno| match errno {
            Errno::ADDRINUSE => Error::AddressInUse(address),
            errno => errno.into(),
        })?;
        sockopt::set_socket_reuseaddr(&socket, record.options.reuse_address)?;
        let port = tcp::local_address(&socket)?.port();
        self.sockets.insert(id, IdSocket::Bound(socket));
        Ok(port)
    }

    /// Only the connection makes the QP ready to send, so the attributes for RTS change no state.
    fn qp_attributes(&mut self, id: IdKey, state: QpState) -> Result<(QpAttr, QpMask)> {
        let record = self.ids.record(id)?;
        let port = record.endpoint("set up a QP for")?.port;
        let access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let mask = match state {
            QpState::Init | QpState::Rtr => QpMask::STATE | QpMask::ACCESS_FLAGS | QpMask::PORT,
            QpState::Rts => QpMask::PORT,
            _ => return Err(record.wrong_phase("give those QP attributes for")),
        };
        Ok((QpAttr { state, port, access, ..QpAttr::default() }, mask))
    }

    fn disconnect(&mut self, id: IdKey) -> Result<()> {
        if let Some(IdSocket::Attached(attached)) = self.sockets.get(&id) {
            attached.connection.close();
            self.advance(id);
        }
        Ok(())
    }

    fn start_listening(&mut self, id: IdKey) -> Result<()> {
        self.listen_on_socket(id)
    }

    /// The device that has the wildcard accepts the TCP connections, and passes them on.
    fn listen_beside(&mut self, id: IdKey, _: SocketAddr, _: &[IpAddr]) -> Result<bool> {
        self.ids.host.join()?;
        self.add_listener(id, None);
        Ok(true)
    }

    fn connect(&mut self, id: IdKey, params: &Params) -> Result<()> {
        self.start_connecting(id, params)
    }

    fn prepare_accept(&mut self, _: IdKey, _: &Params) -> Result<Option<ReadDepths>> {
        Ok(None)
    }

    fn accept(&mut self, id: IdKey, params: &Params) -> Result<()> {
        self.accept_request(id, params)
    }

    fn reject(&mut self, id: IdKey, _: RejectReason, private_data: &[u8]) -> Result<()> {
        self.reject_request(id, private_data)
    }

    /// MPA has no RTU, so there is nothing to do.
    fn establish(&mut self, id: IdKey) -> Result<()> {
        self.ids.record(id)?.require(Phase::Connecting, "establish")
    }

    fn notify_established(&mut self, id: IdKey) -> Result<()> {
        self.establish(id)
    }

    fn release(&mut self, id: IdKey) {
        self.sockets.remove(&id);
    }
}
