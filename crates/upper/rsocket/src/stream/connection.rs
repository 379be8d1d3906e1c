//! The byte stream on a connected QP.
//!
//! Data is written straight into a buffer that the peer has advertised, and a [`Message`] says how
//! much. The message is the Write's immediate data, or on iWARP, which may have none, a Send after
//! it. Each takes one of the peer's receives, so those for data and mappings need a credit.

use std::collections::VecDeque;
use std::net::Shutdown;

use rustix::event::PollFlags;
use rustix::io::Errno;
use softverbs_engine::cm::Id;
use softverbs_engine::verbs::{Completion, Data, Operation, QpType, Remote, Status};
use softverbs_engine::wire::Key;
use softverbs_engine::wire::roce::Extra;

use super::mappings::{Mapping, Mappings};
use super::rings::{ReceiveRing, SendRing, Tables};
use crate::error::{Error, Result};
use crate::queues::{Queues, Sizes};
use crate::socket::Options;
use crate::stack::Stack;
use crate::wire::{ByteOrder, IomapEntry, Message, PrivateData, RemoteBuffer};

/// Queue entries that are kept for messages which need no credit.
const RESERVE: u32 = 32;
/// The requests that one message may take.
const PER_MESSAGE: u32 = 2;
/// The longest Write, so that the peer reads one while the next is copied.
const MAX_WRITE: usize = 64 << 10;
/// A socket is writable once its send buffer has this much room.
const LOW_WATER: usize = 2048;
const NOWHERE: Remote = Remote { addr: 0, rkey: Key(0) };
const NOTHING: Data<'static> = Data::Registered(&[]);

/// The QP and the buffers, which are made before the handshake.
pub struct Resources {
    // First, so that the QP is gone before its memory.
    pub queues: Queues,
    incoming: ReceiveRing,
    outgoing: SendRing,
    tables: Tables,
    options: Options,
    has_immediate: bool,
}

impl Resources {
    pub fn new(stack: &Stack, id: &Id, options: Options) -> Result<Self> {
        let options = options.within(stack.device().limits(), RESERVE);
        let (pd, inline) = (&stack.pd, options.inline);
        let (sends, receives) = (options.send_queue + RESERVE, options.receive_queue + RESERVE);
        let sizes = Sizes { sends, inline, receives, slot_len: Message::LEN };
        let queues = Queues::new(pd, QpType::Rc, sizes)?;
        id.prepare(&queues.qp)?;
        queues.fill()?;
        Ok(Self {
            queues,
            incoming: ReceiveRing::new(pd, options.receive_buffer)?,
            outgoing: SendRing::new(pd, options.send_buffer)?,
            tables: Tables::new(pd, options.mappings)?,
            options,
            has_immediate: !stack.is_iwarp(),
        })
    }

    pub fn private_data(&self) -> PrivateData {
        PrivateData {
            order: ByteOrder::NATIVE,
            credits: self.options.receive_queue as u16,
            adverts: self.tables.adverts(),
            iomap_size: self.options.mappings,
            buffer: self.incoming.half_at(0),
            announces_leaving: true,
        }
    }
}

/// Counts of messages that need a credit, modulo 2¹⁶.
struct Credits {
    sent: u16,
    may_send: u16,
    received: u16,
    /// The value of `received` when we last granted credits.
    reported: u16,
}

pub struct Connection {
    pub own: Resources,
    pub mappings: Mappings,
    peer: PrivateData,
    /// What is left of the peer's advertised buffers.
    targets: VecDeque<RemoteBuffer>,
    credits: Credits,
    completions: Vec<(Option<usize>, Completion)>,
    reads: bool,
    writes: bool,
    /// The shutdown, disconnect or exit message that has yet to be posted.
    pending_close: Option<Message>,
    peer_writes: bool,
    /// Whether the peer has said that it has sent nothing beyond what has arrived.
    is_complete: bool,
    /// Counts arrivals, and sends after which there was no room.
    pub changes: u64,
    /// Nothing more can be sent or will arrive.
    ended: bool,
    pub error: Option<Errno>,
}

impl Connection {
    pub fn new(own: Resources, peer: PrivateData) -> Self {
        Self {
            own,
            mappings: Mappings::new(peer.iomap_size),
            peer,
            targets: Some(peer.buffer).into_iter().filter(|buffer| buffer.len > 0).collect(),
            credits: Credits { sent: 0, may_send: peer.credits, received: 0, reported: 0 },
            completions: Vec::new(),
            reads: true,
            writes: true,
            pending_close: None,
            peer_writes: true,
            is_complete: false,
            changes: 0,
            ended: false,
            error: None,
        }
    }

    /// Processes the completions, and then sends any control messages that are due.
    pub fn progress(&mut self) {
        let mut completions = std::mem::take(&mut self.completions);
        let mut outcome = self.own.queues.poll(&mut completions);
        for (slot, completion) in completions.drain(..) {
            outcome = outcome.and_then(|()| self.on_completion(slot, &completion));
        }
        self.completions = completions;
        self.send_control_or_end(outcome);
    }

    /// Sends any control messages that are due. If that or `outcome` fails, the connection ends.
    fn send_control_or_end(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome.and_then(|()| self.send_control()) {
            self.end(Some(if let Error::Socket(errno) = error { errno } else { Errno::IO }));
            Id::abandon(Some(&self.own.queues.qp));
        }
    }

    /// Ends the connection. What has arrived can still be read.
    pub fn end(&mut self, error: Option<Errno>) {
        if !std::mem::replace(&mut self.ended, true) {
            self.error = error;
        }
    }

    fn on_completion(&mut self, slot: Option<usize>, completion: &Completion) -> Result<()> {
        match (completion.status, slot) {
            _ if self.ended => {}
            (Status::Success, None) => self.own.outgoing.release(completion.wr_id as usize),
            (Status::Success, Some(slot)) => {
                let word = if let Extra::Immediate(word) = completion.extra {
                    word
                } else {
                    let mut bytes = [0; Message::LEN];
                    self.own.queues.read_slot(slot, &mut bytes)?;
                    u32::from_be_bytes(self.peer.order.convert(bytes))
                };
                self.own.queues.post_receive(slot)?;
                self.on_message(Message::parse(word))?;
            }
            // The peer has closed the connection, or died.
            (Status::Flushed, _) => self.end(None),
            (Status::RetryExceeded, _) => self.end(Some(Errno::TIMEDOUT)),
            _ => self.end(Some(Errno::CONNRESET)),
        }
        Ok(())
    }

    fn on_message(&mut self, message: Message) -> Result<()> {
        if matches!(message, Message::Data(_) | Message::Mapped(_)) {
            self.credits.received = self.credits.received.wrapping_add(1);
        }
        match message {
            Message::Data(len) => {
                (self.is_complete, self.changes) = (false, self.changes + 1);
                self.own.incoming.on_arrival(len)?;
            }
            Message::Credits(limit) => {
                self.credits.may_send = limit;
                while self.targets.len() < Tables::ADVERTS
                    && let Some(advert) = self.own.tables.take_advert()?
                {
                    self.targets.push_back(advert);
                }
            }
            Message::Mapped(index) => {
                self.mappings.learn(index, self.own.tables.iomap_entry(index)?)
            }
            Message::Disconnect => {
                self.is_complete = true;
                self.end(None);
            }
            Message::Shutdown => (self.is_complete, self.peer_writes) = (true, false),
            Message::Leaving => self.is_complete = true,
            Message::Other => {}
        }
        Ok(())
    }

    fn has_room(&self, reserve: u32) -> bool {
        self.own.queues.in_flight + PER_MESSAGE <= self.own.options.send_queue + reserve
    }

    fn may_notify(&self) -> bool {
        self.has_room(0) && self.credits.sent != self.credits.may_send
    }

    fn send_control(&mut self) -> Result<()> {
        if self.ended {
            return Ok(());
        }
        let (queue, PrivateData { adverts, order, .. }) =
            (self.own.options.receive_queue, self.peer);
        while self.peer_writes && self.has_room(RESERVE) {
            let Credits { received, reported, .. } = self.credits;
            let message = Some(Message::Credits(received.wrapping_add(queue as u16)));
            if let Some((number, half)) = self.own.incoming.offer() {
                let entry = adverts.at(number % u64::from(adverts.len) * RemoteBuffer::LEN as u64);
                self.post(Some(entry), Data::Inline(&[&half.encode(order)]), message)?;
            } else if u32::from(received.wrapping_sub(reported)) >= queue / 2 {
                self.post(None, NOTHING, message)?;
            } else {
                break;
            }
            self.credits.reported = received;
        }
        while self.may_notify()
            && let Some((index, iomap_entry)) = self.mappings.next_to_announce()
        {
            let table = u64::from(adverts.len) * RemoteBuffer::LEN as u64;
            let entry = adverts.at(table + u64::from(index) * IomapEntry::LEN as u64);
            let message = Some(Message::Mapped(index));
            self.post(Some(entry), Data::Inline(&[&iomap_entry.encode(order)]), message)?;
        }
        if self.pending_close.is_some() && self.has_room(RESERVE) {
            let pending_close = self.pending_close.take();
            self.post(None, NOTHING, pending_close)?;
        }
        Ok(())
    }

    /// Posts a Write, a message or both. The `wr_id` is the number of bytes that the request holds
    /// in the send buffer.
    fn post(&mut self, to: Option<Remote>, data: Data<'_>, message: Option<Message>) -> Result<()> {
        if matches!(message, Some(Message::Data(_) | Message::Mapped(_))) {
            self.credits.sent = self.credits.sent.wrapping_add(1);
        }
        let held = if let Data::Registered([sge]) = data { sge.len.into() } else { 0 };
        let write =
            |immediate| (held, Operation::Write { to: to.unwrap_or(NOWHERE), immediate }, data);
        match message.map(Message::encode) {
            Some(word) if !self.own.has_immediate => {
                let word = [&word.to_ne_bytes()[..]];
                let both =
                    [write(None), (0, Operation::Send { immediate: None }, Data::Inline(&word))];
                self.own.queues.post(&both[usize::from(to.is_none())..])
            }
            word => self.own.queues.post(&[write(word)]),
        }
    }

    /// Writes the start of `data`, which is not empty, and returns how much.
    fn write_piece(&mut self, to: Remote, data: &[u8], in_stream: bool) -> Result<usize> {
        let data = &data[..data.len().min(MAX_WRITE)];
        let message = |len| in_stream.then_some(Message::Data(len));
        if data.len() <= self.own.options.inline as usize {
            self.post(Some(to), Data::Inline(&[data]), message(data.len() as u32))?;
            return Ok(data.len());
        }
        let sge = self.own.outgoing.put(data)?;
        self.post(Some(to), Data::Registered(&[sge]), message(sge.len))?;
        Ok(sge.len as usize)
    }

    fn check_writable(&mut self) -> Result<()> {
        self.progress();
        match self.error.take() {
            Some(errno) => Err(errno.into()),
            None if !self.writes => Err(Errno::PIPE.into()),
            None if self.ended => Err(Errno::CONNRESET.into()),
            None => Ok(()),
        }
    }

    fn can_write(&self) -> bool {
        self.has_room(0) && self.own.outgoing.room() >= LOW_WATER
    }

    fn can_send(&self) -> bool {
        self.can_write() && self.may_notify() && !self.targets.is_empty()
    }

    pub fn send(&mut self, data: &[u8]) -> Result<usize> {
        self.check_writable()?;
        let mut sent = 0;
        while sent < data.len() && self.can_send() {
            let (target, rest) = (self.targets[0], &data[sent..]);
            let len =
                self.write_piece(target.at(0), &rest[..rest.len().min(target.len as usize)], true)?;
            let left = target.len - len as u32;
            self.targets[0] =
                RemoteBuffer { addr: target.at(len as u64).addr, len: left, ..target };
            self.targets.pop_front_if(|target| target.len == 0);
            sent += len;
        }
        self.changes += u64::from(!self.can_send());
        if sent == 0 && !data.is_empty() { Err(Error::WouldBlock) } else { Ok(sent) }
    }

    /// Stops short at an offset that the peer has not mapped.
    pub fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<usize> {
        self.check_writable()?;
        let mut sent = 0;
        while sent < data.len()
            && let Some((to, room)) = self.mappings.find(offset.wrapping_add(sent as u64))
        {
            if !self.can_write() {
                return if sent == 0 { Err(Error::WouldBlock) } else { Ok(sent) };
            }
            sent += self.write_piece(to, &data[sent..data.len().min(sent + room)], false)?;
        }
        Ok(sent)
    }

    pub fn map(&mut self, mapping: Mapping) -> Result<()> {
        self.mappings.add(mapping)?;
        self.progress();
        Ok(())
    }

    fn is_at_end(&self) -> bool {
        self.ended || !self.peer_writes || !self.reads
    }

    pub fn peek(&mut self, skip: usize, into: &mut [u8]) -> Result<usize> {
        if self.own.incoming.unread() < skip + into.len() {
            self.progress();
        }
        match self.own.incoming.peek(skip, into)? {
            0 if into.is_empty() => Ok(0),
            0 if !self.is_at_end() => Err(Error::WouldBlock),
            0 if skip == 0 => {
                // A peer that died may have accepted more than has arrived. One on rdma-core looks
                // the same when it has only exited, and its programs count on an end of file.
                let is_cut_short = self.reads && !self.is_complete && self.peer.announces_leaving;
                let error = self.error.take().or(is_cut_short.then_some(Errno::CONNRESET));
                error.map_or(Ok(0), |errno| Err(errno.into()))
            }
            len => Ok(len),
        }
    }

    pub fn receive(&mut self, into: &mut [u8]) -> Result<usize> {
        let len = self.peek(0, into)?;
        self.own.incoming.consume(len);
        self.send_control_or_end(Ok(()));
        Ok(len)
    }

    pub fn shutdown(&mut self, how: Shutdown) {
        let before = (self.reads, self.writes);
        self.reads &= how == Shutdown::Write;
        self.writes &= how == Shutdown::Read;
        if !self.writes && before != (self.reads, self.writes) {
            self.pending_close =
                Some(if self.reads { Message::Shutdown } else { Message::Disconnect });
        }
        self.progress();
    }

    pub fn announce_leaving(&mut self) {
        if self.writes {
            self.pending_close = Some(Message::Leaving);
            self.progress();
        }
    }

    /// Posts a keepalive: an empty Write, which fails if the peer has gone.
    pub fn probe(&mut self) {
        self.progress();
        if !self.ended && self.own.queues.in_flight == 0 {
            let outcome = self.post(None, NOTHING, None);
            self.send_control_or_end(outcome);
        }
    }

    pub fn is_flushed(&mut self) -> bool {
        self.progress();
        self.ended || self.pending_close.is_none() && self.own.queues.in_flight == 0
    }

    pub fn readiness(&mut self) -> PollFlags {
        self.progress();
        let (mut flags, drained) = (PollFlags::empty(), self.own.incoming.unread() == 0);
        flags.set(PollFlags::IN, !drained || self.is_at_end());
        flags.set(PollFlags::OUT, self.ended || !self.writes || self.can_send());
        flags.set(PollFlags::RDHUP, self.is_at_end());
        // Programs stop reading at these two, so they are reported only once all data has been
        // read.
        flags.set(PollFlags::HUP, drained && (self.ended || self.is_at_end() && !self.writes));
        flags.set(PollFlags::ERR, drained && self.error.is_some());
        flags
    }
}
