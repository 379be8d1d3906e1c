//! Sockets of RDMA netlink. As with the kernel, the replies are there when `send` returns.

use std::collections::VecDeque;
use std::ffi::{c_int, c_ulong, c_void};
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use softverbs_netlink::{Session, answer};
use softverbs_os::lock;

use super::common::{Identity, NO_SUCH_OPTION, OptionKey, OptionOutput, int};
use super::family::{Incoming, Opened, Outgoing, Socket};
use crate::address::{self, SockAddr};
use crate::errno::{Errno, Result, WOULD_BLOCK, require};
use crate::paths::adapters;

pub(super) const NETLINK_RDMA: c_int = 20;
const ADDRESS_LEN: usize = size_of::<libc::sockaddr_nl>();
/// The kernel's address.
const KERNEL: u32 = 0;

#[derive(Default)]
struct State {
    /// Its `port_id` is 0 until the socket is bound.
    session: Session,
    replies: VecDeque<Vec<u8>>,
    /// Whether the descriptor holds the byte that makes it readable.
    is_readable: bool,
}

struct Netlink {
    kind: c_int,
    state: Mutex<State>,
}

/// The descriptor is a Unix socket that is connected to itself.
pub(super) fn open(_: c_int, kind: c_int, _: c_int) -> Result<Opened> {
    if !matches!(kind, libc::SOCK_RAW | libc::SOCK_DGRAM) {
        return Err(Errno(libc::ESOCKTNOSUPPORT));
    }
    let descriptor =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&descriptor, &SocketAddrUnix::new_unnamed())?;
    net::connect(&descriptor, &net::getsockname(&descriptor)?)?;
    Ok((descriptor, Arc::new(Netlink { kind, state: Mutex::default() })))
}

fn address_of(port_id: u32) -> SockAddr {
    let family = (libc::AF_NETLINK as u16).to_ne_bytes();
    SockAddr::from_bytes(&[&family[..], &[0; 2], &port_id.to_ne_bytes(), &[0; 4]].concat())
}

fn port_id_in(address: &[u8]) -> Result<u32> {
    let is_valid =
        address.len() >= ADDRESS_LEN && address::family(address) == Some(libc::AF_NETLINK);
    require(is_valid, "the address is not a sockaddr_nl")?;
    Ok(u32::from_ne_bytes(address.as_chunks().0[1]))
}

fn require_kernel(address: &[u8]) -> Result<()> {
    if port_id_in(address)? == KERNEL { Ok(()) } else { Err(Errno(libc::ECONNREFUSED)) }
}

impl State {
    /// Linux gives a process's first socket its pid.
    fn bind_if_need_be(&mut self) {
        static BOUND: AtomicU32 = AtomicU32::new(0);
        if self.session.port_id == 0 {
            self.session.port_id = std::process::id() | BOUND.fetch_add(1, Relaxed) << 22;
        }
    }
}

impl Socket for Netlink {
    fn identity(&self) -> Identity {
        Identity { domain: libc::AF_NETLINK, kind: self.kind, protocol: NETLINK_RDMA }
    }

    fn refresh(&self, descriptor: BorrowedFd<'_>) {
        let mut state = lock(&self.state);
        if state.is_readable == state.replies.is_empty() {
            state.is_readable = !state.is_readable;
            let _ = match state.is_readable {
                true => net::send(descriptor, &[0], SendFlags::DONTWAIT).map(drop),
                false => net::recv(descriptor, &mut [0], RecvFlags::DONTWAIT).map(drop),
            };
        }
    }

    /// It may join groups, to which nothing is ever sent.
    fn bind(&self, address: &[u8]) -> Result<()> {
        let (port_id, mut state) = (port_id_in(address)?, lock(&self.state));
        if port_id != 0 {
            require([0, port_id].contains(&state.session.port_id), "the socket is bound already")?;
            state.session.port_id = port_id;
        }
        state.bind_if_need_be();
        Ok(())
    }

    fn connect(&self, address: &[u8]) -> Result<()> {
        require_kernel(address).map(|()| lock(&self.state).bind_if_need_be())
    }

    fn local_address(&self) -> Result<SockAddr> {
        Ok(address_of(lock(&self.state).session.port_id))
    }

    fn peer_address(&self) -> Result<SockAddr> {
        Ok(address_of(KERNEL))
    }

    fn send(&self, message: &Outgoing<'_>) -> Result<usize> {
        message.to.map_or(Ok(()), require_kernel)?;
        let datagram: Vec<u8> = message.data.iter().flat_map(|part| part.iter().copied()).collect();
        let (adapters, mut state) = (adapters()?, lock(&self.state));
        state.bind_if_need_be();
        let replies = answer(&datagram, &state.session, &adapters);
        state.replies.extend(replies);
        Ok(datagram.len())
    }

    fn receive(&self, message: &mut Incoming<'_, '_>) -> Result<usize> {
        let replies = &mut lock(&self.state).replies;
        let reply = replies.front().ok_or(WOULD_BLOCK)?;
        let (len, copied) = (reply.len(), reply.as_slice().read_vectored(message.data)?);
        if message.flags & libc::MSG_PEEK == 0 {
            replies.pop_front();
        }
        message.from = Some(address_of(KERNEL));
        message.result_flags = if copied < len { libc::MSG_TRUNC } else { 0 };
        Ok(if message.flags & libc::MSG_TRUNC == 0 { copied } else { len })
    }

    fn set_option(&self, (level, name): OptionKey, value: &[u8]) -> Result<()> {
        let session = &mut lock(&self.state).session;
        match (level, name) {
            (libc::SOL_NETLINK, libc::NETLINK_EXT_ACK) => {
                session.explains_errors = int(value)? != 0
            }
            (libc::SOL_NETLINK, libc::NETLINK_CAP_ACK) => session.caps_errors = int(value)? != 0,
            // The rest concern groups, overflows and checks of requests, and change nothing here.
            (libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP..=libc::NETLINK_GET_STRICT_CHK) => {}
            _ => return Err(NO_SUCH_OPTION),
        }
        Ok(())
    }

    fn option(&self, key: OptionKey, output: &mut OptionOutput<'_>) -> Result<c_int> {
        let session = lock(&self.state).session;
        let is_on = match key {
            (libc::SOL_NETLINK, libc::NETLINK_EXT_ACK) => session.explains_errors,
            (libc::SOL_NETLINK, libc::NETLINK_CAP_ACK) => session.caps_errors,
            _ => return Err(NO_SUCH_OPTION),
        };
        Ok(output.put(&c_int::from(is_on).to_ne_bytes()))
    }

    unsafe fn ioctl(&self, _: c_ulong, _: *mut c_void) -> Result<c_int> {
        Err(Errno(libc::ENOTTY))
    }

    fn can_be_passed(&self) -> bool {
        false
    }

    /// The replies that wait stay with the parent. So does the lock, if one of its threads had it.
    fn inherit(&self, _: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        let session = softverbs_os::try_lock(&self.state).map(|it| it.session).unwrap_or_default();
        Ok(Arc::new(Self {
            kind: self.kind,
            state: Mutex::new(State { session, ..State::default() }),
        }))
    }
}
