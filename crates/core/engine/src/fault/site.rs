use crate::node::Node;
use softverbs_config::fault::Scope;
use softverbs_config::limits::MAX_PORTS;
use softverbs_config::{PortName, PortSpec, Which};
use softverbs_wire::{Gid, Qpn};
/// Where an occasion is, as far as that can be said.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Site {
    pub port: Option<u8>,
    /// The number, and the ordinal among the QPs that the device has had, from 1.
    pub qp: Option<(Qpn, u32)>,
    pub peer: Option<Gid>,
}

impl Site {
    pub fn between(node: &Node, local: Gid, remote: Gid) -> Self {
        let topology = node.ports.topology();
        let index = topology
            .ports
            .iter()
            .position(|port| port.gids.iter().flatten().any(|entry| entry.gid == local));
        Self { port: index.map(|index| index as u8 + 1), qp: None, peer: Some(remote) }
    }
}

pub(crate) trait NameExt {
    fn is(&self, node: &Node, port: u8) -> bool;
    fn ports<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = u8> + 'a;
}
pub(crate) trait ScopeExt {
    fn suits(&self, node: &Node) -> bool;
    fn covers(&self, node: &Node, site: &Site) -> bool;
}
impl NameExt for PortName {
    fn is(&self, node: &Node, port: u8) -> bool {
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

    fn ports<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = u8> + 'a {
        (1..=MAX_PORTS as u8).filter(move |&port| self.is(node, port))
    }
}
impl ScopeExt for Scope {
    fn suits(&self, node: &Node) -> bool {
        self.device.as_ref().is_none_or(|name| *name == node.settings.name)
            && self.port.as_ref().is_none_or(|name| name.ports(node).next().is_some())
    }

    fn covers(&self, node: &Node, site: &Site) -> bool {
        let is_qp = |wanted| site.qp.is_some_and(|(qpn, nth)| wanted == qpn.get() || wanted == nth);
        self.qp.is_none_or(is_qp)
            && self.peer.is_none_or(|peer| site.peer == Some(peer))
            && self.port.as_ref().is_none_or(|name| site.port.is_some_and(|n| name.is(node, n)))
    }
}
