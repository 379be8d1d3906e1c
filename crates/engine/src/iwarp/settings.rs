//! The settings that count when the transport is iWARP.

use std::time::Duration;

use softverbs_proto::iwarp::Options;
use softverbs_wire::iwarp::Rtr;

use crate::SettingsError;
use crate::limits::MAX_READ_DEPTH;
use crate::settings::{Variables, parse_seconds, parse_switch};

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

impl IwarpSettings {
    pub const REVISION: &str = "SOFTVERBS_MPA_REVISION";
    pub const CRC: &str = "SOFTVERBS_MPA_CRC";
    pub const MARKERS: &str = "SOFTVERBS_MPA_MARKERS";
    pub const RTR: &str = "SOFTVERBS_MPA_RTR";
    pub const TIMEOUT: &str = "SOFTVERBS_MPA_TIMEOUT";
    pub const HOLD: &str = "SOFTVERBS_MPA_HOLD";
    pub const RFC7306: &str = "SOFTVERBS_RFC7306";

    pub(crate) fn read(&mut self, variables: &Variables<'_>) -> Result<(), SettingsError> {
        let options = &mut self.options;
        variables.read(Self::REVISION, &mut options.revision, |text| {
            let revision = text.parse().ok().filter(|revision| (1..=2).contains(revision));
            revision.ok_or("expected 1 or 2".into())
        })?;
        variables.read(Self::CRC, &mut options.crc, parse_switch)?;
        variables.read(Self::MARKERS, &mut options.markers, parse_switch)?;
        variables.read(Self::RTR, &mut options.rtr, parse_rtr)?;
        variables.read(Self::RFC7306, &mut options.extensions, parse_switch)?;
        variables.read(Self::TIMEOUT, &mut self.timeout, parse_wait)?;
        variables.read(Self::HOLD, &mut self.hold, |text| match text {
            "forever" => Ok(None),
            _ => parse_wait(text).map(Some).map_err(|problem| problem + ", or forever"),
        })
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
    use crate::Settings;

    fn with(variable: &str, value: &str) -> Result<IwarpSettings, SettingsError> {
        Ok(Settings::from_lookup(|name| (name == variable).then(|| value.into()))?.iwarp)
    }

    #[test]
    fn values_are_understood() {
        assert_eq!(with(IwarpSettings::RTR, "read, send").unwrap().options.rtr, !Rtr::WRITE);
        assert_eq!(with(IwarpSettings::RTR, "none").unwrap().options.rtr, Rtr::empty());
        assert_eq!(
            with(IwarpSettings::HOLD, "0.5").unwrap().hold,
            Some(Duration::from_millis(500))
        );
        assert_eq!(with(IwarpSettings::HOLD, "forever"), Ok(IwarpSettings::default()));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let bad = [
            (IwarpSettings::REVISION, "3"),
            (IwarpSettings::CRC, "maybe"),
            (IwarpSettings::RTR, "none,send"),
            (IwarpSettings::TIMEOUT, "0"),
            (IwarpSettings::HOLD, "-1"),
        ];
        for (variable, value) in bad {
            assert_eq!(with(variable, value).unwrap_err().variable, variable);
        }
    }
}
