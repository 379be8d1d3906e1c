//! A connection as both protocols and both roles use it: messages in and out, and RDMA between.
//!
//! Its calls do not fail. The first failure is kept for [`SessionLink::check`], so that what the
//! peer said just before it hung up can still be read.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use softverbs::{
    Buffer, BufferPool, Completion, CompletionQueue, Device, ErrorKind, Operation, QueuePair,
    QueuePairOptions, Status, Work,
};
use softverbs_os::wait::{Deadline, readable};

use crate::{Error, Result};

/// Completions that are taken at a time.
const BATCH: usize = 64;
/// Marks the start of our explanation in the private data of a rejection.
const REASON_MARK: &[u8] = b"softverbs: ";
const MAX_REJECTION_LEN: usize = 148;

/// The private data of a rejection: what the protocol prescribes, and then the reason in words.
pub fn rejection(head: &[u8], reason: &str) -> Vec<u8> {
    let mut data = [head, REASON_MARK, reason.as_bytes()].concat();
    data.truncate(MAX_REJECTION_LEN);
    data
}

/// The words in a [`rejection`], whatever its head.
pub fn reason_in(data: &[u8]) -> Option<String> {
    let mark = data.windows(REASON_MARK.len()).position(|it| it == REASON_MARK)?;
    let words = data[mark + REASON_MARK.len()..].split(|&byte| byte == 0).next()?;
    Some(String::from_utf8_lossy(words).into_owned())
}

/// How many messages each way there is room for, and how long they may be.
pub struct QueueSizes {
    pub receives: usize,
    pub receive_len: usize,
    pub sends: usize,
    /// Longer messages, and further ones, get memory of their own.
    pub send_len: usize,
}

pub struct Message {
    pub bytes: Buffer,
    /// The R_Key of ours that it has invalidated.
    pub invalidated: Option<u32>,
}

pub struct SessionLink {
    pub queue_pair: QueuePair,
    completions: CompletionQueue,
    spare: BufferPool,
    /// Work that is not yet posted, in order.
    outbox: Vec<Work<'static>>,
    /// Sends that have not completed.
    unsent: usize,
    inbox: VecDeque<Message>,
    /// Reads and Writes that have succeeded.
    transfers: VecDeque<Completion>,
    batch: Vec<Completion>,
    failure: Option<softverbs::Error>,
}

impl SessionLink {
    pub fn new(device: &Device, sizes: &QueueSizes) -> Result<Self> {
        let (domain, most) = (device.create_domain()?, device.capabilities().max_work);
        let [sends, receives] = [sizes.sends, sizes.receives].map(|it| most.min(it as u32));
        let completions = device.create_completion_queue(sends + receives)?;
        let options = QueuePairOptions::reliable(&completions).sends(sends).receives(receives);
        let queue_pair = domain.create_queue_pair(&options)?;
        let pool = domain.create_pool(receives as usize, sizes.receive_len)?;
        queue_pair
            .post_all(&mut std::iter::from_fn(|| pool.take()).map(Work::receive).collect())?;
        Ok(Self {
            queue_pair,
            completions,
            spare: domain.create_pool(sizes.sends, sizes.send_len)?,
            outbox: Vec::new(),
            unsent: 0,
            inbox: VecDeque::new(),
            transfers: VecDeque::new(),
            batch: Vec::new(),
            failure: None,
        })
    }

    fn note(&mut self, outcome: softverbs::Result<()>) {
        // A flush may come ahead of the failure that caused it.
        if let Err(error) = outcome
            && self.failure.as_ref().is_none_or(|known| is_flush(known) && is_work(&error))
        {
            self.failure = Some(error);
        }
    }

    pub fn check(&self) -> Result<()> {
        match &self.failure {
            None => Ok(()),
            Some(error) if is_flush(error) => Err(Error::Ended),
            Some(error) => Err(error.clone().into()),
        }
    }

    /// Queues one Send, with Invalidate if the peer's R_Key `invalidate` is given.
    pub fn send(&mut self, parts: &[&[u8]], invalidate: Option<u32>) {
        let len = parts.iter().map(|part| part.len()).sum();
        let spare = self.spare.take().filter(|buffer| len <= buffer.capacity());
        let mut buffer = match spare.map_or_else(|| self.queue_pair.domain().create_buffer(len), Ok)
        {
            Ok(buffer) => buffer,
            Err(error) => return self.note(Err(error)),
        };
        buffer.set_len(len);
        parts.iter().fold(0, |at, part| {
            buffer[at..at + part.len()].copy_from_slice(part);
            at + part.len()
        });
        let work = Work::send(buffer).solicited();
        self.unsent += 1;
        self.push(if let Some(key) = invalidate { work.invalidating(key) } else { work });
    }

    /// Queues other work. A signalled Read or Write comes back from [`Self::next_transfer`].
    pub fn push(&mut self, work: Work<'static>) {
        self.outbox.push(work);
    }

    /// Posts what is queued, as far as the send queue has room.
    pub fn flush(&mut self) {
        if !self.outbox.is_empty() {
            match self.queue_pair.post_all(&mut self.outbox) {
                Err(error) if error.kind() == ErrorKind::QueueFull => {}
                outcome => self.note(outcome),
            }
        }
    }

    pub fn unsent(&self) -> usize {
        self.unsent
    }

    /// Gathers completions, and says whether there were any.
    pub fn poll(&mut self) -> bool {
        let mut batch = std::mem::take(&mut self.batch);
        let polled = self.completions.poll_many(&mut batch, BATCH);
        let has_completions = !matches!(polled, Ok(0));
        self.note(polled.map(drop));
        for completion in batch.drain(..) {
            match (completion.check(), completion.operation()) {
                (Ok(()), Operation::Send) => self.unsent -= 1,
                (Ok(()), Operation::Read | Operation::Write) => {
                    self.transfers.push_back(completion)
                }
                // A Write with immediate data shows as an empty message, which no protocol has.
                (Ok(()), Operation::Receive | Operation::ReceiveWrite) => {
                    let invalidated = completion.invalidated_key();
                    let bytes = completion.into_payload().into_buffer();
                    self.inbox.extend(bytes.map(|bytes| Message { bytes, invalidated }));
                }
                (outcome, _) => self.note(outcome),
            }
        }
        self.batch = batch;
        has_completions
    }

    /// The oldest message. Give it to [`Self::recycle`] before the next flush.
    pub fn next_message(&mut self) -> Option<Message> {
        self.inbox.pop_front()
    }

    pub fn recycle(&mut self, message: Message) {
        let posted = self.queue_pair.post(Work::receive(message.bytes));
        self.note(posted.map_err(Into::into));
    }

    /// The oldest Read or Write that is done.
    pub fn next_transfer(&mut self) -> Option<Completion> {
        self.transfers.pop_front()
    }

    /// Gathers completions, first sleeping until there is one, `other` is readable or the time has
    /// come. Returns whether `other` is readable.
    pub fn wait(&mut self, other: Option<BorrowedFd<'_>>, until: Instant) -> bool {
        if self.poll() {
            return false;
        }
        let armed = self.completions.arm();
        self.note(armed);
        // Polling may have made room by retiring unsignalled work.
        self.flush();
        if self.poll() || self.failure.is_some() {
            return false;
        }
        let ours = self.completions.as_fd();
        let [_, is_readable] =
            readable([ours, other.unwrap_or(ours)], Deadline(Some(until)).left());
        self.poll();
        is_readable && other.is_some()
    }
}

fn is_flush(error: &softverbs::Error) -> bool {
    error.kind() == ErrorKind::Work(Status::Flushed)
}

fn is_work(error: &softverbs::Error) -> bool {
    matches!(error.kind(), ErrorKind::Work(_))
}
