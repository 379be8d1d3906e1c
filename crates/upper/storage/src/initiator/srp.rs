//! The SRP initiator's side of the login and of each information unit.

use softverbs::{Device, Peer};
use zerocopy::IntoBytes;

use super::{Answer, InitiatorOptions, InitiatorProtocol, Outgoing};
use crate::error::require;
use crate::link::SessionLink;
use crate::srp::{
    Command, Descriptor, LoginReject, LoginRequest, LoginResponse, Management, Notice, Reason,
    Response, flag, format, function, opcode, split,
};
use crate::{Error, Function, Lun, Managed, Residual, Result, Sense, Status, Url};

/// These two are what Linux uses, and so what its target is sized for.
const IMMEDIATE_OFFSET: usize = 68;
const IMMEDIATE_LEN: usize = 8192;

struct Channel {
    credits: u32,
    /// How many credits commands must leave, so that a command which stalls can still be aborted.
    reserve: u32,
    /// The longest write that its command can carry.
    immediate_len: usize,
}

pub fn explain(rejection: &[u8]) -> Option<String> {
    let (reject, _) = split::<LoginReject>(rejection).ok()?;
    let reason = Reason(reject.reason.get());
    (reject.opcode == opcode::LOGIN_REJECT)
        .then(|| format!("{} (reason {:#x})", reason.words(), reason.0))
}

pub(super) fn connect(
    device: &Device,
    url: &Url,
    options: &InitiatorOptions,
) -> Result<(SessionLink, Peer, Box<dyn InitiatorProtocol>)> {
    let login = LoginRequest {
        opcode: opcode::LOGIN_REQUEST,
        formats: (1 << format::DIRECT).into(),
        // Other sessions of this name are to go on.
        flags: flag::MULTICHANNEL | flag::IMMEDIATE_DATA,
        request_len: ((IMMEDIATE_OFFSET + IMMEDIATE_LEN) as u32).into(),
        initiator: options.name.port_id().0.into(),
        target: url.target.port_id().0.into(),
        immediate_offset: (IMMEDIATE_OFFSET as u16).into(),
        ..Default::default()
    };
    let (link, peer) = options.connect(device, url.address, login.as_bytes(), explain)?;
    let response = split::<LoginResponse>(&peer.private_data).ok().map(|(response, _)| response);
    let response = response.filter(|response| response.opcode == opcode::LOGIN_RESPONSE);
    let response = response.ok_or_else(|| Error::protocol("the peer is no SRP target"))?;
    let room = (response.request_len.get() as usize).saturating_sub(IMMEDIATE_OFFSET);
    let is_granted = response.flags & flag::IMMEDIATE_DATA != 0;
    let immediate_len = if is_granted { room.min(IMMEDIATE_LEN) } else { 0 };
    let credits = response.credits.get();
    Ok((link, peer, Box::new(Channel { credits, reserve: (credits > 1).into(), immediate_len })))
}

pub fn answer(message: &[u8]) -> Result<Answer> {
    let (response, rest) = split::<Response>(message)?;
    let has = |flag: u8| response.flags & flag != 0;
    if has(flag::HAS_RESPONSE_DATA) {
        require(response.data_len.get() >= 4 && rest.len() >= 4, "response data is too short")?;
        return Ok(Answer::Managed(match rest[3] {
            function::COMPLETE => Managed::Complete,
            function::NOT_SUPPORTED => Managed::NotSupported,
            _ => Managed::Rejected,
        }));
    }
    let sense = rest.get(..response.sense_len.get() as usize).filter(|_| has(flag::HAS_SENSE));
    let residual = match () {
        () if has(flag::IN_UNDERFLOW) => Residual::Underflow(response.in_residual.get()),
        () if has(flag::IN_OVERFLOW) => Residual::Overflow(response.in_residual.get()),
        () if has(flag::OUT_UNDERFLOW) => Residual::Underflow(response.out_residual.get()),
        () if has(flag::OUT_OVERFLOW) => Residual::Overflow(response.out_residual.get()),
        () => Residual::None,
    };
    let (status, sense) = (Status(response.status), sense.and_then(Sense::parse));
    Ok(Answer::Command { status, sense, residual })
}

impl InitiatorProtocol for Channel {
    fn may_send(&self, is_urgent: bool) -> bool {
        self.credits > if is_urgent { 0 } else { self.reserve }
    }

    fn in_band(&self, len: usize) -> usize {
        if len <= self.immediate_len { len } else { 0 }
    }

    fn command(&mut self, link: &mut SessionLink, command: &Outgoing<'_>) -> u32 {
        let &Outgoing { tag, lun, cdb, is_out, in_band, region, .. } = command;
        let mut room = [0; IMMEDIATE_OFFSET - size_of::<Command>()];
        let (kind, len) = if let Some(region) = region {
            room[..size_of::<Descriptor>()].copy_from_slice(Descriptor::from(region).as_bytes());
            (format::DIRECT, size_of::<Descriptor>())
        } else if is_out {
            room[..4].copy_from_slice(&(in_band.len() as u32).to_be_bytes());
            (format::IMMEDIATE, room.len())
        } else {
            (format::NONE, 0)
        };
        let header = Command {
            opcode: opcode::COMMAND,
            formats: if is_out { kind << 4 } else { kind },
            tag: u64::from(tag).into(),
            lun: lun.to_wire().into(),
            cdb,
            ..Default::default()
        };
        self.credits -= 1;
        link.send(&[header.as_bytes(), &room[..len], in_band], None);
        0
    }

    fn manage(&mut self, link: &mut SessionLink, tag: u32, lun: Lun, function: Function, _: u32) {
        let (function, task) = match function {
            Function::AbortTask(task) => (function::ABORT_TASK, task.0),
            Function::AbortTaskSet => (function::ABORT_TASK_SET, 0),
            Function::LogicalUnitReset => (function::LOGICAL_UNIT_RESET, 0),
        };
        let (tag, lun, task) = (u64::from(tag).into(), lun.to_wire().into(), task.into());
        let request = Management {
            opcode: opcode::MANAGEMENT,
            tag,
            lun,
            function,
            task,
            ..Default::default()
        };
        self.credits -= 1;
        link.send(&[request.as_bytes()], None);
    }

    fn ping(&mut self, _: &mut SessionLink, _: u32) -> bool {
        false
    }

    fn log_out(&mut self, link: &mut SessionLink, tag: u32) -> bool {
        let tag = u64::from(tag).into();
        let logout = Notice { opcode: opcode::INITIATOR_LOGOUT, tag, ..Default::default() };
        link.send(&[logout.as_bytes()], None);
        false
    }

    fn receive(&mut self, link: &mut SessionLink, message: &[u8]) -> Result<Option<(u64, Answer)>> {
        let (Notice { opcode, value, tag, .. }, _) = split(message)?;
        let reply = match opcode {
            opcode::RESPONSE => None,
            opcode::CREDIT_REQUEST => Some(opcode::CREDIT_RESPONSE),
            opcode::EVENT_REQUEST => Some(opcode::EVENT_RESPONSE),
            opcode::TARGET_LOGOUT => return Err(Error::Ended),
            other => return Err(Error::protocol(format!("the target sent type {other:#04x}"))),
        };
        // A target may take credits back.
        self.credits = self.credits.saturating_add_signed(value.get().cast_signed());
        let Some(opcode) = reply else { return Ok(Some((tag.get(), answer(message)?))) };
        link.send(&[Notice { opcode, tag, ..Default::default() }.as_bytes()], None);
        Ok(None)
    }
}
