//! An iSER connection at the target: iSCSI with one connection and error recovery level 0.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use softverbs::Peer;

use super::command::{Command, Event, Outcome, Remote, Scope};
use super::login::{Failure, Login, MAX_DATA_OUTS, PORTAL_GROUP};
use super::registry::Initiator;
use super::schedule::Attribute;
use super::session::{Session, TargetProtocol};
use super::tasks::QUEUE_DEPTH;
use crate::error::require;
use crate::iser::{self, Bhs, Message, NO_TAG, Pdu, field, flag, function, is_after, opcode, text};
use crate::{Error, Lun, Residual, Result, Sense, Tag};

/// Receives for requests that take no place in the command window.
const IMMEDIATE_REQUESTS: usize = 16;
/// Marks the tag of a logout, which ends tasks as a task management function does.
const LOGOUT: u64 = 1 << 32;
/// The reason of a Reject (RFC 7143 11.17.1).
const NOT_SUPPORTED: u8 = 0x05;
/// libiscsi fails a synchronous command after a second in which no message has come.
const MAX_SILENCE: Duration = Duration::from_millis(250);
/// In a discovery, `iscsiadm` loses an answer that arrives before its kernel has confirmed the request.
const DISCOVERY_PAUSE: Duration = Duration::from_millis(100);

pub struct Connection {
    login: Login,
    portal: SocketAddr,
    /// The connection's id, once it has asked to log in.
    id: Option<u16>,
    /// A Hello may only be the first message after the login.
    may_send_hello: bool,
    stat_sn: u32,
    exp_cmd_sn: u32,
    max_cmd_sn: u32,
    /// Since when libiscsi has had commands here, and heard nothing.
    silent_since: Option<Instant>,
    /// Requests that came together share one [`DISCOVERY_PAUSE`].
    has_paused: bool,
}

impl Connection {
    pub fn new(peer: &Peer) -> Self {
        let flags = peer.private_data.first();
        let takes_invalidation = flags.is_some_and(|flags| flags & iser::NO_INVALIDATION == 0);
        Self {
            login: Login::new(takes_invalidation),
            portal: (peer.local_address.ip().to_canonical(), peer.local_address.port()).into(),
            id: None,
            may_send_hello: true,
            stat_sn: 0,
            exp_cmd_sn: 0,
            max_cmd_sn: 0,
            silent_since: None,
            has_paused: false,
        }
    }

    /// Adds the sequence numbers, with as wide a window as there is room for.
    fn number(&mut self, header: Bhs, session: &Session) -> Bhs {
        let room = QUEUE_DEPTH.saturating_sub(session.tasks.count()) as u32;
        let last = self.exp_cmd_sn.wrapping_add(room).wrapping_sub(1);
        if is_after(last, self.max_cmd_sn) {
            self.max_cmd_sn = last;
        }
        header
            .with(field::STAT_SN, self.stat_sn)
            .with(field::EXP_CMD_SN, self.exp_cmd_sn)
            .with(field::MAX_CMD_SN, self.max_cmd_sn)
    }

    fn respond(&mut self, pdu: Pdu<'_>, invalidate: Option<u32>, session: &mut Session) {
        if self.login.is_discovery && !std::mem::replace(&mut self.has_paused, true) {
            std::thread::sleep(DISCOVERY_PAUSE);
        }
        let header = self.number(pdu.header, session);
        self.stat_sn = self.stat_sn.wrapping_add(1);
        self.silent_since = None;
        Pdu { header, ..pdu }.send(&mut session.link, invalidate);
    }

    fn log_in(&mut self, Pdu { header, data, .. }: &Pdu<'_>, session: &mut Session) -> Result<()> {
        require(header.opcode() == opcode::LOGIN, "a request came before the login")?;
        if self.id.replace(connection_id(header)).is_none() {
            self.exp_cmd_sn = header.word(field::CMD_SN);
            self.max_cmd_sn = self.exp_cmd_sn;
            self.stat_sn = header.word(field::EXP_STAT_SN);
        }
        let reply = |flags| {
            Bhs::new(opcode::LOGIN_RESPONSE, flags, header.word(field::TASK_TAG))
                .with_lun(header.lun())
        };
        match self.login.step(header, data, &session.shared.options) {
            Ok((flags, answers)) => {
                let mut reply = reply(flags);
                if let (true, Some(name)) = (self.login.is_complete(), &self.login.initiator) {
                    let (id, is_discovery) = (header.lun(), self.login.is_discovery);
                    let port = Initiator::Iser { name: name.clone(), session: id, is_discovery };
                    session.log_in(port, !is_discovery);
                    reply = reply.with_lun(id | u64::from(session.entry.handle()));
                }
                self.respond(Pdu::new(reply, &answers), None, session);
            }
            Err(Failure(status, words)) => {
                self.respond(Pdu::new(reply(0).with_login_status(status), &[]), None, session);
                session.close(format!("refused: {words}"));
            }
        }
        Ok(())
    }

    /// Whether a request is to be acted on (RFC 7143 4.2.2.1). The next in line is taken even if
    /// the window is closed, because libiscsi's iSER code never looks at the window.
    fn is_in_turn(&mut self, header: &Bhs) -> Result<bool> {
        let number = header.word(field::CMD_SN);
        if header.is_immediate() {
            return Ok(true);
        }
        if number == self.exp_cmd_sn {
            self.exp_cmd_sn = number.wrapping_add(1);
            return Ok(true);
        }
        let leaves_gap = is_after(number, self.exp_cmd_sn) && !is_after(number, self.max_cmd_sn);
        require(!leaves_gap, "a command number was skipped").map(|()| false)
    }

    fn request(&mut self, pdu: &Pdu<'_>, session: &mut Session) -> Result<()> {
        let (header, is_normal) = (&pdu.header, !self.login.is_discovery);
        require(pdu.data.len() <= self.login.params.target_segment, "a PDU has too much data")?;
        match header.opcode() {
            opcode::DATA_OUT => return self.data_out(pdu, session),
            opcode::LOGIN => return Err(Error::protocol("a second login came")),
            ..=opcode::LOGOUT if !self.is_in_turn(header)? => {}
            opcode::COMMAND if is_normal => {
                let mut command = command(pdu, &self.login)?;
                command.invalidate = command.invalidate.filter(|_| self.login.takes_invalidation);
                session.tasks.submit(command)?;
            }
            opcode::MANAGEMENT if is_normal => session.tasks.manage(tag(header), scope(header)),
            opcode::NOP_OUT => self.pong(pdu, session),
            opcode::TEXT if !header.has(flag::CONTINUE) => self.text(pdu, session)?,
            opcode::LOGOUT => self.log_out(header, session),
            _ => {
                let reject =
                    Bhs::new(opcode::REJECT, flag::FINAL, NO_TAG).with_outcome(NOT_SUPPORTED, 0);
                self.respond(Pdu::new(reject, &header.0), None, session);
            }
        }
        Ok(())
    }

    fn data_out(&self, Pdu { header, data, .. }: &Pdu<'_>, session: &mut Session) -> Result<()> {
        // Data may still be on its way when its command is aborted.
        let Some(command) = session.tasks.command(tag(header)) else { return Ok(()) };
        let (remote, offset) = (&mut command.remote, header.word(field::BUFFER_OFFSET) as usize);
        let is_due = command.is_incomplete
            && header.word(field::TRANSFER_TAG) == NO_TAG
            && offset == remote.in_band.len()
            && offset + data.len() <= self.login.params.unsolicited(remote.len as usize);
        require(is_due, "a Data-Out is out of place")?;
        remote.in_band.extend(*data);
        if header.has(flag::FINAL) {
            command.is_incomplete = false;
            skip_in_band(remote, &self.login);
        }
        Ok(())
    }

    fn pong(&mut self, Pdu { header, data, .. }: &Pdu<'_>, session: &mut Session) {
        let tag = header.word(field::TASK_TAG);
        if tag != NO_TAG {
            let pong = Bhs::new(opcode::NOP_IN, flag::FINAL, tag).with(field::TRANSFER_TAG, NO_TAG);
            let echo = &data[..data.len().min(self.login.params.initiator_segment)];
            self.respond(Pdu::new(pong.with_lun(header.lun()), echo), None, session);
        }
    }

    /// RFC 7143 appendix C.
    fn text(&mut self, Pdu { header, data, .. }: &Pdu<'_>, session: &mut Session) -> Result<()> {
        let (name, mut answers) = (&session.shared.options.name, Vec::new());
        for (key, value) in text::parse(data)? {
            if key != "SendTargets" {
                text::add(&mut answers, key, "NotUnderstood");
            } else if ["All", ""].contains(&value) || value.parse().is_ok_and(|it| *name == it) {
                text::add(&mut answers, "TargetName", name);
                text::add(&mut answers, "TargetAddress", format!("{},{PORTAL_GROUP}", self.portal));
            }
        }
        require(answers.len() <= self.login.params.initiator_segment, "a text has too many keys")?;
        let is_final = header.flags() & flag::FINAL;
        let reply = Bhs::new(opcode::TEXT_RESPONSE, is_final, header.word(field::TASK_TAG))
            .with(field::TRANSFER_TAG, if is_final == 0 { 0 } else { NO_TAG });
        self.respond(Pdu::new(reply, &answers), None, session);
        Ok(())
    }

    /// RFC 7143 11.14 and 11.15.
    fn log_out(&mut self, header: &Bhs, session: &mut Session) {
        let (no_such_connection, no_recovery) = (1, 2);
        let refusal = match header.flags() & !flag::FINAL {
            1 if self.id != Some(connection_id(header)) => no_such_connection,
            0 | 1 => {
                return session.tasks.manage(Tag(tag(header).0 | LOGOUT), Some(Scope::Session));
            }
            _ => no_recovery,
        };
        let reply = Bhs::new(opcode::LOGOUT_RESPONSE, flag::FINAL, header.word(field::TASK_TAG));
        self.respond(Pdu::new(reply.with_outcome(refusal, 0), &[]), None, session);
    }

    fn status(&mut self, outcome: &Outcome, session: &mut Session) {
        let (flags, residual) = match outcome.residual {
            Residual::None => (0, 0),
            Residual::Underflow(count) => (flag::UNDERFLOW, count),
            Residual::Overflow(count) => (flag::OVERFLOW, count),
        };
        let header = Bhs::new(opcode::RESPONSE, flag::FINAL | flags, outcome.tag.0 as u32)
            .with_outcome(0, outcome.status.0)
            .with(field::RESIDUAL, residual);
        let sense = outcome.sense.map(Sense::fixed);
        let data = sense.map_or(Vec::new(), |it| [&[0, it.len() as u8][..], &it].concat());
        self.respond(Pdu::new(header, &data), outcome.invalidate, session);
    }
}

impl TargetProtocol for Connection {
    fn receives(&self) -> (usize, usize) {
        (QUEUE_DEPTH * (1 + MAX_DATA_OUTS) + IMMEDIATE_REQUESTS, iser::MESSAGE_LEN)
    }

    fn accept_data(&mut self, _: &mut Session) -> Vec<u8> {
        let invalidation = if self.login.takes_invalidation { 0 } else { iser::NO_INVALIDATION };
        vec![iser::NO_ZERO_BASED | invalidation, 0, 0, 0]
    }

    fn receive(&mut self, message: &[u8], session: &mut Session) -> Result<()> {
        let may_send_hello = self.login.is_complete() && std::mem::take(&mut self.may_send_hello);
        match iser::parse(message)? {
            Message::Control(pdu) if self.login.is_complete() => self.request(&pdu, session),
            Message::Control(pdu) => self.log_in(&pdu, session),
            // RFC 7145 5.1.3.
            Message::Hello { versions, read_depth } => {
                require(may_send_hello, "a Hello is out of place")?;
                let depth = read_depth.min(session.entry.read_depth.load(Relaxed).into()) as u8;
                session.entry.read_depth.store(depth, Relaxed);
                if !versions.contains(&iser::HELLO_VERSION) {
                    session.close("refused: its Hello names other versions of iSER");
                } else if !Session::can_work_with(&session.shared, depth) {
                    session
                        .close("refused: its Hello offers a read depth of 0, and writing needs 1");
                } else {
                    session.link.send(&[&iser::hello_reply(Some(depth))], None);
                    return Ok(());
                }
                session.link.send(&[&iser::hello_reply(None)], None);
                Ok(())
            }
        }
    }

    fn report(&mut self, event: Event, session: &mut Session) {
        match event {
            Event::Done(outcome) => self.status(&outcome, session),
            Event::Managed { tag, .. } if tag.0 & LOGOUT != 0 => {
                let reply = Bhs::new(opcode::LOGOUT_RESPONSE, flag::FINAL, tag.0 as u32);
                self.respond(Pdu::new(reply, &[]), None, session);
                session.close("logged out");
            }
            Event::Managed { tag, answer, .. } => {
                let code =
                    iser::MANAGED.iter().find(|(_, it)| *it == answer).map_or(255, |it| it.0);
                let reply = Bhs::new(opcode::MANAGEMENT_RESPONSE, flag::FINAL, tag.0 as u32);
                self.respond(Pdu::new(reply.with_outcome(code, 0), &[]), None, session);
            }
        }
    }

    /// Keeps libiscsi waiting for a slow disk, by a NOP-In that wants no answer and uses up no
    /// number (RFC 7143 11.19). Other initiators need none, and may have no receive to spare.
    fn tick(&mut self, session: &mut Session, now: Instant) -> Option<Instant> {
        self.has_paused = false;
        if !self.login.may_be_libiscsi || session.tasks.count() == 0 {
            return None;
        }
        if now >= *self.silent_since.get_or_insert(now) + MAX_SILENCE {
            self.silent_since = Some(now);
            if session.link.unsent() == 0 {
                let nop = Bhs::new(opcode::NOP_IN, flag::FINAL, NO_TAG);
                let nop = self.number(nop.with(field::TRANSFER_TAG, NO_TAG), session);
                Pdu::new(nop, &[]).send(&mut session.link, None);
            }
        }
        self.silent_since.map(|since| since + MAX_SILENCE)
    }
}

fn tag(header: &Bhs) -> Tag {
    Tag(header.word(field::TASK_TAG).into())
}

fn connection_id(header: &Bhs) -> u16 {
    (header.word(field::TRANSFER_TAG) >> 16) as u16
}

fn scope(header: &Bhs) -> Option<Scope> {
    let lun = Lun::from_wire(header.lun());
    Some(match header.flags() & !flag::FINAL {
        function::ABORT_TASK => Scope::Task(lun, Tag(header.word(field::REFERENCED_TAG).into())),
        function::ABORT_TASK_SET | function::CLEAR_TASK_SET => Scope::Unit(lun),
        function::LOGICAL_UNIT_RESET => Scope::UnitForAll(lun),
        function::TARGET_WARM_RESET => Scope::TargetForAll,
        _ => return None,
    })
}

/// Once all in-band data is here, makes the region begin with the byte after it.
fn skip_in_band(remote: &mut Remote, login: &Login) {
    let in_band = remote.in_band.len() as u64;
    let offset = if login.addresses_whole_write() { in_band } else { 0 };
    let rest = remote.regions.pop_front();
    remote.regions.extend(rest.and_then(|it| it.slice(offset, u64::from(remote.len) - in_band)));
}

/// RFC 7143 11.3.
pub fn command(pdu: &Pdu<'_>, login: &Login) -> Result<Command> {
    let (header, params) = (&pdu.header, &login.params);
    let (is_in, is_out) = (header.has(flag::READ), header.has(flag::WRITE));
    let len = if is_in || is_out { header.word(field::EXPECTED_LEN) } else { 0 };
    let out_len = if is_out { len as usize } else { 0 };
    let is_incomplete = !header.has(flag::FINAL);
    require(header.word(field::TASK_TAG) != NO_TAG, "a command has the reserved tag")?;
    require(pdu.data.len() <= params.immediate(out_len), "a command has too much immediate data")?;
    let may_follow = !params.initial_r2t && pdu.data.len() < params.unsolicited(out_len);
    require(!is_incomplete || may_follow, "a command announces data that may not follow")?;

    let region = if is_out { pdu.write } else { pdu.read }.filter(|_| len > 0);
    let (in_band, regions) = (pdu.data.to_vec(), region.into_iter().collect());
    let mut remote = Remote { is_out, len, in_band, regions, table: None };
    if !is_incomplete {
        skip_in_band(&mut remote, login);
    }
    let attribute = match header.flags() & 7 {
        _ if is_in && is_out => Err(Sense::INVALID_INFORMATION_UNIT),
        0 | 1 => Ok(Attribute::Simple),
        2 => Ok(Attribute::Ordered),
        3 => Ok(Attribute::HeadOfQueue),
        _ => Err(Sense::INVALID_MESSAGE),
    };
    Ok(Command {
        tag: tag(header),
        lun: Lun::from_wire(header.lun()),
        cdb: header.cdb(),
        attribute,
        remote,
        is_incomplete,
        invalidate: region.map(|region| region.key()),
    })
}
