//! What becomes of a packet: when it arrives, how often, or not at all.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::time::Time;
use softverbs_wire::Qpn;

use crate::{Frame, micros};

/// A queue that all packets going one way share, as a socket's buffer is shared.
#[derive(Clone, Copy, Debug)]
pub struct Bottleneck {
    /// It drops what comes while it holds this many packets.
    pub capacity: u32,
    pub per_packet: Duration,
}

/// The numbers from 0 to 1 are chances for each packet.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    pub loss: f32,
    pub duplication: f32,
    /// The packet is overtaken for up to `lag`.
    pub reordering: f32,
    /// The packet, and all behind it, wait for up to `lag`.
    pub stalling: f32,
    /// The link soon says that it is full, for up to `lag`.
    pub fullness: f32,
    pub lag: Duration,
    /// One way.
    pub delay: Duration,
    /// When nothing gets through, to the even nodes and to the odd ones.
    pub partitions: [Range<Time>; 2],
    pub bottleneck: Option<Bottleneck>,
}

impl Faults {
    /// Delays and a full link only: what a lossless link may do.
    pub fn slow(rng: &mut Rng) -> Self {
        Self {
            stalling: chance(rng),
            fullness: chance(rng) * 4.0,
            lag: Duration::from_micros(10 << rng.u8(..12)),
            delay: micros(rng, 1..=300),
            ..Self::default()
        }
    }

    /// Any mixture, with partitions that heal.
    pub fn random(rng: &mut Rng) -> Self {
        let start = Time::default() + micros(rng, 0..=3000);
        let outage = start..start + micros(rng, 0..=300_000);
        Self {
            loss: chance(rng),
            duplication: chance(rng),
            reordering: chance(rng),
            partitions: [(); 2]
                .map(|()| if rng.u8(..4) == 0 { outage.clone() } else { start..start }),
            ..Self::slow(rng)
        }
    }
}

fn chance(rng: &mut Rng) -> f32 {
    [0.0, 0.0, 0.01, 0.05, 0.2][rng.usize(..5)]
}

/// A path that loses everything from one packet on.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub path: u8,
    /// The first packet that it affects, as [`Network::packets`] counts them.
    pub from: u64,
    /// Whether it does so to the even nodes, and to the odd ones.
    pub ways: [bool; 2],
}

#[derive(Debug)]
pub struct Network {
    pub faults: Faults,
    pub cuts: Vec<Cut>,
    /// Whether it loses all but the CM's messages.
    pub only_mads: bool,
    /// How many have been sent, by any path.
    pub packets: u64,
    /// For each direction, when the newest packet that kept its place arrives.
    newest: [Time; 2],
    /// For each direction, when the bottleneck will be empty.
    drained: [Time; 2],
    /// Packets that found the bottleneck full.
    pub overflowed: u64,
}

impl Network {
    pub(crate) fn new(faults: Faults) -> Self {
        let never = [Time::default(); 2];
        Self {
            faults,
            cuts: Vec::new(),
            only_mads: false,
            packets: 0,
            newest: never,
            drained: never,
            overflowed: 0,
        }
    }

    /// Counts a packet to node `to`, and returns whether its path carries it.
    pub(crate) fn carries(&mut self, frame: &Frame, to: usize) -> bool {
        self.packets += 1;
        let loses =
            |cut: &Cut| cut.path == frame.path && cut.from < self.packets && cut.ways[to % 2];
        !self.cuts.iter().any(loses) && (!self.only_mads || frame.parse().0.dest_qp == Qpn::GSI)
    }

    /// When the copies of a packet that is sent now to node `to` arrive.
    pub(crate) fn arrivals(&mut self, rng: &mut Rng, now: Time, to: usize) -> [Option<Time>; 2] {
        let (faults, way) = (&self.faults, to % 2);
        if faults.partitions[way].contains(&now) || rng.f32() < faults.loss {
            return [None; 2];
        }
        let mut leaves = now;
        if let Some(Bottleneck { capacity, per_packet }) = faults.bottleneck {
            if self.drained[way] - now >= per_packet * capacity {
                self.overflowed += 1;
                return [None; 2];
            }
            leaves = self.drained[way].max(now) + per_packet;
            self.drained[way] = leaves;
        }
        let mut lag = |chance| (rng.f32() < chance).then(|| faults.lag.mul_f32(rng.f32()));
        let in_order = leaves + faults.delay + lag(faults.stalling).unwrap_or_default();
        let in_order = in_order.max(self.newest[way]);
        self.newest[way] = in_order;
        let first = in_order + lag(faults.reordering).unwrap_or_default();
        [Some(first), lag(faults.duplication).map(|later| in_order + later)]
    }
}
