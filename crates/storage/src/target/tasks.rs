//! A session's task set: its commands from arrival to status, whichever protocol brought them.
//!
//! A task waits for its turn and for a buffer. That buffer then goes through the task's steps, so
//! that the task has one Read, Write or job under way at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs::{Buffer, BufferPool, RemoteRegion, Work};

use super::Shared;
use super::reads::Reads;
use super::roster::Seat;
use super::workers::{Job, Workers};
use crate::error::require;
use crate::link::Link;
use crate::scsi::{self, Cdb, Halt, MAX_TRANSFER, Operation, Pace};
use crate::{Lun, Managed, Residual, Result, Sense, Status, Tag, srp};

/// How many commands an initiator is invited to queue.
pub const QUEUE_DEPTH: usize = 128;
/// libiscsi ignores the invitation, and has buffers for this many.
pub const MAX_TASKS: usize = 256;
/// How many tasks run at once.
const BUFFERS: usize = 32;
const MAX_FUNCTIONS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Attribute {
    #[default]
    Simple,
    Ordered,
    HeadOfQueue,
}

/// The initiator's buffer for a command.
#[derive(Debug, Default)]
pub struct Remote {
    pub is_out: bool,
    pub len: u32,
    /// The first bytes of data-out, which came in Sends.
    pub in_band: Vec<u8>,
    /// Where the other bytes are, or go.
    pub regions: VecDeque<RemoteRegion>,
    /// A table of SRP descriptors that must be read to learn those.
    pub table: Option<RemoteRegion>,
}

#[derive(Debug)]
pub struct Command {
    pub tag: Tag,
    pub lun: Option<Lun>,
    pub cdb: Cdb,
    pub attribute: Attribute,
    pub remote: Remote,
    /// More in-band data is on its way.
    pub is_incomplete: bool,
    /// What the protocol found wrong with it.
    pub fault: Option<Sense>,
    /// The key that its response kills.
    pub invalidate: Option<u32>,
}

/// Whose tasks a task management function ends.
#[derive(Clone, Copy)]
pub enum Scope {
    Task(Option<Lun>, Tag),
    Unit(Option<Lun>),
    /// These two reset, which reaches other sessions too.
    UnitForAll(Option<Lun>),
    TargetForAll,
    Session,
}

pub struct Outcome {
    pub tag: Tag,
    pub status: Status,
    pub sense: Option<Sense>,
    pub is_out: bool,
    pub residual: Residual,
    pub invalidate: Option<u32>,
}

/// What the initiator is to be told.
pub enum Event {
    Done(Outcome),
    /// `aborted` tasks have ended without a response.
    Managed {
        tag: Tag,
        answer: Managed,
        aborted: u32,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Waiting,
    Table,
    Fetch,
    Deliver,
}

struct Task {
    command: Command,
    unit: Option<usize>,
    /// The unit's count of resets when the command arrived.
    resets: u64,
    step: Step,
    operation: Operation,
    /// How many bytes the command has to move, and how many are moved or under way.
    needed: usize,
    moved: usize,
    is_aborted: bool,
}

impl Task {
    /// Brings into view the buffer's next bytes before `end`, and returns their remote place.
    fn next_piece(&mut self, buffer: &mut Buffer, end: usize) -> Option<RemoteRegion> {
        let region = std::iter::from_fn(|| self.command.remote.regions.pop_front())
            .find(|region| !region.is_empty())?;
        let len = region.len().min((end - self.moved) as u64) as usize;
        buffer.set_range(self.moved..self.moved + len);
        self.moved += len;
        Some(region)
    }
}

pub struct Tasks {
    /// First, so that the jobs are over before anything else goes.
    workers: Workers,
    shared: Arc<Shared>,
    seat: Arc<Seat>,
    buffers: BufferPool,
    all: HashMap<Tag, Task>,
    waiting: VecDeque<Tag>,
    /// The ordered task that is running, which all later ones wait for.
    barrier: Option<Tag>,
    reads: Reads,
    /// For each unit, the count of resets that the initiator has been told of.
    resets_told: Vec<u64>,
    /// These are answered once no aborted task has anything under way.
    functions: Vec<(Tag, Managed, u32)>,
    has_logged_failure: bool,
    pub events: VecDeque<Event>,
}

impl Tasks {
    pub fn new(shared: &Arc<Shared>, seat: &Arc<Seat>, link: &Link) -> Result<Self> {
        Ok(Self {
            workers: Workers::new(),
            shared: shared.clone(),
            seat: seat.clone(),
            buffers: link.queue_pair.domain().create_pool(BUFFERS, MAX_TRANSFER)?,
            all: HashMap::new(),
            waiting: VecDeque::new(),
            barrier: None,
            reads: Reads::default(),
            resets_told: shared.units.iter().map(|unit| unit.resets()).collect(),
            functions: Vec::new(),
            has_logged_failure: false,
            events: VecDeque::new(),
        })
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    fn unit(&self, lun: Option<Lun>) -> Option<usize> {
        lun.map(|lun| usize::from(lun.number())).filter(|&index| index < self.shared.units.len())
    }

    pub fn submit(&mut self, command: Command) -> Result<()> {
        let (tag, unit) = (command.tag, self.unit(command.lun));
        require(!self.all.contains_key(&tag), "a command has the tag of one that is unfinished")?;
        self.seat.commands.fetch_add(1, Relaxed);
        let is_urgent = command.attribute == Attribute::HeadOfQueue;
        let resets = unit.map_or(0, |unit| self.shared.units[unit].resets());
        let (step, operation) = (Step::Waiting, Operation::Report(Vec::new()));
        let task =
            Task { command, unit, resets, step, operation, needed: 0, moved: 0, is_aborted: false };
        if self.all.len() >= MAX_TASKS {
            self.finish(task, Status::TASK_SET_FULL, None);
            return Ok(());
        }
        self.all.insert(tag, task);
        if is_urgent {
            self.waiting.push_front(tag)
        } else {
            self.waiting.push_back(tag)
        }
        Ok(())
    }

    /// The command with this tag, unless it has ended or been aborted.
    pub fn command(&mut self, tag: Tag) -> Option<&mut Command> {
        self.all.get_mut(&tag).filter(|task| !task.is_aborted).map(|task| &mut task.command)
    }

    /// With no scope, the function is one that we lack.
    pub fn manage(&mut self, tag: Tag, scope: Option<Scope>) {
        let (answer, aborted) = match scope {
            None => (Managed::NotSupported, 0),
            Some(_) if self.functions.len() >= MAX_FUNCTIONS => (Managed::Rejected, 0),
            Some(scope) => {
                let (answer, aborted) = self.abort(scope);
                return self.functions.push((tag, answer, aborted));
            }
        };
        self.events.push_back(Event::Managed { tag, answer, aborted });
    }

    fn abort(&mut self, scope: Scope) -> (Managed, u32) {
        let units = match scope {
            Scope::Task(lun, _) | Scope::Unit(lun) | Scope::UnitForAll(lun) => match self.unit(lun)
            {
                Some(unit) => Some(unit..unit + 1),
                None => return (Managed::NoSuchUnit, 0),
            },
            Scope::TargetForAll | Scope::Session => None,
        };
        let only = if let Scope::Task(_, tag) = scope { Some(tag) } else { None };
        let mut aborted = 0;
        self.all.retain(|tag, task| {
            let is_there = |units: &std::ops::Range<_>| task.unit == Some(units.start);
            let is_hit = units.as_ref().is_none_or(is_there) && only.is_none_or(|it| it == *tag);
            aborted += u32::from(is_hit && !task.is_aborted);
            task.is_aborted |= is_hit;
            !is_hit || task.step != Step::Waiting
        });
        self.waiting.retain(|tag| self.all.contains_key(tag));
        if matches!(scope, Scope::UnitForAll(_) | Scope::TargetForAll) {
            let all = 0..self.shared.units.len();
            self.shared.units[units.unwrap_or(all)].iter().for_each(scsi::Unit::reset);
        }
        let is_missing = only.is_some() && aborted == 0;
        (if is_missing { Managed::NoSuchTask } else { Managed::Complete }, aborted)
    }

    /// Takes every task as far as it can go. Returns early, with true, when there is enough data
    /// for the initiator to be getting on with.
    pub fn run(&mut self, link: &mut Link) -> Result<bool> {
        while let Some(transfer) = link.next_transfer() {
            let (tag, is_read) =
                (Tag(transfer.id()), transfer.operation() == softverbs::Operation::Read);
            let buffer = transfer.into_payload().into_buffer();
            let buffer = if is_read { self.reads.end(buffer) } else { buffer };
            if let Some((task, buffer)) = self.resume(tag).zip(buffer) {
                self.advance(task, buffer, link)?;
            }
        }
        while let Some((job, outcome)) = self.workers.next_done() {
            if let Some(task) = self.resume(job.tag) {
                self.conclude(task, job.buffer, outcome, link)?;
            }
        }
        if !self.functions.is_empty() && !self.all.values().any(|task| task.is_aborted) {
            let answer = |(tag, answer, aborted)| Event::Managed { tag, answer, aborted };
            self.events.extend(self.functions.drain(..).map(answer));
        }
        let mut bytes = 0;
        while bytes < MAX_TRANSFER
            && let Some((task, buffer)) = self.next_to_start()
        {
            bytes += task.command.remote.len as usize;
            self.start(task, buffer, link)?;
        }
        self.reads.start(link, &self.seat)?;
        Ok(bytes >= MAX_TRANSFER)
    }

    /// Takes out a task whose step has ended. One that was aborted meanwhile ends here.
    fn resume(&mut self, tag: Tag) -> Option<Task> {
        let task = self.all.remove(&tag)?;
        if task.is_aborted {
            self.barrier.take_if(|barrier| *barrier == tag);
        }
        Some(task).filter(|task| !task.is_aborted)
    }

    fn next_to_start(&mut self) -> Option<(Task, Buffer)> {
        let command = &self.all.get(self.waiting.front()?)?.command;
        let (tag, attribute) = (command.tag, command.attribute);
        let may_start = match attribute {
            Attribute::HeadOfQueue => true,
            Attribute::Simple => self.barrier.is_none(),
            Attribute::Ordered => self.all.len() == self.waiting.len(),
        };
        if command.is_incomplete || !may_start {
            return None;
        }
        let buffer = self.buffers.take()?;
        self.waiting.pop_front();
        if attribute == Attribute::Ordered {
            self.barrier = Some(tag);
        }
        Some((self.all.remove(&tag)?, buffer))
    }

    fn decode(&mut self, task: &Task) -> Result<Operation, Sense> {
        task.command.fault.map_or(Ok(()), Err)?;
        let units = &self.shared.units;
        let is_news = task.unit.is_some_and(|unit| self.resets_told[unit] < task.resets);
        let mut attention = is_news.then_some(Sense::UNIT_WAS_RESET);
        let unit = task.unit.map(|unit| &units[unit]);
        let decoded = scsi::decode(&task.command.cdb, unit, units.len(), &mut attention);
        if let Some(unit) = task.unit.filter(|_| is_news && attention.is_none()) {
            self.resets_told[unit] = task.resets;
        }
        decoded
    }

    fn start(&mut self, mut task: Task, mut buffer: Buffer, link: &mut Link) -> Result<()> {
        task.operation = match self.decode(&task) {
            Ok(operation) => operation,
            Err(sense) => return self.fail(task, sense),
        };
        let remote = &mut task.command.remote;
        task.needed = task.operation.data_out_len();
        if !task.operation.is_content_with(if remote.is_out { remote.len as usize } else { 0 }) {
            return self.fail(task, Sense::INVALID_INFORMATION_UNIT);
        }
        if let Some(table) = remote.table.take() {
            buffer.set_len(table.len() as usize);
            task.step = Step::Table;
            return self.read(task, buffer, table);
        }
        task.moved = remote.in_band.len().min(task.needed);
        buffer[..task.moved].copy_from_slice(&remote.in_band[..task.moved]);
        task.step = Step::Fetch;
        self.advance(task, buffer, link)
    }

    fn read(&mut self, task: Task, buffer: Buffer, from: RemoteRegion) -> Result<()> {
        if self.seat.read_depth.load(Relaxed) == 0 {
            return self.fail(task, Sense::INVALID_INFORMATION_UNIT);
        }
        self.reads.queue(task.command.tag, buffer, from);
        self.all.insert(task.command.tag, task);
        Ok(())
    }

    fn advance(&mut self, mut task: Task, mut buffer: Buffer, link: &mut Link) -> Result<()> {
        if task.step == Step::Deliver {
            return self.deliver(task, buffer, link);
        }
        if task.step == Step::Table {
            let Some(regions) = srp::regions(&buffer, task.command.remote.len) else {
                return self.fail(task, Sense::INVALID_INFORMATION_UNIT);
            };
            (task.command.remote.regions, task.step) = (regions.into(), Step::Fetch);
        }
        if task.moved < task.needed {
            return match task.next_piece(&mut buffer, task.needed) {
                Some(from) => self.read(task, buffer, from),
                None => self.fail(task, Sense::INVALID_INFORMATION_UNIT),
            };
        }
        buffer.set_len(MAX_TRANSFER);
        // Only reports are decoded for a missing unit, and any unit can copy those.
        let (tag, unit) = (task.command.tag, task.unit.unwrap_or(0));
        let resets = task.unit.map_or_else(|| self.shared.units[0].resets(), |_| task.resets);
        match self.shared.units[unit].execute(&task.operation, &mut buffer, resets, Pace::Hurried) {
            Err(Halt::WouldWait) => {
                let job = Job { tag, unit, resets, operation: task.operation.clone(), buffer };
                self.all.insert(tag, task);
                Ok(self.workers.submit(job, &self.shared, &self.seat)?)
            }
            outcome => self.conclude(task, buffer, outcome, link),
        }
    }

    fn conclude(
        &mut self,
        mut task: Task,
        buffer: Buffer,
        outcome: Result<usize, Halt>,
        link: &mut Link,
    ) -> Result<()> {
        let (status, sense) = match outcome {
            Ok(0) => (Status::GOOD, None),
            Ok(_) if task.command.remote.is_out && task.command.remote.len > 0 => {
                (Status::CHECK_CONDITION, Some(Sense::INVALID_INFORMATION_UNIT))
            }
            Ok(len) => {
                (task.needed, task.moved, task.step) = (len, 0, Step::Deliver);
                task.command.remote.is_out = false;
                return self.deliver(task, buffer, link);
            }
            Err(Halt::Check(sense)) => (Status::CHECK_CONDITION, Some(sense)),
            Err(Halt::Medium(sense, error)) => {
                if !std::mem::replace(&mut self.has_logged_failure, true) {
                    let path = self.shared.units[task.unit.unwrap_or(0)].disk.path().display();
                    self.shared.log(format_args!("{path} has failed: {error}"));
                }
                (Status::CHECK_CONDITION, Some(sense))
            }
            Err(Halt::Aborted | Halt::WouldWait) => (Status::TASK_ABORTED, None),
        };
        self.finish(task, status, sense);
        Ok(())
    }

    fn deliver(&mut self, mut task: Task, mut buffer: Buffer, link: &mut Link) -> Result<()> {
        let end = task.needed.min(task.command.remote.len as usize);
        if task.moved < end {
            let Some(to) = task.next_piece(&mut buffer, end) else {
                return self.fail(task, Sense::INVALID_INFORMATION_UNIT);
            };
            let write = Work::write(buffer, to);
            if task.moved < end {
                link.push(write.with_id(task.command.tag.0));
                self.all.insert(task.command.tag, task);
                return Ok(());
            }
            // The response follows it in the send queue, and cannot overtake it.
            link.push(write.unsignalled());
        }
        self.finish(task, Status::GOOD, None);
        Ok(())
    }

    fn fail(&mut self, task: Task, sense: Sense) -> Result<()> {
        self.finish(task, Status::CHECK_CONDITION, Some(sense));
        Ok(())
    }

    fn finish(&mut self, task: Task, status: Status, sense: Option<Sense>) {
        let Command { tag, invalidate, remote: Remote { is_out, len, .. }, .. } = task.command;
        self.barrier.take_if(|barrier| *barrier == tag);
        // A failed command has used none of its buffer, unless it failed for the lack of one.
        let counts = status == Status::GOOD || task.needed > len as usize;
        let residual = Residual::between(len, if counts { task.needed } else { 0 });
        let is_out = is_out || task.operation.data_out_len() > 0;
        let outcome = Outcome { tag, status, sense, is_out, residual, invalidate };
        self.events.push_back(Event::Done(outcome));
    }
}
