//! The iSER initiator's side of the login and of each PDU.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use softverbs::{Device, Peer};

use super::session::has_windows;
use super::{Answer, InitiatorOptions, InitiatorProtocol, Outgoing, next_message};
use crate::bytes::get;
use crate::error::require;
use crate::iser::text::{self, SessionParams};
use crate::iser::{
    self, Bhs, LoginStatus, Message, NO_TAG, Pdu, field, flag, function, is_after, opcode, stage,
};
use crate::link::SessionLink;
use crate::{Error, Function, Lun, Managed, Name, Residual, Result, Sense, Status};

/// The most requests in one login or discovery.
const MAX_ROUNDS: usize = 64;
const SIMPLE: u8 = 1;

const COMMON_OFFERS: &[(&str, &str)] = &[
    ("HeaderDigest", "None"),
    ("DataDigest", "None"),
    ("DefaultTime2Wait", "2"),
    ("DefaultTime2Retain", "0"),
    ("ErrorRecoveryLevel", "0"),
    ("IFMarker", "No"),
    ("OFMarker", "No"),
    ("RDMAExtensions", "Yes"),
    ("InitiatorRecvDataSegmentLength", "8192"),
    ("TargetRecvDataSegmentLength", "8192"),
];
const NORMAL_OFFERS: &[(&str, &str)] = &[
    ("InitialR2T", "No"),
    ("ImmediateData", "Yes"),
    ("MaxBurstLength", "262144"),
    ("FirstBurstLength", "32768"),
    ("MaxOutstandingR2T", "1"),
    ("MaxConnections", "1"),
    ("DataPDUInOrder", "Yes"),
    ("DataSequenceInOrder", "Yes"),
    // Without this, a target that follows RFC 7145 6.9 would fetch the wrong bytes of a write.
    ("TaggedBufferForSolicitedDataOnly", "Yes"),
];
/// What a target may say without being answered.
const DECLARATIONS: &[&str] = &[
    "TargetAlias",
    "TargetAddress",
    "TargetPortalGroupTag",
    "MaxRecvDataSegmentLength",
    "MaxOutstandingUnexpectedPDUs",
    "MaxAHSLength",
];

#[derive(Default)]
pub struct Connection {
    params: SessionParams,
    cmd_sn: u32,
    max_cmd_sn: u32,
    exp_stat_sn: u32,
    timeout: Duration,
}

/// With no target, the session is for discovery.
pub(super) fn connect(
    device: &Device,
    address: SocketAddr,
    target: Option<&Name>,
    options: &InitiatorOptions,
) -> Result<(SessionLink, Peer, Connection)> {
    let flags = iser::NO_ZERO_BASED | if has_windows(device) { 0 } else { iser::NO_INVALIDATION };
    let (mut link, peer) = options.connect(device, address, &[flags, 0, 0, 0], |_| None)?;
    let mut offers = Vec::new();
    text::add(&mut offers, "InitiatorName", &options.name);
    target.inspect(|name| text::add(&mut offers, "TargetName", name));
    text::add(&mut offers, "SessionType", target.map_or("Discovery", |_| "Normal"));
    for (key, value) in COMMON_OFFERS.iter().chain(target.map_or(&[][..], |_| NORMAL_OFFERS)) {
        text::add(&mut offers, key, value);
    }
    let mut connection = Connection { cmd_sn: 1, timeout: options.timeout, ..Default::default() };
    connection.log_in(&mut link, offers)?;
    Ok((link, peer, connection))
}

/// Asks an iSER portal for its targets, and the addresses that it gives for each.
///
/// # Errors
///
/// Those of [`Session::connect`](crate::Session::connect).
pub fn discover(
    device: &Device,
    portal: SocketAddr,
    options: &InitiatorOptions,
) -> Result<Vec<(Name, Vec<SocketAddr>)>> {
    let (mut link, _, mut connection) = connect(device, portal, None, options)?;
    let listing = connection.send_targets(&mut link)?;
    // The answer is here, whatever comes of the logout.
    let logout = Bhs::new(opcode::LOGOUT | opcode::IMMEDIATE, flag::FINAL, 2);
    let _ = connection.exchange(&mut link, logout, &[], opcode::LOGOUT_RESPONSE);
    let mut targets = Vec::<(Name, Vec<_>)>::new();
    for (key, value) in text::parse(&listing)? {
        if key == "TargetName" {
            let name =
                value.parse().map_err(|_| Error::protocol("a target's name is malformed"))?;
            targets.push((name, Vec::new()));
        } else if let ("TargetAddress", Some((_, addresses))) = (key, targets.last_mut()) {
            let address = value.split(',').next().unwrap_or(value);
            addresses.extend(address.parse::<SocketAddr>());
        }
    }
    Ok(targets)
}

fn control(message: &[u8]) -> Result<Pdu<'_>> {
    match iser::parse(message)? {
        Message::Control(pdu) => Ok(pdu),
        Message::Hello { .. } => Err(Error::protocol("the target sent a Hello")),
    }
}

impl Connection {
    fn number(&mut self, header: Bhs) -> Bhs {
        let header =
            header.with(field::CMD_SN, self.cmd_sn).with(field::EXP_STAT_SN, self.exp_stat_sn);
        self.cmd_sn = self.cmd_sn.wrapping_add((!header.is_immediate()).into());
        header
    }

    fn send(&mut self, link: &mut SessionLink, header: Bhs, data: &[u8]) {
        Pdu::new(self.number(header), data).send(link, None);
    }

    fn note_numbers(&mut self, header: &Bhs) {
        if is_after(header.word(field::MAX_CMD_SN), self.max_cmd_sn) {
            self.max_cmd_sn = header.word(field::MAX_CMD_SN);
        }
        // A target's own ping does not use up its number.
        if header.opcode() != opcode::NOP_IN || header.word(field::TASK_TAG) != NO_TAG {
            self.exp_stat_sn = header.word(field::STAT_SN).wrapping_add(1);
        }
    }

    /// Sends a request while nothing else is outstanding, and returns the response.
    fn exchange(
        &mut self,
        link: &mut SessionLink,
        request: Bhs,
        data: &[u8],
        expected: u8,
    ) -> Result<(Bhs, Vec<u8>)> {
        self.send(link, request, data);
        let message = next_message(link, Instant::now() + self.timeout)?;
        let response = control(&message.bytes).map(|pdu| (pdu.header, pdu.data.to_vec()))?;
        link.recycle(message);
        require(response.0.opcode() == expected, "a response is of the wrong kind")?;
        self.note_numbers(&response.0);
        Ok(response)
    }

    fn log_in(&mut self, link: &mut SessionLink, mut offers: Vec<u8>) -> Result<()> {
        // A random ISID (RFC 7143 11.12.5), so that sessions of one name do not replace each other.
        let session = (0x80 << 40 | fastrand::u64(..1 << 40)) << 16;
        let (staying, mut answers) = (stage::OPERATIONAL << 2, Vec::new());
        let leaving = staying | flag::TRANSIT | stage::FULL_FEATURE;
        let mut flags = leaving;
        for _ in 0..MAX_ROUNDS {
            let request = Bhs::new(opcode::LOGIN | opcode::IMMEDIATE, flags, 0).with_lun(session);
            let (response, data) = self.exchange(link, request, &offers, opcode::LOGIN_RESPONSE)?;
            let status = response.login_status();
            if status != LoginStatus::SUCCESS {
                let reason = format!("{} (status {:#06x})", status.words(), status.0);
                return Err(Error::Refused(reason));
            }
            answers.extend(data);
            (flags, offers) = match response.has(flag::CONTINUE) {
                true => (staying, Vec::new()),
                false => (leaving, self.adopt(&std::mem::take(&mut answers))?),
            };
            if response.has(flag::TRANSIT) && response.flags() & 3 == stage::FULL_FEATURE {
                return Ok(());
            }
        }
        Err(Error::protocol("the login does not end"))
    }

    /// Takes the target's answers, and returns ours to any keys that it offers itself.
    pub fn adopt(&mut self, answers: &[u8]) -> Result<Vec<u8>> {
        let (params, mut replies) = (&mut self.params, Vec::new());
        for (key, value) in text::parse(answers)? {
            let at_most = |most: usize| text::length(value).map_or(most, |len| len.min(most));
            match key {
                "RDMAExtensions" => require(value == "Yes", "the target declines iSER")?,
                "InitialR2T" => params.initial_r2t = value != "No",
                "ImmediateData" => params.immediate_data = value == "Yes",
                "FirstBurstLength" => params.first_burst = at_most(4 * iser::SEGMENT_LEN),
                "TargetRecvDataSegmentLength" => params.target_segment = at_most(iser::SEGMENT_LEN),
                _ if DECLARATIONS.contains(&key) => {}
                _ if COMMON_OFFERS.iter().chain(NORMAL_OFFERS).any(|it| it.0 == key) => {}
                _ => text::add(&mut replies, key, "NotUnderstood"),
            }
        }
        Ok(replies)
    }

    fn send_targets(&mut self, link: &mut SessionLink) -> Result<Vec<u8>> {
        let (mut listing, mut question, mut bookmark) =
            (Vec::new(), &b"SendTargets=All\0"[..], NO_TAG);
        for _ in 0..MAX_ROUNDS {
            let request =
                Bhs::new(opcode::TEXT, flag::FINAL, 1).with(field::TRANSFER_TAG, bookmark);
            let (response, data) = self.exchange(link, request, question, opcode::TEXT_RESPONSE)?;
            listing.extend(data);
            if response.has(flag::FINAL) {
                return Ok(listing);
            }
            (question, bookmark) = (&[], response.word(field::TRANSFER_TAG));
        }
        Err(Error::protocol("the list of targets does not end"))
    }
}

/// What a PDU of the target's answers, if anything.
pub fn answer(Pdu { header, data, .. }: &Pdu<'_>) -> Result<Option<(u64, Answer)>> {
    let (tag, (response, status)) = (header.word(field::TASK_TAG), header.outcome());
    let answer = match header.opcode() {
        opcode::RESPONSE => {
            require(response == 0, "the target failed to carry out a command")?;
            let sense = data.split_at_checked(2).and_then(|(len, rest)| {
                Sense::parse(&rest[..rest.len().min(get(len, 0..2) as usize)])
            });
            let residual = match header.word(field::RESIDUAL) {
                count if header.has(flag::UNDERFLOW) => Residual::Underflow(count),
                count if header.has(flag::OVERFLOW) => Residual::Overflow(count),
                _ => Residual::None,
            };
            Answer::Command { status: Status(status), sense, residual }
        }
        opcode::MANAGEMENT_RESPONSE => {
            let known = iser::MANAGED.iter().find(|(code, _)| *code == response);
            Answer::Managed(known.map_or(Managed::Rejected, |(_, answer)| *answer))
        }
        opcode::NOP_IN if tag == NO_TAG => return Ok(None),
        opcode::NOP_IN | opcode::LOGOUT_RESPONSE => Answer::Plain,
        // A target that wants us gone hangs up soon after.
        opcode::ASYNC => return Ok(None),
        opcode::REJECT => {
            return Err(Error::protocol(format!(
                "the target rejected a PDU for reason {response}"
            )));
        }
        other => return Err(Error::protocol(format!("the target sent opcode {other:#04x}"))),
    };
    Ok(Some((tag.into(), answer)))
}

impl InitiatorProtocol for Connection {
    fn may_send(&self, is_urgent: bool) -> bool {
        is_urgent || !is_after(self.cmd_sn, self.max_cmd_sn)
    }

    fn in_band(&self, len: usize) -> usize {
        self.params.unsolicited(len)
    }

    fn command(&mut self, link: &mut SessionLink, command: &Outgoing<'_>) -> u32 {
        let &Outgoing { tag, lun, is_out, len, in_band, region, .. } = command;
        let (immediate, rest) = in_band.split_at(self.params.immediate(in_band.len()));
        let direction = if is_out {
            flag::WRITE
        } else if len > 0 {
            flag::READ
        } else {
            0
        };
        let flags = direction | SIMPLE | if rest.is_empty() { flag::FINAL } else { 0 };
        let header = Bhs::new(opcode::COMMAND, flags, tag).with_lun(lun.to_wire());
        let header =
            self.number(header.with(field::EXPECTED_LEN, len as u32).with_cdb(&command.cdb));
        let (read, write) = if is_out { (None, region) } else { (region, None) };
        Pdu { header, data: immediate, read, write }.send(link, None);

        let mut offset = immediate.len();
        for (index, piece) in rest.chunks(self.params.target_segment).enumerate() {
            let flags = if offset + piece.len() == in_band.len() { flag::FINAL } else { 0 };
            let data_out = Bhs::new(opcode::DATA_OUT, flags, tag)
                .with_lun(lun.to_wire())
                .with(field::TRANSFER_TAG, NO_TAG)
                .with(field::EXP_STAT_SN, self.exp_stat_sn)
                .with(field::DATA_SN, index as u32)
                .with(field::BUFFER_OFFSET, offset as u32);
            Pdu::new(data_out, piece).send(link, None);
            offset += piece.len();
        }
        header.word(field::CMD_SN)
    }

    fn manage(
        &mut self,
        link: &mut SessionLink,
        tag: u32,
        lun: Lun,
        function: Function,
        number: u32,
    ) {
        let (code, task) = match function {
            Function::AbortTask(task) => (function::ABORT_TASK, task.0 as u32),
            Function::AbortTaskSet => (function::ABORT_TASK_SET, NO_TAG),
            Function::LogicalUnitReset => (function::LOGICAL_UNIT_RESET, NO_TAG),
        };
        let header = Bhs::new(opcode::MANAGEMENT | opcode::IMMEDIATE, flag::FINAL | code, tag)
            .with_lun(lun.to_wire())
            .with(field::REFERENCED_TAG, task)
            .with(field::REF_CMD_SN, if task == NO_TAG { 0 } else { number });
        self.send(link, header, &[]);
    }

    fn ping(&mut self, link: &mut SessionLink, tag: u32) -> bool {
        let header = Bhs::new(opcode::NOP_OUT | opcode::IMMEDIATE, flag::FINAL, tag);
        self.send(link, header.with(field::TRANSFER_TAG, NO_TAG), &[]);
        true
    }

    fn log_out(&mut self, link: &mut SessionLink, tag: u32) -> bool {
        self.send(link, Bhs::new(opcode::LOGOUT | opcode::IMMEDIATE, flag::FINAL, tag), &[]);
        true
    }

    fn receive(&mut self, link: &mut SessionLink, message: &[u8]) -> Result<Option<(u64, Answer)>> {
        let pdu = control(message)?;
        self.note_numbers(&pdu.header);
        let ping = pdu.header.word(field::TRANSFER_TAG);
        if pdu.header.opcode() == opcode::NOP_IN && ping != NO_TAG {
            let pong = Bhs::new(opcode::NOP_OUT | opcode::IMMEDIATE, flag::FINAL, NO_TAG);
            self.send(link, pong.with_lun(pdu.header.lun()).with(field::TRANSFER_TAG, ping), &[]);
        }
        answer(&pdu)
    }
}
