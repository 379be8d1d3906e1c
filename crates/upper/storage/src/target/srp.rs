//! An SRP channel at the target.

use std::net::SocketAddr;

use zerocopy::IntoBytes;
use zerocopy::network_endian::U32;

use super::TargetOptions;
use super::command::{Command, Event, Outcome, Remote, Scope};
use super::registry::Initiator;
use super::schedule::Attribute;
use super::session::{RESPONSE_LEN, Refusal, Session, TargetProtocol};
use super::tasks::QUEUE_DEPTH;
use crate::srp::{
    self, Descriptor, Indirect, LoginReject, LoginRequest, LoginResponse, Management, Notice,
    Reason, Response, flag, format, function, opcode, split,
};
use crate::{Error, Lun, Managed, PortId, Residual, Result, Sense, Tag};

/// The bounds on a request's length. Linux asks for 8 KiB of immediate data and a little more.
const MIN_REQUEST_LEN: usize = 64;
const USUAL_REQUEST_LEN: usize = 8 << 10 | 256;
const MAX_REQUEST_LEN: usize = 64 << 10 | 256;
/// The most bytes of descriptors for one command.
const MAX_TABLE_LEN: usize = 4096 * size_of::<Descriptor>();

pub fn login_reject(request: &[u8], reason: Reason) -> Vec<u8> {
    let tag = split::<LoginRequest>(request).map(|(login, _)| login.tag).unwrap_or_default();
    let (opcode, reason, formats) =
        (opcode::LOGIN_REJECT, reason.0.into(), format::SUPPORTED.into());
    LoginReject { opcode, reason, tag, formats, ..Default::default() }.as_bytes().into()
}

pub struct Channel {
    login: LoginRequest,
    request_len: usize,
    /// Where a command's immediate data begins, if the initiator has asked for that.
    immediate_offset: Option<usize>,
}

impl Channel {
    pub fn new(
        private_data: &[u8],
        portal: SocketAddr,
        options: &TargetOptions,
    ) -> Result<Self, Refusal> {
        let login = split::<LoginRequest>(private_data).ok().map(|(login, _)| login);
        let Some(login) =
            login.filter(|login| login.opcode == opcode::LOGIN_REQUEST && login.request_len != 0)
        else {
            return Err(Refusal(Reason::UNSPECIFIED, "the request is no SRP login".into()));
        };
        let (initiator, ours) = (PortId(login.initiator.get()), options.name.port_id());
        let len = login.request_len.get() as usize;
        let (reason, words) = if !options.allows_port(initiator, portal) {
            (Reason::CHANNEL_LIMIT, format!("the initiator port {initiator} is not allowed"))
        } else if login.target.get() != ours.0 {
            (Reason::WRONG_TARGET, format!("this is the target port {ours}, not the one asked for"))
        } else if !(MIN_REQUEST_LEN..=MAX_REQUEST_LEN).contains(&len) {
            let bounds = format!("{MIN_REQUEST_LEN} to {MAX_REQUEST_LEN}");
            (Reason::REQUEST_TOO_LONG, format!("requests may have {bounds} bytes, not {len}"))
        } else if login.formats.get() & !format::SUPPORTED != 0 {
            (Reason::FORMAT, "it needs an unknown kind of descriptor".into())
        } else if login.flags & 3 > flag::MULTICHANNEL {
            (Reason::MULTICHANNEL, "its multi-channel action is unknown".into())
        } else {
            let offset = usize::from(login.immediate_offset.get());
            let is_wanted = login.flags & flag::IMMEDIATE_DATA != 0;
            let request_len = len.max(USUAL_REQUEST_LEN);
            let fits = (size_of::<srp::Command>() + 4..request_len).contains(&offset);
            let immediate_offset = (is_wanted && fits).then_some(offset);
            return Ok(Self { login, request_len, immediate_offset });
        };
        Err(Refusal(reason, words))
    }

    pub fn command(&self, message: &[u8]) -> Result<Command> {
        let (header, rest) = split::<srp::Command>(message)?;
        let rest = rest.get(usize::from(header.more_cdb & !3)..);
        let remote = rest.and_then(|rest| self.remote(&header, rest, message));
        let attribute = match header.attribute & 7 {
            _ if remote.is_none() => Err(Sense::INVALID_INFORMATION_UNIT),
            0 => Ok(Attribute::Simple),
            1 => Ok(Attribute::HeadOfQueue),
            2 => Ok(Attribute::Ordered),
            _ => Err(Sense::INVALID_MESSAGE),
        };
        Ok(Command {
            tag: Tag(header.tag.get()),
            lun: Lun::from_wire(header.lun.get()),
            cdb: header.cdb,
            attribute,
            remote: remote.unwrap_or_default(),
            is_incomplete: false,
            invalidate: None,
        })
    }

    /// Reads the descriptor at the start of `rest`. `None` if it is bad, or there are two.
    fn remote(&self, header: &srp::Command, rest: &[u8], message: &[u8]) -> Option<Remote> {
        let (is_out, kind, count) = match (header.formats >> 4, header.formats & 0xf) {
            (format::NONE, kind) => (false, kind, header.in_count),
            (kind, format::NONE) => (true, kind, header.out_count),
            _ => return None,
        };
        let mut remote = Remote { is_out, ..Remote::default() };
        match kind {
            format::NONE => {}
            format::DIRECT => {
                let (descriptor, _) = split::<Descriptor>(rest).ok()?;
                remote.len = descriptor.len.get();
                remote.regions.push_back(descriptor.region()?);
            }
            format::INDIRECT => {
                let (Indirect { table, len }, rest) = split(rest).ok()?;
                let listed = rest.get(..usize::from(count) * size_of::<Descriptor>())?;
                let table = table.region().filter(|table| table.len() <= MAX_TABLE_LEN as u64)?;
                remote.len = len.get();
                match (listed.len() as u64).cmp(&table.len()) {
                    std::cmp::Ordering::Equal => {
                        remote.regions = srp::regions(listed, len.get())?.into()
                    }
                    std::cmp::Ordering::Less => remote.table = Some(table),
                    std::cmp::Ordering::Greater => return None,
                }
            }
            format::IMMEDIATE if is_out => {
                let (len, after) = split::<U32>(rest).ok()?;
                let offset =
                    self.immediate_offset.filter(|&at| at >= message.len() - after.len())?;
                remote.len = len.get();
                remote.in_band = message.get(offset..)?.get(..remote.len as usize)?.to_vec();
            }
            _ => return None,
        }
        Some(remote)
    }
}

impl TargetProtocol for Channel {
    /// A logout needs no credit.
    fn receives(&self) -> (usize, usize) {
        (QUEUE_DEPTH + 1, self.request_len)
    }

    fn accept_data(&mut self, session: &mut Session) -> Vec<u8> {
        let replaces = self.login.flags & flag::MULTICHANNEL == 0;
        let initiator = Initiator::Srp(PortId(self.login.initiator.get()));
        let others = match (session.log_in(initiator, replaces), replaces) {
            (false, _) => 0,
            (true, true) => flag::CHANNELS_ENDED,
            (true, false) => flag::CHANNELS_KEPT,
        };
        let response = LoginResponse {
            opcode: opcode::LOGIN_RESPONSE,
            credits: (QUEUE_DEPTH as u32).into(),
            tag: self.login.tag,
            request_len: (self.request_len as u32).into(),
            response_len: (RESPONSE_LEN as u32).into(),
            formats: format::SUPPORTED.into(),
            flags: others | self.immediate_offset.map_or(0, |_| flag::IMMEDIATE_DATA),
            ..Default::default()
        };
        response.as_bytes().into()
    }

    fn receive(&mut self, message: &[u8], session: &mut Session) -> Result<()> {
        match split::<Notice>(message)?.0.opcode {
            opcode::COMMAND => session.tasks.submit(self.command(message)?)?,
            opcode::MANAGEMENT => {
                let (request, _) = split::<Management>(message)?;
                session.tasks.manage(Tag(request.tag.get()), scope(&request));
            }
            opcode::INITIATOR_LOGOUT => session.close("logged out"),
            other => return Err(Error::protocol(format!("a request has the type {other:#04x}"))),
        }
        Ok(())
    }

    /// Each response returns its request's credit, and those of the commands that it aborted.
    fn report(&mut self, event: Event, session: &mut Session) {
        let blank = Response { opcode: opcode::RESPONSE, credits: 1.into(), ..Default::default() };
        match event {
            Event::Done(outcome) => {
                let sense = outcome.sense.map(Sense::fixed);
                let sense = sense.as_ref().map_or(&[][..], |sense| sense);
                session.link.send(&[status(blank, &outcome, sense).as_bytes(), sense], None);
            }
            Event::Managed { tag, answer, aborted } => {
                let code = match answer {
                    Managed::Complete | Managed::NoSuchTask => function::COMPLETE,
                    Managed::NotSupported => function::NOT_SUPPORTED,
                    Managed::NoSuchUnit | Managed::Rejected => function::FAILED,
                };
                let (tag, credits) = (tag.0.into(), (1 + aborted).into());
                let flags = flag::HAS_RESPONSE_DATA;
                let response = Response { tag, credits, flags, data_len: 4.into(), ..blank };
                session.link.send(&[response.as_bytes(), &[0, 0, 0, code]], None);
            }
        }
    }

    fn send_logout(&mut self, session: &mut Session) {
        let logout = Notice { opcode: opcode::TARGET_LOGOUT, ..Default::default() };
        session.link.send(&[logout.as_bytes()], None);
    }
}

fn status(blank: Response, outcome: &Outcome, sense: &[u8]) -> Response {
    let (flags, count) = match (outcome.residual, outcome.is_out) {
        (Residual::None, _) => (0, 0),
        (Residual::Underflow(count), true) => (flag::OUT_UNDERFLOW, count),
        (Residual::Overflow(count), true) => (flag::OUT_OVERFLOW, count),
        (Residual::Underflow(count), false) => (flag::IN_UNDERFLOW, count),
        (Residual::Overflow(count), false) => (flag::IN_OVERFLOW, count),
    };
    Response {
        tag: outcome.tag.0.into(),
        flags: flags | if sense.is_empty() { 0 } else { flag::HAS_SENSE },
        status: outcome.status.0,
        out_residual: if outcome.is_out { count } else { 0 }.into(),
        in_residual: if outcome.is_out { 0 } else { count }.into(),
        sense_len: (sense.len() as u32).into(),
        ..blank
    }
}

fn scope(request: &Management) -> Option<Scope> {
    let lun = Lun::from_wire(request.lun.get());
    Some(match request.function {
        function::ABORT_TASK => Scope::Task(lun, Tag(request.task.get())),
        function::ABORT_TASK_SET | function::CLEAR_TASK_SET => Scope::Unit(lun),
        function::LOGICAL_UNIT_RESET => Scope::UnitForAll(lun),
        _ => return None,
    })
}
