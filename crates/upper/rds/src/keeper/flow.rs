//! The sequence of messages between two addresses, which outlives the links that carry it.

use softverbs_volatile::VolatileSlice;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::connection::Ends;
use super::journal::entries::{ConnectionEntry, MessageEntry};
use super::journal::{Journal, Record};
use super::local_address::LocalAddress;
use super::message::Message;
use super::task::{Claim, Task};
use crate::shared::records::timestamp;
use crate::wire::{ACK_REQUIRED, CONGESTION_MAP, Header, MAP_LEN, RETRANSMITTED};
use crate::{Result, Status, Transport};

/// An acknowledgement is asked for at least so often.
const ACK_INTERVAL: u32 = 16;
/// Linux acknowledges only when asked or when it sends. We do in the end anyway, or a message would
/// be sent again once this host has forgotten it.
const ACK_DELAY: Duration = Duration::from_millis(5);
/// How often a link is tried while the flow waits for the peer.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

struct Entry {
    sequence: u64,
    message: Message,
    was_sent: bool,
}

enum Payload {
    Map(Vec<u8>),
    /// The data begins at this offset.
    Message(Rc<Record<MessageEntry>>, usize),
}

/// A message or a congestion map on its way to a link.
pub struct OutFrame {
    pub header: Header,
    payload: Payload,
}

impl OutFrame {
    pub fn bare(header: Header) -> Self {
        Self { header, payload: Payload::Map(Vec::new()) }
    }

    pub fn data(&self) -> VolatileSlice<'_> {
        match &self.payload {
            Payload::Map(map) => map[..].into(),
            Payload::Message(record, offset) => record.bytes().slice(*offset..record.bytes().len()),
        }
    }
}

pub struct Flow {
    record: Record<ConnectionEntry>,
    /// The last sequence number that the peer has acknowledged.
    pub acknowledged: u64,
    /// How many tasks the peer has answered.
    pub settled: u64,
    /// When the peer must be told of `received`.
    pub ack_due: Option<Instant>,
    pub is_map_due: bool,
    /// Whether the last map on the present link had a congested port.
    pub is_peer_congested: bool,
    /// Whether a message has arrived on the present link.
    has_received: bool,
    /// The messages that have been sent on the present link, and those that have not.
    sent: VecDeque<Entry>,
    waiting: VecDeque<Entry>,
    unasked: u32,
    /// Whether a message has been acknowledged since the last link ended.
    has_retired: bool,
    /// The most that may be in `sent`.
    window: usize,
}

impl Flow {
    /// Numbers begin at the time, so that the peer never takes ours for those of an earlier flow.
    pub fn create(journal: &Rc<Journal>, ends: Ends, local: SocketAddr) -> Result<Self> {
        let entry = ConnectionEntry {
            local: local.into(),
            remote: SocketAddr::new(ends.remote, 0).into(),
            transport: ends.transport as u64,
            service_type: ends.service_type.into(),
            next_sequence: timestamp() + 1,
            ..Default::default()
        };
        journal.add(entry, 0).map(Self::new)
    }

    pub fn new(record: Record<ConnectionEntry>) -> Self {
        Self {
            record,
            acknowledged: 0,
            settled: 0,
            ack_due: None,
            is_map_due: true,
            is_peer_congested: false,
            has_received: false,
            sent: VecDeque::new(),
            waiting: VecDeque::new(),
            unasked: 0,
            has_retired: false,
            window: usize::MAX,
        }
    }

    pub fn journal(&self) -> &Rc<Journal> {
        self.record.journal()
    }

    pub fn serial(&self) -> u64 {
        self.record.serial()
    }

    /// Its ends, and its local address with the scope.
    pub fn ends(&self) -> Option<(Ends, SocketAddr)> {
        let ConnectionEntry { local, remote, transport, service_type, .. } = self.record.get();
        let (local, transport) = (local.get()?, Transport::from_code(transport)?);
        let (remote, service_type) = (remote.get()?.ip(), service_type as u8);
        Some((Ends { local: local.ip(), remote, transport, service_type }, local))
    }

    pub fn next_sequence(&self) -> u64 {
        self.record.get().next_sequence
    }

    /// The last sequence number that has arrived, or 0.
    pub fn received(&self) -> u64 {
        self.record.get().received
    }

    /// Whether a link was up when this was last set, perhaps by an earlier keeper.
    pub fn was_up(&self) -> bool {
        self.record.get().is_up != 0
    }

    pub fn set_up(&self, is_up: bool) {
        self.record.update(|entry| entry.is_up = is_up.into());
    }

    pub fn len(&self) -> usize {
        self.sent.len() + self.waiting.len()
    }

    pub fn has_unsent(&self) -> bool {
        self.waiting.back().is_some_and(|entry| !entry.was_sent)
    }

    /// Whether no message may be sent until one is acknowledged.
    pub fn is_window_full(&self) -> bool {
        self.sent.len() >= self.window
    }

    /// Numbers a message. The step that has made its record must still be under way.
    pub fn push(&mut self, message: Message) {
        let (connection, sequence) = (self.serial(), self.next_sequence());
        self.record.update(|entry| entry.next_sequence += 1);
        message.record.update(|entry| (entry.connection, entry.sequence) = (connection, sequence));
        self.waiting.push_back(Entry { sequence, message, was_sent: false });
    }

    /// Queues a message that an earlier keeper has numbered, and may have sent.
    pub fn restore(&mut self, message: Message) {
        let (sequence, was_sent) = (message.record.get().sequence, message.tasks.is_empty());
        self.waiting.push_back(Entry { sequence, message, was_sent });
    }

    /// The next task, if it comes before any message and `may_begin`, and whether more of its message
    /// follows it.
    pub fn next_task(&mut self, may_begin: impl Fn(&Task) -> bool) -> Option<(Task, bool)> {
        let task = self.waiting.front_mut()?.message.tasks.pop_front_if(|task| may_begin(task))?;
        task.begin();
        let is_spent =
            |entry: &mut Entry| entry.message.is_silent && entry.message.tasks.is_empty();
        Some((task, self.waiting.pop_front_if(is_spent).is_none()))
    }

    pub fn next_map(&mut self, laddr: &LocalAddress) -> Option<OutFrame> {
        std::mem::take(&mut self.is_map_due).then(|| OutFrame {
            header: Header { len: MAP_LEN as u32, flags: CONGESTION_MAP, ..self.bare_ack() },
            payload: Payload::Map(laddr.congestion_map()),
        })
    }

    pub fn next_message(&mut self) -> Option<OutFrame> {
        let room = self.window.saturating_sub(self.sent.len());
        let is_ready = |entry: &mut Entry| room > 0 && entry.message.tasks.is_empty();
        let mut entry = self.waiting.pop_front_if(is_ready)?;
        let Message { record, offset, source, to, extension, claim, .. } = &entry.message;
        let is_pressing = claim.as_ref().is_some_and(|claim| claim.port.needs_acknowledgements());
        let asks = entry.was_sent || is_pressing || room == 1 || self.unasked >= ACK_INTERVAL;
        self.unasked = if asks { 0 } else { self.unasked + 1 };
        let header = Header {
            sequence: entry.sequence,
            len: (record.bytes().len() - offset) as u32,
            source: *source,
            destination: to.port(),
            flags: u8::from(asks) * ACK_REQUIRED + u8::from(entry.was_sent) * RETRANSMITTED,
            extension: *extension,
            ..self.bare_ack()
        };
        let frame = OutFrame { header, payload: Payload::Message(record.clone(), *offset) };
        entry.was_sent = true;
        self.sent.push_back(entry);
        Some(frame)
    }

    /// A link acknowledges nothing until it has brought a message. The peer may have restarted, and
    /// Linux would then ignore every acknowledgement below the stale one.
    pub fn bare_ack(&mut self) -> Header {
        self.ack_due = None;
        Header { ack: if self.has_received { self.received() } else { 0 }, ..Header::default() }
    }

    /// When a bare acknowledgement is to be sent. They are repeated while the flow waits for the
    /// peer, since only a send reveals that the peer has dropped the link and its DREQ was lost.
    pub fn next_ack(&mut self) -> Option<Instant> {
        if self.ack_due.is_none() && (self.is_peer_congested || self.len() > 0) {
            self.ack_due = Some(Instant::now() + PROBE_INTERVAL);
        }
        self.ack_due
    }

    /// Retires what has been sent, up to `ack`.
    pub fn acknowledge(&mut self, ack: u64) {
        if ack == 0 {
            return;
        }
        self.acknowledged = ack;
        let is_covered = |entry: &mut Entry| entry.was_sent && entry.sequence <= ack;
        while self
            .sent
            .pop_front_if(is_covered)
            .or_else(|| self.waiting.pop_front_if(is_covered))
            .is_some()
        {
            self.has_retired = true;
            self.window = self.window.saturating_add(1);
        }
    }

    /// Whether a message has arrived before. A peer that has restarted counts from the beginning, so
    /// an old number alone does not show that.
    pub fn is_repeat(&self, header: &Header) -> bool {
        header.sequence <= self.received() && header.flags & RETRANSMITTED != 0
    }

    pub fn knows_generation(&self) -> bool {
        self.record.get().generation != 0
    }

    /// Takes the generation number of a probe. Another than before means that the peer has restarted.
    pub fn note_generation(&self, generation: u32) {
        self.record.update(|entry| {
            if generation != 0 && entry.generation != 0 && entry.generation != u64::from(generation)
            {
                entry.received = 0;
            }
            entry.generation = generation.into();
        });
    }

    /// Notes a message, and returns whether it is new.
    pub fn accept(&mut self, header: &Header) -> bool {
        let delay = if header.flags & ACK_REQUIRED != 0 { Duration::ZERO } else { ACK_DELAY };
        let due = Instant::now() + delay;
        self.ack_due = Some(self.ack_due.map_or(due, |earlier| earlier.min(due)));
        self.has_received = true;
        let is_new = !self.is_repeat(header);
        if is_new {
            self.record.update(|entry| {
                // The peer has restarted, so its next probe must not start the count yet again.
                if header.sequence <= entry.received && header.generation().is_none() {
                    entry.generation = 0;
                }
                entry.received = header.sequence;
            });
        }
        is_new
    }

    /// Queues all unacknowledged messages for retransmission on the next link.
    ///
    /// After a link that retired nothing, the next starts with one message. Otherwise links that
    /// break sooner than an acknowledgement returns would carry the same backlog for ever.
    pub fn rewind(&mut self) {
        if std::mem::take(&mut self.has_retired) {
            self.window = usize::MAX;
        } else if !self.sent.is_empty() {
            self.window = 1;
        }
        self.sent.append(&mut self.waiting);
        std::mem::swap(&mut self.sent, &mut self.waiting);
        (self.is_map_due, self.has_received, self.is_peer_congested) = (true, false, false);
    }

    /// Forgets the message of a task that has failed.
    pub fn abandon(&mut self, sequence: u64) {
        for queue in [&mut self.sent, &mut self.waiting] {
            let found = queue.binary_search_by_key(&sequence, |entry| entry.sequence).ok();
            if let Some(mut entry) = found.and_then(|index| queue.remove(index)) {
                entry.message.give_up(Status::Dropped);
            }
        }
    }

    /// Cancels each message for which `picks` holds, given its destination port and one of its
    /// claims.
    pub fn withdraw(&mut self, picks: impl Fn(u16, &Claim) -> bool) {
        for queue in [&mut self.sent, &mut self.waiting] {
            queue.retain_mut(|Entry { message, .. }| {
                let mut claims =
                    message.tasks.iter().flat_map(|task| &task.claim).chain(&message.claim);
                let is_picked = claims.any(|claim| picks(message.to.port(), claim));
                if is_picked {
                    message.give_up(Status::Cancelled);
                }
                !is_picked
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow() -> Flow {
        let (local, remote) = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        let ends = Ends { local, remote, transport: Transport::Tcp, service_type: 0 };
        Flow::create(&Journal::for_test(), ends, (local, 0).into()).unwrap()
    }

    fn pong(flow: &Flow) -> Message {
        Message::empty(flow.journal(), ([192, 0, 2, 1], 0).into(), ([192, 0, 2, 2], 4000).into())
            .unwrap()
    }

    fn message(sequence: u64) -> Header {
        Header { sequence, source: 4000, destination: 4001, ..Header::default() }
    }

    #[test]
    fn a_restarted_peer_is_told_no_stale_number() {
        let mut flow = flow();
        assert!(flow.accept(&message(1000)));
        assert_eq!(flow.bare_ack().ack, 1000);
        flow.rewind();
        assert_eq!(flow.bare_ack().ack, 0);
        assert!(flow.accept(&message(1)));
        assert_eq!(flow.bare_ack().ack, 1);
    }

    #[test]
    fn a_duplicate_on_a_new_link_is_acknowledged() {
        let mut flow = flow();
        flow.accept(&message(7));
        flow.rewind();
        assert!(!flow.accept(&Header { flags: RETRANSMITTED, ..message(6) }));
        assert_eq!(flow.bare_ack().ack, 7);
    }

    #[test]
    fn a_restart_begins_the_count_again_once() {
        let (mut flow, again) =
            (flow(), |number| Header { flags: RETRANSMITTED, ..message(number) });
        flow.note_generation(111);
        flow.accept(&message(7));
        flow.note_generation(111);
        assert!(!flow.accept(&again(2)));
        flow.note_generation(222);
        assert!(flow.accept(&again(2)));
        // This restart shows before the probe does.
        assert!(flow.accept(&message(1)));
        flow.note_generation(333);
        assert!(!flow.accept(&again(1)));
    }

    #[test]
    fn links_that_break_early_still_clear_a_backlog() {
        const LIFE: usize = 5;
        let mut flow = flow();
        for _ in 0..40 {
            flow.push(pong(&flow));
        }
        for _link in 0..40 {
            // The peer answers only when asked, and too late for a burst that breaks the link.
            let mut carried = 0;
            loop {
                let burst: Vec<_> = std::iter::from_fn(|| flow.next_message()).collect();
                carried += burst.len();
                let Some(last) = burst.last().filter(|_| carried < LIFE) else { break };
                assert_ne!(last.header.flags & ACK_REQUIRED, 0);
                flow.acknowledge(last.header.sequence);
            }
            flow.rewind();
        }
        assert_eq!(flow.len(), 0);
    }

    #[test]
    fn a_link_is_tried_only_while_the_flow_waits_for_the_peer() {
        let mut flow = flow();
        assert_eq!(flow.next_ack(), None);
        flow.push(pong(&flow));
        let sequence = flow.next_message().unwrap().header.sequence;
        assert!(flow.next_ack().is_some());
        flow.bare_ack();
        flow.acknowledge(sequence);
        assert_eq!(flow.next_ack(), None);

        flow.is_peer_congested = true;
        let probe = flow.next_ack().unwrap();
        flow.accept(&message(1));
        assert!(flow.next_ack().is_some_and(|due| due < probe));
    }
}
