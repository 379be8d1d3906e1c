//! A message that the keeper is to send, with its operations.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;

use zerocopy::IntoBytes;

use super::journal::entries::MessageEntry;
use super::journal::{Journal, Record};
use super::port::Port;
use super::task::{Claim, Task};
use crate::rdma::Verb;
use crate::shared::records::{Charge, SendHeader};
use crate::shared::{Reader, take};
use crate::wire::Extension;
use crate::{Cookie, MAX_MESSAGE, Result, Status};

/// The most operations in a message.
const MAX_TASKS: u32 = 2;

pub struct Message {
    pub record: Rc<Record<MessageEntry>>,
    /// Where its data begins in the record.
    pub offset: usize,
    pub source: u16,
    pub to: SocketAddr,
    pub extension: Extension,
    /// Those that have not begun.
    pub tasks: VecDeque<Task>,
    /// It is only its tasks.
    pub is_silent: bool,
    pub is_local: bool,
    /// `None` for one of the keeper's own.
    pub claim: Option<Claim>,
}

impl Message {
    /// Copies a record of a socket's outbox to the journal. That must be part of a step.
    pub fn collect(reader: &mut Reader<'_>, port: &Rc<Port>) -> Result<Option<Self>> {
        let entry =
            MessageEntry { socket: port.serial(), from: port.address.into(), ..Default::default() };
        // Nothing may fail once the message has claims, which would be given back twice.
        port.journal().ensure_room(reader.left(), 1 + MAX_TASKS as usize)?;
        let record = port.journal().add(entry, reader.left())?;
        let [first, second] = reader.runs(reader.left());
        record.write(0, first);
        record.write(first.len(), second);
        let Some(mut message) = Self::parse(record, Some(port)) else { return Ok(None) };
        for (index, task) in message.tasks.iter_mut().enumerate() {
            task.prepare_notice(index)?;
        }
        Ok(Some(message))
    }

    /// An empty message of the keeper's own: a probe, or the answer to a ping. Making it must be
    /// part of a step.
    pub fn empty(journal: &Rc<Journal>, from: SocketAddr, to: SocketAddr) -> Result<Self> {
        let header = SendHeader { to: to.into(), ..SendHeader::default() };
        let entry = MessageEntry { from: from.into(), ..Default::default() };
        let record = journal.add(entry, size_of::<SendHeader>())?;
        record.write(0, header.as_bytes().into());
        Self::parse(record, None).ok_or(rustix::io::Errno::INVAL)
    }

    /// Reads a record. `port` is the sender's, or `None` for the keeper.
    pub fn parse(record: Record<MessageEntry>, port: Option<&Rc<Port>>) -> Option<Self> {
        let record = Rc::new(record);
        let mut rest = record.bytes();
        let header: SendHeader = take(&mut rest).filter(|it: &SendHeader| it.ops <= MAX_TASKS)?;
        let tasks = (0..header.ops).map(|_| Task::parse(&record, &mut rest, port?, &header));
        let tasks: VecDeque<_> = tasks.collect::<Option<_>>()?;
        let len = Some(rest.len()).filter(|&len| len <= MAX_MESSAGE)?;
        let transfer = tasks.iter().find(|task| !matches!(task.verb, Verb::Atomic(_)));
        let extension = match (header.cookie, transfer) {
            (0, None) => Extension::None,
            (_, Some(task)) => Extension::UsedKey(task.key),
            (cookie, None) => Extension::Cookie(Cookie(cookie)),
        };
        let is_local = header.is_local != 0;
        Some(Self {
            offset: record.bytes().len() - len,
            source: record.get().from.get()?.port(),
            to: header.to.get()?,
            is_silent: len == 0 && !tasks.is_empty() && tasks.iter().all(Task::is_silent),
            is_local,
            claim: port.map(|port| Claim::new(port, None, Charge::of_message(len, is_local))),
            extension,
            tasks,
            record,
        })
    }

    /// Ends the tasks that have not begun. The message must not be sent.
    pub fn give_up(&mut self, status: Status) {
        for mut task in self.tasks.drain(..) {
            // A successor then gives it up too.
            task.begin();
            task.end(status);
        }
    }
}
