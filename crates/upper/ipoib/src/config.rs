//! What an interface is made with.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use softverbs_config::address::{IpNet, NetworkError, parse_network};

use crate::wire::ip;
use crate::wire::link::CONNECTED_MTU;
use crate::{Error, Result};

/// An address of the interface, with the length of its network's prefix: `10.0.0.1/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix(pub(crate) IpNet);

impl Prefix {
    fn contains(&self, other: IpAddr) -> bool {
        self.0.contains(&other)
    }
}

impl FromStr for Prefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match parse_network(text) {
            Err(NetworkError::PrefixLength { max }) => {
                invalid(format!("the prefix has at most {max} bits"))
            }
            Ok(network) if text.contains('/') => match network.addr() {
                address if ip::is_unicast(address) && !address.is_loopback() => Ok(Self(network)),
                address => invalid(format!("{address} cannot be the address of an interface")),
            },
            _ => invalid("expected an address and a prefix length, such as 10.0.0.1/24"),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How unicast packets travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Over a reliable connection to each neighbour that offers one.
    Connected,
    /// As datagrams. Neighbours are told not to connect.
    Datagram,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Connected { "connected" } else { "datagram" })
    }
}

/// What becomes of the packets for a neighbour when either side has no room for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnReject {
    /// They go as datagrams.
    Datagram,
    /// Each is answered with an ICMP error.
    Error,
}

impl fmt::Display for OnReject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Datagram { "datagram" } else { "error" })
    }
}

/// The settings of an [`Interface`](crate::Interface).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The name of the network interface.
    pub name: String,
    /// The network namespace to make it in, if not the device's.
    pub namespace: Option<PathBuf>,
    /// Its addresses at the start. Those that are added later are served too.
    pub addresses: Vec<Prefix>,
    /// Its MTU. By default 65,520 in connected mode, and otherwise a datagram's, but at least 1280.
    pub mtu: Option<u32>,
    /// The device's address to use. By default the first of the peers' or the group's family.
    pub gid: Option<IpAddr>,
    /// The GIDs that get a copy of each broadcast. With none, the group does.
    pub peers: Vec<IpAddr>,
    /// The multicast group that carries broadcasts, if not the usual one.
    pub group: Option<IpAddr>,
    /// The link's Q_Key, which keeps it apart from others.
    pub qkey: u32,
    /// How unicast packets travel.
    pub mode: Mode,
    /// What to do when a connection is refused.
    pub on_reject: OnReject,
    /// Whether to use a shared receive queue, if the device has them.
    pub use_srq: bool,
    /// The most bytes in all receive buffers together.
    pub memory: usize,
    /// The most peers that are connected at once.
    pub max_connections: usize,
    /// How long a peer's connections may carry nothing before they are closed.
    pub idle_timeout: Duration,
    /// The most addresses in the neighbour table.
    pub max_neighbours: usize,
}

fn invalid<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(problem.into()))
}

fn within(what: &str, value: usize, least: usize, most: usize) -> Result<()> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    invalid(format!("{what} must be from {least} to {most}, not {value}"))
}

impl Config {
    /// The most peers that get a copy of each broadcast.
    pub const MAX_PEERS: usize = 1024;
    /// From the organisation-local scope of RFC 2365.
    const IPV4_GROUP: Ipv4Addr = Ipv4Addr::new(239, 192, 11, 27);
    /// The broadcast GID of the default partition (RFC 4391, section 4).
    const IPV6_GROUP: Ipv6Addr = Ipv6Addr::new(0xff12, 0x401b, 0xffff, 0, 0, 0, 0xffff, 0xffff);

    /// Connected mode with a fall-back to datagrams, for 128 peers in 128 MiB.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            namespace: None,
            addresses: Vec::new(),
            mtu: None,
            gid: None,
            peers: Vec::new(),
            group: None,
            qkey: 0x0b1b,
            mode: Mode::Connected,
            on_reject: OnReject::Datagram,
            use_srq: true,
            memory: 128 << 20,
            max_connections: 128,
            idle_timeout: Duration::from_secs(60),
            max_neighbours: 1024,
        }
    }

    /// Which of a device's `addresses`, best first, the interface would use.
    ///
    /// # Errors
    ///
    /// If none suits [`Self::gid`], the peers and the group.
    pub fn choose_gid(&self, addresses: impl IntoIterator<Item = IpAddr>) -> Result<IpAddr> {
        let far = self.peers.first().or(self.group.as_ref());
        let suits = |ip: &IpAddr| {
            self.gid.is_none_or(|gid| gid == *ip)
                && far.is_none_or(|far| far.is_ipv4() == ip.is_ipv4())
        };
        addresses.into_iter().find(suits).ok_or_else(|| {
            Error::Invalid(match (self.gid, far) {
                (_, Some(far)) => format!("the device has no address to reach {far} from"),
                (Some(gid), None) => format!("the device does not have the address {gid}"),
                (None, None) => "the device has no address".into(),
            })
        })
    }

    /// The group of an interface at `gid`, unless it has a list of peers.
    pub(crate) fn group_for(&self, gid: IpAddr) -> Option<IpAddr> {
        let usual = if gid.is_ipv4() { Self::IPV4_GROUP.into() } else { Self::IPV6_GROUP.into() };
        self.peers.is_empty().then(|| self.group.unwrap_or(usual))
    }

    pub(crate) fn check(&self, gid: IpAddr) -> Result<()> {
        let Self { name, .. } = self;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:%".contains(&byte));
        if !is_plain || !(1..libc::IFNAMSIZ).contains(&name.len()) || name == "." || name == ".." {
            return invalid(format!(
                "{name:?} cannot name an interface: use 1 to 15 letters, digits, dashes and the like"
            ));
        }
        within("the number of connections", self.max_connections, 0, 4096)?;
        within("the number of neighbours", self.max_neighbours, 1, 16_384)?;
        within("the number of peers", self.peers.len(), 0, Self::MAX_PEERS)?;
        within("the memory, in bytes,", self.memory, 2 << 20, 1 << 40)?;
        // With its top bit set, a Q_Key is reserved for privileged services.
        within("the Q_Key", self.qkey as usize, 0, 0x7fff_ffff)?;
        if self.idle_timeout.is_zero() || self.idle_timeout.as_secs() > 1_000_000 {
            return invalid("the idle time-out must be above 0 and at most 1000000 seconds");
        }
        if let Some(mtu) = self.mtu {
            let has_ipv6 = self.addresses.iter().any(|prefix| prefix.0.addr().is_ipv6());
            let least = if has_ipv6 { ip::IPV6_MIN_MTU } else { ip::IPV4_MIN_MTU };
            within("the MTU", mtu as usize, least, CONNECTED_MTU)?;
        }
        self.check_fabric(gid)
    }

    fn check_fabric(&self, gid: IpAddr) -> Result<()> {
        if let Some(group) = self.group.filter(|group| !group.is_multicast()) {
            return invalid(format!("the group {group} is not a multicast address"));
        }
        if self.group.is_some() && !self.peers.is_empty() {
            return invalid("broadcasts go to a group or to a list of peers, not to both");
        }
        let is_unfit = |peer: &&IpAddr| !ip::is_unicast(**peer) || peer.is_ipv4() != gid.is_ipv4();
        if let Some(peer) = self.peers.iter().find(is_unfit) {
            return invalid(format!("the peer {peer} is not a host that {gid} can reach"));
        }
        if let Some(peer) = self.peers.iter().find(|it| gid.is_loopback() && !it.is_loopback()) {
            return invalid(format!(
                "the peer {peer} cannot be reached from the loopback address {gid}: bring up a \
                 network that leads to it, or choose that network's port"
            ));
        }
        // The fabric's own packets would be routed into the interface.
        for prefix in self.addresses.iter().filter(|_| self.namespace.is_none()) {
            if let Some(ip) = self.peers.iter().chain([&gid]).find(|&&ip| prefix.contains(ip)) {
                return invalid(format!(
                    "{prefix} includes {ip}, an address of the fabric: the interface needs a \
                     network of its own, and peers are named by their addresses outside it"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_reaches_only_peers_on_loopback() {
        let mut config = Config::new("ib0");
        config.peers.push([127, 0, 0, 2].into());
        assert!(config.check(Ipv4Addr::LOCALHOST.into()).is_ok());
        config.peers.push([198, 51, 100, 2].into());
        let problem = config.check(Ipv4Addr::LOCALHOST.into()).unwrap_err().to_string();
        assert!(problem.contains("198.51.100.2 cannot be reached"), "{problem}");
    }

    #[test]
    fn a_prefix_holds_exactly_its_network() {
        let holds =
            |text: &str, ip: &str| text.parse::<Prefix>().unwrap().contains(ip.parse().unwrap());
        assert!(holds("10.0.0.1/23", "10.0.1.255") && !holds("10.0.0.1/23", "10.0.2.0"));
        assert!(holds("10.0.0.1/0", "192.0.2.1") && !holds("10.0.0.1/0", "fd00::1"));
        assert!(holds("fd00::1/128", "fd00::1") && !holds("fd00::1/128", "fd00::"));
        for bad in ["10.0.0.1", "10.0.0.1/33", "fd00::1/129", "224.0.0.1/4", "::/0", "a/1", "/"] {
            assert!(bad.parse::<Prefix>().is_err(), "{bad}");
        }
    }
}
