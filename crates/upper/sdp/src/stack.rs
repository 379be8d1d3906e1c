//! SDP on one device, and sockets that are not yet connected or listening.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rustix::io::Errno;
use softverbs::{ConnectOptions, Device};
use softverbs_os::readiness::ReadinessFd;
use softverbs_os::{Epoch, source_towards};

use crate::context::StackContext;
use crate::driver::{Driver, Handshake};
use crate::{Listener, Options, Stream, Successor, departure};

/// SDP on one device. Clones refer to the same one, and streams and listeners keep it alive.
///
/// Dropping the last waits until the peers have all that was written to closed streams, which a
/// peer of softverbs takes whether or not its program reads.
pub struct Stack(Arc<StackContext>);

/// Leads to a [`Stack`] while that has a handle or work left.
#[derive(Clone, Debug)]
pub struct WeakStack(Weak<StackContext>, Epoch);

impl WeakStack {
    /// Whether anything is left of it in this process.
    pub fn is_alive(&self) -> bool {
        !self.1.is_inherited() && self.0.strong_count() > 0
    }

    /// `None` if it has ended, or belongs to a parent process.
    pub fn upgrade(&self) -> Option<Stack> {
        let context = (!self.1.is_inherited()).then(|| self.0.upgrade())??;
        context.reactor.add_handle().then(|| Stack(context))
    }
}

impl Stack {
    /// Starts a thread, which takes over the device's [events](Device::events).
    ///
    /// # Errors
    ///
    /// If the device has failed, or descriptors or threads have run out.
    pub fn new(device: Device) -> io::Result<Self> {
        StackContext::new(&device, None).map(|context| Self(Arc::new(context)))
    }

    /// One whose last handle can be dropped without waiting. Its thread goes on with the streams
    /// that are closed or shared, and ends with the last, so the process must [finish](Self::finish)
    /// it before exiting. The thread calls `on_idle` whenever all streams and listeners have ended.
    ///
    /// # Errors
    ///
    /// Those of [`Self::new`].
    pub fn in_background(device: Device, on_idle: fn()) -> io::Result<Self> {
        StackContext::new(&device, Some(on_idle)).map(|context| Self(Arc::new(context)))
    }

    /// A reference that does not keep it alive.
    pub fn downgrade(&self) -> WeakStack {
        WeakStack(Arc::downgrade(&self.0), Epoch::current())
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.domain.device()
    }

    pub(crate) fn context(&self) -> &Arc<StackContext> {
        &self.0
    }

    /// Whether it belongs to a parent process. A forked child must make its own.
    pub fn is_inherited(&self) -> bool {
        self.0.reactor.is_inherited()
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
    pub fn bind(&self, address: SocketAddr) -> io::Result<Listener> {
        self.bind_with(address, &Options::new())
    }

    /// Like [`Self::bind`], but leaves the port's IPv4 side free if `options` are
    /// [for IPv6 only](Options::v6_only).
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn bind_with(&self, address: SocketAddr, options: &Options) -> io::Result<Listener> {
        let (requests, address) = self.0.claim(address, options.is_v6_only)?;
        Listener::new(self.clone(), requests, address, None)
    }

    /// Waits until the peers' devices have all that was written, or until `deadline`.
    pub fn flush(&self, deadline: Instant) {
        if !self.is_inherited() {
            self.0.reactor.watchers().iter().for_each(|watcher| _ = watcher.flush(deadline));
        }
    }

    /// Closes every stream and listener, and waits as dropping does. For a process that is exiting.
    pub fn finish(&self) {
        if !self.is_inherited() {
            self.0.reactor.watchers().iter().for_each(|watcher| watcher.close());
            self.deliver();
        }
    }

    /// Waits as dropping does, but closes nothing. For a process that is about to exec.
    pub fn deliver(&self) {
        if !self.is_inherited() {
            departure::deliver(&self.0);
        }
    }

    /// Passes the shared streams and listeners that still have descriptors to a successor, so that
    /// this process can go. `start` is called only if there are any. Only a peer of softverbs can
    /// follow a stream there, and any other is reset.
    ///
    /// # Errors
    ///
    /// If the successor cannot be started, or cannot open the device.
    pub fn hand_over(&self, start: impl FnOnce() -> io::Result<Successor>) -> io::Result<()> {
        if self.is_inherited() { Ok(()) } else { departure::hand_over(&self.0, start) }
    }
}

impl Clone for Stack {
    fn clone(&self) -> Self {
        if !self.is_inherited() {
            self.0.reactor.add_handle();
        }
        Self(self.0.clone())
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.0.clone());
        } else if self.0.reactor.remove_handle() && !self.0.is_in_background {
            self.finish();
            self.0.reactor.stop_and_wait();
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
pub struct Socket(pub(crate) ReadinessFd);

impl Socket {
    /// Makes one, which needs no device yet.
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn new() -> io::Result<Self> {
        ReadinessFd::new().map(Self)
    }

    /// See [`Stream::descriptor`].
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.0.near().ok_or(Errno::BADF)?.try_clone_to_owned()
    }

    /// See [`Stream::take_descriptor`].
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn take_descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptor().inspect(|_| self.0.give_up_near())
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
        let source = SocketAddr::new(source, port.unwrap_or_else(|| stack.0.ephemeral_port()));

        let (hello, terms) = (options.terms.hello(source, to.ip()), ConnectOptions::new());
        let terms = terms.timeout(options.timeout);
        let driver = Driver::new(stack.context(), options)?;
        let mut state = driver.lock()?;
        driver.attach(&mut state, self.0);
        let start = |qp: &softverbs::QueuePair| stack.0.request(qp, (chosen, to), &hello, terms);
        driver.begin(&mut state, Handshake::Connecting { port: source.port() }, start);
        drop(state);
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
