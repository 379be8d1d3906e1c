//! How a user describes a device's ports, and names a port of a running device.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::limits::MAX_PORTS;

/// Which addresses a port has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortSpec {
    Interface(String),
    Address(IpAddr),
}

impl FromStr for PortSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fits_name = !text.is_empty() && text.len() < libc::IFNAMSIZ;
        match text.parse::<IpAddr>() {
            Ok(ip) if ip.is_unspecified() || ip.is_multicast() => {
                Err(format!("{ip} is not the address of one host"))
            }
            Ok(ip) => Ok(Self::Address(ip.to_canonical())),
            Err(_) if fits_name && !text.contains(['/', ' ', '\0']) => {
                Ok(Self::Interface(text.into()))
            }
            Err(_) => Err("expected an interface's name or an IP address".into()),
        }
    }
}

impl fmt::Display for PortSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(name) => name.fmt(f),
            Self::Address(ip) => ip.fmt(f),
        }
    }
}

pub(crate) fn parse_ports(text: &str) -> Result<Vec<PortSpec>, String> {
    let ports: Vec<PortSpec> =
        text.split(',').map(|port| port.trim().parse()).collect::<Result<_, _>>()?;
    if ports.len() > MAX_PORTS {
        return Err(format!("a device has at most {MAX_PORTS} ports"));
    }
    match ports.iter().enumerate().find(|&(i, port)| ports[..i].contains(port)) {
        Some((_, port)) => Err(format!("{port} is named twice")),
        None => Ok(ports),
    }
}

pub(crate) fn parse_port_numbers(text: &str) -> Result<Vec<u8>, String> {
    let number =
        |text: &str| text.trim().parse().ok().filter(|it| (1..=MAX_PORTS as u8).contains(it));
    let numbers: Option<_> = text.split(',').map(number).collect();
    numbers.ok_or_else(|| format!("expected the numbers of ports, from 1 to {MAX_PORTS}"))
}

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
