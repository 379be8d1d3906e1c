//! The packets that faults hold up on their way out of a QP or into it.

use std::collections::BTreeMap;
use std::time::Duration;

use softverbs_proto::time::Time;
use softverbs_proto::verbs::Address;
use softverbs_wire::Mtu;
use softverbs_wire::roce::{Envelope, Header};

use super::Fate;

/// How long a reordered packet waits for another to overtake it.
pub(crate) const REORDER_WAIT: Duration = Duration::from_millis(2);
/// What one line holds, counting each packet's bookkeeping.
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(super) struct Held {
    pub header: Header,
    pub payload: Vec<u8>,
    /// Where an outgoing datagram goes.
    pub to: Option<Address>,
    /// What an arriving packet came with.
    pub came: (Option<Mtu>, Option<Envelope>),
    pub corrupt: bool,
}

impl Held {
    pub fn new(header: Header, payload: Vec<u8>) -> Self {
        Self { header, payload, to: None, came: (None, None), corrupt: false }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

/// When a packet is due, and its place among those of the same time.
pub(super) type Place = (Time, u64);

#[derive(Default)]
pub(super) struct Line {
    held: BTreeMap<Place, Held>,
    bytes: usize,
    serial: u64,
    /// The packet that the next one is to overtake.
    to_overtake: Option<Place>,
}

impl Line {
    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    /// Whether a packet with this fate would leave the line at once, and as it came.
    pub fn lets_pass(&self, fate: &Fate) -> bool {
        self.held.is_empty()
            && !(fate.never_arrives() || fate.duplicated || fate.reordered)
            && fate.flip.is_none()
            && fate.wait().is_zero()
    }

    pub fn next_due(&self) -> Option<Time> {
        self.held.first_key_value().map(|(&(due, _), _)| due)
    }

    /// Takes in a packet, as often and for as long as its fate says.
    pub fn admit(&mut self, mut packet: Held, fate: &Fate, now: Time) {
        if let (Some(dice), 1..) = (fate.flip, packet.payload.len()) {
            let at = (dice / 8) as usize % packet.payload.len();
            packet.payload[at] ^= 1 << (dice % 8);
        }
        let due = now + fate.wait();
        let overtaken = self.to_overtake.take().and_then(|place| self.remove(place));
        if fate.duplicated {
            self.push(due, packet.clone());
        }
        if fate.reordered && overtaken.is_none() {
            self.to_overtake = Some(self.push(due + REORDER_WAIT, packet));
        } else {
            self.push(due, packet);
        }
        if let Some(overtaken) = overtaken {
            self.push(due, overtaken);
        }
    }

    fn push(&mut self, due: Time, packet: Held) -> Place {
        self.serial += 1;
        self.put_back((due, self.serial), packet);
        (due, self.serial)
    }

    pub fn put_back(&mut self, place: Place, packet: Held) {
        self.bytes += packet.size();
        self.held.insert(place, packet);
    }

    fn remove(&mut self, place: Place) -> Option<Held> {
        self.held.remove(&place).inspect(|packet| self.bytes -= packet.size())
    }

    pub fn take_due(&mut self, now: Time) -> Option<(Place, Held)> {
        let place = *self.held.keys().next().filter(|(due, _)| *due <= now)?;
        Some((place, self.remove(place)?))
    }

    /// Makes every packet due.
    pub fn hasten(&mut self) {
        for packet in std::mem::take(self).held.into_values() {
            self.push(Time::default(), packet);
        }
    }
}
