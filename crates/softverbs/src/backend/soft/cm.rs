//! The engine's connection manager.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use softverbs_engine::cm::{self, IdOption, Params, PathEnds, PortSpace};
use softverbs_engine::verbs::QpType;
use softverbs_engine::wire::cm::ServiceId;

use super::{Device, engine_error};
use crate::backend::{CmEvent, Either, IdKey, QueuePair};
use crate::{ConnectOptions, Diagnosis, Error, ErrorKind, RejectReason, Result, Target};

fn cm_error(error: cm::Error) -> Error {
    use cm::Error::*;
    let kind = match error {
        Device(error) => return engine_error(error),
        System(error) => return Error::os(error),
        Connection(cm::ConnectionError::State { .. } | cm::ConnectionError::Unknown(_)) => {
            return Error::new(ErrorKind::Rejected, "the peer has given up");
        }
        AddressInUse(_) | WildcardInUse(_) => ErrorKind::AddressInUse,
        ForeignAddress(_) | NoDevice(_) => ErrorKind::Unreachable,
        NoScope(_) | Family { .. } | ReadDepth { .. } | Connection(_) => ErrorKind::InvalidInput,
        PortSpace(_) => ErrorKind::Unsupported,
        NoPort => ErrorKind::Exhausted,
        _ => ErrorKind::Other,
    };
    Error::new(kind, error.to_string())
}

pub struct Channel(cm::Channel);

impl Device {
    pub fn create_channel(&self) -> Result<Channel> {
        cm::Channel::new(self.context.device()).map(Channel).map_err(cm_error)
    }
}

impl Channel {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn try_next(&self) -> Option<CmEvent> {
        let cm::Event { id, kind, private_data, request, .. } = self.0.try_next()?;
        let request = request.map(Id).map(Either::Soft);
        Some(CmEvent { id: Either::Soft(id), kind, private_data, request })
    }

    /// An id in the target's port space, and the target's address in that space.
    fn id_for(&self, target: Target) -> Result<(cm::Id, SocketAddr)> {
        let (space, address) = match target {
            Target::Socket(address) => (PortSpace::Tcp, address),
            Target::Service { address, id } => match ServiceId(id).split() {
                (space @ PortSpace::Raw(_), port) => (space, (address, port).into()),
                _ => return Err(Error::invalid("the service id is one of rdma_cm's")),
            },
        };
        Ok((cm::Id::new(&self.0, space, QpType::Rc).map_err(cm_error)?, address))
    }

    pub fn listen(&self, at: Target, is_v6_only: bool) -> Result<Id> {
        let (id, address) = self.id_for(at)?;
        if is_v6_only {
            id.set_option(IdOption::FamilyOnly(true)).map_err(cm_error)?;
        }
        // On iWARP, a server that restarts must not wait for its old connections to time out.
        let reuse = id.set_option(IdOption::ReuseAddress(id.is_iwarp()));
        reuse.and_then(|()| id.bind(address)).and_then(|()| id.listen(0)).map_err(cm_error)?;
        Ok(Id(id))
    }

    pub fn resolve(
        &self,
        to: Target,
        alternate: Option<PathEnds>,
        options: &ConnectOptions,
    ) -> Result<Id> {
        let (id, address) = self.id_for(to)?;
        let class = options.traffic_class.map(IdOption::TrafficClass);
        let timeout = options.ack_timeout.map(IdOption::AckTimeout);
        for option in [class, timeout, alternate.map(IdOption::AlternatePath)].into_iter().flatten()
        {
            id.set_option(option).map_err(cm_error)?;
        }
        // The port of a service is part of its id, and the source has none.
        let is_service = matches!(to, Target::Service { .. });
        let source = options.source.map(|it| if is_service { (it.ip(), 0).into() } else { it });
        id.resolve_address(source, address).map_err(cm_error)?;
        Ok(Id(id))
    }
}

/// Dropping it rejects or ends its connection.
pub struct Id(cm::Id);

impl Id {
    pub fn key(&self) -> IdKey {
        Either::Soft(self.0.key())
    }

    pub fn diagnosis(&self) -> Option<Diagnosis> {
        self.0.last_error().map(Diagnosis::new)
    }

    /// This side's, and the peer's.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        let cm::Route { source, destination, .. } = self.0.route();
        let unknown = (Ipv4Addr::UNSPECIFIED, 0).into();
        (source.unwrap_or(unknown), destination.unwrap_or(unknown))
    }

    pub fn set_ack_timeout(&self, code: u8) -> Result<()> {
        self.0.set_option(IdOption::AckTimeout(code)).map_err(cm_error)
    }

    pub fn load_alternate_path(&self, ends: PathEnds) -> Result<()> {
        self.0.load_alternate_path(ends).map_err(cm_error)
    }

    pub fn resolve_route(&self) -> Result<()> {
        self.0.resolve_route().map_err(cm_error)
    }

    pub fn connect(&self, qp: &QueuePair, params: &Params<'_>) -> Result<()> {
        self.0.connect(Some(&qp.soft().qp), params).map_err(cm_error)
    }

    /// The last argument is the incoming and outgoing read depths that the peer asked for.
    pub fn accept(&self, qp: &QueuePair, params: &Params<'_>, _: (u8, u8)) -> Result<()> {
        self.0.accept(Some(&qp.soft().qp), params).map_err(cm_error)
    }

    pub fn establish(&self, qp: &QueuePair) -> Result<()> {
        self.0.establish(Some(&qp.soft().qp)).map_err(cm_error)
    }

    pub fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        self.0.reject(cm::RejectReason(reason.0), private_data).map_err(cm_error)
    }

    pub fn notify_established(&self) {
        // It may be established already.
        let _ = self.0.notify_established();
    }

    pub fn disconnect(&self) {
        // The connection may have ended already.
        let _ = self.0.disconnect(None);
    }
}
