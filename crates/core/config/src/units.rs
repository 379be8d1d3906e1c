//! Switches, numbers, sizes, times and rates, as options and faults write them.

use std::time::Duration;

pub(crate) fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("expected on or off".into()),
    }
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub fn parse_integer(text: &str) -> Option<u64> {
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    hex.map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

/// Parses a size such as `64k` or `8 MiB`. Every unit is a power of 1,024, as in `ulimit`.
pub fn parse_bytes(text: &str) -> Option<u64> {
    // The library would round a fraction, and skip spaces between digits.
    text.trim_end_matches(char::is_alphabetic).trim_end().parse::<u64>().ok()?;
    parse_size::Config::new().with_binary().parse_size(text).ok()
}

/// Parses a number of seconds, which has no unit.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, such as 5 or 0.5".into())
}

/// Splits a decimal number from the unit that follows it.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..digits].parse().ok()?, text[digits..].trim_start()))
}

/// Parses a percentage into a fraction from 0 to 1.
pub(crate) fn parse_percent(text: &str) -> Option<f64> {
    let (percent, unit) = quantity(text)?;
    Some(percent * 0.01).filter(|&fraction| unit == "%" && fraction <= 1.0)
}

/// Parses a time with its unit. humantime would refuse some of these, such as `.5s` and `0.001h`.
pub(crate) fn parse_time(text: &str) -> Option<Duration> {
    let (number, unit) = quantity(text)?;
    let nanos = match unit {
        "ns" => 1.0,
        "us" | "µs" => 1e3,
        "ms" => 1e6,
        "s" => 1e9,
        "m" | "min" => 60e9,
        "h" => 3600e9,
        _ => return None,
    };
    Some(Duration::from_nanos((number * nanos).round() as u64))
}

/// Parses a rate such as `100Mbit` or `10MB/s` into bits a second. Its prefixes are decimal.
pub(crate) fn parse_rate(text: &str) -> Option<u64> {
    let (number, unit) = quantity(text)?;
    let unit = unit.strip_suffix("/s").or(unit.strip_suffix("ps")).unwrap_or(unit);
    let (prefix, bits) = match unit.strip_suffix('B') {
        Some(prefix) => (prefix, 8.0),
        None => (unit.strip_suffix("bit").or(unit.strip_suffix('b'))?, 1.0),
    };
    let power = ["", "k", "m", "g"].iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
    Some((number * (bits * 1e3_f64.powi(power as i32))) as u64)
}
