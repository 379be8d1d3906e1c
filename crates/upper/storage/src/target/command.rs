//! What passes between a protocol and the task set: commands and functions, and their results.

use std::collections::VecDeque;

use softverbs::RemoteRegion;

use super::schedule::Attribute;
use crate::scsi::Cdb;
use crate::{Lun, Managed, Residual, Sense, Status, Tag};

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
    /// Or what the protocol found wrong with the command, which then queues as a simple one.
    pub attribute: Result<Attribute, Sense>,
    pub remote: Remote,
    /// More in-band data is on its way.
    pub is_incomplete: bool,
    /// The R_Key that its response invalidates.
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
    /// A command has ended.
    Done(Outcome),
    /// `aborted` tasks have ended without a response.
    Managed { tag: Tag, answer: Managed, aborted: u32 },
}
