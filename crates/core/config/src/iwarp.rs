//! The settings that count when the transport is iWARP.

use std::time::Duration;

use softverbs_proto::iwarp::Options;
use softverbs_wire::iwarp::Rtr;

use crate::limits::MAX_READ_DEPTH;
use crate::settings::Settings;
use crate::table::{Setting, put};
use crate::units::{parse_seconds, parse_switch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IwarpSettings {
    pub options: Options,
    /// How long a peer may take over each step of the start-up.
    pub timeout: Duration,
    /// How long the accepting side waits for a first FPDU that no ready-to-receive message will
    /// bring. MPA says for ever, which is the default.
    pub hold: Option<Duration>,
}

impl Default for IwarpSettings {
    fn default() -> Self {
        let options = Options { max_read_depth: MAX_READ_DEPTH, ..Options::default() };
        Self { options, timeout: Duration::from_secs(10), hold: None }
    }
}

impl Settings {
    /// MPA's options, within the device's limits.
    pub fn mpa_options(&self) -> Options {
        Options { max_read_depth: self.limits.max_qp_rd_atom, ..self.iwarp.options }
    }
}

pub(crate) const SETTINGS: &[Setting] = &[
    Setting::value(
        "SOFTVERBS_MPA_REVISION",
        "1|2",
        "The highest MPA revision to speak [default: 2]",
        |s, text| put(&mut s.iwarp.options.revision, parse_revision(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_CRC",
        "on|off",
        "Ask for CRCs, which are used if either side does [default: on]",
        |s, text| put(&mut s.iwarp.options.crc, parse_switch(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_MARKERS",
        "on|off",
        "Ask the peer to send markers [default: off]",
        |s, text| put(&mut s.iwarp.options.markers, parse_switch(text)),
    ),
    Setting::list(
        "SOFTVERBS_MPA_RTR",
        "TYPES",
        ",",
        "The ready-to-receive messages that let a server speak first, or `none` [default: \
         write,read,send]",
        |s, text| put(&mut s.iwarp.options.rtr, parse_rtr(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_HOLD",
        "SECONDS",
        "How long a server waits for the first FPDU of a client that sends no ready-to-receive \
         message, before it speaks all the same [default: forever]",
        |s, text| put(&mut s.iwarp.hold, parse_hold(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_TIMEOUT",
        "SECONDS",
        "How long a peer may take over each step of connecting [default: 10]",
        |s, text| put(&mut s.iwarp.timeout, parse_wait(text)),
    ),
    Setting::value(
        "SOFTVERBS_RFC7306",
        "on|off",
        "Offer atomics and Write with immediate data [default: on]",
        |s, text| put(&mut s.iwarp.options.extensions, parse_switch(text)),
    ),
];

fn parse_revision(text: &str) -> Result<u8, String> {
    let revision = text.parse().ok().filter(|revision| (1..=2).contains(revision));
    revision.ok_or("expected 1 or 2".into())
}

fn parse_hold(text: &str) -> Result<Option<Duration>, String> {
    match text {
        "forever" => Ok(None),
        _ => parse_wait(text).map(Some).map_err(|problem| problem + ", or forever"),
    }
}

fn parse_wait(text: &str) -> Result<Duration, String> {
    let wait = parse_seconds(text).ok().filter(|wait| !wait.is_zero());
    wait.ok_or("expected a positive number of seconds".into())
}

fn parse_rtr(text: &str) -> Result<Rtr, String> {
    let types = text.split(',').map(|name| match name.trim() {
        "send" => Ok(Rtr::SEND),
        "write" => Ok(Rtr::WRITE),
        "read" => Ok(Rtr::READ),
        _ => Err("expected none, or a list of send, write and read".into()),
    });
    if text == "none" { Ok(Rtr::empty()) } else { types.collect() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SettingsError;

    fn with(variable: &str, value: &str) -> Result<IwarpSettings, SettingsError> {
        Ok(Settings::from_lookup(|name| (name == variable).then(|| value.into()))?.iwarp)
    }

    #[test]
    fn values_are_understood() {
        assert_eq!(with("SOFTVERBS_MPA_RTR", "read, send").unwrap().options.rtr, !Rtr::WRITE);
        assert_eq!(with("SOFTVERBS_MPA_RTR", "none").unwrap().options.rtr, Rtr::empty());
        assert_eq!(
            with("SOFTVERBS_MPA_HOLD", "0.5").unwrap().hold,
            Some(Duration::from_millis(500))
        );
        assert_eq!(with("SOFTVERBS_MPA_HOLD", "forever"), Ok(IwarpSettings::default()));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let bad = [
            ("SOFTVERBS_MPA_REVISION", "3"),
            ("SOFTVERBS_MPA_CRC", "maybe"),
            ("SOFTVERBS_MPA_RTR", "none,send"),
            ("SOFTVERBS_MPA_TIMEOUT", "0"),
            ("SOFTVERBS_MPA_HOLD", "-1"),
        ];
        for (variable, value) in bad {
            assert_eq!(with(variable, value).unwrap_err().variable, variable);
        }
    }
}
