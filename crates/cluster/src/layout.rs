//! A cluster's hosts and rails, with their names and addresses.

use std::fmt;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// A name that stands for no host or rail of the cluster.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownName(String);

/// A host, by its number from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Host(pub(crate) u8);

/// A switch with a cable to each host, by its number from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rail(pub(crate) u8);

impl Host {
    pub const FIRST: Self = Self(1);

    /// Each rail is a /24 of the range that RFC 2544 reserves for tests.
    pub fn address(self, rail: Rail) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, rail.0, self.0)
    }

    pub(crate) fn mac_address(self, rail: Rail) -> [u8; 6] {
        [0x02, b'S', b'V', 0, rail.0, self.0]
    }

    /// The name of its address on `rail`.
    pub(crate) fn name_on(self, rail: Rail) -> String {
        format!("{self}-{}", rail.interface())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node{}", self.0)
    }
}

impl Rail {
    pub(crate) const PREFIX_LEN: u8 = 24;

    /// The interface by which a host is on this rail.
    pub fn interface(self) -> String {
        format!("eth{}", self.0 - 1)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub hosts: u8,
    pub rails: u8,
    pub mtu: u16,
}

impl Layout {
    pub fn hosts(self) -> impl Iterator<Item = Host> {
        (1..=self.hosts).map(Host)
    }

    pub fn rails(self) -> impl Iterator<Item = Rail> + Clone {
        (1..=self.rails).map(Rail)
    }

    /// The host that has this name or address, on any rail.
    pub fn host(self, name: &str) -> Result<Host, UnknownName> {
        let lower = name.to_ascii_lowercase();
        let is_named = |host: &Host| {
            let is_on =
                |rail| lower == host.name_on(rail) || lower == host.address(rail).to_string();
            lower == host.to_string() || self.rails().any(is_on)
        };
        self.hosts().find(is_named).ok_or_else(|| {
            let hosts = range(Host::FIRST, Host(self.hosts));
            UnknownName(format!("there is no host {name:?}; the cluster has {hosts}"))
        })
    }

    /// The cables that `HOST` or `HOST/RAIL` stands for. A rail may be named by its interface.
    pub fn cables(self, name: &str) -> Result<(Host, Vec<Rail>), UnknownName> {
        let Some((host, rail)) = name.split_once('/') else {
            return Ok((self.host(name)?, self.rails().collect()));
        };
        let host = self.host(host)?;
        let found = self.rails().find(|it| rail == it.0.to_string() || rail == it.interface());
        found.map(|rail| (host, vec![rail])).ok_or_else(|| {
            let rails = range(1, self.rails);
            UnknownName(format!("there is no rail {rail:?}; the cluster has rail {rails}"))
        })
    }
}

fn range<T: fmt::Display + PartialEq>(first: T, last: T) -> String {
    if first == last { format!("{first} only") } else { format!("{first} to {last}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUT: Layout = Layout { hosts: 12, rails: 2, mtu: 9000 };

    #[test]
    fn a_host_has_several_names() {
        for name in ["node12", "NODE12", "node12-eth1", "198.18.2.12"] {
            assert_eq!(LAYOUT.host(name).unwrap(), Host(12));
        }
        for name in ["node0", "node13", "node", "node01", "node1-eth2", "198.18.3.1", ""] {
            assert!(LAYOUT.host(name).unwrap_err().to_string().ends_with("node1 to node12"));
        }
    }

    #[test]
    fn rails_count_from_one() {
        assert_eq!(LAYOUT.cables("node2").unwrap(), (Host(2), vec![Rail(1), Rail(2)]));
        assert_eq!(LAYOUT.cables("node2/1").unwrap(), (Host(2), vec![Rail(1)]));
        assert_eq!(LAYOUT.cables("node2/eth1").unwrap(), (Host(2), vec![Rail(2)]));
        assert!(LAYOUT.cables("node2/0").is_err() && LAYOUT.cables("node2/3").is_err());
    }
}
