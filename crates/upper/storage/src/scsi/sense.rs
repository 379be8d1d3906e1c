//! Sense data (SPC-4 4.5).

use std::fmt;

use crate::bytes::{get, put};

const FIXED_LEN: usize = 18;
const VALID: u8 = 0x80;

/// Why a command ended in CHECK CONDITION.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sense {
    /// The sense key, which is the kind of failure.
    pub key: u8,
    /// The additional sense code, with its qualifier in the low byte.
    pub code: u16,
    /// For a miscompare, the offset of the first byte that differs.
    pub information: Option<u32>,
}

macro_rules! conditions {
    ($($name:ident = $key:literal, $code:literal, $words:literal;)*) => {
        impl Sense {
            $(#[doc = concat!("\"", $words, "\"")]
            pub const $name: Self = Self { key: $key, code: $code, information: None };)*

            const WORDS: &[(u16, &str)] = &[$(($code, $words)),*];
        }
    };
}

conditions! {
    NONE = 0x0, 0x0000, "no further detail";
    WRITE_ERROR = 0x3, 0x0c00, "write error";
    READ_ERROR = 0x3, 0x1100, "unrecovered read error";
    INVALID_INFORMATION_UNIT = 0x5, 0x0e03, "invalid field in the command information unit";
    PARAMETER_LIST_LENGTH = 0x5, 0x1a00, "wrong length of the parameter list";
    INVALID_OPCODE = 0x5, 0x2000, "unsupported command";
    OUT_OF_RANGE = 0x5, 0x2100, "block out of range";
    INVALID_FIELD = 0x5, 0x2400, "invalid field in the CDB";
    NO_SUCH_UNIT = 0x5, 0x2500, "no such LUN";
    INVALID_PARAMETER = 0x5, 0x2600, "invalid field in the parameter list";
    SAVING_UNSUPPORTED = 0x5, 0x3900, "parameters cannot be saved";
    INVALID_MESSAGE = 0x5, 0x4900, "invalid task attribute";
    POWER_ON = 0x6, 0x2900, "power on or reset";
    UNIT_WAS_RESET = 0x6, 0x2903, "the unit was reset";
    WRITE_PROTECTED = 0x7, 0x2700, "write protected";
    NO_SPACE = 0x7, 0x2707, "no space left";
    MISCOMPARE = 0xe, 0x1d00, "the data differs";
}

impl Sense {
    /// Whether it is only news for the initiator, so that the command can be sent again.
    pub fn is_unit_attention(self) -> bool {
        self.key == Self::UNIT_WAS_RESET.key
    }

    pub(crate) fn fixed(self) -> [u8; FIXED_LEN] {
        let mut bytes = [0; FIXED_LEN];
        bytes[0] = 0x70 | self.information.map_or(0, |_| VALID);
        bytes[2] = self.key;
        put(&mut bytes, 3..7, self.information.unwrap_or(0).into());
        bytes[7] = FIXED_LEN as u8 - 8;
        put(&mut bytes, 12..14, self.code.into());
        bytes
    }

    pub(crate) fn descriptor(self) -> [u8; 8] {
        let [code, qualifier] = self.code.to_be_bytes();
        [0x72, self.key, code, qualifier, 0, 0, 0, 0]
    }

    /// Reads either format.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (key, code, information) = match bytes.first()? & !VALID {
            0x70 | 0x71 if bytes.len() >= 14 => {
                let information = (bytes[0] & VALID != 0).then(|| get(bytes, 3..7) as u32);
                (bytes[2], get(bytes, 12..14), information)
            }
            0x72 | 0x73 if bytes.len() >= 4 => (bytes[1], get(bytes, 2..4), None),
            _ => return None,
        };
        Some(Self { key: key & 0xf, code: code as u16, information })
    }
}

impl fmt::Display for Sense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.key {
            0x2 => "NOT READY",
            0x3 => "MEDIUM ERROR",
            0x4 => "HARDWARE ERROR",
            0x5 => "ILLEGAL REQUEST",
            0x6 => "UNIT ATTENTION",
            0x7 => "DATA PROTECT",
            0xb => "ABORTED COMMAND",
            0xe => "MISCOMPARE",
            _ => "CHECK CONDITION",
        })?;
        if let Some((_, words)) = Self::WORDS.iter().find(|(code, _)| *code == self.code) {
            write!(f, ": {words}")?;
        }
        write!(f, " (sense {:x}/{:02x}/{:02x})", self.key, self.code >> 8, self.code & 0xff)
    }
}
