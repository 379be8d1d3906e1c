//! iSER's messages (RFC 7145 9): a header of its own, and then an iSCSI PDU (RFC 7143 11).

pub mod text;

use softverbs::RemoteRegion;

use crate::bytes::{get, put};
use crate::error::require;
use crate::link::SessionLink;
use crate::{Error, Managed, Result};

const ISER_LEN: usize = 28;
const BHS_LEN: usize = 48;
/// The most data in one PDU, each way.
pub const SEGMENT_LEN: usize = 8192;
/// With room for the longest additional headers.
pub const MESSAGE_LEN: usize = ISER_LEN + BHS_LEN + 1020 + SEGMENT_LEN;
/// The task tag or transfer tag that stands for none.
pub const NO_TAG: u32 = u32::MAX;

/// In the first byte of the connection's private data.
pub const NO_ZERO_BASED: u8 = 0x80;
pub const NO_INVALIDATION: u8 = 0x40;

/// The first byte of the iSER header.
const CONTROL: u8 = 0x10;
const HELLO: u8 = 0x20;
const HELLO_REPLY: u8 = 0x30;
const WRITE_VALID: u8 = 0x08;
const READ_VALID: u8 = 0x04;
pub const HELLO_VERSION: u8 = 10;

pub mod opcode {
    pub const NOP_OUT: u8 = 0x00;
    pub const COMMAND: u8 = 0x01;
    pub const MANAGEMENT: u8 = 0x02;
    pub const LOGIN: u8 = 0x03;
    pub const TEXT: u8 = 0x04;
    pub const DATA_OUT: u8 = 0x05;
    pub const LOGOUT: u8 = 0x06;
    pub const NOP_IN: u8 = 0x20;
    pub const RESPONSE: u8 = 0x21;
    pub const MANAGEMENT_RESPONSE: u8 = 0x22;
    pub const LOGIN_RESPONSE: u8 = 0x23;
    pub const TEXT_RESPONSE: u8 = 0x24;
    pub const LOGOUT_RESPONSE: u8 = 0x26;
    pub const ASYNC: u8 = 0x32;
    pub const REJECT: u8 = 0x3f;
    /// Added to a request's opcode: it takes no place in the order of commands.
    pub const IMMEDIATE: u8 = 0x40;
}

/// The second byte of the basic header segment.
pub mod flag {
    pub const FINAL: u8 = 0x80;
    pub const READ: u8 = 0x40;
    pub const WRITE: u8 = 0x20;
    pub const OVERFLOW: u8 = 0x04;
    pub const UNDERFLOW: u8 = 0x02;
    pub const TRANSIT: u8 = 0x80;
    pub const CONTINUE: u8 = 0x40;
}

/// Where the 32-bit fields lie. Their meaning depends on the opcode.
pub mod field {
    pub const TASK_TAG: usize = 16;
    pub const TRANSFER_TAG: usize = 20;
    pub const EXPECTED_LEN: usize = 20;
    pub const REFERENCED_TAG: usize = 20;
    pub const CMD_SN: usize = 24;
    pub const STAT_SN: usize = 24;
    pub const EXP_STAT_SN: usize = 28;
    pub const EXP_CMD_SN: usize = 28;
    pub const MAX_CMD_SN: usize = 32;
    pub const REF_CMD_SN: usize = 32;
    pub const DATA_SN: usize = 36;
    pub const BUFFER_OFFSET: usize = 40;
    pub const RESIDUAL: usize = 44;
}

pub mod stage {
    pub const SECURITY: u8 = 0;
    pub const OPERATIONAL: u8 = 1;
    pub const FULL_FEATURE: u8 = 3;
}

pub mod function {
    pub const ABORT_TASK: u8 = 1;
    pub const ABORT_TASK_SET: u8 = 2;
    pub const CLEAR_TASK_SET: u8 = 4;
    pub const LOGICAL_UNIT_RESET: u8 = 5;
    pub const TARGET_WARM_RESET: u8 = 6;
}

/// The response codes of RFC 7143 11.6.1.
pub const MANAGED: [(u8, Managed); 5] = [
    (0, Managed::Complete),
    (1, Managed::NoSuchTask),
    (2, Managed::NoSuchUnit),
    (5, Managed::NotSupported),
    (255, Managed::Rejected),
];

/// A login's status class and detail (RFC 7143 11.13.5).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoginStatus(pub u16);

impl LoginStatus {
    pub const SUCCESS: Self = Self(0);
    pub const INITIATOR_ERROR: Self = Self(0x0200);
    pub const AUTHENTICATION: Self = Self(0x0201);
    pub const FORBIDDEN: Self = Self(0x0202);
    pub const NOT_FOUND: Self = Self(0x0203);
    pub const VERSION: Self = Self(0x0205);
    pub const MISSING_PARAMETER: Self = Self(0x0207);
    pub const SESSION_TYPE: Self = Self(0x0209);
    pub const NO_SESSION: Self = Self(0x020a);

    pub fn words(self) -> &'static str {
        match self {
            Self::AUTHENTICATION => "it wants authentication",
            Self::FORBIDDEN => "this initiator is not allowed",
            Self::NOT_FOUND => "it has no target of that name for this initiator",
            Self(0x0100..=0x01ff) => "it has moved to another address",
            Self(0x0300..) => "it is out of service or of resources",
            _ => "it found the request wrong",
        }
    }
}

/// Whether one sequence number comes after another (RFC 1982).
pub fn is_after(number: u32, other: u32) -> bool {
    number.wrapping_sub(other).cast_signed() > 0
}

/// The basic header segment.
#[derive(Clone, Copy, Debug)]
pub struct Bhs(pub [u8; BHS_LEN]);

impl Bhs {
    pub fn new(opcode: u8, flags: u8, task_tag: u32) -> Self {
        let mut bytes = [0; BHS_LEN];
        (bytes[0], bytes[1]) = (opcode, flags);
        Self(bytes).with(field::TASK_TAG, task_tag)
    }

    pub fn opcode(&self) -> u8 {
        self.0[0] & 0x3f
    }

    pub fn is_immediate(&self) -> bool {
        self.0[0] & opcode::IMMEDIATE != 0
    }

    pub fn flags(&self) -> u8 {
        self.0[1]
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags() & flag != 0
    }

    pub fn word(&self, field: usize) -> u32 {
        get(&self.0, field..field + 4) as u32
    }

    pub fn with(mut self, field: usize, value: u32) -> Self {
        put(&mut self.0, field..field + 4, value.into());
        self
    }

    /// In a login, this field holds the ISID and the TSIH.
    pub fn lun(&self) -> u64 {
        get(&self.0, 8..16)
    }

    pub fn with_lun(mut self, lun: u64) -> Self {
        put(&mut self.0, 8..16, lun);
        self
    }

    /// The response code and the SCSI status, in the PDUs that have them.
    pub fn outcome(&self) -> (u8, u8) {
        (self.0[2], self.0[3])
    }

    pub fn with_outcome(mut self, response: u8, status: u8) -> Self {
        (self.0[2], self.0[3]) = (response, status);
        self
    }

    pub fn login_status(&self) -> LoginStatus {
        LoginStatus(get(&self.0, 36..38) as u16)
    }

    pub fn with_login_status(mut self, status: LoginStatus) -> Self {
        put(&mut self.0, 36..38, status.0.into());
        self
    }

    pub fn cdb(&self) -> [u8; 16] {
        std::array::from_fn(|index| self.0[32 + index])
    }

    pub fn with_cdb(mut self, cdb: &[u8; 16]) -> Self {
        self.0[32..].copy_from_slice(cdb);
        self
    }
}

/// An iSCSI PDU, with the buffers that its iSER header names. Their lengths are not on the wire.
pub struct Pdu<'a> {
    pub header: Bhs,
    pub data: &'a [u8],
    pub read: Option<RemoteRegion>,
    pub write: Option<RemoteRegion>,
}

impl<'a> Pdu<'a> {
    pub fn new(header: Bhs, data: &'a [u8]) -> Self {
        Self { header, data, read: None, write: None }
    }

    pub fn send(&self, link: &mut SessionLink, invalidate: Option<u32>) {
        let (mut iser, mut header) = ([0; ISER_LEN], self.header.0);
        iser[0] = CONTROL;
        for (buffer, valid, at) in [(self.write, WRITE_VALID, 4), (self.read, READ_VALID, 16)] {
            if let Some(buffer) = buffer {
                iser[0] |= valid;
                put(&mut iser, at..at + 4, buffer.key().into());
                put(&mut iser, at + 4..at + 12, buffer.address());
            }
        }
        put(&mut header, 5..8, self.data.len() as u64);
        link.send(&[&iser, &header, self.data], invalidate);
    }
}

pub enum Message<'a> {
    Control(Pdu<'a>),
    Hello { versions: std::ops::RangeInclusive<u8>, read_depth: u16 },
}

pub fn parse(bytes: &[u8]) -> Result<Message<'_>> {
    let short = || Error::protocol("a message is shorter than its headers say");
    let (iser, rest) = bytes.split_first_chunk::<ISER_LEN>().ok_or_else(short)?;
    if iser[0] & 0xf0 == HELLO {
        let versions = iser[1] & 0xf..=iser[1] >> 4;
        return Ok(Message::Hello { versions, read_depth: get(iser, 2..4) as u16 });
    }
    require(iser[0] & 0xf0 == CONTROL, "a message has an unknown iSER opcode")?;
    let (header, rest) = rest.split_first_chunk::<BHS_LEN>().ok_or_else(short)?;
    // Additional headers only serve long and bidirectional commands, which no disk needs.
    let rest = rest.get(4 * usize::from(header[4])..).ok_or_else(short)?;
    let data = rest.get(..get(header, 5..8) as usize).ok_or_else(short)?;
    let buffer = |valid: u8, at: usize| {
        let (key, address) = (get(iser, at..at + 4) as u32, get(iser, at + 4..at + 12));
        (iser[0] & valid != 0).then(|| RemoteRegion::new(address, u64::MAX - address, key))
    };
    let (read, write) = (buffer(READ_VALID, 16), buffer(WRITE_VALID, 4));
    Ok(Message::Control(Pdu { header: Bhs(*header), data, read, write }))
}

/// With no read depth, it rejects.
pub fn hello_reply(read_depth: Option<u8>) -> [u8; ISER_LEN] {
    let mut reply = [0; ISER_LEN];
    reply[0] = HELLO_REPLY | u8::from(read_depth.is_none());
    reply[1] = HELLO_VERSION << 4 | HELLO_VERSION;
    reply[3] = read_depth.unwrap_or(0);
    reply
}
