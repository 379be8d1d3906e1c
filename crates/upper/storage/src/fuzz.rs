//! Entries for a fuzzer. Each takes any bytes, and must return without a panic.

use zerocopy::IntoBytes;

use crate::iser::{self, Message};
use crate::scsi::{self, Permit, Unit};
use crate::srp::{self, LoginRequest};
use crate::target::login::Login;
use crate::{Disk, MAX_TRANSFER, Name, Network, Sense, TargetOptions, initiator, target};

fn name() -> Name {
    "iqn.2026-01.org.example:disk".parse().expect("this is a name")
}

/// An iSER message, as a login, as a command and as a response.
pub fn iser(bytes: &[u8]) {
    let Ok(Message::Control(pdu)) = iser::parse(bytes) else { return };
    let mut login = Login::new(false);
    let _ = login.step(&pdu.header, pdu.data, &TargetOptions::new(name()));
    let _ = target::iser::command(&pdu, &login);
    let _ = initiator::iser::answer(&pdu);
    let _ = initiator::iser::Connection::default().adopt(pdu.data);
}

/// An SRP information unit, as a login, a command, a table, a rejection and a response.
pub fn srp(bytes: &[u8]) {
    let options = TargetOptions::new(name());
    let login = LoginRequest {
        flags: srp::flag::IMMEDIATE_DATA,
        request_len: 256.into(),
        target: name().port_id().0.into(),
        immediate_offset: 68.into(),
        ..Default::default()
    };
    for login in [login.as_bytes(), bytes] {
        if let Ok(channel) = target::srp::Channel::new(login, ([127, 0, 0, 1], 1).into(), &options)
        {
            let _ = channel.command(bytes);
        }
    }
    let _ = srp::regions(bytes, 512);
    let _ = initiator::srp::explain(bytes);
    let _ = initiator::srp::answer(bytes);
}

/// Sense data, and the names that users type. URLs are left out, because they resolve hosts.
pub fn small(bytes: &[u8]) {
    let _ = Sense::parse(bytes).map(|sense| sense.to_string());
    let text = String::from_utf8_lossy(bytes);
    let _ = text.parse::<Name>().map(|name| name.port_id());
    let _ = text.parse::<Network>();
}

/// The SCSI core over a disk, which its commands will change.
pub struct Scsi(Unit, Vec<u8>);

impl Scsi {
    /// Takes charge of the disk.
    pub fn new(disk: Disk) -> Self {
        Self(Unit::new(disk), vec![0; MAX_TRANSFER])
    }

    /// A CDB of 16 bytes, and then its data. Returns whether it succeeded.
    pub fn command(&mut self, bytes: &[u8]) -> bool {
        let Self(unit, buffer) = self;
        let Some((cdb, data)) = bytes.split_first_chunk() else { return false };
        let _ = scsi::decode(cdb, None, 1, &mut None);
        let Ok(operation) = scsi::decode(cdb, Some(unit), 1, &mut None) else { return false };
        let len = data.len().min(MAX_TRANSFER);
        buffer[..len].copy_from_slice(&data[..len]);
        unit.execute(&operation, buffer, &Permit::default()).is_ok()
    }
}
