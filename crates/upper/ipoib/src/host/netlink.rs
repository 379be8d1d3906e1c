//! The few questions and orders that we have for the kernel's routing (rtnetlink(7)).

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Prefix;

/// A gateway of the other family, after two bytes that name it.
const RTA_VIA: u16 = 18;
/// The kernel fills no more than this at a time, for a reader that offers no more.
const ANSWER_LEN: usize = 32 << 10;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkMessage {
    family_and_type: u32,
    index: u32,
    flags: u32,
    change: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressMessage {
    family: u8,
    prefix_len: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteMessage {
    family: u8,
    destination_len: u8,
    source_len: u8,
    unused: [u8; 4],
    kind: u8,
    flags: u32,
}

/// Where on the link a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Neighbour(IpAddr),
    Everyone,
}

/// The family, and the bytes.
fn encode(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}

fn decode(bytes: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let body = bytes.get(size_of::<Header>()..header.len as usize)?;
        bytes = bytes.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        Some((header, body))
    })
}

fn attribute(mut bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(bytes).ok()?;
        let value = bytes.get(4..len.into())?;
        if kind == wanted {
            return Some(value);
        }
        bytes = bytes.get(usize::from(len).next_multiple_of(4)..)?;
    }
}

fn parse_address(body: &[u8], index: u32) -> Option<IpAddr> {
    let (message, rest) = AddressMessage::read_from_prefix(body).ok()?;
    // Where there are both, the second is the far end's.
    let local = attribute(rest, libc::IFA_LOCAL).or_else(|| attribute(rest, libc::IFA_ADDRESS));
    decode(local.filter(|_| message.index == index)?)
}

/// `None` if the destination is itself on the link.
fn parse_route(body: &[u8]) -> Option<Hop> {
    let (message, rest) = RouteMessage::read_from_prefix(body).ok()?;
    if message.kind == libc::RTN_BROADCAST {
        return Some(Hop::Everyone);
    }
    let gateway = attribute(rest, libc::RTA_GATEWAY).or_else(|| attribute(rest, RTA_VIA)?.get(2..));
    decode(gateway?).map(Hop::Neighbour)
}

/// For [`crate::fuzz`].
pub fn exercise(bytes: &[u8]) {
    for body in messages(bytes).map(|(_, body)| body).chain([bytes]) {
        let _ = (parse_address(body, 1), parse_route(body));
    }
}

fn open() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// Speaks of one interface, in the network namespace in which it was made.
pub struct Netlink {
    socket: OwnedFd,
    index: u32,
    sequence: u32,
    answer: Box<[u8]>,
}

impl Netlink {
    pub fn new(name: &str) -> Result<Self> {
        let socket = open()?;
        let index = net::netdevice::name_to_index(&socket, name)?;
        Ok(Self { socket, index, sequence: 0, answer: vec![0; ANSWER_LEN].into() })
    }

    /// Hands `take` the body of each answer. The kernel answers within the call that asks.
    fn ask(
        &mut self,
        (kind, flags): (u16, i32),
        message: &[u8],
        attributes: &[(u16, &[u8])],
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let mut body = message.to_vec();
        for &(kind, value) in attributes {
            body.extend([4 + value.len() as u16, kind].as_bytes().iter().chain(value));
            body.resize(body.len().next_multiple_of(4), 0);
        }
        self.sequence = self.sequence.wrapping_add(1);
        let len = (size_of::<Header>() + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let header = Header { len, kind, flags, sequence: self.sequence, port: 0 };
        net::send(&self.socket, &[header.as_bytes(), &body].concat(), SendFlags::empty())?;
        loop {
            let (len, _) = net::recv(&self.socket, &mut *self.answer, RecvFlags::DONTWAIT)?;
            let ours = messages(&self.answer[..len]).filter(|it| it.0.sequence == self.sequence);
            for (header, body) in ours {
                if !matches!(header.kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    take(body);
                    continue;
                }
                return match i32::read_from_prefix(body) {
                    Ok((error @ -4095..0, _)) => Err(Errno::from_raw_os_error(-error)),
                    _ => Ok(()),
                };
            }
        }
    }

    pub fn bring_up(&mut self, mtu: u32) -> Result<()> {
        let up = libc::IFF_UP as u32;
        let link = LinkMessage { index: self.index, flags: up, change: up, ..Default::default() };
        let attributes = [(libc::IFLA_MTU, mtu.as_bytes())];
        self.ask((libc::RTM_SETLINK, 0), link.as_bytes(), &attributes, |_| {})
    }

    /// Fails with `ENODEV` once the interface has left the namespace.
    pub fn mtu(&mut self) -> Result<u32> {
        let (link, mut mtu) = (LinkMessage { index: self.index, ..Default::default() }, None);
        self.ask((libc::RTM_GETLINK, 0), link.as_bytes(), &[], |body| {
            let rest = body.get(size_of::<LinkMessage>()..).unwrap_or_default();
            mtu = attribute(rest, libc::IFLA_MTU).and_then(|it| u32::read_from_bytes(it).ok());
        })?;
        mtu.ok_or(Errno::NODEV)
    }

    pub fn add_address(&mut self, prefix: Prefix) -> Result<()> {
        let (family, address) = encode(prefix.0.addr());
        let (prefix_len, index) = (prefix.0.prefix_len(), self.index);
        let flags = libc::IFA_F_NODAD as u8;
        let message = AddressMessage { family, prefix_len, flags, scope: 0, index };
        let request = (libc::RTM_NEWADDR, libc::NLM_F_CREATE | libc::NLM_F_REPLACE);
        let attributes = [(libc::IFA_LOCAL, &address[..]), (libc::IFA_ADDRESS, &address[..])];
        self.ask(request, message.as_bytes(), &attributes, |_| {})
    }

    pub fn addresses(&mut self) -> Result<Vec<IpAddr>> {
        let (index, mut all) = (self.index, Vec::new());
        let (request, message) = ((libc::RTM_GETADDR, libc::NLM_F_DUMP), AddressMessage::default());
        self.ask(request, message.as_bytes(), &[], |body| all.extend(parse_address(body, index)))?;
        Ok(all)
    }

    /// The next hop of a packet that leaves by the interface. `source` must be this host's.
    pub fn route(&mut self, source: Option<IpAddr>, destination: IpAddr) -> Result<Hop> {
        let ((family, to), from, index) = (encode(destination), source.map(encode), self.index);
        let mut attributes = vec![(libc::RTA_DST, &to[..]), (libc::RTA_OIF, index.as_bytes())];
        attributes.extend(from.as_ref().map(|(_, from)| (libc::RTA_SRC, &from[..])));
        let destination_len = to.len() as u8 * 8;
        let source_len = if source.is_some() { destination_len } else { 0 };
        let message = RouteMessage { family, destination_len, source_len, ..Default::default() };
        let mut hop = None;
        let take = |body: &[u8]| hop = parse_route(body);
        self.ask((libc::RTM_GETROUTE, 0), message.as_bytes(), &attributes, take)?;
        Ok(hop.unwrap_or(Hop::Neighbour(destination)))
    }
}

/// Becomes readable when a link, an address, a route or a rule changes.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn subscribe() -> Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        let (socket, mask) = (open()?, groups.iter().map(|group| 1 << (group - 1)).sum());
        net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        Ok(Self(socket))
    }

    /// What has changed is not read, so an overflow loses nothing.
    pub fn clear(&self) {
        while let Ok(_) | Err(Errno::NOBUFS) = net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT) {}
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
