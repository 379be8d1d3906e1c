//! What is known of one id, whichever transport carries its connection.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use softverbs_proto::cm::{Ece, ReadDepths};
use softverbs_proto::explain::Diagnosis;
use softverbs_proto::verbs::QpType;
use softverbs_report::resources::{CmId, CmState};
use softverbs_wire::cm::{Path, PortSpace};
use softverbs_wire::{Mtu, Qpn};

use super::event::Params;
use super::queue::ChannelKey;
use crate::error::{Error, Phase, Result};
use crate::host::Endpoint;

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

/// The two addresses of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathEnds {
    /// An address of one of the device's ports.
    pub source: IpAddr,
    pub destination: IpAddr,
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
    /// [`Id::load_alternate_path`](crate::Id::load_alternate_path), once established.
    AlternatePath(PathEnds),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub traffic_class: u8,
    pub reuse_address: bool,
    pub family_only: Option<bool>,
    pub ack_timeout: Option<u8>,
    pub ece: Ece,
    pub alternate: Option<PathEnds>,
}

/// What an injected fault has done to one of an id's messages. A delayed one counts as lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InjectedFault {
    Lost,
    Rejected,
}

pub(crate) struct Record {
    pub channel: ChannelKey,
    /// The serial numbers of its events in that channel. A listener's are its backlog.
    pub queued: BTreeSet<u64>,
    pub space: PortSpace,
    pub qp_type: QpType,
    pub phase: Phase,
    pub route: Route,
    pub options: Options,
    pub backlog: usize,
    /// Its QP, from the request or its acceptance until the program disconnects.
    pub qpn: Option<Qpn>,
    /// The id is that of a request, which the program has not accepted.
    pub is_unaccepted: bool,
    /// The latest destination whose next hop has not answered.
    pub silent_address: Option<IpAddr>,
    pub injected: Option<InjectedFault>,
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
            qpn: None,
            is_unaccepted: false,
            silent_address: None,
            injected: None,
            last_error: None,
        }
    }

    pub fn unbound_copy(&self) -> Self {
        Self { options: self.options, ..Self::new(self.channel, self.space, self.qp_type) }
    }

    /// `None` while the id has no address.
    pub fn describe(&self) -> Option<CmId> {
        Some(CmId {
            state: match self.phase {
                Phase::Unbound | Phase::Bound | Phase::ResolvingAddress => CmState::Bound,
                Phase::Listening => CmState::Listening,
                Phase::AddressResolved => CmState::AddressResolved,
                Phase::RouteResolved => CmState::RouteResolved,
                Phase::Connecting => CmState::Connected,
            },
            port_space: self.space.code() as u32,
            port: self.route.endpoint.map(|endpoint| endpoint.port),
            qp: self.qpn.map(|qpn| (qpn.get(), self.qp_type as u8)),
            source: self.route.source?,
            destination: self.route.destination,
        })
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

    pub fn ends(&self, action: &'static str) -> Result<(SocketAddr, SocketAddr)> {
        self.route.source.zip(self.route.destination).ok_or(self.wrong_phase(action))
    }

    /// The depths that `params` give. Those left open are `wanted`, within the device's limits.
    pub fn read_depths(&self, params: &Params, wanted: ReadDepths) -> Result<ReadDepths> {
        let max = self.endpoint("connect")?.read_depths;
        let depth = |given: Option<u8>, wanted: u8, max: u8| match given {
            Some(given) if given > max && self.qp_type.is_reliable() => {
                Err(Error::ReadDepth { given, max })
            }
            given => Ok(given.unwrap_or(wanted.min(max))),
        };
        Ok(ReadDepths {
            incoming: depth(params.incoming_reads, wanted.incoming, max.incoming)?,
            outgoing: depth(params.outgoing_reads, wanted.outgoing, max.outgoing)?,
        })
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
