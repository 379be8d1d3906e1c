//! Arbitrary packets, requests and state changes for one QP: no panic, no access outside a key, and
//! one completion for each request.

use fastrand::Rng;
use softverbs_proto::ib::{Shape, Silence};
use softverbs_proto::verbs::{
    Access, Address, Data, Destination, Operation, PdId, QpAttr, QpState, QpType, Queue, SendFlags,
    SendRequest, Sge,
};
use softverbs_sim::{ALL_RIGHTS, Frame, QKEY, attributes, for_each_seed, random_psn};
use softverbs_wire::roce::{AtomicOp, Body, Deth, Nak, Part};
use softverbs_wire::{Key, Psn};

use crate::script::{self, Input, Script, remote};

const SECRET: u8 = 0xee;
const STEPS: usize = 150;

struct Monkey<'a> {
    rng: &'a mut Rng,
    qp: Script,
    attr: QpAttr,
    /// Regions that the QP may neither read nor write: of another domain, and deregistered.
    forbidden: [Sge; 2],
    /// For each queue, how many requests were posted, and how many completed or were discarded.
    posted: [u64; 2],
    completed: [u64; 2],
}

impl<'a> Monkey<'a> {
    fn new(rng: &'a mut Rng) -> Self {
        let mut qp =
            Script::unconnected([QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud][rng.usize(..4)]);
        if rng.bool() {
            qp.node.wire.shape = Shape::Lossless { burst: 4096 };
        }
        if rng.bool() {
            qp.node.wire.silence = Silence::Lost;
        }
        let machine = &mut qp.node.machine;
        let forbidden =
            [2, 1].map(|pd| machine.register_in(PdId(pd), &[SECRET; 1024], 0, ALL_RIGHTS));
        machine.deregister(forbidden[1]);
        let attr = QpAttr {
            sq_psn: random_psn(rng),
            rq_psn: random_psn(rng),
            max_rd_atomic: rng.u8(..4),
            max_dest_rd_atomic: rng.u8(..4),
            timeout: rng.u8(..12),
            rnr_retry: rng.u8(..8),
            access: Access::from_bits_truncate(rng.u32(..) | rng.u32(..) | rng.u32(..)),
            ..attributes()
        };
        Self { rng, qp, attr, forbidden, posted: [0; 2], completed: [0; 2] }
    }

    fn length(&mut self) -> u32 {
        [0, 8, 8, 256, 256, 256, 512, 520, self.rng.u32(..1100)][self.rng.usize(..9)]
    }

    /// Mostly valid, and otherwise wrong in one way.
    fn place(&mut self) -> Sge {
        let (offset, len) = (self.rng.u64(..8) * 8, self.length());
        let good = self.qp.at(offset, len);
        match self.rng.u8(..40) {
            0 => Sge { len, ..self.forbidden[self.rng.usize(..2)] },
            1 => Sge { addr: self.forbidden[0].addr, ..good },
            2 => Sge { addr: good.addr + self.rng.u64(..1100), ..good },
            3 => Sge { addr: u64::MAX - self.rng.u64(..300), ..good },
            4 => Sge { len: self.rng.u32(..), ..good },
            5 => Sge { lkey: Key(self.rng.u32(..)), ..good },
            _ => good,
        }
    }

    fn input(&mut self) -> Input {
        let (place, part) = (self.place(), Part::new(self.rng.u8(..4) > 0, self.rng.bool()));
        let len = if part == Part::Only { place.len.min(300) } else { self.length() } as usize;
        let deth = Deth { qkey: QKEY, src_qp: self.qp.node.peer_qpn() };
        let naks = [Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation];
        match self.rng.u8(..16) {
            0 | 1 => script::send(part, len),
            2 | 3 => script::write(part, place, len),
            4 => script::write_immediate(part, place, len),
            5 | 6 => script::read(place),
            7 => script::add(place, 1),
            8 => (Body::Datagram { deth, immediate: None }, len),
            9 | 10 => script::data(part, len),
            11 => script::was(1),
            12 => script::rnr(self.rng.u8(..20)),
            13 => script::nak(*naks.get(self.rng.usize(..12)).unwrap_or(&Nak::Sequence)),
            _ => script::ack(),
        }
    }

    /// Its PSN is mostly near the one that would be acted on.
    fn feed(&mut self) {
        let (body, len) = self.input();
        let (next, expected) = self.qp.node.enter(|transport, cx| transport.psns(cx.core));
        let psn = match self.rng.u8(..8) {
            0 => random_psn(self.rng),
            _ if body.is_response() => Psn::new(next.get().wrapping_sub(self.rng.u32(..6))),
            1..=3 => Psn::new(expected.get().wrapping_add_signed(self.rng.i32(-5..3))),
            _ => expected,
        };
        let mut frame = Frame::new(&self.qp.header(psn.get(), body), &vec![1; len]);
        if self.rng.u8(..8) == 0 {
            let mut packet = frame.without_icrc().to_vec();
            packet.truncate(self.rng.usize(12..2 * packet.len()));
            let at = self.rng.usize(..packet.len().min(40));
            packet[at] = self.rng.u8(..0x80);
            frame = Frame::seal(packet);
        }
        self.qp.feed_frame(&frame);
    }

    fn post_send(&mut self) {
        let (there, qpn) = (remote(self.place()), self.qp.node.peer_qpn());
        let to = Destination { address: Address::default(), qpn, qkey: QKEY };
        let operation = [
            Operation::Send { immediate: None },
            Operation::Write { to: there, immediate: None },
            Operation::Read { from: there },
            Operation::Atomic { at: there, op: AtomicOp::FetchAdd { add: 1 } },
            Operation::Datagram { to, immediate: None },
        ][self.rng.usize(..5)];
        let flags = SendFlags::from_bits_truncate(self.rng.u8(..)) | SendFlags::SIGNALED;
        let (data, wr_id) = (Data::Registered(&[self.place()]), self.posted[0]);
        let outcome = self.qp.node.post_send(&SendRequest { wr_id, operation, flags, data });
        self.posted[0] += u64::from(outcome.is_ok());
    }

    fn post_recv(&mut self) {
        let buffer = self.place();
        if self.qp.state() != QpState::Reset {
            self.qp.node.post_recv(self.posted[1], &[buffer]);
            self.posted[1] += 1;
        }
    }

    /// Climbs towards RTS, and now and then leaves it.
    fn change_state(&mut self) {
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        let to = match (self.qp.state(), self.rng.u8(..12)) {
            (Reset, _) => Init,
            (Error, _) | (_, 0) => Reset,
            (Init, _) => Rtr,
            (Rtr | Sqd | Sqe, _) => Rts,
            (Rts, 1) => Sqd,
            (Rts, 2) => Error,
            (Rts, _) => return,
        };
        self.qp.node.move_to(to, &self.attr);
        if to == Reset {
            self.poll();
            self.completed = self.posted;
        }
    }

    fn poll(&mut self) {
        for queue in [Queue::Send, Queue::Receive] {
            for completion in self.qp.completions(queue) {
                assert_eq!(completion.wr_id, self.completed[queue as usize]);
                self.completed[queue as usize] += 1;
            }
        }
    }

    fn step(&mut self) {
        match self.rng.u8(..16) {
            0..=2 => self.change_state(),
            3..=5 => self.post_send(),
            6 => self.post_recv(),
            7 => drop(self.qp.wait(self.rng.u64(..4))),
            8 => {
                self.qp.node.wire.room = [0, 1, usize::MAX, usize::MAX][self.rng.usize(..4)];
                self.qp.node.transmit();
            }
            _ => self.feed(),
        }
        self.poll();
        for frame in self.qp.output.iter().chain(&self.qp.node.wire.sent) {
            assert!(!frame.parse().1.windows(4).any(|bytes| bytes == [SECRET; 4]), "a leak");
        }
    }
}

#[test]
fn nothing_panics_escapes_a_key_or_completes_twice() {
    for_each_seed(3000, |rng| {
        let mut monkey = Monkey::new(rng);
        let end = monkey.qp.at(1024, 16);
        let edges = [Sge { addr: monkey.qp.region.addr - 16, ..end }, end];
        let outside = [edges, monkey.forbidden].concat();
        let before = monkey.qp.node.machine.contents(&outside);
        (0..STEPS).for_each(|_| monkey.step());
        assert!(monkey.qp.node.machine.contents(&outside) == before);
        if monkey.qp.state() != QpState::Reset {
            monkey.qp.node.move_to(QpState::Error, &attributes());
        }
        monkey.poll();
        assert_eq!(monkey.completed, monkey.posted);
    });
}
