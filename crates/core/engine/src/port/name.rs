//! How a user names a port of a running device.

use std::str::FromStr;

use crate::PortSpec;
use crate::limits::MAX_PORTS;
use crate::node::Node;

/// A port's number, interface or address, which `DEVICE/` may precede. A device's name alone
/// stands for all its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    device: Option<String>,
    which: Which,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Which {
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

impl PortName {
    pub(crate) fn is(&self, node: &Node, port: u8) -> bool {
        let topology = node.ports.topology();
        let Ok(attr) = topology.port(port) else { return false };
        let mut entries = attr.gids.iter().flatten();
        let is_this_port = match &self.which {
            Which::Number(number) => *number == port,
            Which::Spec(spec) if node.settings.ports.get(usize::from(port) - 1) == Some(spec) => {
                true
            }
            Which::Spec(PortSpec::Address(ip)) => entries.any(|entry| entry.gid.ip() == *ip),
            Which::Spec(PortSpec::Interface(name)) => {
                *name == node.settings.name || entries.any(|entry| entry.interface == *name)
            }
        };
        is_this_port && self.device.as_ref().is_none_or(|name| *name == node.settings.name)
    }

    pub(crate) fn ports<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = u8> + 'a {
        (1..=MAX_PORTS as u8).filter(move |&port| self.is(node, port))
    }
}
