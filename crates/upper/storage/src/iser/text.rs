//! The `key=value` text of logins and discovery (RFC 7143 6), and the terms that come of it.

use super::SEGMENT_LEN;
use crate::{Error, Result};

/// The most text that may be spread over several PDUs.
pub const MAX_LEN: usize = 64 << 10;

pub fn parse(text: &[u8]) -> Result<Vec<(&str, &str)>> {
    let pairs = text.split(|&byte| byte == 0).filter(|pair| !pair.is_empty());
    let pairs = pairs.map(|pair| str::from_utf8(pair).ok()?.split_once('='));
    pairs.collect::<Option<_>>().ok_or_else(|| Error::protocol("text is not key=value in UTF-8"))
}

pub fn add(text: &mut Vec<u8>, key: &str, value: impl std::fmt::Display) {
    text.extend(format!("{key}={value}\0").bytes());
}

pub fn number(value: &str) -> Option<u32> {
    softverbs_config::units::parse_integer(value)?.try_into().ok()
}

/// The value of a key that is the length of a burst or of a segment.
pub fn length(value: &str) -> Option<usize> {
    number(value).filter(|len| (512..1 << 24).contains(len)).map(|len| len as usize)
}

pub fn boolean(value: &str) -> Option<bool> {
    [false, true].into_iter().find(|&it| yes_or_no(it) == value)
}

pub fn yes_or_no(value: bool) -> &'static str {
    if value { "Yes" } else { "No" }
}

/// How write data may travel in Sends, and how long a PDU's data may be.
#[derive(Clone, Copy, Debug)]
pub struct SessionParams {
    pub immediate_data: bool,
    /// With this, there are no unsolicited Data-Out PDUs.
    pub initial_r2t: bool,
    pub first_burst: usize,
    pub target_segment: usize,
    pub initiator_segment: usize,
}

impl Default for SessionParams {
    fn default() -> Self {
        Self {
            immediate_data: true,
            initial_r2t: true,
            first_burst: 64 << 10,
            target_segment: SEGMENT_LEN,
            initiator_segment: SEGMENT_LEN,
        }
    }
}

impl SessionParams {
    /// The most bytes of a write of `len` that its command may carry.
    pub fn immediate(&self, len: usize) -> usize {
        if self.immediate_data { len.min(self.first_burst).min(self.target_segment) } else { 0 }
    }

    /// The same, with its Data-Out PDUs.
    pub fn unsolicited(&self, len: usize) -> usize {
        if self.initial_r2t { self.immediate(len) } else { len.min(self.first_burst) }
    }
}
