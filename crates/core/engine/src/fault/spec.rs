//! What a fault is: an effect, a scope and a trigger.

use std::fmt;
use std::time::Duration;

use softverbs_proto::verbs::{Queue, Status};
use softverbs_wire::cm::RejectReason;
use softverbs_wire::{Gid, Qpn};

use super::Call;
use crate::node::Node;
use crate::port::PortName;

/// The [`Trigger::chance`] of what always happens.
pub(super) const CERTAIN: u64 = 1 << 32;

/// Something that is to go wrong, parsed from text such as `loss=1%,port=2,after=5s`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// As it was written, without spaces. The kind comes first.
    pub(super) text: String,
    pub(super) effect: Effect,
    pub(super) scope: Scope,
    pub(super) trigger: Trigger,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Loss,
    Duplicate,
    Reorder,
    /// Damage that the checksum shows.
    Corrupt,
    /// Damage that it does not.
    BitFlip,
    Delay {
        time: Duration,
        jitter: Duration,
    },
    Rate {
        bits_per_second: u64,
    },
    Partition,
    CmLoss(Messages),
    CmDelay(Messages, Duration),
    CmReject(Messages, RejectReason),
    Fail {
        call: Call,
        errno: i32,
    },
    Status {
        status: Status,
        queue: Queue,
    },
    Rnr,
    Fatal(Victim),
    AckAndDie {
        within: Duration,
    },
}

/// The name of a CM message, or `None` for all.
pub(super) type Messages = Option<&'static str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Victim {
    Qp,
    Cq,
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Out,
    In,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Scope {
    pub device: Option<String>,
    pub port: Option<PortName>,
    /// A QP's number or its ordinal, which cannot be confused: no number is below 65,536.
    pub qp: Option<u32>,
    pub peer: Option<Gid>,
    /// `None` for both.
    pub direction: Option<Direction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Trigger {
    /// Out of [`CERTAIN`].
    pub chance: u64,
    pub skip: u64,
    pub every: u64,
    /// Whether those two were given. They may still pick every occasion.
    pub is_numbered: bool,
    /// The most strikes.
    pub count: u64,
    pub after: Duration,
    pub lasts: Option<Duration>,
}

/// Something that a fault may strike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    Packet(Direction),
    /// A CM message, by its name. It is a packet too.
    Cm(Direction, &'static str),
    Call(Call),
    /// A request is posted to a send queue.
    Request,
    /// A Send or Write begins to arrive on a reliable connection.
    Message,
    /// A message needs a receive.
    NeedsReceive,
    /// It has taken one.
    TookReceive,
}

/// Where an occasion is, as far as that can be said.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Site {
    pub port: Option<u8>,
    /// The number, and the ordinal among the QPs that the device has had, from 1.
    pub qp: Option<(Qpn, u32)>,
    pub peer: Option<Gid>,
}

impl Site {
    pub fn between(node: &Node, local: Gid, remote: Gid) -> Self {
        let topology = node.ports.topology();
        let index = topology
            .ports
            .iter()
            .position(|port| port.gids.iter().flatten().any(|entry| entry.gid == local));
        Self { port: index.map(|index| index as u8 + 1), qp: None, peer: Some(remote) }
    }
}

impl Occasion {
    pub(super) fn direction(self) -> Option<Direction> {
        match self {
            Self::Packet(direction) | Self::Cm(direction, _) => Some(direction),
            _ => None,
        }
    }
}

impl Effect {
    pub fn concerns_packets(self) -> bool {
        self.applies_to(Occasion::Packet(Direction::Out))
    }

    pub fn applies_to(self, occasion: Occasion) -> bool {
        match self {
            Self::Loss
            | Self::Duplicate
            | Self::Reorder
            | Self::Corrupt
            | Self::Delay { .. }
            | Self::Rate { .. }
            | Self::Partition => matches!(occasion, Occasion::Packet(_) | Occasion::Cm(..)),
            Self::BitFlip => matches!(occasion, Occasion::Packet(_)),
            Self::CmLoss(which) | Self::CmDelay(which, _) | Self::CmReject(which, _) => {
                matches!(occasion, Occasion::Cm(_, name) if which.is_none_or(|which| which == name))
            }
            Self::Fail { call, .. } => occasion == Occasion::Call(call),
            Self::Status { queue: Queue::Send, .. } => occasion == Occasion::Request,
            Self::Status { .. } => occasion == Occasion::TookReceive,
            Self::Rnr => occasion == Occasion::NeedsReceive,
            Self::Fatal(_) => matches!(occasion, Occasion::Request | Occasion::TookReceive),
            Self::AckAndDie { .. } => occasion == Occasion::Message,
        }
    }
}

impl Scope {
    pub fn suits(&self, node: &Node) -> bool {
        self.device.as_ref().is_none_or(|name| *name == node.settings.name)
            && self.port.as_ref().is_none_or(|name| name.ports(node).next().is_some())
    }

    pub fn covers(&self, node: &Node, site: &Site) -> bool {
        let is_qp = |wanted| site.qp.is_some_and(|(qpn, nth)| wanted == qpn.get() || wanted == nth);
        self.qp.is_none_or(is_qp)
            && self.peer.is_none_or(|peer| site.peer == Some(peer))
            && self.port.as_ref().is_none_or(|name| site.port.is_some_and(|n| name.is(node, n)))
    }
}

impl Trigger {
    /// Whether it picks among occasions, and is not set off by time alone.
    pub fn counts(&self) -> bool {
        self.is_numbered || self.chance != CERTAIN
    }
}

impl Fault {
    /// The word that it begins with, such as `loss`.
    pub fn kind(&self) -> &str {
        self.text.split([',', '=']).next().unwrap_or_default()
    }

    /// Whether `which` is its kind or its text. `None` stands for every fault.
    pub fn is_meant_by(&self, which: Option<&str>) -> bool {
        which.is_none_or(|which| {
            which.trim().replace('_', "-").eq_ignore_ascii_case(self.kind())
                || Self::parse_list(which).is_ok_and(|all| all.iter().any(|it| it.is_like(self)))
        })
    }

    pub(crate) fn suits(&self, node: &Node) -> bool {
        self.scope.suits(node)
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.effect, &self.scope, self.trigger) == (other.effect, &other.scope, other.trigger)
    }

    /// Whether it is an event, which a process that starts later has missed.
    pub(crate) fn is_event(&self) -> bool {
        matches!(self.effect, Effect::Fatal(_)) && !self.trigger.counts()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
