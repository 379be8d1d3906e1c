//! How a user names a port of a running device.

use std::str::FromStr;

use crate::PortSpec;
use crate::limits::MAX_PORTS;

/// A port's number, interface or address, which `DEVICE/` may precede. A device's name alone
/// stands for all its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    pub device: Option<String>,
    pub which: Which,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Which {
    Number(u8),
    Spec(PortSpec),
}

impl FromStr for PortName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (device, port) = text.split_once('/').map_or((None, text), |it| (Some(it.0), it.1));
        let which = if port.bytes().all(|byte| byte.is_ascii_digit()) {
            port.parse().ok().filter(|n| (1..=MAX_PORTS as u8).contains(n)).map(Which::Number)
        } else {
            port.parse().ok().map(Which::Spec)
        };
        which.map(|which| Self { device: device.map(Into::into), which }).ok_or_else(|| {
            format!(
                "expected a port's number (1 to {MAX_PORTS}), interface or address, or DEVICE/PORT"
            )
        })
    }
}
