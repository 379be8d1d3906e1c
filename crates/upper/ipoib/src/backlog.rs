//! Packets that wait for an address, a connection or room.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::wire::ip::Packet;
use crate::wire::split;

/// The most bytes that wait for one neighbour, and for all.
const EACH: usize = 256 << 10;
const ALL: usize = 8 << 20;
/// What keeping a packet costs beyond its bytes.
const OVERHEAD: usize = 64;

/// The bytes in all backlogs of an interface.
#[derive(Clone, Default)]
pub struct BacklogBytes(Arc<AtomicUsize>);

impl BacklogBytes {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn backlog(&self) -> Backlog {
        Backlog { packets: VecDeque::new(), bytes: 0, total: self.clone() }
    }
}

pub struct Backlog {
    packets: VecDeque<Box<[u8]>>,
    bytes: usize,
    total: BacklogBytes,
}

impl Backlog {
    /// Adds a packet, or each of its segments. Returns how many have found no room.
    #[must_use]
    pub fn push(&mut self, packet: &Packet<'_>) -> u64 {
        let Some(segments) = packet.segments else { return self.push_parts(&[packet.bytes]) };
        let mut lost = 0;
        split::segment(packet, segments, |parts| lost += self.push_parts(parts));
        lost
    }

    /// Like [`Self::push`], for the parts of one packet.
    #[must_use]
    pub fn push_parts(&mut self, parts: &[&[u8]]) -> u64 {
        let cost = parts.iter().map(|part| part.len()).sum::<usize>() + OVERHEAD;
        let fits = self.bytes + cost <= EACH && self.total.bytes() + cost <= ALL;
        if fits {
            self.packets.push_back(parts.concat().into());
            self.bytes += cost;
            self.total.0.fetch_add(cost, Relaxed);
        }
        (!fits).into()
    }

    pub fn pop(&mut self) -> Option<Box<[u8]>> {
        let packet = self.packets.pop_front()?;
        self.bytes -= packet.len() + OVERHEAD;
        self.total.0.fetch_sub(packet.len() + OVERHEAD, Relaxed);
        Some(packet)
    }

    pub fn take(&mut self) -> VecDeque<Box<[u8]>> {
        self.total.0.fetch_sub(std::mem::take(&mut self.bytes), Relaxed);
        std::mem::take(&mut self.packets)
    }

    pub fn len(&self) -> usize {
        self.packets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backlogs_are_bounded_alone_and_together() {
        let (waiting, packet) = (BacklogBytes::default(), vec![0; 60_000]);
        let mut backlogs: Vec<_> = (0..100).map(|_| waiting.backlog()).collect();
        backlogs.iter_mut().for_each(|backlog| while backlog.push_parts(&[&packet]) == 0 {});
        assert_eq!((backlogs[0].len(), backlogs[99].len()), (4, 0));
        assert!(waiting.bytes() <= ALL);
        backlogs[0].pop();
        assert_eq!(backlogs[99].push_parts(&[&packet]), 0);
        drop(backlogs);
        assert_eq!(waiting.bytes(), 0);
    }
}
