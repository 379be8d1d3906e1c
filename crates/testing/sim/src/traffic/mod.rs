//! A random program for one direction of an RC connection, checked as it runs.

mod plan;

use fastrand::Rng;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{
    Completion, Data, PostError, QpState, Queue, SendFlags, SendRequest, Status,
};
use softverbs_wire::Mtu;

use self::plan::{Buffer, Effects, Plan};
use crate::{Machine, Node, World};

#[derive(Debug)]
pub struct Traffic {
    plan: Plan,
    requester: usize,
    /// Requests that were posted, and that have completed.
    posted: usize,
    completed: usize,
    receives_posted: usize,
    receives_completed: usize,
    /// What the responder has been seen to do.
    done: Effects,
    /// The Write that is being placed, and how much of it is.
    placing: (usize, u64),
    failure: Option<(Time, Status)>,
}

impl Traffic {
    /// Plans requests from node `requester` to its peer, due from now on.
    pub fn new(rng: &mut Rng, world: &mut World, requester: usize, mtu: Mtu) -> Self {
        let [from, to] = ends(world, requester);
        let plan = Plan::new(rng, &mut from.machine, &mut to.machine, mtu);
        plan.requests.iter().for_each(|request| world.wake_program_at(request.due));
        plan.receives.iter().for_each(|receive| world.wake_program_at(receive.due));
        Self {
            plan,
            requester,
            posted: 0,
            completed: 0,
            receives_posted: 0,
            receives_completed: 0,
            done: Effects::default(),
            placing: (0, 0),
            failure: None,
        }
    }

    /// When the first request failed, and how.
    pub const fn failure(&self) -> Option<(Time, Status)> {
        self.failure
    }

    /// Posts what is due and checks what has happened. Returns whether every request has completed.
    pub fn drive(&mut self, world: &mut World) -> bool {
        let now = world.now();
        let [requester, responder] = ends(world, self.requester);
        self.post_receives(responder, now);
        self.watch_responder(&mut responder.machine);
        loop {
            while let Some(completion) = requester.machine.poll(Queue::Send) {
                self.check_request(&requester.machine, &completion);
            }
            if !self.post_request(requester, now) {
                return self.completed == self.plan.requests.len();
            }
        }
    }

    /// Checks that everything happened, and happened once. Call it when the world has settled.
    pub fn assert_succeeded(&self, world: &World) {
        assert_eq!(self.failure, None);
        let all = self.plan.requests.last().expect("there is a request").effects;
        let responder = &world.nodes[self.requester ^ 1].machine;
        assert_eq!(
            (self.done.bytes_written, responder.atomics(), self.done.receives),
            (all.bytes_written, all.atomics, all.receives)
        );
        assert_holds(responder, &self.plan.target, "the target");
        for receive in &self.plan.receives {
            assert_holds(responder, &receive.buffer, "a receive");
        }
        for request in &self.plan.requests {
            assert_holds(&world.nodes[self.requester].machine, &request.local, "a request");
        }
    }

    fn post_receives(&mut self, responder: &mut Node, now: Time) {
        while let Some(receive) = self.plan.receives.get(self.receives_posted)
            && receive.due <= now
            && responder.core.state() != QpState::Reset
        {
            responder.post_recv(self.receives_posted as u64, &receive.buffer.sges);
            self.receives_posted += 1;
        }
    }

    fn post_request(&mut self, requester: &mut Node, now: Time) -> bool {
        let due = self.plan.requests.get(self.posted).filter(|request| request.due <= now);
        let Some(request) = due else { return false };
        let whole = &request.local.expected;
        let halves: [&[u8]; 2] = whole.split_at(whole.len() / 2).into();
        let data = if request.inline {
            Data::Inline(&halves)
        } else {
            Data::Registered(&request.local.sges)
        };
        let (wr_id, operation, flags) = (self.posted as u64, request.operation, request.flags);
        match requester.post_send(&SendRequest { wr_id, operation, flags, data }) {
            Ok(()) => self.posted += 1,
            Err(PostError::Full { .. } | PostError::State(_)) => return false,
            Err(error) => panic!("request {wr_id}: {error}"),
        }
        true
    }

    fn watch_responder(&mut self, machine: &mut Machine) {
        for store in machine.take_stores() {
            let (number, placed) = self.placing;
            let write = self.plan.writes.get(number).expect("a store after the last Write");
            assert_eq!(store.start, write.start + placed, "a store out of order, or repeated");
            assert!(store.end <= write.end, "a store beyond its Write");
            assert!(store.end == write.end || store.end.is_multiple_of(8), "a torn word");
            self.done.bytes_written += store.end - store.start;
            self.placing = match store.end == write.end {
                true => (number + 1, 0),
                false => (number, store.end - write.start),
            };
        }
        self.done.atomics = machine.atomics();
        while let Some(completion) = machine.poll(Queue::Receive) {
            self.check_receive(machine, &completion);
        }
    }

    fn check_receive(&mut self, machine: &Machine, completion: &Completion) {
        assert_eq!(completion.wr_id, self.receives_completed as u64, "receives complete in order");
        let receive = &self.plan.receives[self.receives_completed];
        self.receives_completed += 1;
        if completion.status == Status::Flushed {
            return;
        }
        self.done.receives += 1;
        let Completion { status, opcode, byte_len, extra, solicited, .. } = *completion;
        assert_eq!(
            (status, opcode, byte_len as usize, extra, solicited),
            (Status::Success, receive.opcode, receive.len, receive.extra, receive.solicited)
        );
        assert_holds(machine, &receive.buffer, "a receive");
        self.assert_done(receive.effects);
    }

    fn check_request(&mut self, machine: &Machine, completion: &Completion) {
        let number = completion.wr_id as usize;
        assert!(
            (self.completed..self.posted).contains(&number),
            "requests complete once, in order"
        );
        let (request, status) = (&self.plan.requests[number], completion.status);
        if self.failure.is_some() {
            assert_eq!((number, status), (self.completed, Status::Flushed));
        }
        // Success is silent exactly for the unsignaled.
        for earlier in self.completed..number + usize::from(status == Status::Success) {
            let succeeded = &self.plan.requests[earlier];
            assert_eq!(succeeded.flags.contains(SendFlags::SIGNALED), earlier == number);
            assert_holds(machine, &succeeded.local, "a request");
            self.assert_done(succeeded.effects);
        }
        if status == Status::Success {
            let len = request.local.expected.len();
            assert_eq!((completion.opcode, completion.byte_len as usize), (request.opcode, len));
        } else {
            self.failure.get_or_insert((machine.now, status));
        }
        self.completed = number + 1;
    }

    fn assert_done(&self, effects: Effects) {
        assert!(
            self.done.bytes_written >= effects.bytes_written
                && self.done.atomics >= effects.atomics
                && self.done.receives >= effects.receives,
            "a completion came with {:?} done, and not {effects:?}",
            self.done
        );
    }
}

fn ends(world: &mut World, requester: usize) -> [&mut Node; 2] {
    world.nodes.get_disjoint_mut([requester, requester ^ 1]).expect("nodes come in pairs")
}

fn assert_holds(machine: &Machine, buffer: &Buffer, what: &str) {
    assert!(machine.contents(&buffer.sges) == buffer.expected, "{what} holds the wrong bytes");
}
