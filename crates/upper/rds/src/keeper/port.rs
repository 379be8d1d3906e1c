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
use crate::shared::records::{Address, Charge, Envelope, Notice, OVERHEAD, timestamp, weight};
use crate::shared::{Mailbox, Queue, Ring, socket_name};
use crate::{Result, Transport};

/// How far peers may overrun a congested port.
const MAX_SPILLED: u64 = 256 << 20;

/// What a program gives the keeper of its socket.
pub struct Attached {
    pub mailbox: Mailbox,
    pub file: Fd,
    pub far: Fd,
}

impl Attached {
    pub fn open([file, far]: [Fd; 2]) -> Result<Self> {
        let mailbox = Mailbox::open(&file)?;
        for queue in [Queue::Notices, Queue::Outbox, Queue::Relayed] {
            mailbox.map(queue, &file)?;
        }
        Ok(Self { mailbox, file, far })
    }

    /// One of the rings that the keeper uses.
    pub fn ring(&self, queue: Queue) -> Ring<'_> {
        self.mailbox.mapped(queue).expect("it was mapped on opening")
    }

    /// Writes a message to the mailbox, if there is room, and returns where it ends. The program
    /// cannot see it yet.
    fn write(
        &self,
        origin: (Address, u64),
        time: impl Fn() -> u64,
        data: VolatileSlice,
    ) -> Option<u64> {
        let inbox = self.ring(Queue::Relayed);
        let mut writer = self.mailbox.begin_message(inbox, origin, time, data.len())?;
        writer.put_bytes(data);
        Some(writer.end())
    }
}

/// What the mailbox has no room for.
#[derive(Default)]
struct Spill {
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
    /// That of all its messages which the keeper has taken from the outbox.
    charge: Cell<Charge>,
    spill: RefCell<Spill>,
    record: Record<SocketEntry>,
}

/// What those of `count` messages, of `bytes` in all, take up for which a buffer has no room.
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
        mailbox: &Mailbox,
    ) -> Result<Record<SocketEntry>> {
        let entry = SocketEntry {
            address: address.into(),
            transport: transport as u64,
            inode,
            is_closed: 0,
            receive_limit: mailbox.options.receive_limit().into(),
            collected: mailbox.positions(Queue::Outbox).read.load(SeqCst),
            delivered: mailbox.positions(Queue::Relayed).written.load(SeqCst),
            notified: mailbox.positions(Queue::Notices).written.load(SeqCst),
            admitted: mailbox.write_off(),
        };
        journal.add(entry, 0)
    }

    pub fn new(record: Record<SocketEntry>, slot: usize) -> Option<Self> {
        let SocketEntry { address, transport, inode, .. } = record.get();
        let (address, transport) = (address.get()?, Transport::from_code(transport)?);
        let (is_marked, attached, charge, spill) = Default::default();
        Some(Self { address, transport, inode, slot, is_marked, attached, charge, spill, record })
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

    pub fn mailbox(&self) -> Option<&Mailbox> {
        self.attached().map(|attached| &attached.mailbox)
    }

    /// Brings the mailbox up to date with the journal, while the program holds its `sending`.
    pub fn attach(&self, attached: Attached, keeper: u64) {
        let attached @ Attached { mailbox, far, .. } = self.attached.get_or_init(|| attached);
        mailbox.positions(Queue::Outbox).read.store(self.record.get().collected, SeqCst);
        let envelopes = attached.ring(Queue::Outbox).records().filter_map(|mut it| it.take());
        let charges = envelopes.map(|envelope: Envelope| envelope.charge);
        mailbox.take_over(charges.fold(self.charge.get(), Charge::plus), far.as_fd());
        mailbox.options.set_transport(self.transport);
        mailbox.options.address.set(self.address);
        mailbox.options.keeper.store(keeper, SeqCst);
        self.refill();
    }

    pub fn ends_towards(&self, remote: IpAddr) -> Ends {
        let service_type = self.mailbox().map_or(0, |it| it.options.service_type.load(SeqCst));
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
        if let Some(Attached { mailbox, far, .. }) = self.attached() {
            mailbox.account.subtract(charge);
            mailbox.unplug(far.as_fd());
        }
    }

    /// Whether half of its send buffer is in use.
    pub fn needs_acknowledgements(&self) -> bool {
        self.mailbox()
            .is_none_or(|it| it.account.get().bytes >= u64::from(it.options.send_limit() / 2))
    }

    pub fn receive_limit(&self) -> u64 {
        let recorded = self.record.get().receive_limit;
        self.mailbox().map_or(recorded, |it| it.options.receive_limit().into())
    }

    pub fn is_congested(&self) -> bool {
        match self.mailbox() {
            _ if self.is_closed() => false,
            Some(mailbox) => mailbox.congestion.is_congested.load(SeqCst),
            None => self.spill.borrow().weight > self.receive_limit(),
        }
    }

    /// Whether it is so far beyond congestion that the sender must be ignoring the map.
    pub fn is_flooded(&self) -> bool {
        let Spill { messages, weight, .. } = &*self.spill.borrow();
        !messages.is_empty() && overrun(*weight, messages.len(), self.receive_limit()) > MAX_SPILLED
    }

    /// Takes a message from another host, and runs `accept` in the same step. Neither happens if
    /// the journal has no room.
    pub fn deliver(
        &self,
        (from, cookie): (SocketAddr, u64),
        data: VolatileSlice<'_>,
        accept: impl FnOnce(),
    ) -> Result<()> {
        let attached = self.attached().filter(|_| self.spill.borrow().messages.is_empty());
        let end = attached.and_then(|it| it.write((from.into(), cookie), timestamp, data));
        self.journal().atomically(|| {
            if let Some(end) = end {
                self.admit(data.len(), end);
            } else {
                let message = self.journal().add(MessageEntry::default(), data.len())?;
                message.write(0, data);
                self.spill(message, (from, cookie), 0);
            }
            accept();
            Ok(())
        })?;
        self.refill();
        Ok(())
    }

    /// Takes the record of a local message, whose data begins at `offset`.
    pub fn relay(&self, message: Record<MessageEntry>, origin: (SocketAddr, u64), offset: usize) {
        self.journal().atomically(|| self.spill(message, origin, offset));
        self.refill();
    }

    fn admit(&self, len: usize, delivered: u64) {
        self.record.update(|entry| {
            entry.admitted = entry.admitted.wrapping_add(weight(len));
            (entry.delivered, entry.receive_limit) = (delivered, self.receive_limit());
        });
    }

    fn spill(&self, message: Record<MessageEntry>, origin: (SocketAddr, u64), offset: usize) {
        message.update(|entry| {
            (entry.socket, entry.has_arrived, entry.offset) = (self.serial(), 1, offset as u64);
            (entry.from, entry.cookie, entry.time) = (origin.0.into(), origin.1, timestamp());
        });
        self.admit(data_of(&message).len(), self.record.get().delivered);
        self.queue_message(message);
    }

    /// Queues a message that the journal has as arrived.
    pub fn queue_message(&self, message: Record<MessageEntry>) {
        let mut spill = self.spill.borrow_mut();
        spill.weight += weight(data_of(&message).len());
        spill.messages.push_back(message);
    }

    pub fn notify(&self, notice: Record<NoticeEntry>) {
        if !self.is_closed() {
            self.spill.borrow_mut().notices.push_back(notice);
            self.refill();
        }
    }

    /// Shows the program all that has been recorded for it, as far as the mailbox has room.
    pub fn refill(&self) {
        let Some(attached @ Attached { mailbox, far, .. }) = self.attached() else { return };
        let overflows = &mailbox.congestion.overflows;
        self.publish(mailbox);
        // The flag comes before the second look, so that whoever makes room after that tells us.
        let is_left = self.empty_spill(attached) && {
            overflows.store(true, SeqCst);
            self.empty_spill(attached)
        };
        if !is_left && overflows.load(SeqCst) {
            overflows.store(false, SeqCst);
        }
        if mailbox.has_input() {
            mailbox.ring(far.as_fd());
        }
    }

    fn publish(&self, mailbox: &Mailbox) {
        debug_assert!(!self.journal().is_in_step());
        let SocketEntry { delivered, notified, admitted, .. } = self.record.get();
        mailbox.admit_relayed(admitted);
        for (queue, end) in [(Queue::Notices, notified), (Queue::Relayed, delivered)] {
            let written = &mailbox.positions(queue).written;
            if written.load(SeqCst) != end {
                written.store(end, SeqCst);
            }
        }
    }

    /// Returns whether anything is left.
    fn empty_spill(&self, attached: &Attached) -> bool {
        let Spill { messages, weight: spilled, notices } = &mut *self.spill.borrow_mut();
        while let Some(record) = notices.front()
            && let Some(mut writer) = attached.ring(Queue::Notices).reserve(size_of::<Notice>())
        {
            writer.put(&record.get().notice);
            self.journal().atomically(|| {
                self.record.update(|entry| entry.notified = writer.end());
                notices.pop_front();
            });
            self.publish(&attached.mailbox);
        }
        while let Some(record) = messages.front()
            && let MessageEntry { from, cookie, time, .. } = record.get()
            && let Some(end) = attached.write((from, cookie), || time, data_of(record))
        {
            *spilled -= weight(data_of(record).len());
            self.journal().atomically(|| {
                self.record.update(|entry| entry.delivered = end);
                messages.pop_front();
            });
            self.publish(&attached.mailbox);
        }
        !messages.is_empty() || !notices.is_empty()
    }

    /// Tells it that the ports with these bits are no longer congested, if it waits for one.
    pub fn relieve(&self, ports: u64) {
        let Some(Attached { mailbox, far, .. }) = self.attached() else { return };
        if let awaited @ 1.. = mailbox.awaited.load(SeqCst) & ports {
            mailbox.relieving.store(awaited, SeqCst);
            mailbox.awaited.fetch_and(!awaited, SeqCst);
            mailbox.relieved.fetch_or(awaited, SeqCst);
            mailbox.relieving.store(0, SeqCst);
            mailbox.ring(far.as_fd());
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
        self.mailbox().inspect(|mailbox| mailbox.options.is_closed.store(true, SeqCst));
        self.spill.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_messages_that_fit_the_buffer_are_no_flood() {
        const LIMIT: u64 = 4 << 20;
        assert_eq!(overrun(LIMIT, LIMIT as usize, LIMIT), 0);
        assert!(overrun(2 * LIMIT, 2 * LIMIT as usize, LIMIT) > MAX_SPILLED);
        assert!(overrun(300 << 20, 300, LIMIT) > MAX_SPILLED);
    }
}
