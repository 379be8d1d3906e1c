//! Random requests, each with the result that it has if all are carried out once and in order.

use std::ops::Range;

use fastrand::Rng;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Access, Opcode, Operation, Remote, SendFlags, Sge};
use softverbs_wire::Mtu;
use softverbs_wire::roce::{AtomicOp, Extra};

use crate::{ALL_RIGHTS, MAX_INLINE, MAX_SGES, Machine, micros};

/// Buffers, and what they must hold in the end.
#[derive(Debug)]
pub(super) struct Buffer {
    pub sges: Vec<Sge>,
    pub expected: Vec<u8>,
}

/// How much the responder has done by the end of a request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Effects {
    pub bytes_written: u64,
    pub atomics: usize,
    pub receives: usize,
}

#[derive(Debug)]
pub(super) struct Request {
    pub due: Time,
    pub operation: Operation,
    pub opcode: Opcode,
    pub flags: SendFlags,
    pub inline: bool,
    pub local: Buffer,
    pub effects: Effects,
}

#[derive(Debug)]
pub(super) struct Receive {
    pub due: Time,
    pub buffer: Buffer,
    pub opcode: Opcode,
    pub len: usize,
    pub extra: Extra,
    pub solicited: bool,
    pub effects: Effects,
}

#[derive(Debug)]
pub(super) struct Plan {
    pub requests: Vec<Request>,
    pub receives: Vec<Receive>,
    /// The addresses of each Write that is not empty.
    pub writes: Vec<Range<u64>>,
    /// The region that all one-sided requests share.
    pub target: Buffer,
}

struct Planner<'a> {
    rng: &'a mut Rng,
    requester: &'a mut Machine,
    responder: &'a mut Machine,
    mtu: usize,
    plan: Plan,
    effects: Effects,
    /// What was read since the last fence. A Read may see a later change unless that is fenced.
    unfenced: Vec<Range<usize>>,
    flags: SendFlags,
    due: Time,
    /// The most, in microseconds, that a receive comes after its request.
    lateness: u64,
}

impl Plan {
    pub fn new(rng: &mut Rng, requester: &mut Machine, responder: &mut Machine, mtu: Mtu) -> Self {
        let mtu = mtu.bytes() as usize;
        // Some regions are long enough for a Read that goes as several requests.
        let len = if rng.u8(..30) == 0 { 150_000 } else { mtu * rng.usize(3..8) };
        let expected = noise(rng, len);
        let target = Buffer { sges: vec![responder.register(&expected, 0, ALL_RIGHTS)], expected };
        let (count, pause) = (rng.usize(1..24), [0, 50, 2000][rng.usize(..3)]);
        let mut planner = Planner {
            lateness: [0, 0, 3000][rng.usize(..3)],
            due: requester.now,
            plan: Self { requests: Vec::new(), receives: Vec::new(), writes: Vec::new(), target },
            effects: Effects::default(),
            unfenced: Vec::new(),
            flags: SendFlags::empty(),
            rng,
            requester,
            responder,
            mtu,
        };
        for number in 1..=count {
            planner.due = planner.due + micros(planner.rng, 0..=pause);
            // A slot is free only once a completion was polled, so some must have one.
            planner.add_request(number == count || number % 6 == 0);
        }
        planner.plan
    }
}

fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Spreads `data` over unaligned buffers, some of them empty.
fn scatter(rng: &mut Rng, machine: &mut Machine, mut data: &[u8], access: Access) -> Vec<Sge> {
    let count = rng.u32(u32::from(!data.is_empty())..=MAX_SGES);
    let piece = |left| {
        let len = if left == 0 { data.len() } else { rng.usize(..=data.len()) };
        let piece = data.split_off(..len).expect("the piece is no longer than the whole");
        machine.register(piece, rng.usize(..8), access)
    };
    (0..count).rev().map(piece).collect()
}

impl Planner<'_> {
    fn add_request(&mut self, signaled: bool) {
        self.flags = SendFlags::from_bits_truncate(self.rng.u8(..)) - SendFlags::FENCE;
        self.flags.set(SendFlags::FENCE, self.rng.u8(..8) == 0);
        if signaled {
            self.flags |= SendFlags::SIGNALED;
        }
        let immediate = self.rng.bool().then(|| self.rng.u32(..));
        let (operation, opcode, expected) = match self.rng.u8(..4) {
            0 => self.send(immediate),
            1 => self.write(immediate),
            2 => self.read(),
            _ => self.atomic(),
        };
        let sges = if operation.fetches() {
            scatter(self.rng, self.requester, &vec![0; expected.len()], Access::LOCAL_WRITE)
        } else {
            scatter(self.rng, self.requester, &expected, Access::empty())
        };
        let inline =
            !operation.fetches() && expected.len() <= MAX_INLINE as usize && self.rng.bool();
        let (due, flags, effects, local) =
            (self.due, self.flags, self.effects, Buffer { sges, expected });
        self.plan.requests.push(Request { due, operation, opcode, flags, inline, local, effects });
    }

    fn length(&mut self) -> usize {
        let most = self.plan.target.expected.len();
        match self.rng.u8(..8) {
            0 => 0,
            1..=3 => self.rng.usize(1..64),
            4 | 5 => self.mtu * self.rng.usize(1..=2) + self.rng.usize(..3) - 1,
            _ => self.rng.usize(..=most),
        }
    }

    /// Part of the target, often near its start so that requests meet.
    fn range(&mut self, len: usize) -> Range<usize> {
        let last = self.plan.target.expected.len() - len;
        let start = match self.rng.u8(..4) {
            0 => last,
            1 => self.rng.usize(..=last),
            _ => self.rng.usize(..=last.min(24)),
        };
        start..start + len
    }

    fn remote(&self, range: &Range<usize>) -> Remote {
        let target = self.plan.target.sges[0];
        Remote { addr: target.addr + range.start as u64, rkey: target.lkey }
    }

    fn change(&mut self, range: Range<usize>, data: &[u8]) {
        if self.unfenced.iter().any(|read| read.start < range.end && range.start < read.end) {
            self.flags |= SendFlags::FENCE;
            self.unfenced.clear();
        }
        self.plan.target.expected[range].copy_from_slice(data);
    }

    fn add_receive(&mut self, opcode: Opcode, data: &[u8], len: usize, immediate: Option<u32>) {
        let mut expected = vec![0; data.len() + self.rng.usize(..3) * 5];
        let sges = scatter(self.rng, self.responder, &expected, Access::LOCAL_WRITE);
        expected[..data.len()].copy_from_slice(data);
        self.effects.receives += 1;
        self.plan.receives.push(Receive {
            due: self.due + micros(self.rng, 0..=self.lateness),
            buffer: Buffer { sges, expected },
            opcode,
            len,
            extra: immediate.map_or(Extra::None, Extra::Immediate),
            solicited: self.flags.contains(SendFlags::SOLICITED),
            effects: self.effects,
        });
    }

    fn send(&mut self, immediate: Option<u32>) -> (Operation, Opcode, Vec<u8>) {
        let len = self.length();
        let data = noise(self.rng, len);
        self.add_receive(Opcode::Receive, &data, len, immediate);
        (Operation::Send { immediate }, Opcode::Send, data)
    }

    fn write(&mut self, immediate: Option<u32>) -> (Operation, Opcode, Vec<u8>) {
        let len = self.length();
        let (range, data) = (self.range(len), noise(self.rng, len));
        let to = self.remote(&range);
        self.change(range, &data);
        self.effects.bytes_written += len as u64;
        if len > 0 {
            self.plan.writes.push(to.addr..to.addr + len as u64);
        }
        if immediate.is_some() {
            self.add_receive(Opcode::ReceiveWriteImmediate, &[], len, immediate);
        }
        (Operation::Write { to, immediate }, Opcode::Write, data)
    }

    fn read(&mut self) -> (Operation, Opcode, Vec<u8>) {
        let len = self.length();
        let range = self.range(len);
        self.unfenced.push(range.clone());
        let from = self.remote(&range);
        (Operation::Read { from }, Opcode::Read, self.plan.target.expected[range].to_vec())
    }

    fn atomic(&mut self) -> (Operation, Opcode, Vec<u8>) {
        let start = self.range(8).start & !7;
        let word = *self.plan.target.expected[start..].first_chunk().expect("it is in range");
        let (old, operand) = (u64::from_ne_bytes(word), self.rng.u64(..));
        let (op, opcode) = if self.rng.bool() {
            (AtomicOp::FetchAdd { add: operand }, Opcode::FetchAdd)
        } else {
            let compare = old ^ self.rng.u64(..2);
            (AtomicOp::CompareSwap { compare, swap: operand }, Opcode::CompareSwap)
        };
        self.change(start..start + 8, &op.apply(old).to_ne_bytes());
        self.effects.atomics += 1;
        (Operation::Atomic { at: self.remote(&(start..start + 8)), op }, opcode, word.to_vec())
    }
}
