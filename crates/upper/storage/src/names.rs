//! How targets, initiators and disks are named.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use softverbs_config::address::{IpNet, parse_network, resolve};

use crate::bytes::fingerprint;
use crate::{Error, Lun, Result};

/// RFC 7143 4.2.7.1.
const MAX_NAME_LEN: usize = 223;
const MAX_SERIAL_LEN: usize = 128;

/// The way that SCSI is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// iSCSI Extensions for RDMA.
    Iser,
    /// The SCSI RDMA Protocol, with its login in rdma_cm's private data.
    Srp,
}

impl Protocol {
    /// The port that an address without one gets. SRP has no registered port.
    pub const fn default_port(self) -> u16 {
        match self {
            Self::Iser => 3260,
            Self::Srp => 5555,
        }
    }

    /// Resolves `HOST[:PORT]`.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if that is no address, and no name that has one.
    pub fn address(self, text: &str) -> Result<SocketAddr> {
        resolve(text, self.default_port())
            .map_err(|_| Error::invalid(format!("{text:?} is not a known HOST or HOST:PORT")))
    }

    const fn scheme(self) -> &'static str {
        match self {
            Self::Iser => "iser",
            Self::Srp => "srp",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Iser { "iSER" } else { "SRP" })
    }
}

/// The name of a target or an initiator: an iSCSI name such as `iqn.2026-01.org.example:disk`, or
/// the hexadecimal digits of an SRP [`PortId`]. Names that differ only in case are equal.
#[derive(Clone, Debug, Eq)]
pub struct Name(String);

impl Name {
    /// Its text, as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What SRP calls its owner. 32 hexadecimal digits are the identifier itself, and 16 are both
    /// halves of it. Any other name is hashed to 16.
    pub fn port_id(&self) -> PortId {
        let name = self.0.to_lowercase();
        let digits = name.trim_start_matches("0x").replace(':', "");
        let twice = |half: u128| half << 64 | half;
        PortId(match (digits.len(), u128::from_str_radix(&digits, 16)) {
            (32, Ok(whole)) => whole,
            (16, Ok(half)) => twice(half),
            _ => twice(fingerprint(&[name.as_bytes()]).into()),
        })
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_lowercase() == other.0.to_lowercase()
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_allowed = |c: char| c.is_alphanumeric() || "-.:_".contains(c);
        if (1..=MAX_NAME_LEN).contains(&text.len()) && text.chars().all(is_allowed) {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid(format!(
            "a name has up to {MAX_NAME_LEN} bytes of letters, digits and \"-.:_\", such as \
             iqn.2026-01.org.example:disk"
        )))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An SRP port identifier. Linux calls a target's halves `id_ext` and `ioc_guid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortId(pub u128);

impl PortId {
    /// The identifier extension.
    pub const fn extension(self) -> u64 {
        (self.0 >> 64) as u64
    }

    /// The GUID.
    pub const fn guid(self) -> u64 {
        self.0 as u64
    }

    /// The `initiator_ext` with which Linux's `ib_srp` is to connect to a portal. It makes only one
    /// connection to a target for each extension, so every portal needs its own.
    pub fn extension_for(portal: SocketAddr) -> u64 {
        let ip = portal.ip().to_canonical().to_string();
        fingerprint(&[ip.as_bytes(), &portal.port().to_be_bytes()])
    }
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// A disk's serial number, from which its NAA identifier follows. One that spells an NAA identifier
/// in hexadecimal digits is that identifier, and any other is hashed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serial(String);

impl Serial {
    /// Its text, as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The serial number that spells a locally assigned NAA identifier (SPC-4 7.8.6.6).
    pub(crate) fn locally_assigned(hash: u64) -> Self {
        Self(format!("3{:015x}", hash >> 4))
    }

    pub(crate) fn naa(&self) -> Vec<u8> {
        let text = self.0.as_bytes();
        match (text[0], text.len(), u128::from_str_radix(&self.0, 16)) {
            (b'2' | b'3' | b'5', 16, Ok(short)) => (short as u64).to_be_bytes().into(),
            (b'6', 32, Ok(long)) => long.to_be_bytes().into(),
            _ => Self::locally_assigned(fingerprint(&[text])).naa(),
        }
    }
}

impl FromStr for Serial {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_allowed = |c: char| c.is_ascii_graphic() && !",=".contains(c);
        if (1..=MAX_SERIAL_LEN).contains(&text.len()) && text.chars().all(is_allowed) {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid(format!(
            "a serial number has 1 to {MAX_SERIAL_LEN} ASCII characters, and no space, comma or \"=\""
        )))
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// One address, or with a prefix length a network: `192.0.2.7` or `2001:db8::/32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(IpNet);

impl Network {
    /// Whether the address lies in it.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_network(text)
            .map(Self)
            .map_err(|_| Error::invalid("expected an IP address, or ADDRESS/PREFIX-LENGTH"))
    }
}

/// Where a disk is: `iser://HOST[:PORT]/TARGET[/LUN]`, or the same with `srp://`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    /// How it is reached.
    pub protocol: Protocol,
    /// Where its target listens.
    pub address: SocketAddr,
    /// Its target.
    pub target: Name,
    /// Its number there: 0 if the text has none.
    pub lun: Lun,
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || Error::invalid("expected iser:// or srp:// and HOST[:PORT]/TARGET/LUN");
        let (scheme, rest) = text.split_once("://").ok_or_else(malformed)?;
        let mut protocols = [Protocol::Iser, Protocol::Srp].into_iter();
        let protocol = protocols.find(|it| it.scheme() == scheme).ok_or_else(malformed)?;
        let (host, path) = rest.split_once('/').ok_or_else(malformed)?;
        let (target, lun) = path.split_once('/').unwrap_or((path, "0"));
        let (target, lun) = (target.parse()?, lun.parse()?);
        Ok(Self { protocol, address: protocol.address(host)?, target, lun })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}/{}", self.protocol.scheme(), self.address, self.target, self.lun)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_network_holds_ipv4_addresses() {
        let network: Network = "::ffff:192.0.2.0/120".parse().unwrap();
        let holds = |address: &str| network.contains(address.parse().unwrap());
        assert_eq!(["192.0.2.7", "::ffff:192.0.2.7", "192.0.3.7"].map(holds), [true, true, false]);
    }

    #[test]
    fn urls_get_their_defaults() {
        for (text, whole) in [
            ("iser://192.0.2.1/iqn.a:b", "iser://192.0.2.1:3260/iqn.a:b/0"),
            ("srp://[2001:db8::1]/Disk/300", "srp://[2001:db8::1]:5555/Disk/300"),
            ("srp://[::1]:7/a/1", "srp://[::1]:7/a/1"),
        ] {
            assert_eq!(text.parse::<Url>().unwrap().to_string(), whole);
        }
        for bad in ["", "iscsi://[::1]/a/0", "iser://[::1]", "iser://[::1]//0", "srp://[::1]/a/x"] {
            assert!(bad.parse::<Url>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_port_id_is_spelt_out_or_hashed() {
        let id = |name: &str| name.parse::<Name>().unwrap().port_id();
        assert_eq!(id("0x0000000000000001000000000000000A"), PortId(1 << 64 | 10));
        assert_eq!(id("0000:0000:0000:0002"), PortId(2 << 64 | 2));
        assert_eq!(id("iqn.A"), id("iqn.a"));
        assert_ne!(id("iqn.a"), id("iqn.b"));
    }
}
