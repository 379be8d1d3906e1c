//! IP addresses, networks and `HOST[:PORT]`, as options write them.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

pub use ipnet::IpNet;

/// The part of `ADDRESS[/LENGTH]` that is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkError {
    Address,
    /// The prefix length is not a number up to `max`.
    PrefixLength {
        max: u8,
    },
}

fn without_brackets(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

/// Resolves `HOST[:PORT]`. An IPv6 address needs brackets only if a port follows it.
pub fn resolve(text: &str, default_port: u16) -> io::Result<SocketAddr> {
    let host = without_brackets(text);
    let has_port = text.contains(':') && host.parse::<IpAddr>().is_err();
    let found =
        if has_port { text.to_socket_addrs() } else { (host, default_port).to_socket_addrs() };
    found?.next().ok_or_else(|| io::Error::other("the name has no address"))
}

/// Parses `ADDRESS[/LENGTH]`. Without a length, the network holds that one address.
///
/// An IPv4-mapped network becomes the IPv4 one, so look addresses up in their canonical form.
pub fn parse_network(text: &str) -> Result<IpNet, NetworkError> {
    let (address, length) = text.split_once('/').map_or((text, None), |it| (it.0, Some(it.1)));
    let ip: IpAddr = without_brackets(address).parse().or(Err(NetworkError::Address))?;
    let max = IpNet::from(ip).max_prefix_len();
    let length = length.map_or(Some(max), |length| length.parse().ok());
    let network = length.and_then(|length| match ip.to_canonical() {
        ipv4 if ipv4 != ip && length >= 96 => IpNet::new(ipv4, length - 96).ok(),
        _ => IpNet::new(ip, length).ok(),
    });
    network.ok_or(NetworkError::PrefixLength { max })
}
