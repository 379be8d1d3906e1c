//! One socket, from `socket` to `close`.

use std::any::Any;
use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use libc::SOL_SOCKET;
use softverbs_os::lock;
use softverbs_os::readiness::SpillableFd;
use softverbs_sdp::{self as sdp, Description, HeldSignals, Manner, Stream, in_family};

use super::listener::{Connection, Listener};
use super::options::{SHOWS_V6, StoredOptions, backlog, default_options};
use super::stacks::{sdp_errno, stack_for};
use super::tcp;
use crate::address::{self, SockAddr};
use crate::errno::{Errno, FAULT, INVALID, Result, WOULD_BLOCK, invalid, unsupported};
use crate::sockets::common::{
    AF_SDP, Identity, NATIVE, OptionKey, OptionOutput, TCP_ESTABLISHED, shutdown_direction,
};
use crate::sockets::family::{Accepted, Incoming, Opened, Outgoing, Socket, WaitOn};

const NOT_CONNECTED: Errno = Errno(libc::ENOTCONN);
/// The descriptor needs these options too, for when it carries the data.
const DESCRIPTOR_OPTIONS: [c_int; 2] = [libc::SO_OOBINLINE, libc::SO_RCVLOWAT];
const SIOCATMARK: c_ulong = 0x8905;

/// What a socket has until it connects or listens.
#[derive(Default)]
struct Unconnected {
    socket: Option<sdp::Socket>,
    bound: Option<sdp::Listener>,
    /// The TCP port that is reserved as the stream's source port.
    port: Option<SpillableFd>,
}

#[derive(Default)]
pub(super) struct Sdp {
    identity: Identity,
    idle: Mutex<Unconnected>,
    /// What it is bound to, though a forked child does not have the port.
    bound: OnceLock<SocketAddr>,
    stream: OnceLock<Stream>,
    pub listener: OnceLock<Listener>,
    /// This side's address and the peer's. Without a stream, another process is relaying it.
    addresses: OnceLock<(SocketAddr, SocketAddr)>,
    is_v6: AtomicBool,
    is_shared: AtomicBool,
    /// Whether its descriptor can no longer connect or listen: the program has been told that
    /// connecting has failed, or it is a parent's.
    needs_renewal: AtomicBool,
    options: StoredOptions,
}

/// Programs written for SDP also put `AF_SDP` in their IPv4 addresses.
fn parse(bytes: &[u8]) -> Result<SocketAddr> {
    if address::family(bytes) != Some(AF_SDP) {
        return address::parse(bytes);
    }
    address::parse(&[&(libc::AF_INET as u16).to_ne_bytes(), &bytes[2..]].concat())
}

impl Sdp {
    fn blank(identity: Identity, options: StoredOptions) -> Self {
        let is_v6 = (identity.domain == libc::AF_INET6).into();
        Self { identity, is_v6, options, ..Self::default() }
    }

    /// A socket with the same binding and options, which has no descriptor yet.
    fn unconnected_copy(&self) -> Self {
        let (bound, is_v6) = (self.bound.clone(), self.is_v6.load(Relaxed).into());
        Self { bound, is_v6, ..Self::blank(self.identity, self.options.clone()) }
    }

    fn with_new_descriptor(self) -> Result<(OwnedFd, Self)> {
        let mut socket = sdp::Socket::new()?;
        let descriptor = socket.take_descriptor()?;
        lock(&self.idle).socket = Some(socket);
        Ok((descriptor, self))
    }

    pub fn new(identity: Identity) -> Result<(OwnedFd, Self)> {
        Self::blank(identity, StoredOptions::default()).with_new_descriptor()
    }

    pub fn connected(
        identity: Identity,
        stream: Stream,
        options: StoredOptions,
    ) -> Result<(OwnedFd, Self)> {
        let descriptor = stream.take_descriptor()?;
        let this = Self { stream: stream.into(), ..Self::blank(identity, options) };
        this.apply_options(Some(descriptor.as_fd()));
        Ok((descriptor, this))
    }

    pub fn holding(self, port: SpillableFd) -> Self {
        lock(&self.idle).port = Some(port);
        self
    }

    pub fn listening(identity: Identity, listener: Listener, options: StoredOptions) -> Self {
        Self { listener: listener.into(), ..Self::blank(identity, options) }
    }

    pub fn described(found: Description) -> Self {
        let identity = Identity::tcp((found.label & !SHOWS_V6).into());
        let is_v6 = found.label & SHOWS_V6 != 0;
        let this = Self { is_v6: is_v6.into(), ..Self::blank(identity, StoredOptions::default()) };
        match found.peer {
            Some(peer) => _ = this.addresses.set(in_family((found.local, peer), is_v6)),
            None => _ = this.listener.set(Listener::new(found.local, None)),
        }
        this
    }

    pub fn of(socket: &dyn Socket) -> Option<&Self> {
        (socket as &dyn Any).downcast_ref()
    }

    pub fn is_stream(&self) -> bool {
        self.stream.get().is_some()
    }

    /// Whether another process may have its descriptor, or the descriptor carries the data.
    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed) || self.stream.get().is_some_and(Stream::is_shared)
    }

    /// Passes the options on to the stream, and to the descriptor if one is given.
    fn apply_options(&self, descriptor: Option<BorrowedFd<'_>>) {
        let number = |name| self.options.number(SOL_SOCKET, name);
        for name in DESCRIPTOR_OPTIONS.into_iter().filter(|&it| number(it) != 0) {
            descriptor
                .map(|it| tcp::set_option(it, (SOL_SOCKET, name), &number(name).to_ne_bytes()));
        }
        if let Some(stream) = self.stream.get() {
            stream.set_reset_on_close(self.options.linger() == Some(Duration::ZERO));
            if let low_water @ 1.. = number(libc::SO_RCVLOWAT) {
                stream.set_low_water(low_water as usize);
            }
        }
    }

    fn stream(&self, otherwise: Errno) -> Result<&Stream> {
        self.stream.get().ok_or(if self.addresses.get().is_some() { NATIVE } else { otherwise })
    }

    /// Adds the stream's reason for a failure, for `--explain`.
    fn explained<T>(stream: &Stream, outcome: std::io::Result<T>) -> Result<T> {
        outcome.map_err(|error| match sdp_errno(error) {
            errno @ (WOULD_BLOCK | NATIVE) => errno,
            errno => stream.failure().map_or(errno, |cause| errno.because(cause)),
        })
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.addresses.get().copied().or_else(|| {
            let addresses = self.stream.get()?.addresses().ok()?;
            Some(*self.addresses.get_or_init(|| in_family(addresses, self.is_v6.load(Relaxed))))
        })
    }

    fn bind_options(&self) -> sdp::Options {
        sdp::Options::new().v6_only(self.options.is_v6_only())
    }

    /// Claims a port to listen on, for a socket that holds none: it is unbound, or a forked
    /// child's, whose exiting parent may have yet to give up the port.
    fn take_port(&self) -> Result<sdp::Listener> {
        let address = self.bound.get().copied().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        let stack = stack_for(address.ip())?;
        Ok(sdp::retry_while_in_use(|| stack.bind_with(address, &self.bind_options()))?)
    }

    fn take_error(&self, stream: &Stream) -> Option<Errno> {
        let errno = Self::explained::<()>(stream, Err(stream.take_error()?)).err();
        self.needs_renewal.store(self.addresses().is_none(), Relaxed);
        errno
    }
}

impl Socket for Sdp {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn renewed(&self) -> Option<Result<Opened>> {
        self.needs_renewal.load(Relaxed).then(|| {
            let (descriptor, fresh) = self.unconnected_copy().with_new_descriptor()?;
            lock(&fresh.idle).bound = lock(&self.idle).bound.take();
            Ok((descriptor, Arc::new(fresh) as _))
        })
    }

    fn is_relayed(&self) -> bool {
        self.stream.get().map_or_else(|| self.addresses.get().is_some(), Stream::is_shared)
    }

    fn refresh(&self, descriptor: BorrowedFd<'_>) {
        self.stream.get().inspect(|stream| stream.refresh(descriptor));
        self.listener.get().inspect(|listener| listener.refresh(descriptor));
    }

    fn bind(&self, address: &[u8]) -> Result<()> {
        let (address, mut idle) = (parse(address)?, lock(&self.idle));
        if idle.socket.is_none() || self.bound.get().is_some() {
            return Err(invalid("the socket has an address already"));
        }
        let bound =
            idle.bound.insert(stack_for(address.ip())?.bind_with(address, &self.bind_options())?);
        self.bound.get_or_init(|| bound.local_address());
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
        let source = self.bound.get().copied().or_else(|| {
            let any = IpAddr::from(Ipv4Addr::UNSPECIFIED);
            let (port, number) = tcp::reserve_port(any).ok()?;
            idle.port = Some(port);
            Some((any, number).into())
        });
        let chosen = source.map(|it| it.ip()).filter(|ip| !ip.is_unspecified());
        let stack = stack_for(chosen.unwrap_or(to.ip()))?;
        let is_v6 = self.is_v6.fetch_or(to.is_ipv6(), Relaxed) || to.is_ipv6();
        let options =
            source.into_iter().fold(default_options(self.identity, is_v6), sdp::Options::source);
        let stream = idle.socket.take().ok_or(INVALID)?.connect(&stack, to, &options);
        let stream = stream.inspect_err(|_| self.needs_renewal.store(true, Relaxed))?;
        let stream = self.stream.get_or_init(|| stream);
        self.apply_options(None);
        if self.is_shared.load(Relaxed) {
            stream.share_once_connected();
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
            let listener = self.listener.get().ok_or_else(|| invalid("the socket is connected"))?;
            return listener.set_backlog(asked);
        }
        let own = idle.bound.take().map_or_else(|| self.take_port(), Ok)?;
        let address = own.local_address();
        let options = default_options(self.identity, address.is_ipv6()).backlog(backlog(asked));
        let options = options.v6_only(address.is_ipv6() && self.options.is_v6_only());
        own.listen(idle.socket.take().ok_or(INVALID)?, &options)?;
        if self.is_shared.load(Relaxed) {
            own.share();
        }
        self.listener.get_or_init(|| Listener::new(address, Some(own)));
        Ok(())
    }

    fn accept(&self, descriptor: BorrowedFd<'_>) -> Result<Accepted> {
        let listener = self.listener.get().ok_or_else(|| invalid("the socket is not listening"))?;
        let (descriptor, socket) = match listener.accept(descriptor)? {
            Connection::Tcp(descriptor, peer) => return Ok(Accepted::Ordinary(descriptor, peer)),
            Connection::Own(stream) => {
                Self::connected(self.identity, stream, self.options.clone())?
            }
            Connection::Shared(shared) => {
                let socket = Self { addresses: shared.addresses.into(), ..self.unconnected_copy() };
                socket.apply_options(Some(shared.descriptor.as_fd()));
                (shared.descriptor, socket)
            }
        };
        Ok(Accepted::Ours((descriptor, Arc::new(socket))))
    }

    fn shutdown(&self, descriptor: BorrowedFd<'_>, how: c_int) -> Result<()> {
        let how = shutdown_direction(how)?;
        match self.listener.get() {
            Some(_) if how == Shutdown::Write => {}
            Some(listener) => listener.shut(descriptor),
            None => self.stream(NOT_CONNECTED)?.shutdown(how).map_err(sdp_errno)?,
        }
        Ok(())
    }

    fn local_address(&self) -> Result<SockAddr> {
        let known = self.addresses().map(|it| it.0).or(self.listener.get().map(|it| it.address));
        Ok(known.or(self.bound.get().copied()).unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()).into())
    }

    fn peer_address(&self) -> Result<SockAddr> {
        Ok(self.addresses().ok_or(NOT_CONNECTED)?.1.into())
    }

    fn send(&self, message: &Outgoing<'_>) -> Result<usize> {
        // A Unix socket has urgent data as TCP has, and a relay passes it on.
        if message.flags & libc::MSG_OOB != 0 {
            self.stream.get().inspect(|stream| stream.share());
        }
        let manner = match message {
            Outgoing { waits_forever: true, .. } => Manner::Patient,
            Outgoing { blocks: true, .. } => Manner::Blocking,
            _ => Manner::Polling,
        };
        let stream = self.stream(Errno(libc::EPIPE))?;
        let sent = Self::explained(stream, stream.try_send(message.data, manner));
        if message.is_continued && sent == Err(Errno(libc::ECONNRESET)) {
            stream.put_back_error();
        }
        sent
    }

    fn receive(&self, message: &mut Incoming<'_, '_>) -> Result<usize> {
        if message.flags & libc::MSG_ERRQUEUE != 0 {
            let refusal = || invalid("there is no queue of errors");
            return Err(if message.blocks { refusal() } else { WOULD_BLOCK });
        }
        let manner = if message.blocks { Manner::Patient } else { Manner::Polling };
        let stream = self.stream(NOT_CONNECTED)?;
        if message.flags & libc::MSG_OOB != 0 {
            // If urgent data had come, the stream would be shared, and the call left to the kernel.
            return stream.queued().map_err(sdp_errno).and(Err(invalid("there is no urgent data")));
        }
        if message.flags & libc::MSG_PEEK == 0 {
            return Self::explained(stream, stream.try_receive(message.data, manner));
        }
        let waits_for_all = message.blocks && message.flags & libc::MSG_WAITALL != 0;
        let is_whole = !waits_for_all || stream.has_input(message.capacity());
        let seen = Self::explained(stream, stream.try_peek(message.data, manner))?;
        if is_whole || seen == message.capacity() { Ok(seen) } else { Err(WOULD_BLOCK) }
    }

    fn before_sleep(&self, events: c_short) -> Result<WaitOn> {
        self.stream.get().inspect(|stream| stream.prepare_to_sleep(events == libc::POLLOUT));
        Ok(WaitOn::Descriptor)
    }

    fn attend(&self, now: Instant, may_sleep: bool) -> bool {
        self.stream.get().is_some_and(|stream| stream.attend(now, may_sleep))
    }

    fn stop_attending(&self) {
        self.stream.get().inspect(|stream| stream.stop_attending());
    }

    fn shown_events(&self) -> c_short {
        self.stream.get().map_or(0, Stream::shown_events)
    }

    fn set_option(&self, key: OptionKey, value: &[u8]) -> Result<()> {
        if key == (SOL_SOCKET, libc::SO_ZEROCOPY) {
            return Err(unsupported("no notifications of MSG_ZEROCOPY would come"));
        }
        if let Some(tcp) = self.listener.get().and_then(Listener::tcp) {
            return tcp::set_option(tcp, key, value).map(|()| self.options.note(tcp, key));
        }
        self.options.set(key, value)?;
        self.apply_options(None);
        if key.0 == SOL_SOCKET && DESCRIPTOR_OPTIONS.contains(&key.1) {
            Err(NATIVE)
        } else {
            Ok(())
        }
    }

    fn option(&self, key: OptionKey, output: &mut OptionOutput<'_>) -> Result<c_int> {
        let number = match key {
            (SOL_SOCKET, libc::SO_ACCEPTCONN) => self.listener.get().is_some().into(),
            (SOL_SOCKET, libc::SO_ERROR) if self.is_relayed() => return Err(NATIVE),
            (SOL_SOCKET, libc::SO_ERROR) => {
                self.stream.get().and_then(|it| self.take_error(it)).map_or(0, |errno| errno.0)
            }
            _ => {
                match self.listener.get().and_then(Listener::tcp) {
                    Some(tcp) => output.len = tcp::option(tcp, key, output.buffer)?,
                    None => self.options.get(key, output)?,
                }
                if key == (libc::IPPROTO_TCP, libc::TCP_INFO) && self.addresses().is_some() {
                    output.buffer.iter_mut().take(1).for_each(|state| *state = TCP_ESTABLISHED);
                }
                return Ok(0);
            }
        };
        Ok(output.put(&c_int::to_ne_bytes(number)))
    }

    unsafe fn ioctl(&self, request: c_ulong, argument: *mut c_void) -> Result<c_int> {
        let queued = || match self.stream(NOT_CONNECTED) {
            Err(NOT_CONNECTED) => Ok((0, 0)),
            stream => stream?.queued().map_err(sdp_errno),
        };
        let answer = match request {
            libc::FIONREAD => queued()?.0,
            libc::TIOCOUTQ => queued()?.1,
            SIOCATMARK => queued().and(Ok(0))?,
            // Any socket answers the requests about interfaces.
            _ => return Err(NATIVE),
        };
        // SAFETY: each of those requests takes an `int`.
        *unsafe { argument.cast::<c_int>().as_mut() }.ok_or(FAULT)? = answer as c_int;
        Ok(0)
    }

    fn before_close(&self, descriptor: BorrowedFd<'_>) {
        if self.options.linger() == Some(Duration::ZERO) && self.is_relayed() {
            let _ = sdp::reset_on_close(descriptor);
        }
    }

    fn close(&self) {
        let _held = HeldSignals::new();
        self.listener.get().inspect(|listener| listener.close());
        let idle = std::mem::take(&mut *lock(&self.idle));
        drop(idle);
        let Some(stream) = self.stream.get() else { return };
        if let Some(limit) = self.options.linger().filter(|limit| !limit.is_zero()) {
            let _ = stream.wait_delivered(limit);
        }
        stream.close();
    }

    fn share(&self, descriptor: BorrowedFd<'_>) {
        let _held = HeldSignals::new();
        self.is_shared.store(true, Relaxed);
        self.stream.get().inspect(|stream| stream.share());
        self.listener.get().inspect(|listener| listener.share(descriptor));
        self.refresh(descriptor);
        // A child cannot ask the stream for these.
        self.addresses();
    }

    fn pass(&self, descriptor: BorrowedFd<'_>) {
        self.share(descriptor);
        self.listener.get().inspect(|listener| listener.pass(descriptor));
    }

    fn inherit(&self, _: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        let replacement = Self { addresses: self.addresses.clone(), ..self.unconnected_copy() };
        match self.listener.get() {
            Some(listener) => _ = replacement.listener.set(listener.inherit()?),
            None => replacement.needs_renewal.store(replacement.addresses.get().is_none(), Relaxed),
        }
        Ok(Arc::new(replacement))
    }

    unsafe fn disown(&self) {
        self.listener.get().inspect(|listener| listener.disown());
    }
}
