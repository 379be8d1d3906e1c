//! Who holds which port, in this process and among processes.
//!
//! A binding that others must see is published as an abstract Unix socket, which dies with its
//! process. Ports that only ever serve as a source come from blocks, claimed by one socket each.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use softverbs_os as os;
use softverbs_wire::cm::{PortSpace, ServiceId};

use super::names::{self, HeldName, PortName, Query};
use crate::common::{IdKey, Record, wildcard_like};
use crate::error::{Error, Result};
use crate::host::Host;

const FIRST_EPHEMERAL: u16 = 0x8000;
const BLOCK_SIZE: u16 = u128::BITS as u16;
const BLOCKS: u16 = FIRST_EPHEMERAL / BLOCK_SIZE;

#[derive(Clone, Copy, Debug)]
pub(super) struct Binding {
    pub id: IdKey,
    pub space: PortSpace,
    pub address: SocketAddr,
    pub family_only: bool,
    /// It may coincide with other shared bindings.
    pub shared: bool,
    /// It may come to listen, so a port chosen for it must be free in every process.
    pub may_listen: bool,
}

impl Binding {
    /// An exclusive binding that may come to listen.
    pub fn new(id: IdKey, record: &Record, address: SocketAddr) -> Self {
        let family_only = record.is_family_only(address.ip());
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        Self { id, space: record.space, address, family_only, shared: false, may_listen: true }
    }

    fn is_wildcard(&self) -> bool {
        self.address.ip().is_unspecified()
    }

    /// Whether a request to `ip` could be meant for it.
    pub fn covers(&self, ip: IpAddr) -> bool {
        let takes_family = !self.family_only || self.address.is_ipv4() == ip.is_ipv4();
        self.address.ip() == ip || self.is_wildcard() && takes_family
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let overlap = self.covers(other.address.ip()) || other.covers(self.address.ip());
        overlap && self.id != other.id && !(self.shared && other.shared)
    }

    /// Linux tells the two kinds of conflict apart.
    fn conflict(&self, other: IpAddr) -> Error {
        if self.is_wildcard() || other.is_unspecified() {
            Error::WildcardInUse(self.address)
        } else {
            Error::AddressInUse(self.address)
        }
    }

    fn name(&self, ip: IpAddr) -> PortName {
        PortName::Port(self.space, SocketAddr::new(ip, self.address.port()))
    }

    /// The addresses under which it is published.
    fn own_ips(&self) -> Vec<IpAddr> {
        if !self.is_wildcard() {
            return vec![self.address.ip()];
        }
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        wildcards.into_iter().filter(|&ip| self.covers(ip)).collect()
    }

    /// The other addresses under which a binding would overlap it.
    fn overlapping_ips(&self, host: &Host) -> Vec<IpAddr> {
        if self.is_wildcard() {
            let ips = host.endpoints().into_iter().map(|endpoint| endpoint.gid.ip());
            ips.filter(|&ip| self.covers(ip)).collect()
        } else {
            vec![wildcard_like(self.address.ip())]
        }
    }

    fn all_ips(&self, host: &Host) -> Vec<IpAddr> {
        [self.own_ips(), self.overlapping_ips(host)].concat()
    }

    fn check_unclaimed(&self, host: &Host, ips: Vec<IpAddr>) -> Result<()> {
        for ip in ips {
            if !matches!(names::query(host, self.name(ip))?, Query::Unclaimed) {
                return Err(self.conflict(ip));
            }
        }
        Ok(())
    }
}

struct BoundPort {
    binding: Binding,
    /// We chose the port, from a block.
    ephemeral: bool,
    names: Vec<(IpAddr, HeldName)>,
}

struct Block {
    space: PortSpace,
    first: u16,
    used: u128,
    _claim: HeldName,
}

/// Claims a name, or returns `None` if somebody has it.
type Claim = Box<dyn Fn(PortName) -> Result<Option<HeldName>> + Send>;

pub(super) struct Ports {
    claim: Claim,
    bound: HashMap<IdKey, BoundPort>,
    by_port: HashMap<(PortSpace, u16), Vec<IdKey>>,
    blocks: Vec<Block>,
}

impl Ports {
    pub fn new(claim: Claim) -> Self {
        Self { claim, bound: HashMap::new(), by_port: HashMap::new(), blocks: Vec::new() }
    }

    /// Returns the port, which is chosen here if the binding's is 0.
    pub fn bind(&mut self, host: &Host, mut binding: Binding) -> Result<u16> {
        // A request to a raw service has no source port.
        if binding.space.is_raw() && !binding.may_listen {
            return Ok(0);
        }
        let ephemeral = binding.address.port() == 0 && !binding.space.is_raw();
        if ephemeral {
            binding.address.set_port(self.take_ephemeral(host, binding)?);
        } else {
            self.check_in_process(&binding)?;
            binding.check_unclaimed(host, binding.all_ips(host))?;
        }
        let port = binding.address.port();
        self.by_port.entry((binding.space, port)).or_default().push(binding.id);
        self.bound.insert(binding.id, BoundPort { binding, ephemeral, names: Vec::new() });
        Ok(port)
    }

    /// Claims the names of a bound id, whose options may have changed since it was bound.
    pub fn publish(&mut self, host: &Host, binding: Binding) -> Result<()> {
        self.check_in_process(&binding)?;
        let entry = self.bound.get_mut(&binding.id).ok_or(Error::Closed)?;
        let own_ips = binding.own_ips();
        let mut claimed = Vec::new();
        for &ip in own_ips.iter().filter(|&ip| entry.names.iter().all(|(held, _)| held != ip)) {
            claimed.push((ip, (self.claim)(binding.name(ip))?.ok_or(binding.conflict(ip))?));
        }
        // Checking after claiming means that of two racing processes, at least one sees the other.
        if !claimed.is_empty() {
            binding.check_unclaimed(host, binding.overlapping_ips(host))?;
        }
        entry.names.retain(|(ip, _)| own_ips.contains(ip));
        entry.names.append(&mut claimed);
        entry.binding = binding;
        Ok(())
    }

    /// Binds a wildcard that another device has published, by claiming each of `addresses` that it
    /// covers. Requests try those names first. Returns whether there are any.
    pub fn publish_beside(&mut self, binding: Binding, addresses: &[IpAddr]) -> Result<bool> {
        self.check_in_process(&binding)?;
        let mut claimed: Vec<(IpAddr, HeldName)> = Vec::new();
        for &ip in addresses.iter().filter(|&&ip| binding.covers(ip)) {
            if claimed.iter().all(|(held, _)| *held != ip) {
                claimed.push((ip, (self.claim)(binding.name(ip))?.ok_or(binding.conflict(ip))?));
            }
        }
        if claimed.is_empty() {
            return Ok(false);
        }
        self.by_port.entry((binding.space, binding.address.port())).or_default().push(binding.id);
        self.bound.insert(binding.id, BoundPort { binding, ephemeral: false, names: claimed });
        Ok(true)
    }

    /// The id's service, and the addresses under which others find it.
    pub fn service_of(&self, id: IdKey) -> Option<(ServiceId, Vec<IpAddr>)> {
        let BoundPort { binding, names, .. } = self.bound.get(&id)?;
        let service = ServiceId::new(binding.space, binding.address.port());
        Some((service, names.iter().map(|&(ip, _)| ip).collect()))
    }

    /// The id will connect from `ip`, so a port that its block protects needs no name any more.
    pub fn set_source(&mut self, id: IdKey, ip: IpAddr) {
        if let Some(entry) = self.bound.get_mut(&id).filter(|entry| entry.ephemeral) {
            entry.binding.address.set_ip(ip);
            entry.names.clear();
        }
    }

    pub fn unbind(&mut self, id: IdKey) {
        let Some(BoundPort { binding, ephemeral, .. }) = self.bound.remove(&id) else { return };
        let (space, port) = (binding.space, binding.address.port());
        if let Some(ids) = self.by_port.get_mut(&(space, port)) {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.by_port.remove(&(space, port));
            }
        }
        let is_its_block =
            |block: &Block| (block.space, block.first) == (space, port - port % BLOCK_SIZE);
        if let Some(at) = self.blocks.iter().position(is_its_block).filter(|_| ephemeral) {
            self.blocks[at].used &= !(1 << (port % BLOCK_SIZE));
            if self.blocks[at].used == 0 {
                self.blocks.swap_remove(at);
            }
        }
    }

    pub fn on_port(&self, space: PortSpace, port: u16) -> impl Iterator<Item = &Binding> {
        let ids = self.by_port.get(&(space, port)).into_iter().flatten();
        ids.filter_map(|id| self.bound.get(id)).map(|entry| &entry.binding)
    }

    fn check_in_process(&self, binding: &Binding) -> Result<()> {
        let mut others = self.on_port(binding.space, binding.address.port());
        let clash = others.find(|other| binding.clashes_with(other));
        clash.map_or(Ok(()), |other| Err(binding.conflict(other.address.ip())))
    }

    fn take_ephemeral(&mut self, host: &Host, binding: Binding) -> Result<u16> {
        for at in 0..self.blocks.len() {
            if let Some(port) = self.take_from(at, host, binding) {
                return Ok(port);
            }
        }
        let (space, start) = (binding.space, os::random() as u16 % BLOCKS);
        for step in 0..BLOCKS {
            let first = FIRST_EPHEMERAL + (start + step) % BLOCKS * BLOCK_SIZE;
            if let Some(_claim) = (self.claim)(PortName::Block(space, first))? {
                self.blocks.push(Block { space, first, used: 0, _claim });
                if let Some(port) = self.take_from(self.blocks.len() - 1, host, binding) {
                    return Ok(port);
                }
                self.blocks.pop();
            }
        }
        Err(Error::NoPort)
    }

    /// A block does not stop anybody from asking for one of its ports by number.
    fn take_from(&mut self, at: usize, host: &Host, mut binding: Binding) -> Option<u16> {
        let Block { space, first, used, .. } = self.blocks[at];
        if space != binding.space || used == u128::MAX {
            return None;
        }
        // Otherwise a port that has just been given up would be the next, and get stale requests.
        let start = os::random() as u16 % BLOCK_SIZE;
        let offset = (start..BLOCK_SIZE).chain(0..start).find(|offset| {
            binding.address.set_port(first + offset);
            used >> offset & 1 == 0
                && !self.by_port.contains_key(&(space, first + offset))
                && !(binding.may_listen
                    && binding.check_unclaimed(host, binding.all_ips(host)).is_err())
        })?;
        self.blocks[at].used |= 1 << offset;
        Some(first + offset)
    }
}
