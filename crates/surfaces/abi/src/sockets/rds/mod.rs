//! `AF_RDS`, translated onto `softverbs-rds`.

mod control;
mod info;
mod options;

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;
use std::time::UNIX_EPOCH;

use softverbs::keeper::{Channel, lock};
use softverbs_rds::{Datagram, Message, Notification, Received};

use self::control::{Attachments, SOL_RDS};
use super::common::{Identity, OptionKey, OptionOutput, timeval_bytes};
use super::family::{Incoming, Opened, Outgoing, Socket, WaitOn};
use crate::address::{self, SockAddr};
use crate::errno::{Errno, FAULT, INVALID, Result, UNSUPPORTED, WOULD_BLOCK};

const SIOCRDSSETTOS: c_ulong = 0x89e0;
const SIOCRDSGETTOS: c_ulong = 0x89e1;
const CONGESTED: Errno = Errno(libc::ENOBUFS);

thread_local! {
    /// The port that this thread's send has found congested.
    static CONGESTED_PORT: Cell<Option<SocketAddr>> = const { Cell::new(None) };
    /// Whether this thread has slept for such a port since its last send.
    static HAS_SLEPT: Cell<bool> = const { Cell::new(false) };
}

struct Rds {
    socket: softverbs_rds::Socket,
    /// What each thread sleeps on while a port is congested. If a signal interrupts the thread, its
    /// entry stays until its next send.
    congestion_waits: Mutex<HashMap<ThreadId, Channel>>,
}

pub(super) fn open(_domain: c_int, kind: c_int, protocol: c_int) -> Result<Opened> {
    if (kind, protocol) != (libc::SOCK_SEQPACKET, 0) {
        return Err(Errno(libc::ESOCKTNOSUPPORT));
    }
    let socket = softverbs_rds::Socket::new()?;
    Ok((socket.as_fd().try_clone_to_owned()?, Rds::new(socket)))
}

/// RDS has no use for the short IPv6 address of RFC 2133.
fn parse(bytes: &[u8]) -> Result<SocketAddr> {
    let parsed = address::parse(bytes)?;
    if parsed.is_ipv6() && bytes.len() < size_of::<libc::sockaddr_in6>() {
        Err(INVALID)
    } else {
        Ok(parsed)
    }
}

impl Rds {
    fn new(socket: softverbs_rds::Socket) -> Arc<Self> {
        Arc::new(Self { socket, congestion_waits: Mutex::default() })
    }

    fn put_notifications(&self, first: Notification, message: &mut Incoming<'_, '_>) -> Result<()> {
        let mut next = Some(first);
        while let Some(Notification { token, status }) = next {
            let record =
                [&token.to_ne_bytes()[..], &(status as i32).to_ne_bytes(), &[0; 4]].concat();
            message.put_control(SOL_RDS, control::RDMA_STATUS, &record);
            let has_room = message.control_room() >= size_of::<libc::cmsghdr>() + record.len();
            next = if has_room { self.socket.take_notification()? } else { None };
        }
        Ok(())
    }
}

/// Reports a datagram's sender, control messages and flags, and returns the call's result.
fn describe(datagram: &Datagram, message: &mut Incoming<'_, '_>) -> usize {
    message.from = Some(datagram.from.into());
    if let Some(cookie) = datagram.cookie {
        message.put_control(SOL_RDS, control::RDMA_DEST, &cookie.0.to_ne_bytes());
    }
    if let Some(time) = datagram.time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()) {
        message.put_control(libc::SOL_SOCKET, libc::SCM_TIMESTAMP, &timeval_bytes(time));
    }
    let capacity = message.capacity();
    if datagram.len > capacity {
        message.result_flags |= libc::MSG_TRUNC;
    }
    if message.flags & libc::MSG_TRUNC == 0 { datagram.len.min(capacity) } else { datagram.len }
}

impl Socket for Rds {
    fn identity(&self) -> Identity {
        Identity { domain: libc::AF_RDS, kind: libc::SOCK_SEQPACKET, protocol: 0 }
    }

    fn bind(&self, address: &[u8]) -> Result<()> {
        Ok(self.socket.bind_to(parse(address).or(Err(INVALID))?)?)
    }

    fn connect(&self, address: &[u8]) -> Result<()> {
        let peer = parse(address)?;
        let ip = peer.ip().to_canonical();
        if peer.is_ipv6() && (ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
        {
            return Err(Errno(libc::EPROTOTYPE));
        }
        Ok(self.socket.connect(peer)?)
    }

    fn local_address(&self) -> Result<SockAddr> {
        Ok(match (self.socket.local_address(), self.socket.peer_address()) {
            (Some(bound), _) => bound.into(),
            (None, Some(SocketAddr::V4(_))) => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into(),
            (None, Some(SocketAddr::V6(_))) => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)).into(),
            (None, None) => SockAddr::from_bytes(&[0; size_of::<libc::sockaddr_in>()]),
        })
    }

    fn peer_address(&self) -> Result<SockAddr> {
        self.socket.peer_address().map(SockAddr::from).ok_or(Errno(libc::ENOTCONN))
    }

    fn send(&self, outgoing: &Outgoing<'_>) -> Result<usize> {
        if outgoing.flags & !(libc::MSG_DONTWAIT | libc::MSG_ZEROCOPY) != 0 {
            return Err(UNSUPPORTED);
        }
        if HAS_SLEPT.take() {
            lock(&self.congestion_waits).remove(&std::thread::current().id());
        }
        let to = outgoing.to.map(|to| parse(to).or(Err(INVALID))).transpose()?;
        // `MSG_ZEROCOPY` needs a cookie, and that needs `SO_ZEROCOPY`, which is refused.
        if outgoing.flags & libc::MSG_ZEROCOPY != 0 {
            return Err(INVALID);
        }
        let message = Message::gathered(outgoing.data);
        let message = if let Some(to) = to { message.to(to) } else { message };
        let (message, attachments) = Attachments::add(&self.socket, message, outgoing)?;
        let sent = if outgoing.blocks {
            self.socket.offer(&message)
        } else {
            self.socket.try_send(&message)
        };
        let sent = sent.map_err(Errno::from).inspect(|_| attachments.keep());
        let is_congested = outgoing.blocks && sent == Err(CONGESTED);
        CONGESTED_PORT
            .set(is_congested.then(|| to.or_else(|| self.socket.peer_address())).flatten());
        if is_congested { Err(WOULD_BLOCK) } else { sent }
    }

    fn receive(&self, message: &mut Incoming<'_, '_>) -> Result<usize> {
        if message.flags & libc::MSG_OOB != 0 {
            return Ok(0);
        }
        if message.flags & libc::MSG_ERRQUEUE != 0 {
            return Err(WOULD_BLOCK);
        }
        match self.socket.look(message.data, message.flags & libc::MSG_PEEK != 0)? {
            Some(Received::Message(datagram)) => return Ok(describe(&datagram, message)),
            Some(Received::Notification(first)) => self.put_notifications(first, message)?,
            Some(Received::Uncongested(ports)) => {
                message.put_control(SOL_RDS, control::CONG_UPDATE, &ports.to_ne_bytes());
            }
            None if message.blocks => return Err(WOULD_BLOCK),
            None => return self.socket.rest().map_err(Errno::from).and(Err(WOULD_BLOCK)),
        }
        Ok(0)
    }

    fn before_sleep(&self, events: c_short) -> Result<WaitOn> {
        if events == libc::POLLIN {
            self.socket.rest()?;
        } else if let Some(port) = CONGESTED_PORT.take() {
            let Some(relief) = self.socket.relief(port)? else { return Ok(WaitOn::Nothing) };
            let sleep = WaitOn::Other(relief.as_fd().as_raw_fd());
            lock(&self.congestion_waits).insert(std::thread::current().id(), relief);
            HAS_SLEPT.set(true);
            return Ok(sleep);
        }
        Ok(WaitOn::Descriptor)
    }

    fn timed_out(&self) -> Errno {
        self.socket.rest().map_or_else(Errno::from, |()| Errno(libc::ETIMEDOUT))
    }

    fn set_option(&self, key: OptionKey, value: &[u8]) -> Result<()> {
        options::set(&self.socket, key, value)
    }

    fn option(&self, key: OptionKey, output: &mut OptionOutput<'_>) -> Result<c_int> {
        if key.0 == SOL_RDS && info::NAMES.contains(&key.1) {
            return info::get(key.1, output);
        }
        let answer = options::get(&self.socket, key)?;
        if key.0 == SOL_RDS && output.buffer.len() < size_of::<c_int>() {
            return Err(INVALID);
        }
        Ok(output.put(&answer.to_ne_bytes()))
    }

    unsafe fn ioctl(&self, request: c_ulong, argument: *mut c_void) -> Result<c_int> {
        // SAFETY: both requests take null or a byte.
        let byte = || unsafe { argument.cast::<u8>().as_mut() }.ok_or(FAULT);
        match request {
            SIOCRDSSETTOS => self.socket.set_service_type(*byte()?)?,
            SIOCRDSGETTOS => *byte()? = self.socket.service_type(),
            _ => return Err(Errno(libc::ENOTTY)),
        }
        Ok(0)
    }

    fn can_be_passed(&self) -> bool {
        false
    }

    fn inherit(&self, descriptor: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        Ok(Self::new(self.socket.inherit(descriptor)?))
    }

    unsafe fn disown(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.socket.disown() }
    }
}
