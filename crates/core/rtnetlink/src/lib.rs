//! Requests to the kernel's routing, by rtnetlink(7), since the `ip` program may be absent.
//!
//! ```
//! let socket = softverbs_rtnetlink::Socket::open()?;
//! assert_eq!(socket.index_of("lo")?, 1);
//! # std::io::Result::Ok(())
//! ```

#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::OwnedFd;

pub use netlink_packet_core as packet;
pub use netlink_packet_route as route;
use packet::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use packet::{NetlinkBuffer, NetlinkMessage};
use route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use route::{AddressFamily, RouteNetlinkMessage};
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The kernel sends no longer a datagram to a reader whose buffer has this length.
const REPLY_LEN: usize = 32 << 10;

pub fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The messages of one datagram.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(bytes).ok()?;
        bytes = bytes.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub fn open() -> Result<OwnedFd> {
    net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// Makes requests in the network namespace in which it was opened.
pub struct Socket {
    socket: OwnedFd,
    sequence: u32,
    reply: Box<[u8]>,
}

impl Socket {
    pub fn open() -> Result<Self> {
        Ok(Self { socket: open()?, sequence: 0, reply: vec![0; REPLY_LEN].into() })
    }

    pub fn index_of(&self, interface: &str) -> Result<u32> {
        net::netdevice::name_to_index(&self.socket, interface)
    }

    /// Returns what `parse` makes of each reply. The kernel replies within `send`, so nothing waits.
    pub fn request<T>(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut message = NetlinkMessage::from(message);
        message.header.flags = flags | NLM_F_REQUEST | NLM_F_ACK;
        message.header.sequence_number = self.sequence;
        message.finalize();
        let (mut bytes, mut parsed) = (vec![0; message.buffer_len()], Vec::new());
        message.serialize(&mut bytes);
        net::send(&self.socket, &bytes, SendFlags::empty())?;
        loop {
            let (len, _) = net::recv(&self.socket, &mut *self.reply, RecvFlags::DONTWAIT)?;
            let replies = messages(&self.reply[..len]);
            for reply in replies.filter(|reply| reply.sequence_number() == self.sequence) {
                if let NLMSG_ERROR | NLMSG_DONE = reply.message_type() {
                    return match reply.payload().first_chunk().copied().map(i32::from_ne_bytes) {
                        Some(error @ -4095..0) => Err(Errno::from_raw_os_error(-error)),
                        _ => Ok(parsed),
                    };
                }
                parsed.extend(parse(reply.payload()));
            }
        }
    }

    /// Makes a request whose only answer is whether it worked.
    pub fn change(&mut self, message: RouteNetlinkMessage, flags: u16) -> Result<()> {
        self.request(message, flags, |_| Some(())).map(drop)
    }

    /// Gives the interface `index` an address, which can be used at once.
    pub fn add_address(&mut self, index: u32, ip: IpAddr, prefix_len: u8) -> Result<()> {
        let mut message = AddressMessage::default();
        (message.header.family, message.header.prefix_len) = (family(ip), prefix_len);
        (message.header.index, message.header.flags) = (index, AddressHeaderFlags::Nodad);
        message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        self.change(RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
    }
}
