//! A flow's link over a reliable connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use softverbs::{
    Buffer, BufferPool, Completion, ConnectOptions, Operation, QueuePair, QueuePairOptions,
    RemoteRegion, Work,
};

use super::flow::{Flow, OutFrame};
use super::local_address::{Adapter, LocalAddress};
use super::task::{Claim, Task};
use crate::rdma::Verb;
use crate::wire::{FRAGMENT_LEN, Fragments, Frame, HEADER_LEN};
use crate::{Atomic, Status};

const BUFFER_LEN: usize = HEADER_LEN + FRAGMENT_LEN;
const RECEIVES: usize = 512;
const SENDS: usize = 256;
const TASKS: usize = 64;
/// The RNR timer, as Linux sets it. Nothing else holds a sender back, as credits are not used.
const RNR_WAIT: Duration = Duration::from_micros(320);

struct Running {
    task: Task,
    /// Nothing else is sent until it has ended.
    is_barrier: bool,
    /// What the word is thought to hold, for an atomic that is done by compare-and-swap.
    guess: Option<u64>,
}

pub struct RdmaLink {
    pub queue_pair: QueuePair,
    pub is_up: bool,
    /// Its completions are still taken, to learn how its tasks have ended.
    pub is_broken: bool,
    /// The `wr_id` of all its work requests, which is the index of its connection.
    id: u64,
    pool: BufferPool,
    fragments: Fragments,
    /// What is partly posted, and how much of it is.
    partial: Option<(OutFrame, usize)>,
    running: VecDeque<Running>,
}

pub fn connect_options(private: &[u8], timeout: Duration) -> ConnectOptions {
    ConnectOptions::new().private_data(private).timeout(timeout).receiver_not_ready_wait(RNR_WAIT)
}

impl RdmaLink {
    pub fn new(adapter: &Adapter, id: u64) -> softverbs::Result<Self> {
        let most = adapter.domain.device().capabilities().max_work as usize;
        let (sends, receives) = ((SENDS + TASKS).min(most), RECEIVES.min(most));
        let options = QueuePairOptions::reliable(&adapter.completions);
        let options = options.sends(sends as u32).receives(receives as u32);
        let queue_pair = adapter.domain.create_queue_pair(&options)?;
        let buffers = adapter.domain.create_pool(receives, BUFFER_LEN)?;
        let work = std::iter::from_fn(|| buffers.take()).map(|it| Work::receive(it).with_id(id));
        queue_pair.post_all(&mut work.collect())?;
        Ok(Self {
            queue_pair,
            is_up: false,
            is_broken: false,
            id,
            // Each piece of work holds one or counts as a task, so the queue is never full.
            pool: adapter.domain.create_pool(sends - sends / 5, BUFFER_LEN)?,
            fragments: Fragments::default(),
            partial: None,
            running: VecDeque::new(),
        })
    }

    fn has_room_for_task(&self) -> bool {
        let most = self.queue_pair.domain().device().capabilities().max_work as usize;
        self.running.len() < ((SENDS + TASKS).min(most) / 5).max(1)
    }

    /// Posts what it can. Returns whether it has stopped for want of room.
    pub fn transmit(&mut self, flow: &mut Flow, laddr: &LocalAddress) -> bool {
        let mut batch = Vec::new();
        let is_stalled = loop {
            if self.pool.available() == 0 {
                break true;
            }
            if let Some(work) = self.next_fragment(flow, laddr) {
                batch.push(work.with_id(self.id).unsignalled());
            } else if self.is_held() || !self.has_room_for_task() {
                break false;
            } else if let Some((task, is_followed)) =
                flow.next_task(|task| task.verb == Verb::Read || !self.is_reading())
            {
                // A message must prove that the result is in place, so every one is fenced.
                let is_barrier = task.fetches() && is_followed;
                let mut running = Running { task, is_barrier, guess: None };
                let work = self.begin(&mut running);
                self.is_broken |= work.is_none();
                batch.extend(work);
                self.running.push_back(running);
            } else {
                break false;
            }
        };
        self.is_broken |= self.queue_pair.post_all(&mut batch).is_err();
        is_stalled
    }

    fn is_held(&self) -> bool {
        self.is_broken || self.running.back().is_some_and(|running| running.is_barrier)
    }

    /// A Read whose answer is lost is carried out again, so only Reads may follow it until it ends.
    fn is_reading(&self) -> bool {
        self.running.back().is_some_and(|running| running.task.verb == Verb::Read)
    }

    fn next_fragment(&mut self, flow: &mut Flow, laddr: &LocalAddress) -> Option<Work<'static>> {
        let (frame, done) = self.partial.take().or_else(|| {
            let may_send = !self.is_held() && !self.is_reading();
            let frame = flow.next_map(laddr).or_else(|| may_send.then(|| flow.next_message())?);
            let frame = frame.or_else(|| {
                flow.ack_due.filter(|&at| at <= Instant::now())?;
                Some(OutFrame::bare(flow.bare_ack()))
            });
            Some((frame?, 0))
        })?;
        let end = frame.data().len().min(done + FRAGMENT_LEN);
        let mut buffer = self.pool.take()?;
        buffer.set_len(HEADER_LEN + end - done);
        buffer[..HEADER_LEN].copy_from_slice(&frame.header.to_bytes());
        frame.data().slice(done..end).copy_to(&mut buffer[HEADER_LEN..]);
        self.partial = (end < frame.data().len()).then_some((frame, end));
        let work = Work::send(buffer);
        // Linux looks at its receives only when a Send solicits it.
        Some(if self.partial.is_some() { work } else { work.solicited() })
    }

    fn begin(&self, running: &mut Running) -> Option<Work<'static>> {
        let (task, len) = (&running.task, running.task.len);
        let pooled = if len <= BUFFER_LEN { self.pool.take() } else { None };
        let mut buffer = pooled.or_else(|| self.queue_pair.domain().create_buffer(len).ok())?;
        buffer.set_len(len);
        let remote = RemoteRegion::new(task.address, len as u64, task.key);
        let work = match task.verb {
            Verb::Write => {
                task.data().copy_to(&mut buffer);
                Work::write(buffer, remote)
            }
            Verb::Read => Work::read(buffer, remote),
            Verb::Atomic(Atomic::FetchAdd { add, no_carry: 0 }) => {
                Work::fetch_add(buffer, remote, add)
            }
            Verb::Atomic(Atomic::CompareSwap {
                compare,
                swap,
                compare_mask: u64::MAX,
                swap_mask: u64::MAX,
            }) => Work::compare_swap(buffer, remote, compare, swap),
            // Few devices have masked atomics, so those are compare-and-swap until it holds.
            Verb::Atomic(change) => {
                running.is_barrier = true;
                let guess = *running.guess.get_or_insert(0);
                Work::compare_swap(buffer, remote, guess, change.apply(guess))
            }
        };
        Some(work.with_id(self.id))
    }

    pub fn on_completion(&mut self, completion: Completion, flow: &mut Flow) -> Option<Frame> {
        match completion.operation() {
            Operation::Receive => return self.on_receive(completion.into_buffer().ok(), flow),
            Operation::Send | Operation::ReceiveWrite => self.is_broken = true,
            _ => self.on_task(completion, flow),
        }
        None
    }

    fn on_receive(&mut self, buffer: Option<Buffer>, flow: &mut Flow) -> Option<Frame> {
        let pushed = buffer.filter(|_| !self.is_broken).and_then(|buffer| {
            let pushed = self.fragments.push(&buffer).ok()?;
            self.queue_pair.post(Work::receive(buffer).with_id(self.id)).ok().map(|()| pushed)
        });
        self.is_broken |= pushed.is_none();
        let (ack, frame) = pushed?;
        flow.acknowledge(ack);
        frame
    }

    fn on_task(&mut self, completion: Completion, flow: &mut Flow) {
        use softverbs::Status::{
            Flushed, RemoteAccess, RemoteInvalidRequest, RemoteOperation, RetryExceeded, Success,
        };
        self.is_broken |= completion.status() != Success;
        let Some(mut running) = self.running.pop_front() else { return };
        let is_done = match completion.status() {
            Success if running.guess.is_some() && running.guess != completion.fetched() => {
                running.guess = completion.fetched();
                drop(completion);
                let work = self.begin(&mut running);
                self.is_broken |= work.is_none_or(|work| self.queue_pair.post(work).is_err());
                return self.running.push_front(running);
            }
            Success => running.task.complete(completion.buffer().map_or(&[], |buffer| buffer)),
            RemoteAccess | RemoteInvalidRequest | RemoteOperation => {
                running.task.end(Status::RemoteError)
            }
            Flushed | RetryExceeded => return Self::lose(running.task, flow),
            _ => running.task.end(Status::OtherError),
        };
        flow.settled += 1;
        if !is_done {
            flow.abandon(running.task.sequence());
        }
    }

    /// Ends a task that was in flight when its link broke. It is not retried, because the peer may
    /// have freed the memory.
    fn lose(mut task: Task, flow: &mut Flow) {
        let is_proven =
            !task.fetches() && (task.sequence()..flow.next_sequence()).contains(&flow.acknowledged);
        if !task.end(if is_proven { Status::Success } else { Status::Dropped }) {
            flow.abandon(task.sequence());
        }
    }

    pub fn withdraw(&mut self, picks: impl Fn(u16, &Claim) -> bool) {
        for Running { task, .. } in &mut self.running {
            if task.claim.as_ref().is_some_and(|claim| picks(task.destination, claim)) {
                task.end(Status::Cancelled);
            }
        }
    }

    pub fn close(self, flow: &mut Flow) {
        drop(self.queue_pair);
        self.running.into_iter().for_each(|running| Self::lose(running.task, flow));
    }
}
