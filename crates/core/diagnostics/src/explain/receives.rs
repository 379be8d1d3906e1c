//! `--strict`: the receives whose completions have not been polled.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use softverbs_memory::MemoryTable;
use softverbs_os::lock;
use softverbs_proto::verbs::{Access, Completion, Opcode, Place, Receive, Status};
use softverbs_report::explain::{self, Cause, Diagnosis, Request, Subject, Symptom, Trace};
use softverbs_wire::Qpn;

use super::keys::{audit_entry, audit_freshness};
use super::sinks::SinkWatch;

/// Where a receive waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReceiveQueue {
    Own(Qpn),
    /// An SRQ, by an address that is its own.
    Shared(usize),
}

pub struct PostedReceives {
    memory: Arc<MemoryTable>,
    /// A QP's queue also has the receives that it has taken from its SRQ.
    queues: Mutex<HashMap<ReceiveQueue, VecDeque<PostedReceive>>>,
}

struct PostedReceive {
    /// Its `wr_id` and its first address, since programs may give all receives one id.
    name: (u64, u64),
    sinks: Vec<(Place, u32, SinkWatch)>,
    call: Trace,
}

fn name_of(receive: &Receive) -> (u64, u64) {
    (receive.wr_id(), receive.sges()[0].addr)
}

impl PostedReceives {
    pub(super) fn new(memory: &Arc<MemoryTable>) -> Self {
        Self { memory: Arc::clone(memory), queues: Mutex::default() }
    }

    /// The current call has posted `receives`, and still has the queue locked.
    pub fn add(&self, queue: ReceiveQueue, receives: &[Receive]) {
        let subject =
            if let ReceiveQueue::Own(qpn) = queue { Subject::Qp(qpn) } else { Subject::Srq };
        let call = Trace::here();
        for receive in receives {
            let mut sinks = Vec::new();
            for sge in receive.sges().iter().filter(|sge| sge.len > 0) {
                let (pd, needs) = (receive.pd(), Access::empty());
                let place = Place { pd, key: sge.lkey, addr: sge.addr, needs };
                audit_entry(&self.memory, subject, (&place, sge.len), &call);
                let watch = SinkWatch::new(&self.memory, &place, sge.len);
                sinks.extend(watch.map(|watch| (place, sge.len, watch)));
            }
            let posted = PostedReceive { name: name_of(receive), sinks, call: call.clone() };
            lock(&self.queues).entry(queue).or_default().push_back(posted);
        }
    }

    /// The QP `qpn` has taken `receive` from an SRQ.
    pub fn on_taken(&self, from: ReceiveQueue, qpn: Qpn, receive: &Receive) {
        let mut queues = lock(&self.queues);
        let taken = queues.get_mut(&from).and_then(|shared| {
            shared.remove(shared.iter().position(|posted| posted.name == name_of(receive))?)
        });
        queues.entry(ReceiveQueue::Own(qpn)).or_default().extend(taken);
    }

    pub(super) fn on_polled(&self, completion: &Completion) {
        let &Completion { qp, wr_id, opcode, status, .. } = completion;
        let is_next = |posted: &mut PostedReceive| posted.name.0 == wr_id;
        let posted = (lock(&self.queues).get_mut(&ReceiveQueue::Own(qp)))
            .and_then(|queue| queue.pop_front_if(is_next));
        // A buffer that has got no message has lost nothing.
        let Some(posted) =
            posted.filter(|_| (opcode, status) == (Opcode::Receive, Status::Success))
        else {
            return;
        };
        let (subject, request) = (Subject::Qp(qp), Request { wr_id, opcode, len: 0 });
        let mut left = completion.byte_len;
        for (place, len, watch) in &posted.sinks {
            let filled = left.min(*len);
            left -= filled;
            audit_freshness(&self.memory.keys, subject, (place, filled.into()), || {
                posted.call.clone()
            });
            if watch.has_seen_a_write(filled) {
                let cause = Cause::SinkChanged { request, addr: place.addr };
                explain::finding(&Diagnosis::new(subject, Symptom::Finding, cause), &posted.call);
            }
        }
    }

    /// The queue has been flushed or destroyed.
    pub fn forget(&self, queue: ReceiveQueue) {
        lock(&self.queues).remove(&queue);
    }
}
