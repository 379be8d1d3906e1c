//! A session with a target: its queue of commands and their memory.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use softverbs::{
    Backend, Device, MemoryWindow, ProtectionDomain, RemoteAccess, RemoteRegion, SharedRegion, Work,
};

use super::{Answer, InitiatorOptions, InitiatorProtocol, Outgoing, iser, next_message, srp};
use crate::link::SessionLink;
use crate::scsi::opcode::INQUIRY;
use crate::{
    Error, Function, Lun, MAX_TRANSFER, Managed, Protocol, Residual, Result, Sense, Status, Tag,
    Url,
};

/// The data of a command: at most [`MAX_TRANSFER`] bytes.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// It has none.
    None,
    /// The target may return so many bytes.
    In(usize),
    /// These go to the target.
    Out(&'a [u8]),
}

/// How a command ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "the command may have failed"]
pub struct Reply {
    /// What [`Session::submit`] returned.
    pub tag: Tag,
    /// Its status.
    pub status: Status,
    /// The reason for a CHECK CONDITION.
    pub sense: Option<Sense>,
    /// How its data compared with the buffer.
    pub residual: Residual,
    /// The data that a successful command returned.
    pub data: Vec<u8>,
    /// Whether the target's response killed the buffer's key.
    pub was_invalidated: bool,
}

impl Reply {
    /// The data, if the status is GOOD.
    ///
    /// # Errors
    ///
    /// [`Error::Command`].
    pub fn into_data(self) -> Result<Vec<u8>> {
        let Self { status, sense, data, .. } = self;
        if status == Status::GOOD { Ok(data) } else { Err(Error::Command { status, sense }) }
    }
}

/// The memory of one command. With a window, the target can reach it only during the command.
struct Slot {
    window: Option<MemoryWindow>,
    region: SharedRegion,
}

impl Slot {
    fn new(domain: &ProtectionDomain, has_window: bool) -> Result<Self> {
        let window = has_window.then(|| domain.create_window()).transpose()?;
        let open = RemoteAccess::READ | RemoteAccess::WRITE;
        let access = if has_window { RemoteAccess::NONE } else { open };
        Ok(Self { window, region: domain.create_shared_region(MAX_TRANSFER, access)? })
    }

    fn open(&self, link: &mut SessionLink, len: usize, access: RemoteAccess) -> RemoteRegion {
        let part = self.region.slice(..len);
        let Some(window) = &self.window else { return part.remote() };
        let (bind, remote) = window.bind(part, access);
        link.push(bind.unsignalled());
        remote
    }
}

/// May copy a command's data straight to its place, and then returns true. The reply then has none.
pub(super) type Placer<'a> = dyn FnMut(Tag, &SharedRegion) -> bool + 'a;

fn keep_data(_: Tag, _: &SharedRegion) -> bool {
    false
}

struct Pending {
    tag: u32,
    lun: Lun,
    number: u32,
    in_len: usize,
    /// Its memory, with the key.
    slot: Option<(Slot, u32)>,
}

/// Whether a device's windows can be relied on. rxe does not say which key a Send has killed.
pub(super) fn has_windows(device: &Device) -> bool {
    device.capabilities().memory_windows && device.backend() == Backend::Softverbs
}

/// A session with an iSER or SRP target, for any SCSI command.
///
/// Commands are [submitted](Self::submit), and their replies [awaited](Self::wait) in any order. It
/// does not reconnect: once the connection or the target's dialogue has failed, so does every call.
///
/// The target's pings are answered only during a call. Linux's iSER target drops a session that is
/// silent for 45 seconds, so [ping](Self::ping) it when there is nothing else to do.
pub struct Session {
    link: SessionLink,
    protocol: Box<dyn InitiatorProtocol>,
    spare: Vec<Slot>,
    pending: Vec<Pending>,
    replies: VecDeque<Reply>,
    /// The tag of the one request that is no command, and its answer.
    awaited: Option<(u32, Option<Answer>)>,
    last_tag: u32,
    queue_depth: usize,
    read_depth: u8,
    timeout: Duration,
    has_ended: bool,
}

impl Session {
    /// Logs in to the target of `url`. Its LUN plays no part.
    ///
    /// # Errors
    ///
    /// [`Error::Refused`] with the target's reason, or [`Error::Rdma`] if it cannot be reached.
    pub fn connect(device: &Device, url: &Url, options: &InitiatorOptions) -> Result<Self> {
        let (link, peer, protocol): (_, _, Box<dyn InitiatorProtocol>) = match url.protocol {
            Protocol::Iser => {
                let (link, peer, it) =
                    iser::connect(device, url.address, Some(&url.target), options)?;
                (link, peer, Box::new(it))
            }
            Protocol::Srp => srp::connect(device, url, options)?,
        };
        Ok(Self {
            link,
            protocol,
            spare: Vec::new(),
            pending: Vec::new(),
            replies: VecDeque::new(),
            awaited: None,
            last_tag: 0,
            queue_depth: options.queue_depth,
            read_depth: peer.incoming_reads,
            timeout: options.timeout,
            has_ended: false,
        })
    }

    /// How many RDMA Reads the target has said that it issues at once.
    pub fn read_depth(&self) -> u8 {
        self.read_depth
    }

    /// How many commands it sends before it waits for an answer.
    pub fn queue_depth(&self) -> usize {
        self.queue_depth
    }

    /// How many commands have been submitted whose replies have not been taken.
    pub fn outstanding(&self) -> usize {
        self.pending.len() + self.replies.len()
    }

    fn next_tag(&mut self) -> u32 {
        self.last_tag = self.last_tag % (u32::MAX >> 1) + 1;
        self.last_tag
    }

    /// Sends a command, first waiting for room if the queue is full. Its data is copied.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if the CDB is above 16 bytes or the data too long; or why the session
    /// has ended.
    pub fn submit(&mut self, lun: Lun, cdb: &[u8], data: Data<'_>) -> Result<Tag> {
        let (len, out) = match data {
            Data::None => (0, &[][..]),
            Data::In(len) => (len, &[][..]),
            Data::Out(bytes) => (bytes.len(), bytes),
        };
        if !(1..=16).contains(&cdb.len()) || len > MAX_TRANSFER {
            let limits = format!("a command has up to 16 bytes, and up to {MAX_TRANSFER} of data");
            return Err(Error::invalid(limits));
        }
        self.wait_until(|it| it.pending.len() < it.queue_depth && it.protocol.may_send(false))?;
        let (in_band, rest) = out.split_at(self.protocol.in_band(out.len()));
        let (is_out, remote_len) = (!out.is_empty(), len - in_band.len());
        let (mut slot, mut region) = (None, None);
        if remote_len > 0 {
            let domain = self.link.queue_pair.domain();
            let fresh = || Slot::new(domain, has_windows(domain.device()));
            let memory = self.spare.pop().map_or_else(fresh, Ok)?;
            memory.region.write_at(0, rest);
            let access = if is_out { RemoteAccess::READ } else { RemoteAccess::WRITE };
            let remote = memory.open(&mut self.link, remote_len, access);
            (slot, region) = (Some((memory, remote.key())), Some(remote));
        }
        let (tag, cdb) = (self.next_tag(), std::array::from_fn(|at| *cdb.get(at).unwrap_or(&0)));
        let command = Outgoing { tag, lun, cdb, is_out, len, in_band, region };
        let number = self.protocol.command(&mut self.link, &command);
        self.link.flush();
        self.pending.push(Pending { tag, lun, number, in_len: len - out.len(), slot });
        Ok(Tag(tag.into()))
    }

    /// The next reply, in the order that they come.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if no command is outstanding; or why the session has ended.
    pub fn wait(&mut self) -> Result<Reply> {
        self.wait_for(|_| true, &mut keep_data)
    }

    /// The next reply to a command that `is_wanted` picks. Others stay for later.
    pub(super) fn wait_for(
        &mut self,
        is_wanted: impl Fn(Tag) -> bool,
        place: &mut Placer<'_>,
    ) -> Result<Reply> {
        let found = |it: &Self| it.replies.iter().position(|reply| is_wanted(reply.tag));
        let is_none_pending =
            |it: &Self| !it.pending.iter().any(|it| is_wanted(Tag(it.tag.into())));
        if found(self).is_none() {
            self.wait_placing(|it| found(it).is_some() || is_none_pending(it), place)?;
        }
        let reply = found(self).and_then(|index| self.replies.remove(index));
        reply.ok_or_else(|| Error::invalid("no command is outstanding"))
    }

    /// Submits a command and waits for its reply.
    ///
    /// # Errors
    ///
    /// Those of [`Self::submit`]. A command that fails is no error here.
    pub fn execute(&mut self, lun: Lun, cdb: &[u8], data: Data<'_>) -> Result<Reply> {
        let tag = self.submit(lun, cdb, data)?;
        self.wait_for(|it| it == tag, &mut keep_data)
    }

    /// Has the target carry out a task management function. Commands that it aborts get no reply.
    ///
    /// # Errors
    ///
    /// Why the session has ended.
    pub fn manage(&mut self, lun: Lun, function: Function) -> Result<Managed> {
        self.wait_until(|it| it.protocol.may_send(true))?;
        let is_hit = |it: &Pending| match function {
            Function::AbortTask(tag) => it.lun == lun && tag.0 == u64::from(it.tag),
            Function::AbortTaskSet | Function::LogicalUnitReset => it.lun == lun,
        };
        let number = self.pending.iter().find(|it| is_hit(it)).map_or(0, |it| it.number);
        let tag = self.next_tag();
        self.protocol.manage(&mut self.link, tag, lun, function, number);
        let Some(Answer::Managed(answer)) = self.answer_to(tag)? else {
            return Err(self.end(Error::protocol("a function got the wrong kind of response")));
        };
        if answer == Managed::Complete {
            let aborted: Vec<_> = self.pending.extract_if(.., |it| is_hit(it)).collect();
            aborted.into_iter().for_each(|it| self.release(it.slot, None));
        }
        Ok(answer)
    }

    /// Makes a round trip to the target: a NOP, or by SRP an INQUIRY, which leaves a unit
    /// attention for the caller.
    ///
    /// # Errors
    ///
    /// Why the session has ended.
    pub fn ping(&mut self) -> Result<()> {
        let tag = self.next_tag();
        if self.protocol.ping(&mut self.link, tag) {
            return self.answer_to(tag).map(drop);
        }
        self.execute(Lun::default(), &[INQUIRY], Data::None).map(drop)
    }

    /// Waits for the outstanding commands, and logs out. Dropping the session only hangs up.
    ///
    /// # Errors
    ///
    /// Why the session had ended before.
    pub fn log_out(mut self) -> Result<()> {
        self.wait_until(|it| it.pending.is_empty())?;
        let tag = self.next_tag();
        if self.protocol.log_out(&mut self.link, tag) {
            return self.answer_to(tag).map(drop);
        }
        let until = Instant::now() + self.timeout;
        while self.link.unsent() > 0 && self.link.check().is_ok() && Instant::now() < until {
            self.link.flush();
            self.link.wait(None, until);
        }
        Ok(())
    }

    fn answer_to(&mut self, tag: u32) -> Result<Option<Answer>> {
        self.awaited = Some((tag, None));
        self.wait_until(|it| matches!(it.awaited, Some((_, Some(_)))))?;
        Ok(self.awaited.take().and_then(|(_, answer)| answer))
    }

    fn end(&mut self, error: Error) -> Error {
        self.has_ended = true;
        // Either way, the target can no longer reach our memory.
        let _ = self.link.queue_pair.disconnect();
        error
    }

    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        self.wait_placing(is_done, &mut keep_data)
    }

    fn wait_placing(
        &mut self,
        is_done: impl Fn(&Self) -> bool,
        place: &mut Placer<'_>,
    ) -> Result<()> {
        if self.has_ended {
            return Err(Error::Ended);
        }
        let mut until = Instant::now() + self.timeout;
        while !is_done(self) {
            // The target's pings do not count as progress.
            if self.take_message(until, place).map_err(|error| self.end(error))? {
                until = Instant::now() + self.timeout;
            }
        }
        Ok(())
    }

    /// Returns whether the message answered anything.
    fn take_message(&mut self, until: Instant, place: &mut Placer<'_>) -> Result<bool> {
        let message = next_message(&mut self.link, until)?;
        let answered = self.protocol.receive(&mut self.link, &message.bytes)?;
        let invalidated = message.invalidated;
        self.link.recycle(message);
        let Some((tag, answer)) = answered else { return Ok(false) };
        let index = self.pending.iter().position(|it| tag == u64::from(it.tag));
        match (index, answer, &mut self.awaited) {
            (Some(index), Answer::Command { status, sense, residual }, _) => {
                let Pending { in_len, slot, .. } = self.pending.swap_remove(index);
                let unused = if let Residual::Underflow(count) = residual { count } else { 0 };
                let len =
                    if status == Status::GOOD { in_len.saturating_sub(unused as usize) } else { 0 };
                let tag = Tag(tag);
                let data = slot.as_ref().map(|(it, _)| it.region.slice(..len));
                let data = data.filter(|it| !place(tag, it)).map_or(Vec::new(), |it| it.to_vec());
                let was_invalidated =
                    slot.as_ref().is_some_and(|(_, key)| invalidated == Some(*key));
                self.release(slot, invalidated);
                let reply = Reply { tag, status, sense, residual, data, was_invalidated };
                self.replies.push_back(reply);
            }
            (None, answer, Some((awaited, room))) if tag == u64::from(*awaited) => {
                *room = Some(answer)
            }
            // Some targets answer a command after they have aborted it.
            (None, Answer::Command { .. }, _) => return Ok(false),
            _ => {
                return Err(Error::protocol("a response is of the wrong kind, or answers nothing"));
            }
        }
        Ok(true)
    }

    fn release(&mut self, slot: Option<(Slot, u32)>, invalidated: Option<u32>) {
        if let Some((slot, key)) = slot {
            if slot.window.is_some() && invalidated != Some(key) {
                self.link.push(Work::invalidate(key).unsignalled());
                self.link.flush();
            }
            self.spare.push(slot);
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("outstanding", &self.outstanding()).finish_non_exhaustive()
    }
}
