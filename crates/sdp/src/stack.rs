//! SDP on one device, and sockets that are not yet connected or listening.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Instant;

use rustix::io::Errno;
use softverbs::{ConnectOptions, Device, ErrorKind, ProtectionDomain, Target};
use softverbs_beacon::Beacon;
use softverbs_engine::guest::source_towards;

use crate::driver::{Driver, FLUSH_PATIENCE, Handshake};
use crate::link::Failure;
use crate::reactor::Reactor;
use crate::wire::{SHORT_HELLO_LEN, service_id};
use crate::{Listener, Options, Stream};

const FIRST_EPHEMERAL: u16 = 0x8000;
/// How many ports a listener that asks for any will try.
const TRIES: usize = 256;

/// What streams and listeners are made from. The reactor's watchers keep this, and not the stack.
pub(crate) struct Parts {
    pub domain: ProtectionDomain,
    pub reactor: Arc<Reactor>,
}

struct Owner {
    parts: Arc<Parts>,
    next_port: AtomicU16,
}

/// SDP on one device. Clones refer to the same one, and streams and listeners keep it alive.
///
/// Dropping the last waits while closed streams are getting their data across, and gives up once
/// a peer has taken none for ten seconds.
#[derive(Clone)]
pub struct Stack(Arc<Owner>);

impl Stack {
    /// Starts a thread, which takes over the device's [events](Device::events).
    ///
    /// # Errors
    ///
    /// If the device has failed, or descriptors or threads have run out.
    pub fn new(device: Device) -> io::Result<Self> {
        let parts =
            Parts { domain: device.create_domain()?, reactor: Reactor::start(device.events()?)? };
        Ok(Self(Arc::new(Owner { parts: Arc::new(parts), next_port: fastrand::u16(..).into() })))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.domain().device()
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.0.parts.domain
    }

    pub(crate) fn parts(&self) -> &Arc<Parts> {
        &self.0.parts
    }

    /// Whether it belongs to a parent process. A forked child must make its own.
    pub fn is_inherited(&self) -> bool {
        self.0.parts.reactor.is_inherited()
    }

    /// Connects with the default options, and waits for the handshake.
    ///
    /// # Errors
    ///
    /// Those of [`Socket::connect`] and [`Stream::wait_connected`].
    pub fn connect(&self, to: impl Into<SocketAddr>) -> io::Result<Stream> {
        let stream = Socket::new()?.connect(self, to.into(), &Options::new())?;
        stream.wait_connected().map(|()| stream)
    }

    /// Listens with the default options. Port 0 picks a free one.
    ///
    /// # Errors
    ///
    /// Those of [`Self::bind`].
    pub fn listen(&self, address: impl Into<SocketAddr>) -> io::Result<Listener> {
        let listener = self.bind(address.into())?;
        listener.listen(Socket::new()?, &Options::new()).map(|()| listener)
    }

    /// Takes a port, and refuses connections until [`Listener::listen`].
    ///
    /// # Errors
    ///
    /// `AddrInUse`, or `AddrNotAvailable` if the device does not have the address.
    pub fn bind(&self, mut address: SocketAddr) -> io::Result<Listener> {
        let picks = address.port() == 0;
        for _ in 0..if picks { TRIES } else { 1 } {
            if picks {
                address.set_port(self.ephemeral_port());
            }
            match self.device().listen(self.target(address)) {
                Ok(requests) => return Listener::new(self.clone(), requests, address),
                Err(error) if error.kind() == ErrorKind::AddressInUse => {}
                Err(error) if error.kind() == ErrorKind::Unreachable => {
                    return Err(Errno::ADDRNOTAVAIL.into());
                }
                Err(error) => return Err(Failure::of_set_up(&error).errno.into()),
            }
        }
        Err(Errno::ADDRINUSE.into())
    }

    /// Waits until the peers' devices have all that was written, or until `deadline`.
    pub fn flush(&self, deadline: Instant) {
        if !self.is_inherited() {
            self.parts().reactor.watchers().iter().for_each(|watcher| _ = watcher.flush(deadline));
        }
    }

    /// Closes every stream and listener, and waits as dropping does. For a process that is exiting.
    pub fn finish(&self) {
        self.0.finish();
    }

    fn ephemeral_port(&self) -> u16 {
        self.0.next_port.fetch_add(1, Relaxed) | FIRST_EPHEMERAL
    }

    /// Where the device lacks SDP's port space, as on iWARP, rdma_cm's for TCP stands in.
    fn target(&self, address: SocketAddr) -> Target {
        if self.device().capabilities().service_ids {
            Target::Service { address: address.ip().to_canonical(), id: service_id(address.port()) }
        } else {
            Target::Socket(address)
        }
    }
}

impl Owner {
    fn finish(&self) {
        if !self.parts.reactor.is_inherited() {
            let (watchers, deadline) =
                (self.parts.reactor.watchers(), Instant::now() + FLUSH_PATIENCE);
            watchers.iter().for_each(|watcher| watcher.close());
            for watcher in watchers {
                let mut deadline = deadline;
                while watcher.flush(deadline) {
                    deadline = Instant::now() + FLUSH_PATIENCE;
                }
            }
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.parts.reactor.is_inherited() {
            std::mem::forget(self.parts.clone());
        } else {
            self.finish();
            self.parts.reactor.stop();
        }
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stack").field(self.device()).finish()
    }
}

/// A socket that is yet to connect or listen. Its descriptors go on to serve what it becomes.
#[derive(Debug)]
pub struct Socket(pub(crate) Beacon);

impl Socket {
    /// Makes one, which needs no device yet.
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn new() -> io::Result<Self> {
        Beacon::new().map(Self)
    }

    /// See [`Stream::descriptor`].
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.0.as_fd().try_clone_to_owned()
    }

    /// Starts to connect. The stream becomes writable when the handshake is over, however it ends.
    ///
    /// # Errors
    ///
    /// `NetworkUnreachable`, or if resources have run out.
    pub fn connect(self, stack: &Stack, to: SocketAddr, options: &Options) -> io::Result<Stream> {
        let to = destination(to);
        let chosen = options.source.map(|source| source.ip().to_canonical());
        let chosen = chosen.filter(|ip| !ip.is_unspecified());
        let port = options.source.map(|source| source.port()).filter(|&port| port != 0);
        let source = chosen.map_or_else(|| source_towards(to), Ok)?;
        let source = SocketAddr::new(source, port.unwrap_or_else(|| stack.ephemeral_port()));

        let (target, hello) = (stack.target(to), options.terms.hello(source, to.ip()));
        let is_service = matches!(target, Target::Service { .. });
        let hello = if is_service { &hello[..] } else { &hello[..SHORT_HELLO_LEN] };
        let mut terms = ConnectOptions::new().private_data(hello).timeout(options.timeout);
        if let Some(ip) = chosen {
            terms = terms.source((ip, 0).into());
        }
        let handshake = Handshake::Connecting { port: source.port() };
        let begin = |qp: &softverbs::QueuePair| qp.start_connect(target, &terms);
        let driver = Driver::start(stack.parts(), self.0, (options, handshake), begin)?;
        Ok(Stream::new(driver, stack.clone()))
    }
}

/// As on TCP, the unspecified address means this host.
fn destination(mut to: SocketAddr) -> SocketAddr {
    to.set_ip(match to.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    });
    to
}
