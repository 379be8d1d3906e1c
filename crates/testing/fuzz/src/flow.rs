//! The target for flow control: one process's end of a flow, whose peer says anything.

use std::time::Duration;

use softverbs_proto::ib::flow::{Credit, Grants, Inquiry};
use softverbs_proto::time::Time;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{Grant, Mad, Presence, Probe, VendorContent, VendorMessage};
use softverbs_wire::roce::Service;

const BUFFER: u32 = 1 << 20;
/// Where a vendor's message lies in its MAD, from its name on.
const MESSAGE: std::ops::Range<usize> = 34..58;

fn encode(content: VendorContent) -> [u8; Mad::LEN] {
    *Mad::of_vendor(0, &VendorMessage { sender: 1, addressee: 2, content }).bytes()
}

#[derive(Default)]
struct End {
    credit: Credit,
    grants: Grants<()>,
    now: Time,
    /// That of our latest probe.
    mark: u64,
}

impl End {
    fn receive(&mut self, sender: u64, content: VendorContent) -> Option<Inquiry> {
        match content {
            VendorContent::Probe(probe) => {
                self.grants.on_probe((self.now, BUFFER), (sender, probe, ()), |_, (), grant| {
                    assert!((1..=BUFFER).contains(&grant.window));
                });
                self.credit.on_probe()
            }
            VendorContent::Grant(mut theirs) => {
                // A fuzzer would seldom guess the mark.
                theirs.probe.mark = theirs.probe.mark.wrapping_add(self.mark);
                let grant = self.grants.limit_to_responses((self.now, BUFFER), u64::MAX, theirs);
                self.credit.on_grant(grant)
            }
            VendorContent::Presence(presence) => self.credit.on_presence(presence),
            VendorContent::Exit | VendorContent::Query => None,
        }
    }

    fn send(&mut self, qpn: Qpn, cost: u32) -> Option<Inquiry> {
        let service = if qpn.get() & 1 == 0 { Service::Rc } else { Service::Ud };
        let mut allowance = self.credit.reserve(qpn, service)?;
        allowance.spend(cost);
        self.credit.settle(allowance).1
    }

    /// Follows up a call as the link does.
    fn note(&mut self, inquiries: impl IntoIterator<Item = Inquiry>) {
        for inquiry in inquiries {
            if let Inquiry::Probe(probe) = inquiry {
                self.mark = probe.mark;
            }
        }
        while self.credit.next_turn().is_some() {}
        self.credit.start_timer(|| self.now);
    }

    fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
        self.grants.expire(self.now);
        let tick = self.credit.on_timer(self.now);
        self.note(tick.inquiries);
    }
}

/// Steps, of which each lets time pass, sends, and brings a message.
pub fn run(bytes: &[u8]) {
    let mut end = End::default();
    for step in crate::pieces(bytes) {
        let &[pause, qp, high, low, ref message @ ..] = step else { continue };
        end.wait(Duration::from_micros(u64::from(pause).pow(3) / 8));
        let inquiry = end.send(Qpn::new(qp.into()), u32::from_be_bytes([0, high, low, 0]) / 16);
        end.note(inquiry);
        let mut mad = encode(VendorContent::Exit);
        mad[MESSAGE].iter_mut().zip(message).for_each(|(byte, new)| *byte = *new);
        if let Some(message) = Mad::parse(&mad).ok().and_then(Mad::vendor_message) {
            assert_eq!(Mad::of_vendor(0, &message).vendor_message(), Some(message));
            let inquiry = end.receive(message.sender.into(), message.content);
            end.note(inquiry);
        }
    }
    // Whatever it has said, a peer that falls silent holds up no QP for ever.
    let mut attempt = || {
        end.wait(Duration::from_secs(1));
        end.credit.reserve(Qpn::new(2), Service::Rc).is_some() || end.credit.is_in_doubt()
    };
    assert!((0..20).any(|_| attempt()));
}

/// A stream that is granted, and six senders that each use up their windows.
pub fn seeds() -> Vec<Vec<u8>> {
    let step = |sender: u8, content| {
        let mut step = [&[20, sender, 0x20, 0], &encode(content)[MESSAGE]].concat();
        step[8] = sender;
        step
    };
    let probe = |mark| Probe { mark, is_busy: true };
    let here = step(1, VendorContent::Presence(Presence { has_unread: false, standing: 1 << 14 }));
    let grant = |turn: u8| {
        let (window, standing, is_turn) = (1 << 18, 1 << 14, turn > 4);
        step(1, VendorContent::Grant(Grant { probe: probe(0), window, standing, is_turn }))
    };
    let ask = |turn: u8| step(turn % 6, VendorContent::Probe(probe(u64::from(turn) << 20)));
    let stream: Vec<_> = [here].into_iter().chain((0..9).map(grant)).collect();
    vec![crate::joined(&stream), crate::joined(&(0..120).map(ask).collect::<Vec<_>>())]
}
