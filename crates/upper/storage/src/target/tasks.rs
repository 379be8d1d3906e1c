//! A session's task set: its commands from arrival to status, whichever protocol brought them.
//!
//! A task waits for its turn and for a buffer. That buffer then goes through the task's steps, so
//! that the task has one Read, Write or job under way at a time.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs::{Buffer, RemoteRegion, Work};

use super::Shared;
use super::buffers::Buffers;
use super::command::{Command, Event, Outcome, Remote, Scope};
use super::reads::Reads;
use super::registry::SessionEntry;
use super::schedule::{Entry, Lane, Schedule};
use super::workers::{Job, Workers};
use crate::error::require;
use crate::link::SessionLink;
use crate::scsi::{self, Class, ExecError, MAX_TRANSFER, Operation, Permit};
use crate::{Lun, Managed, Residual, Result, Sense, Status, Tag, srp};

/// How many commands an initiator may queue: iSCSI's command window, and SRP's request limit.
pub const QUEUE_DEPTH: usize = 128;
/// libiscsi ignores the command window, and has buffers for this many commands.
pub const MAX_TASKS: usize = 256;
/// Linux's SRP initiator takes even a rejection to mean that its command is gone, so this is more
/// than its credits allow.
const MAX_FUNCTIONS: usize = MAX_TASKS;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Waiting,
    Table,
    Fetch,
    Deliver,
}

struct Task {
    command: Command,
    lane: Lane,
    /// The unit's count of resets when the command arrived.
    resets: u64,
    step: Step,
    operation: Operation,
    /// How many bytes the command has to move, and how many are moved or under way.
    needed: usize,
    moved: usize,
    /// It has one while it is with the workers.
    permit: Option<Arc<Permit>>,
    is_aborted: bool,
}

/// The tasks that a task management function ends.
struct AbortScope {
    /// With none, it ends even the commands to missing units.
    unit: Option<usize>,
    tag: Option<Tag>,
}

impl AbortScope {
    fn includes(&self, task: &Task) -> bool {
        self.unit.is_none_or(|unit| task.lane.unit == Some(unit))
            && self.tag.is_none_or(|tag| task.command.tag == tag)
    }
}

/// A task management function, which is answered once nothing that it ended is under way.
struct Function {
    affected: AbortScope,
    resets: Range<usize>,
    answer: Event,
}

impl Task {
    fn entry(&self) -> Entry {
        let attribute = self.command.attribute.unwrap_or_default();
        Entry { tag: self.command.tag, lane: self.lane, attribute }
    }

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
    workers: Workers,
    shared: Arc<Shared>,
    entry: Arc<SessionEntry>,
    buffers: Buffers,
    all: HashMap<Tag, Task>,
    schedule: Schedule,
    reads: Reads,
    /// For each unit, the count of resets that the initiator has been told of. There is none until
    /// it has had the power-on unit attention.
    resets_reported: Vec<Option<u64>>,
    functions: Vec<Function>,
    has_logged_failure: bool,
    pub events: VecDeque<Event>,
}

impl Tasks {
    pub fn new(
        shared: &Arc<Shared>,
        entry: &Arc<SessionEntry>,
        link: &SessionLink,
    ) -> Result<Self> {
        Ok(Self {
            workers: Workers::new(shared, entry),
            shared: shared.clone(),
            entry: entry.clone(),
            buffers: Buffers::new(link.queue_pair.domain())?,
            all: HashMap::new(),
            schedule: Schedule::new(shared.units.len()),
            reads: Reads::default(),
            resets_reported: vec![None; shared.units.len()],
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
        self.entry.commands.fetch_add(1, Relaxed);
        let task = Task {
            lane: Lane { unit, class: Class::of(&command.cdb) },
            command,
            resets: unit.map_or(0, |unit| self.shared.units[unit].fence.resets()),
            step: Step::Waiting,
            operation: Operation::Report(Vec::new()),
            needed: 0,
            moved: 0,
            permit: None,
            is_aborted: false,
        };
        if self.all.len() >= MAX_TASKS {
            self.report(task, Status::TASK_SET_FULL, None);
        } else {
            self.schedule.add(task.entry());
            self.all.insert(tag, task);
        }
        Ok(())
    }

    /// The command with this tag, unless it has ended or been aborted.
    pub fn command(&mut self, tag: Tag) -> Option<&mut Command> {
        self.all.get_mut(&tag).filter(|task| !task.is_aborted).map(|task| &mut task.command)
    }

    /// With no scope, the function is one that we lack.
    pub fn manage(&mut self, tag: Tag, scope: Option<Scope>) {
        let outcome = match scope {
            None => Err(Managed::NotSupported),
            Some(_) if self.functions.len() >= MAX_FUNCTIONS => Err(Managed::Rejected),
            Some(scope) => self.begin_function(tag, scope),
        };
        match outcome {
            Ok(function) => self.functions.push(function),
            Err(answer) => self.events.push_back(Event::Managed { tag, answer, aborted: 0 }),
        }
    }

    fn begin_function(&mut self, tag: Tag, scope: Scope) -> Result<Function, Managed> {
        let unit = match scope {
            Scope::Task(lun, _) | Scope::Unit(lun) | Scope::UnitForAll(lun) => {
                Some(self.unit(lun).ok_or(Managed::NoSuchUnit)?)
            }
            Scope::TargetForAll | Scope::Session => None,
        };
        let only = if let Scope::Task(_, task) = scope { Some(task) } else { None };
        let affected = AbortScope { unit, tag: only };
        let resets = match (scope, unit) {
            (Scope::UnitForAll(_), Some(unit)) => unit..unit + 1,
            (Scope::TargetForAll, _) => 0..self.shared.units.len(),
            _ => 0..0,
        };
        let is_missing = only.is_some() && !self.all.values().any(|task| affected.includes(task));
        let aborted = self.abort(&affected);
        self.shared.units[resets.clone()].iter().for_each(|unit| unit.fence.reset());
        let answer = if is_missing { Managed::NoSuchTask } else { Managed::Complete };
        Ok(Function { affected, resets, answer: Event::Managed { tag, answer, aborted } })
    }

    /// Returns how many tasks it has aborted. One stays while it moves data or changes the disk.
    fn abort(&mut self, affected: &AbortScope) -> u32 {
        let mut aborted = 0;
        self.all.retain(|_, task| {
            if !affected.includes(task) {
                return true;
            }
            aborted += u32::from(!std::mem::replace(&mut task.is_aborted, true));
            let is_revoked = task.permit.as_ref().is_some_and(|permit| permit.try_revoke());
            if is_revoked {
                self.schedule.end(&task.entry());
            }
            !is_revoked && task.step != Step::Waiting
        });
        self.schedule.retain(|tag| self.all.contains_key(&tag));
        self.workers.discard_revoked();
        aborted
    }

    fn answer_functions(&mut self) {
        let is_done = |Function { affected, resets, .. }: &mut Function| {
            !self.all.values().any(|task| task.is_aborted && affected.includes(task))
                && self.shared.units[resets.clone()].iter().all(|unit| unit.fence.is_settled())
        };
        self.events.extend(self.functions.extract_if(.., is_done).map(|it| it.answer));
    }

    /// Takes every task as far as it can go. Returns early, with true, once enough data is queued
    /// to be worth posting.
    pub fn run(&mut self, link: &mut SessionLink) -> Result<bool> {
        while let Some(transfer) = link.next_transfer() {
            let (tag, is_read) =
                (Tag(transfer.id()), transfer.operation() == softverbs::Operation::Read);
            let buffer = transfer.into_payload().into_buffer();
            let buffer = if is_read { self.reads.end(buffer) } else { buffer };
            if let Some((task, buffer)) = self.resume(tag).zip(buffer) {
                self.advance(task, buffer, link)?;
            }
        }
        while let Some((job, outcome)) = self.workers.next_done()? {
            // The task of a revoked job is gone, and its tag may be another's by now.
            if !job.permit.is_revoked()
                && let Some(task) = self.resume(job.tag)
            {
                self.conclude(Task { permit: None, ..task }, job.buffer, outcome, link)?;
            }
        }
        self.answer_functions();
        let mut bytes = 0;
        while bytes < MAX_TRANSFER
            && let Some((task, buffer)) = self.next_to_start(link)
        {
            bytes += task.command.remote.len as usize;
            self.start(task, buffer, link)?;
        }
        self.reads.start(link, &self.entry)?;
        Ok(bytes >= MAX_TRANSFER)
    }

    /// Takes out a task whose step has ended. One that was aborted meanwhile ends here.
    fn resume(&mut self, tag: Tag) -> Option<Task> {
        let task = self.all.remove(&tag)?;
        if task.is_aborted {
            self.schedule.end(&task.entry());
        }
        Some(task).filter(|task| !task.is_aborted)
    }

    fn next_to_start(&mut self, link: &SessionLink) -> Option<(Task, Buffer)> {
        let has_data = |tag| self.all.get(&tag).is_some_and(|task| !task.command.is_incomplete);
        let place = self.schedule.next(has_data)?;
        let buffer = self.buffers.take(link.queue_pair.domain(), || self.workers.unfinished())?;
        Some((self.all.remove(&self.schedule.start(place)?)?, buffer))
    }

    fn decode(&mut self, task: &Task) -> Result<Operation, Sense> {
        task.command.attribute?;
        let (units, unit) = (&self.shared.units, task.lane.unit);
        // Every session begins with the power-on condition, as we cannot know whether its initiator
        // had written to a target that ran before us. It covers any reset too (SAM-5 5.14).
        let pending = unit.and_then(|unit| match self.resets_reported[unit] {
            None => Some(Sense::POWER_ON),
            Some(told) => (told < task.resets).then_some(Sense::UNIT_WAS_RESET),
        });
        let mut attention = pending;
        let decoded =
            scsi::decode(&task.command.cdb, unit.map(|it| &units[it]), units.len(), &mut attention);
        if let Some(unit) = unit.filter(|_| attention != pending) {
            self.resets_reported[unit] = Some(task.resets);
        }
        decoded
    }

    fn start(&mut self, mut task: Task, mut buffer: Buffer, link: &mut SessionLink) -> Result<()> {
        task.operation = match self.decode(&task) {
            Ok(operation) => operation,
            Err(sense) => return self.fail(task, sense),
        };
        let remote = &mut task.command.remote;
        task.needed = task.operation.data_out_len();
        if !task.operation.accepts_data_out(if remote.is_out { remote.len as usize } else { 0 }) {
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
        if self.entry.read_depth.load(Relaxed) == 0 {
            return self.fail(task, Sense::INVALID_INFORMATION_UNIT);
        }
        self.reads.queue(task.command.tag, buffer, from);
        self.all.insert(task.command.tag, task);
        Ok(())
    }

    fn advance(
        &mut self,
        mut task: Task,
        mut buffer: Buffer,
        link: &mut SessionLink,
    ) -> Result<()> {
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
        let (tag, lane) = (task.command.tag, task.lane);
        let unit = &self.shared.units[lane.unit.unwrap_or(0)];
        if lane.unit.is_some() && unit.fence.resets() != task.resets {
            return self.conclude(task, buffer, Err(ExecError::Aborted), link);
        }
        if let Some(len) = unit.execute_at_once(&task.operation, &mut buffer) {
            return self.conclude(task, buffer, Ok(len), link);
        }
        let permit = task.permit.insert(Arc::new(Permit::new(task.resets))).clone();
        let job = Job { tag, lane, permit, operation: task.operation.clone(), buffer };
        self.all.insert(tag, task);
        Ok(self.workers.submit(job)?)
    }

    fn conclude(
        &mut self,
        mut task: Task,
        buffer: Buffer,
        outcome: Result<usize, ExecError>,
        link: &mut SessionLink,
    ) -> Result<()> {
        match outcome {
            Ok(0) => self.finish(task, Status::GOOD, None),
            Ok(_) if task.command.remote.is_out && task.command.remote.len > 0 => {
                self.fail(task, Sense::INVALID_INFORMATION_UNIT)
            }
            Ok(len) => {
                (task.needed, task.moved, task.step) = (len, 0, Step::Deliver);
                task.command.remote.is_out = false;
                self.deliver(task, buffer, link)
            }
            Err(ExecError::Check(sense)) => self.fail(task, sense),
            Err(ExecError::Medium(sense, error)) => {
                if !std::mem::replace(&mut self.has_logged_failure, true) {
                    let path = self.shared.units[task.lane.unit.unwrap_or(0)].disk.path().display();
                    self.shared.log(format_args!("{path} has failed: {error}"));
                }
                self.fail(task, sense)
            }
            Err(ExecError::Aborted) => self.finish(task, Status::TASK_ABORTED, None),
        }
    }

    fn deliver(
        &mut self,
        mut task: Task,
        mut buffer: Buffer,
        link: &mut SessionLink,
    ) -> Result<()> {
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
        self.finish(task, Status::GOOD, None)
    }

    fn fail(&mut self, task: Task, sense: Sense) -> Result<()> {
        self.finish(task, Status::CHECK_CONDITION, Some(sense))
    }

    fn finish(&mut self, task: Task, status: Status, sense: Option<Sense>) -> Result<()> {
        self.schedule.end(&task.entry());
        self.report(task, status, sense);
        Ok(())
    }

    fn report(&mut self, task: Task, status: Status, sense: Option<Sense>) {
        let Command { tag, invalidate, remote: Remote { is_out, len, .. }, .. } = task.command;
        // A failed command has used none of its buffer, unless it failed for the lack of one.
        let counts = status == Status::GOOD || task.needed > len as usize;
        let residual = Residual::between(len, if counts { task.needed } else { 0 });
        let is_out = is_out || task.operation.data_out_len() > 0;
        let outcome = Outcome { tag, status, sense, is_out, residual, invalidate };
        self.events.push_back(Event::Done(outcome));
    }
}

impl Drop for Tasks {
    /// A login that replaces the session waits for the changes under way, but not for the workers.
    fn drop(&mut self) {
        let permits = self.all.values().filter_map(|task| task.permit.as_deref());
        let changing: Vec<_> = permits.filter(|permit| !permit.try_revoke()).collect();
        changing.into_iter().for_each(Permit::revoke);
        self.shared.registry.retire(&self.entry);
    }
}
