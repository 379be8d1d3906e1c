//! What is known of one id, whichever CM carries its connection.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use softverbs_proto::cm::Ece;
use softverbs_proto::verbs::QpType;
use softverbs_wire::cm::{Path, PortSpace};
use softverbs_wire::{Mtu, Qpn};

use super::channel::ChannelKey;
use super::explain::Struck;
use super::ib::Link;
use super::iwarp::Socket;
use super::{Endpoint, Error, PathEnds, Result};
use crate::explain::Diagnosis;

/// How far an id has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Unbound,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// From the request onwards. The connection's own CM knows more.
    Connecting,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unbound => "not bound",
            Self::Bound => "only bound",
            Self::Listening => "listening",
            Self::AddressResolved => "resolved to an address but not to a route",
            Self::RouteResolved => "resolved but not connecting",
            Self::Connecting => "in use for a connection",
        })
    }
}

/// The addresses of an id, as far as they are settled.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
    /// `None` while the source is a wildcard.
    pub endpoint: Option<Endpoint>,
    /// Once the route is resolved, or a connection requested.
    pub path: Option<(Path, Mtu)>,
}

/// A setting of an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdOption {
    TrafficClass(u8),
    /// Share the port with other ids that say the same, until one of them listens.
    ReuseAddress(bool),
    /// Whether a wildcard takes only its own address family. By default IPv6's takes both.
    FamilyOnly(bool),
    /// The time-out code of an RC QP.
    AckTimeout(u8),
    Ece(Ece),
    /// An alternate path for the request to offer. What becomes of it is reported as after
    /// [`Id::load_alternate_path`](super::Id::load_alternate_path), once established.
    AlternatePath(PathEnds),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub traffic_class: u8,
    pub reuse_address: bool,
    pub family_only: Option<bool>,
    pub ack_timeout: Option<u8>,
    pub ece: Ece,
    pub alternate: Option<PathEnds>,
}

pub(super) struct Record {
    pub channel: ChannelKey,
    /// The serial numbers of its events in that channel. A listener's are its backlog.
    pub queued: BTreeSet<u64>,
    pub space: PortSpace,
    pub qp_type: QpType,
    pub phase: Phase,
    pub route: Route,
    pub options: Options,
    pub backlog: usize,
    pub link: Link,
    pub socket: Socket,
    /// Its QP, from the request or its acceptance until the program disconnects.
    pub qpn: Option<Qpn>,
    /// An injected fault has lost or rejected one of its messages.
    pub struck: Option<Struck>,
    pub last_error: Option<Diagnosis>,
}

impl Record {
    pub fn new(channel: ChannelKey, space: PortSpace, qp_type: QpType) -> Self {
        Self {
            channel,
            queued: BTreeSet::new(),
            space,
            qp_type,
            phase: Phase::Unbound,
            route: Route::default(),
            options: Options::default(),
            backlog: 0,
            link: Link::None,
            socket: Socket::None,
            qpn: None,
            struck: None,
            last_error: None,
        }
    }

    pub fn wrong_phase(&self, action: &'static str) -> Error {
        Error::Phase { action, phase: self.phase }
    }

    pub fn require(&self, phase: Phase, action: &'static str) -> Result<()> {
        if self.phase == phase { Ok(()) } else { Err(self.wrong_phase(action)) }
    }

    pub fn endpoint(&self, action: &'static str) -> Result<&Endpoint> {
        self.route.endpoint.as_ref().ok_or(self.wrong_phase(action))
    }

    pub fn set_option(&mut self, option: IdOption) -> Result<()> {
        match (option, self.phase) {
            (IdOption::TrafficClass(class), _) => self.options.traffic_class = class,
            (IdOption::ReuseAddress(_), Phase::Listening) => {
                return Err(self.wrong_phase("share the port of"));
            }
            (IdOption::ReuseAddress(true), _) => self.options.reuse_address = true,
            (IdOption::ReuseAddress(false), _) => {
                self.require(Phase::Unbound, "stop sharing the port of")?;
                self.options.reuse_address = false;
            }
            (IdOption::FamilyOnly(only), Phase::Unbound | Phase::Bound) => {
                self.options.family_only = Some(only);
            }
            (IdOption::FamilyOnly(_), _) => return Err(self.wrong_phase("set the families of")),
            (IdOption::AckTimeout(code), _) if self.qp_type.is_reliable() => {
                self.options.ack_timeout = Some(code);
            }
            (IdOption::AckTimeout(_), _) => {
                return Err(Error::QpType { action: "set the time-out of", qp_type: self.qp_type });
            }
            (IdOption::Ece(ece), _) => self.options.ece = ece,
            (IdOption::AlternatePath(_), Phase::Listening | Phase::Connecting) => {
                return Err(self.wrong_phase("offer an alternate path for"));
            }
            (IdOption::AlternatePath(ends), _) => self.options.alternate = Some(ends),
        }
        Ok(())
    }
}
