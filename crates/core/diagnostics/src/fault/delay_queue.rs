//! The packets that faults hold up on their way out of a QP or into it.

use std::collections::BTreeMap;
use std::time::Duration;

use softverbs_proto::time::Time;
use softverbs_proto::verbs::Address;
use softverbs_wire::Mtu;
use softverbs_wire::roce::{Envelope, Header};

use super::verdict::FaultVerdict;

/// How long a reordered packet waits for another to overtake it.
pub const REORDER_WAIT: Duration = Duration::from_millis(2);
/// What one queue holds, counting each packet's bookkeeping.
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct DelayedPacket {
    pub header: Header,
    pub payload: Vec<u8>,
    /// Where an outgoing datagram goes.
    pub to: Option<Address>,
    /// What an arriving packet came with.
    pub came: (Option<Mtu>, Option<Envelope>),
    pub corrupt: bool,
    pub marked: bool,
}

impl DelayedPacket {
    pub fn new(header: Header, payload: Vec<u8>) -> Self {
        Self { header, payload, to: None, came: (None, None), corrupt: false, marked: false }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

/// When a packet is due, and its position among those of the same time.
pub type Position = (Time, u64);

#[derive(Default)]
pub struct DelayQueue {
    held: BTreeMap<Position, DelayedPacket>,
    bytes: usize,
    serial: u64,
    /// The packet that the next one is to overtake.
    to_overtake: Option<Position>,
}

impl DelayQueue {
    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    /// Whether a packet with this verdict would leave the queue at once, and as it came.
    pub fn lets_pass(&self, verdict: &FaultVerdict) -> bool {
        self.held.is_empty()
            && !(verdict.never_arrives()
                || verdict.duplicated
                || verdict.reordered
                || verdict.marked)
            && verdict.flip.is_none()
            && verdict.wait().is_zero()
    }

    pub fn next_due(&self) -> Option<Time> {
        self.held.first_key_value().map(|(&(due, _), _)| due)
    }

    /// Takes in a packet, as often and for as long as its verdict says.
    pub fn admit(&mut self, mut packet: DelayedPacket, verdict: &FaultVerdict, now: Time) {
        if let (Some(random), 1..) = (verdict.flip, packet.payload.len()) {
            let at = (random / 8) as usize % packet.payload.len();
            packet.payload[at] ^= 1 << (random % 8);
        }
        let due = now + verdict.wait();
        let overtaken = self.to_overtake.take().and_then(|position| self.remove(position));
        if verdict.duplicated {
            self.push(due, packet.clone());
        }
        if verdict.reordered && overtaken.is_none() {
            self.to_overtake = Some(self.push(due + REORDER_WAIT, packet));
        } else {
            self.push(due, packet);
        }
        if let Some(overtaken) = overtaken {
            self.push(due, overtaken);
        }
    }

    fn push(&mut self, due: Time, packet: DelayedPacket) -> Position {
        self.serial += 1;
        self.put_back((due, self.serial), packet);
        (due, self.serial)
    }

    pub fn put_back(&mut self, position: Position, packet: DelayedPacket) {
        self.bytes += packet.size();
        self.held.insert(position, packet);
    }

    fn remove(&mut self, position: Position) -> Option<DelayedPacket> {
        self.held.remove(&position).inspect(|packet| self.bytes -= packet.size())
    }

    pub fn take_due(&mut self, now: Time) -> Option<(Position, DelayedPacket)> {
        let position = *self.held.keys().next().filter(|(due, _)| *due <= now)?;
        Some((position, self.remove(position)?))
    }

    /// Makes every packet due.
    pub fn hasten(&mut self) {
        for packet in std::mem::take(self).held.into_values() {
            self.push(Time::default(), packet);
        }
    }
}
