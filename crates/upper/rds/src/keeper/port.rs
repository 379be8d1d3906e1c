//! A bound socket, as the keeper has it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use softverbs_os::Fd;
use softverbs_volatile::VolatileSlice;

use super::binding::is_free;
use super::connection::Ends;
use super::has_hung_up;
use super::journal::entries::{MessageEntry, NoticeEntry, SocketEntry};
use super::journal::{Journal, Record};
use crate::shared::records::{Address, Charge, Notice, OVERHEAD, SendHeader, timestamp, weight};
use crate::shared::{Queue, Ring, SharedSock, socket_name};
use crate::{Result, Transport};

/// How far peers may overrun a congested port.
const MAX_BACKLOG: u64 = 256 << 20;

/// The memory file and the far end of a socket, which its program gives to the keeper.
pub struct Attached {
    pub sock: SharedSock,
    pub file: Fd,
    pub far: Fd,
}

impl Attached {
    pub fn open([file, far]: [Fd; 2]) -> Result<Self> {
        let sock = SharedSock::open(&file)?;
        for queue in [Queue::Notices, Queue::Outbox, Queue::Relayed] {
            sock.map(queue, &file)?;
        }
        Ok(Self { sock, file, far })
    }

    /// One of the rings that the keeper uses.
    pub fn ring(&self, queue: Queue) -> Ring<'_> {
        self.sock.mapped(queue).expect("it was mapped on opening")
    }

    /// Writes a message to the shared memory, if there is room, and returns where it ends. The program
    /// cannot see it yet.
    fn write(
        &self,
        origin: (Address, u64),
        time: impl Fn() -> u64,
        data: VolatileSlice,
    ) -> Option<u64> {
        let inbox = self.ring(Queue::Relayed);
        let mut writer = self.sock.begin_message(inbox, origin, time, data.len())?;
        writer.put_bytes(data);
        Some(writer.end())
    }
}

/// Messages and notices that wait in the journal because the socket's rings are full.
#[derive(Default)]
struct Backlog {
    messages: VecDeque<Record<MessageEntry>>,
    /// Of those messages.
    weight: u64,
    notices: VecDeque<Record<NoticeEntry>>,
}

pub struct Port {
    pub address: SocketAddr,
    pub transport: Transport,
    pub inode: u64,
    pub slot: usize,
    /// Whether other hosts are told that it is congested.
    pub is_marked: Cell<bool>,
    /// Empty from a keeper's death until the socket's program has come to this one.
    attached: OnceCell<Attached>,
    /// The total charge of the messages that the keeper has taken from its outbox.
    charge: Cell<Charge>,
    backlog: RefCell<Backlog>,
    record: Record<SocketEntry>,
}

/// How much memory a backlog of `count` messages and `bytes` in all takes beyond the receive
/// buffer's `limit`, with each message's overhead.
fn overrun(bytes: u64, count: usize, limit: u64) -> u64 {
    let excess = bytes.saturating_sub(limit);
    excess.saturating_add(OVERHEAD * (excess.saturating_mul(count as u64) / bytes.max(1)))
}

fn data_of(message: &Record<MessageEntry>) -> VolatileSlice<'_> {
    message.bytes().slice(message.get().offset as usize..message.bytes().len())
}

impl Port {
    /// The record of a socket that the journal does not know.
    pub fn new_record(
        journal: &Rc<Journal>,
        (address, transport, inode): (SocketAddr, Transport, u64),
        sock: &SharedSock,
    ) -> Result<Record<SocketEntry>> {
        let entry = SocketEntry {
            address: address.into(),
            transport: transport as u64,
            inode,
            is_closed: 0,
            receive_limit: sock.options.receive_limit().into(),
            collected: sock.positions(Queue::Outbox).read.load(SeqCst),
            delivered: sock.positions(Queue::Relayed).written.load(SeqCst),
            notified: sock.positions(Queue::Notices).written.load(SeqCst),
            admitted: sock.reset_queued(),
        };
        journal.add(entry, 0)
    }

    pub fn new(record: Record<SocketEntry>, slot: usize) -> Option<Self> {
        let SocketEntry { address, transport, inode, .. } = record.get();
        let (address, transport) = (address.get()?, Transport::from_code(transport)?);
        let (is_marked, attached, charge, backlog) = Default::default();
        Some(Self { address, transport, inode, slot, is_marked, attached, charge, backlog, record })
    }

    pub fn serial(&self) -> u64 {
        self.record.serial()
    }

    pub fn journal(&self) -> &Rc<Journal> {
        self.record.journal()
    }

    pub fn attached(&self) -> Option<&Attached> {
        self.attached.get()
    }

    pub fn sock(&self) -> Option<&SharedSock> {
        self.attached().map(|attached| &attached.sock)
    }

    /// Brings the shared memory up to date with the journal, while the program holds its `sending`.
    pub fn attach(&self, attached: Attached, keeper: u64) {
        let attached @ Attached { sock, far, .. } = self.attached.get_or_init(|| attached);
        sock.positions(Queue::Outbox).read.store(self.record.get().collected, SeqCst);
        let headers = attached.ring(Queue::Outbox).records().filter_map(|mut it| it.take());
        let charges = headers.map(|header: SendHeader| header.charge);
        sock.take_over(charges.fold(self.charge.get(), Charge::plus), far.as_fd());
        sock.options.set_transport(self.transport);
        sock.options.address.set(self.address);
        sock.options.keeper.store(keeper, SeqCst);
        self.refill();
    }

    pub fn ends_towards(&self, remote: IpAddr) -> Ends {
        let service_type = self.sock().map_or(0, |it| it.options.service_type.load(SeqCst));
        Ends { local: self.address.ip(), remote, transport: self.transport, service_type }
    }

    /// Records how far the outbox has been read.
    pub fn note_collected(&self, position: u64) {
        self.record.update(|entry| entry.collected = position);
    }

    pub fn charge(&self, charge: Charge) {
        self.charge.update(|total| total.plus(charge));
    }

    pub fn refund(&self, charge: Charge) {
        self.charge.update(|total| total.minus(charge));
        self.give_back(charge);
    }

    /// Frees room in the socket's send limits.
    pub fn give_back(&self, charge: Charge) {
        if let Some(Attached { sock, far, .. }) = self.attached() {
            sock.account.subtract(charge);
            sock.raise_writable(far.as_fd());
        }
    }

    /// Whether half of its send buffer is in use.
    pub fn needs_acknowledgements(&self) -> bool {
        self.sock()
            .is_none_or(|it| it.account.get().bytes >= u64::from(it.options.send_limit() / 2))
    }

    pub fn receive_limit(&self) -> u64 {
        let recorded = self.record.get().receive_limit;
        self.sock().map_or(recorded, |it| it.options.receive_limit().into())
    }

    pub fn is_congested(&self) -> bool {
        match self.sock() {
            _ if self.is_closed() => false,
            Some(sock) => sock.congestion.is_congested.load(SeqCst),
            None => self.backlog.borrow().weight > self.receive_limit(),
        }
    }

    /// Whether the backlog is so long that the sender must be ignoring the congestion map.
    pub fn is_flooded(&self) -> bool {
        let Backlog { messages, weight, .. } = &*self.backlog.borrow();
        !messages.is_empty() && overrun(*weight, messages.len(), self.receive_limit()) > MAX_BACKLOG
    }

    /// Takes a message from another host, and runs `accept` in the same step. Neither happens if
    /// the journal has no room.
    pub fn deliver(
        &self,
        (from, cookie): (SocketAddr, u64),
        data: VolatileSlice<'_>,
        accept: impl FnOnce(),
    ) -> Result<()> {
        let attached = self.attached().filter(|_| self.backlog.borrow().messages.is_empty());
        let end = attached.and_then(|it| it.write((from.into(), cookie), timestamp, data));
        self.journal().atomically(|| {
            if let Some(end) = end {
                self.admit(data.len(), end);
            } else {
                let message = self.journal().add(MessageEntry::default(), data.len())?;
                message.write(0, data);
                self.add_to_backlog(message, (from, cookie), 0);
            }
            accept();
            Ok(())
        })?;
        self.refill();
        Ok(())
    }

    /// Takes the record of a local message, whose data begins at `offset`.
    pub fn relay(&self, message: Record<MessageEntry>, origin: (SocketAddr, u64), offset: usize) {
        self.journal().atomically(|| self.add_to_backlog(message, origin, offset));
        self.refill();
    }

    fn admit(&self, len: usize, delivered: u64) {
        self.record.update(|entry| {
            entry.admitted = entry.admitted.wrapping_add(weight(len));
            (entry.delivered, entry.receive_limit) = (delivered, self.receive_limit());
        });
    }

    fn add_to_backlog(
        &self,
        message: Record<MessageEntry>,
        origin: (SocketAddr, u64),
        offset: usize,
    ) {
        message.update(|entry| {
            (entry.socket, entry.has_arrived, entry.offset) = (self.serial(), 1, offset as u64);
            (entry.from, entry.cookie, entry.time) = (origin.0.into(), origin.1, timestamp());
        });
        self.admit(data_of(&message).len(), self.record.get().delivered);
        self.queue_message(message);
    }

    /// Queues a message that the journal has as arrived.
    pub fn queue_message(&self, message: Record<MessageEntry>) {
        let mut backlog = self.backlog.borrow_mut();
        backlog.weight += weight(data_of(&message).len());
        backlog.messages.push_back(message);
    }

    pub fn notify(&self, notice: Record<NoticeEntry>) {
        if !self.is_closed() {
            self.backlog.borrow_mut().notices.push_back(notice);
            self.refill();
        }
    }

    /// Shows the program all that has been recorded for it, as far as the shared memory has room.
    pub fn refill(&self) {
        let Some(attached @ Attached { sock, far, .. }) = self.attached() else { return };
        let overflows = &sock.congestion.overflows;
        self.publish(sock);
        // The flag comes before the second look, so that whoever makes room after that tells us.
        let is_left = self.drain_backlog(attached) && {
            overflows.store(true, SeqCst);
            self.drain_backlog(attached)
        };
        if !is_left && overflows.load(SeqCst) {
            overflows.store(false, SeqCst);
        }
        if sock.has_input() {
            sock.signal_input(far.as_fd());
        }
    }

    fn publish(&self, sock: &SharedSock) {
        debug_assert!(!self.journal().is_in_step());
        let SocketEntry { delivered, notified, admitted, .. } = self.record.get();
        sock.admit_relayed(admitted);
        for (queue, end) in [(Queue::Notices, notified), (Queue::Relayed, delivered)] {
            let written = &sock.positions(queue).written;
            if written.load(SeqCst) != end {
                written.store(end, SeqCst);
            }
        }
    }

    /// Returns whether anything is left.
    fn drain_backlog(&self, attached: &Attached) -> bool {
        let Backlog { messages, weight: backlog_weight, notices } = &mut *self.backlog.borrow_mut();
        while let Some(record) = notices.front()
            && let Some(mut writer) = attached.ring(Queue::Notices).reserve(size_of::<Notice>())
        {
            writer.put(&record.get().notice);
            self.journal().atomically(|| {
                self.record.update(|entry| entry.notified = writer.end());
                notices.pop_front();
            });
            self.publish(&attached.sock);
        }
        while let Some(record) = messages.front()
            && let MessageEntry { from, cookie, time, .. } = record.get()
            && let Some(end) = attached.write((from, cookie), || time, data_of(record))
        {
            *backlog_weight -= weight(data_of(record).len());
            self.journal().atomically(|| {
                self.record.update(|entry| entry.delivered = end);
                messages.pop_front();
            });
            self.publish(&attached.sock);
        }
        !messages.is_empty() || !notices.is_empty()
    }

    /// Tells it that the ports with these bits are no longer congested, if it waits for one.
    pub fn relieve(&self, ports: u64) {
        let Some(Attached { sock, far, .. }) = self.attached() else { return };
        if let awaited @ 1.. = sock.awaited.load(SeqCst) & ports {
            sock.relieving.store(awaited, SeqCst);
            sock.awaited.fetch_and(!awaited, SeqCst);
            sock.relieved.fetch_or(awaited, SeqCst);
            sock.relieving.store(0, SeqCst);
            sock.signal_input(far.as_fd());
        }
    }

    /// Whether the socket's last descriptor has been closed.
    pub fn has_hung_up(&self) -> bool {
        match self.attached() {
            Some(attached) => has_hung_up(&attached.far),
            None => is_free(&socket_name(self.inode)),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.record.get().is_closed != 0
    }

    pub fn close(&self) {
        self.record.update(|entry| entry.is_closed = 1);
        self.sock().inspect(|sock| sock.options.is_closed.store(true, SeqCst));
        self.backlog.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_messages_that_fit_the_buffer_are_no_flood() {
        const LIMIT: u64 = 4 << 20;
        assert_eq!(overrun(LIMIT, LIMIT as usize, LIMIT), 0);
        assert!(overrun(2 * LIMIT, 2 * LIMIT as usize, LIMIT) > MAX_BACKLOG);
        assert!(overrun(300 << 20, 300, LIMIT) > MAX_BACKLOG);
    }
}
