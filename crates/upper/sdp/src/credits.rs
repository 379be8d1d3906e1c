//! Flow control: a message may be sent only into a receive that the peer has announced.

use crate::wire::{Flow, Violation};

/// The annex keeps two credits back from payload. If both sides fill up, that leaves them nothing
/// with which to answer a SrcAvail after an update, so we keep more where the peer has them.
const RESERVE: u16 = 6;

/// What a message is for, which decides how many credits must be in hand.
#[derive(Clone, Copy)]
pub enum Purpose {
    Payload,
    Control,
    Update,
}

/// Both directions' counts.
#[derive(Default)]
pub struct Credits {
    /// Our receives that are posted, and how many there are in all.
    pub posted: u16,
    buffers: u16,
    /// The credits that each side has, according to the other's last header.
    ours: u16,
    theirs: u16,
    reserve: u16,
    pub last_sent: u32,
    last_acknowledged: u32,
    last_received: u32,
}

impl Credits {
    pub fn new(buffers: u16) -> Self {
        Self { buffers, theirs: buffers, reserve: RESERVE, ..Self::default() }
    }

    /// The handshake has said how many buffers the peer has.
    pub fn open(&mut self, buffers: u16) {
        (self.ours, self.reserve) = (buffers, RESERVE.min(buffers / 2).max(2));
    }

    pub fn allow(&self, purpose: Purpose) -> bool {
        self.ours
            > match purpose {
                Purpose::Payload => self.reserve,
                Purpose::Control => 1,
                Purpose::Update => 0,
            }
    }

    /// Whether the peer should hear of our receives now. An update costs it a receive in turn, so
    /// one that gives back only a single credit could echo for ever.
    pub fn owe_update(&self) -> bool {
        let gain = self.posted.saturating_sub(self.theirs);
        gain >= (self.buffers / 4).max(2) || (gain >= 2 && self.theirs <= 2)
    }

    /// Takes a credit, and returns the header for the message.
    pub fn spend(&mut self) -> Flow {
        (self.ours, self.theirs) = (self.ours - 1, self.posted);
        self.last_sent = self.last_sent.wrapping_add(1);
        Flow { bufs: self.posted, mseq: self.last_sent, mseq_ack: self.last_received }
    }

    /// Whether the peer has said that it has the message with this number.
    pub fn is_acknowledged(&self, mseq: u32) -> bool {
        self.last_acknowledged.wrapping_sub(mseq).cast_signed() >= 0
    }

    pub fn on_receive(&mut self, flow: Flow) -> Result<(), Violation> {
        if flow.mseq != self.last_received.wrapping_add(1) {
            return Err(Violation("a message is out of sequence"));
        }
        let unseen = self.last_sent.wrapping_sub(flow.mseq_ack);
        if unseen > self.last_sent.wrapping_sub(self.last_acknowledged) {
            return Err(Violation("it acknowledges a message that was not sent"));
        }
        (self.last_received, self.last_acknowledged) = (flow.mseq, flow.mseq_ack);
        (self.posted, self.theirs) = (self.posted - 1, self.theirs.saturating_sub(1));
        self.ours = u32::from(flow.bufs).saturating_sub(unseen) as u16;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct Side {
        credits: Credits,
        /// Each says whether it has payload.
        arriving: VecDeque<(Flow, bool)>,
        unread: u16,
    }

    impl Side {
        fn new(buffers: u16, peers: u16) -> Self {
            let start = u32::MAX - 100;
            let (last_sent, last_acknowledged, last_received) = (start, start, start);
            let fresh = Credits { posted: buffers, ..Credits::new(buffers) };
            let mut credits = Credits { last_sent, last_acknowledged, last_received, ..fresh };
            credits.open(peers);
            Self { credits, arriving: VecDeque::new(), unread: 0 }
        }

        fn send(&mut self, to: &mut Self, purpose: Purpose) {
            if self.credits.allow(purpose) {
                to.arriving.push_back((self.credits.spend(), matches!(purpose, Purpose::Payload)));
                assert!(to.arriving.len() <= to.credits.posted.into(), "no receive is posted");
            }
        }

        fn step(&mut self, peer: &mut Self) {
            if let Some((flow, has_payload)) = self.arriving.pop_front() {
                self.credits.on_receive(flow).unwrap();
                *if has_payload { &mut self.unread } else { &mut self.credits.posted } += 1;
            }
            if self.credits.owe_update() {
                self.send(peer, Purpose::Update);
            }
        }

        fn read(&mut self, count: u16) {
            (self.unread, self.credits.posted) = (self.unread - count, self.credits.posted + count);
        }
    }

    fn settle(a: &mut Side, b: &mut Side) {
        for _ in 0..200 {
            a.step(b);
            b.step(a);
        }
        assert!(a.arriving.is_empty() && b.arriving.is_empty(), "updates echo");
    }

    #[test]
    fn no_schedule_overruns_deadlocks_or_echoes() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sizes = [(); 2].map(|()| random.u16(crate::options::MIN_BUFFERS..=64));
            let (mut a, mut b) = (Side::new(sizes[0], sizes[1]), Side::new(sizes[1], sizes[0]));
            let reads = random.u8(..4);
            for _ in 0..random.usize(..1000) {
                let (this, peer) = if random.bool() { (&mut a, &mut b) } else { (&mut b, &mut a) };
                match random.u8(..10) {
                    turn if turn < reads => this.read(random.u16(..=this.unread)),
                    ..7 => this.send(peer, Purpose::Payload),
                    _ => this.step(peer),
                }
            }
            settle(&mut a, &mut b);
            assert!([&a, &b].iter().all(|it| it.credits.allow(Purpose::Control)), "seed {seed}");
            [&mut a, &mut b].into_iter().for_each(|side| side.read(side.unread));
            settle(&mut a, &mut b);
            assert!([&a, &b].iter().all(|it| it.credits.allow(Purpose::Payload)), "seed {seed}");
        }
    }
}
