//! What a fault is: an effect, a scope and a trigger.

use std::fmt;
use std::time::Duration;

use softverbs_proto::verbs::{Queue, Status};
use softverbs_wire::Gid;
use softverbs_wire::cm::RejectReason;

use super::names::Call;
use crate::port::PortName;

/// The most faults that a device has at once.
pub const MAX_FAULTS: usize = 64;
/// The [`Trigger::chance`] that stands for 100%.
pub const CERTAIN: u64 = 1 << 32;

/// Something that is to go wrong, parsed from text such as `loss=1%,port=2,after=5s`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// As it was written, without spaces. The kind comes first.
    pub text: String,
    pub effect: Effect,
    pub scope: Scope,
    pub trigger: Trigger,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Loss,
    Duplicate,
    Reorder,
    /// Changes a packet so that its checksum fails.
    Corrupt,
    /// Changes a packet and leaves its checksum valid.
    BitFlip,
    /// Marks a packet as a congested switch does.
    EcnMark,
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
pub type Messages = Option<&'static str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    Qp,
    Cq,
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub device: Option<String>,
    pub port: Option<PortName>,
    /// A QP's number or its ordinal, which cannot be confused: no number is below 65,536.
    pub qp: Option<u32>,
    pub peer: Option<Gid>,
    /// `None` for both.
    pub direction: Option<Direction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trigger {
    /// Out of [`CERTAIN`].
    pub chance: u64,
    pub skip: u64,
    pub every: u64,
    /// Whether `nth`, `skip` or `every` was given, even with a value that selects every occasion.
    pub is_numbered: bool,
    /// The most times that the fault is injected.
    pub count: u64,
    pub after: Duration,
    pub lasts: Option<Duration>,
}

/// A point at which a fault may be injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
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
    /// A message has consumed a receive.
    TookReceive,
}

impl Occasion {
    pub fn direction(self) -> Option<Direction> {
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
            Self::BitFlip | Self::EcnMark => matches!(occasion, Occasion::Packet(_)),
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

impl Fault {
    /// The word that it begins with, such as `loss`.
    pub fn kind(&self) -> &str {
        self.text.split([',', '=']).next().unwrap_or_default()
    }

    /// Whether it fires once at a set time, and so does not apply to a process that starts later.
    pub fn is_event(&self) -> bool {
        let picks_occasions = self.trigger.is_numbered || self.trigger.chance != CERTAIN;
        matches!(self.effect, Effect::Fatal(_)) && !picks_occasions
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
