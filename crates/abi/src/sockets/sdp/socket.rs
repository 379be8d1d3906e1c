//! One socket, from `socket` to `close`.

use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use libc::SOL_SOCKET;
use softverbs_engine::guest::{Fd, lock};
use softverbs_sdp::{self as sdp, Listener, Manner, Stream};

use super::door::Door;
use super::{AF_SDP, default_options, errno, stack_for, tcp};
use crate::export::{Errno, INVALID, Result};
use crate::reason::{invalid, unsupported};
use crate::sockets::options::put;
use crate::sockets::{
    Accepted, Address, FAULT, Identity, Incoming, NATIVE, Outgoing, Sleep, Socket, WOULD_BLOCK,
    address,
};

const NOT_CONNECTED: Errno = Errno(libc::ENOTCONN);
const SIOCATMARK: c_ulong = 0x8905;
/// Linux's default for `net.core.somaxconn`.
const MAX_BACKLOG: usize = 4096;

/// What a socket has until it connects or listens.
#[derive(Default)]
struct Idle {
    socket: Option<sdp::Socket>,
    bound: Option<Listener>,
}

pub(super) struct Sdp {
    identity: Identity,
    idle: Mutex<Idle>,
    stream: OnceLock<Stream>,
    door: OnceLock<Door>,
    /// This side's address and the peer's. Without a stream, another process is relaying it.
    addresses: OnceLock<(SocketAddr, SocketAddr)>,
    is_v6: AtomicBool,
    is_shared: AtomicBool,
    /// Whether the program has been told that connecting has failed.
    is_spent: AtomicBool,
    options: OnceLock<Fd>,
}

/// Programs of SDP's day also put `AF_SDP` in their IPv4 addresses.
fn parse(bytes: &[u8]) -> Result<SocketAddr> {
    if address::family(bytes) != Some(AF_SDP) {
        return address::parse(bytes);
    }
    address::parse(&[&(libc::AF_INET as u16).to_ne_bytes(), &bytes[2..]].concat())
}

pub(super) fn backlog(asked: c_int) -> usize {
    (asked as usize).min(MAX_BACKLOG) + 1
}

impl Sdp {
    fn blank(identity: Identity) -> Self {
        let (idle, stream, door, addresses, is_shared, is_spent, options) = Default::default();
        let is_v6 = (identity.domain == libc::AF_INET6).into();
        Self { identity, idle, stream, door, addresses, is_v6, is_shared, is_spent, options }
    }

    pub fn new(identity: Identity) -> Result<(OwnedFd, Self)> {
        let socket = sdp::Socket::new()?;
        let (descriptor, idle) = (socket.descriptor()?, Idle { socket: Some(socket), bound: None });
        Ok((descriptor, Self { idle: idle.into(), ..Self::blank(identity) }))
    }

    pub fn connected(identity: Identity, stream: Stream) -> Self {
        Self { stream: stream.into(), ..Self::blank(identity) }
    }

    pub fn relayed(identity: Identity, addresses: (SocketAddr, SocketAddr)) -> Self {
        Self { addresses: addresses.into(), ..Self::blank(identity) }
    }

    pub fn listening(identity: Identity, door: Door) -> Self {
        Self { door: door.into(), ..Self::blank(identity) }
    }

    /// Has a TCP socket keep the options.
    pub fn with_options(self, options: Fd) -> Self {
        Self { options: options.into(), ..self }
    }

    /// A fresh socket to take the place of one that has failed to connect, so that it can try again.
    pub fn renewed(&self) -> Option<Result<(OwnedFd, Self)>> {
        self.is_spent.load(Relaxed).then(|| {
            let (descriptor, mut fresh) = Self::new(self.identity)?;
            lock(&fresh.idle).bound = lock(&self.idle).bound.take();
            if let Some(options) = self.options.get() {
                fresh = fresh.with_options(Fd::open(|| options.as_fd().try_clone_to_owned())?);
            }
            Ok((descriptor, fresh))
        })
    }

    fn stream(&self, otherwise: Errno) -> Result<&Stream> {
        self.stream.get().ok_or(if self.addresses.get().is_some() { NATIVE } else { otherwise })
    }

    /// Whether it is a stream whose descriptor carries the data.
    pub fn is_relayed(&self) -> bool {
        self.addresses().is_some() && (self.stream.get().is_none() || self.is_shared.load(Relaxed))
    }

    /// Gives a failure its reason.
    fn explained<T>(stream: &Stream, outcome: std::io::Result<T>) -> Result<T> {
        outcome.map_err(|error| match errno(error) {
            errno @ (WOULD_BLOCK | NATIVE) => errno,
            errno => stream.failure().map_or(errno, |cause| errno.because(cause)),
        })
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.addresses.get().copied().or_else(|| {
            let (local, peer) = self.stream.get()?.addresses().ok()?;
            let in_our_family = |address: SocketAddr| match address.ip() {
                IpAddr::V4(ip) if self.is_v6.load(Relaxed) => {
                    (ip.to_ipv6_mapped(), address.port()).into()
                }
                _ => address,
            };
            Some(*self.addresses.get_or_init(|| (in_our_family(local), in_our_family(peer))))
        })
    }

    fn option_keeper(&self) -> Result<BorrowedFd<'_>> {
        if let Some(known) = self.known_option_keeper() {
            return Ok(known);
        }
        let new = Fd::open(tcp::new)?;
        Ok(self.options.get_or_init(|| new).as_fd())
    }

    fn known_option_keeper(&self) -> Option<BorrowedFd<'_>> {
        self.door.get().and_then(Door::tcp).or(self.options.get().map(AsFd::as_fd))
    }

    fn linger(&self) -> Option<Duration> {
        let mut value = [[0; size_of::<c_int>()]; 2];
        tcp::option(
            self.known_option_keeper()?,
            SOL_SOCKET,
            libc::SO_LINGER,
            value.as_flattened_mut(),
        )
        .ok()?;
        let [is_on, seconds] = value.map(u32::from_ne_bytes);
        (is_on != 0).then(|| Duration::from_secs(seconds.into()))
    }

    fn take_error(&self, stream: &Stream) -> Option<Errno> {
        let errno = Self::explained::<()>(stream, Err(stream.take_error()?)).err();
        self.is_spent.store(self.addresses().is_none(), Relaxed);
        errno
    }
}

impl Socket for Sdp {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn bind(&self, address: &[u8]) -> Result<()> {
        let (address, mut idle) = (parse(address)?, lock(&self.idle));
        if idle.socket.is_none() || idle.bound.is_some() {
            return Err(invalid("the socket has an address already"));
        }
        idle.bound = Some(stack_for(address.ip())?.bind(address)?);
        self.is_v6.store(address.is_ipv6(), Relaxed);
        Ok(())
    }

    fn connect(&self, address: &[u8]) -> Result<()> {
        let (to, mut idle) = (parse(address)?, lock(&self.idle));
        if idle.socket.is_none() {
            return Err(match self.stream.get().map(|_| self.connection()) {
                Some(Err(WOULD_BLOCK)) => Errno(libc::EALREADY),
                Some(Err(errno)) => errno,
                _ => Errno(libc::EISCONN),
            });
        }
        let source = idle.bound.as_ref().map(Listener::local_address);
        let stack = stack_for(
            source.map(|it| it.ip()).filter(|ip| !ip.is_unspecified()).unwrap_or(to.ip()),
        )?;
        let options = source.into_iter().fold(default_options(), sdp::Options::source);
        self.is_v6.fetch_or(to.is_ipv6(), Relaxed);
        let stream = idle.socket.take().ok_or(INVALID)?.connect(&stack, to, &options);
        let stream = stream.inspect_err(|_| self.is_spent.store(true, Relaxed))?;
        let stream = self.stream.get_or_init(|| stream);
        if self.is_shared.load(Relaxed) {
            stream.share();
        }
        Err(Errno(libc::EINPROGRESS))
    }

    fn connection(&self) -> Result<()> {
        let stream = self.stream(NOT_CONNECTED)?;
        let outcome = stream.addresses().map(drop).map_err(Errno::from);
        outcome.map_err(|errno| {
            if errno == WOULD_BLOCK { errno } else { self.take_error(stream).unwrap_or(errno) }
        })
    }

    fn listen(&self, asked: c_int) -> Result<()> {
        let mut idle = lock(&self.idle);
        if idle.socket.is_none() {
            return self.door.get().map(drop).ok_or_else(|| invalid("the socket is connected"));
        }
        let any = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let listener = match idle.bound.take() {
            Some(bound) => bound,
            None => stack_for(any.ip())?.bind(any)?,
        };
        let is_v6_only = listener.local_address().is_ipv6()
            && self.known_option_keeper().is_some_and(tcp::is_v6_only);
        let options = default_options().backlog(backlog(asked)).v6_only(is_v6_only);
        listener.listen(idle.socket.take().ok_or(INVALID)?, &options)?;
        let door = Door::new(listener)?;
        self.door.get_or_init(|| door);
        Ok(())
    }

    fn accept(&self) -> Result<Accepted> {
        self.door.get().ok_or_else(|| invalid("the socket is not listening"))?.accept(self.identity)
    }

    fn shutdown(&self, how: c_int) -> Result<()> {
        let how = match how {
            libc::SHUT_RD => Shutdown::Read,
            libc::SHUT_WR => Shutdown::Write,
            libc::SHUT_RDWR => Shutdown::Both,
            _ => return Err(invalid("how is not one of SHUT_RD, SHUT_WR and SHUT_RDWR")),
        };
        match self.door.get() {
            Some(_) if how == Shutdown::Write => {}
            Some(door) => door.shut(),
            None => self.stream(NOT_CONNECTED)?.shutdown(how).map_err(errno)?,
        }
        Ok(())
    }

    fn local_address(&self) -> Result<Address> {
        let bound = || lock(&self.idle).bound.as_ref().map(Listener::local_address);
        let known = self.addresses().map(|it| it.0).or(self.door.get().map(|it| it.address));
        Ok(known.or_else(bound).unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()).into())
    }

    fn peer_address(&self) -> Result<Address> {
        Ok(self.addresses().ok_or(NOT_CONNECTED)?.1.into())
    }

    fn send(&self, message: &Outgoing<'_>) -> Result<usize> {
        if message.flags & libc::MSG_OOB != 0 {
            return Err(unsupported("there is no urgent data"));
        }
        let manner = match message {
            Outgoing { is_patient: true, .. } => Manner::Patient,
            Outgoing { blocks: true, .. } => Manner::Blocking,
            _ => Manner::Polling,
        };
        let stream = self.stream(Errno(libc::EPIPE))?;
        Self::explained(stream, stream.try_send(message.data, manner))
    }

    fn receive(&self, message: &mut Incoming<'_, '_>) -> Result<usize> {
        if message.flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
            return Err(invalid("there is no urgent data, and no queue of errors"));
        }
        let manner = if message.blocks { Manner::Patient } else { Manner::Polling };
        let stream = self.stream(NOT_CONNECTED)?;
        if message.flags & libc::MSG_PEEK == 0 {
            return Self::explained(stream, stream.try_receive(message.data, manner));
        }
        Self::explained(stream, stream.try_peek(message.data, manner))
    }

    fn before_sleep(&self, events: c_short) -> Result<Sleep> {
        self.stream.get().inspect(|stream| stream.prepare_to_sleep(events == libc::POLLOUT));
        Ok(Sleep::Descriptor)
    }

    fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        tcp::set_option(self.option_keeper()?, level, name, value)
    }

    fn option(
        &self,
        level: c_int,
        name: c_int,
        value: &mut [u8],
        length: &mut usize,
    ) -> Result<c_int> {
        let number = match (level, name) {
            (SOL_SOCKET, libc::SO_ACCEPTCONN) => self.door.get().is_some().into(),
            (SOL_SOCKET, libc::SO_ERROR) => match self.stream(NOT_CONNECTED) {
                Err(NATIVE) => return Err(NATIVE),
                stream => stream.ok().and_then(|it| self.take_error(it)).map_or(0, |errno| errno.0),
            },
            _ => {
                *length = tcp::option(self.option_keeper()?, level, name, value)?;
                if let ((libc::IPPROTO_TCP, libc::TCP_INFO), [state, ..]) = ((level, name), value)
                    && self.addresses().is_some()
                {
                    *state = tcp::ESTABLISHED;
                }
                return Ok(0);
            }
        };
        put(value, length, &c_int::to_ne_bytes(number));
        Ok(0)
    }

    unsafe fn ioctl(&self, request: c_ulong, argument: *mut c_void) -> Result<c_int> {
        let queued = || match self.stream(NOT_CONNECTED) {
            Err(NOT_CONNECTED) => Ok((0, 0)),
            stream => stream?.queued().map_err(errno),
        };
        let answer = match request {
            libc::FIONREAD => queued()?.0,
            libc::TIOCOUTQ => queued()?.1,
            SIOCATMARK => 0,
            // Any socket answers the requests about interfaces.
            _ => return Err(NATIVE),
        };
        // SAFETY: each of those requests takes an `int`.
        *unsafe { argument.cast::<c_int>().as_mut() }.ok_or(FAULT)? = answer as c_int;
        Ok(0)
    }

    fn before_close(&self, descriptor: BorrowedFd<'_>) {
        if self.is_relayed() && self.linger() == Some(Duration::ZERO) {
            let _ = sdp::reset_on_close(descriptor);
        }
    }

    fn close(&self) {
        self.door.get().inspect(|door| door.close());
        let Some(stream) = self.stream.get() else { return };
        match self.linger() {
            Some(Duration::ZERO) if !self.is_shared.load(Relaxed) => stream.abort(),
            Some(limit) => drop(stream.wait_delivered(limit)),
            None => {}
        }
        stream.close();
    }

    fn share(&self) {
        self.is_shared.store(true, Relaxed);
        // A child cannot ask the stream for these.
        self.addresses();
        self.stream.get().inspect(|stream| stream.share());
        self.door.get().inspect(|door| door.share());
    }

    fn inherit(&self, _: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        Ok(Arc::new(match (self.door.get(), self.addresses.get()) {
            (Some(door), _) => Self::listening(self.identity, door.inherit()?),
            (None, Some(&addresses)) => Self::relayed(self.identity, addresses),
            (None, None) => {
                let reason = "only a socket that is connected or listening crosses a fork";
                return Err(Errno(libc::EBADF).because(reason));
            }
        }))
    }

    unsafe fn disown(&self) {
        // SAFETY: the caller's promise.
        self.door.get().inspect(|door| unsafe { door.disown() });
    }
}
