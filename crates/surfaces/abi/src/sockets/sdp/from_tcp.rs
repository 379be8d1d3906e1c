//! `--sdp`: putting a socket of ours in the place of a program's TCP socket.
//!
//! Whatever goes wrong before that, the TCP socket is untouched and the call goes on with it.

use std::any::Any;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use libc::SOL_SOCKET;
use rustix::net;
use rustix::net::sockopt::ipv6_v6only;
use softverbs_engine::explain;
use softverbs_os::Fd;
use softverbs_os::readiness::SpillableFd;
use softverbs_sdp::{self as sdp, Role, Rules, Stack};

use super::candidate::Candidate;
use super::listener::Listener;
use super::options::{StoredOptions, backlog, default_options};
use super::socket::Sdp;
use super::stacks::stack_for;
use super::tcp;
use crate::address;
use crate::errno::{Errno, Result, checked};
use crate::sockets::common::{Identity, NATIVE};
use crate::sockets::family::{Socket, table};

/// How long a host may stay silent before TCP is tried. One without softverbs never answers.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a server that had no SDP is reached by TCP without another try, and how many such
/// servers are remembered.
const FALLBACK_TTL: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 1024;

static RULES: LazyLock<Rules> = LazyLock::new(|| {
    let text = std::env::var(Rules::VARIABLE).unwrap_or_default();
    let parsed = (!text.is_empty()).then(|| text.parse::<Rules>()).transpose();
    let warn = |error: &_| softverbs_os::warn(format_args!("{}: {error}", Rules::VARIABLE));
    parsed.inspect_err(warn).ok().flatten().unwrap_or_default()
});
/// The servers that had no SDP, each with the time at which its entry expires.
static WITHOUT_SDP: LazyLock<ArcSwap<Vec<(SocketAddr, Instant)>>> = LazyLock::new(ArcSwap::default);

/// Makes the TCP socket that the program has asked for, and starts to track it.
pub(crate) fn open(domain: c_int, flags: c_int) -> Result<c_int> {
    let socket = tcp::open(domain, flags).or(Err(NATIVE))?;
    // If this fails, it stays on TCP.
    let _ = table::adopt(socket.as_raw_fd(), Arc::new(Candidate::new(Identity::tcp(domain))));
    Ok(socket.into_raw_fd())
}

/// A TCP socket that can be moved. It is an ordinary descriptor again, unless it is put back.
struct Movable<'a> {
    socket: BorrowedFd<'a>,
    candidate: Arc<dyn Socket>,
    identity: Identity,
    options: StoredOptions,
}

impl Movable<'_> {
    /// Fails with [`NATIVE`] for any other descriptor.
    fn take(fd: c_int) -> Result<Self> {
        let open = table::find(fd)?;
        let (candidate, socket) = (open.socket(fd)?, table::borrowed(fd));
        let known: &Candidate = (&*candidate as &dyn Any).downcast_ref().ok_or(NATIVE)?;
        let options = known.options_to_move(socket).filter(|_| open.has_one_descriptor());
        table::assign(fd, None)?;
        let options = options.filter(|_| tcp::is_idle(socket)).ok_or(NATIVE)?;
        Ok(Self { socket, identity: candidate.identity(), candidate, options })
    }
}

/// On iWARP, a request would go to the very port on which the server expects plain TCP.
fn stack_with_own_ports(address: SocketAddr) -> std::result::Result<Stack, String> {
    let stack = stack_for(address.ip()).map_err(|_| "the device cannot be opened")?;
    let has_own_ports = stack.device().capabilities().service_ids;
    has_own_ports.then_some(stack).ok_or_else(|| "iWARP has no ports apart from TCP's".into())
}

fn error_text(errno: Errno) -> String {
    std::io::Error::from_raw_os_error(errno.0).to_string()
}

fn fall_back(call: &str, address: SocketAddr, reason: &str) {
    if explain::is_explaining() {
        let (call, fix) = (format!("{call} by SDP"), "TCP is used instead. Give both ends --sdp.");
        explain::failed_call(&call, &address.to_string(), Some(reason), Some(fix));
    }
}

/// Does the whole of `connect` for a TCP socket that may be moved. Any other gives [`NATIVE`].
/// `signals` are held until the kernel's call, which they must interrupt.
pub(crate) fn connect(fd: c_int, raw: &[u8], signals: Option<sdp::HeldSignals>) -> Result<()> {
    let (movable, now) = (Movable::take(fd)?, Instant::now());
    let to =
        address::parse(raw).ok().filter(|&to| RULES.choose(Role::Connect, to)).ok_or(NATIVE)?;
    let is_known = WITHOUT_SDP.load().iter().any(|&(server, until)| server == to && now < until);
    if is_known || (movable.identity.domain == libc::AF_INET6) != to.is_ipv6() {
        return Err(NATIVE);
    }
    let Err(reason) = move_connection(&movable, to) else { return Ok(()) };
    fall_back("connect", to, &reason);
    drop(signals);
    // SAFETY: the address has that length.
    let outcome = checked(unsafe { libc::syscall(libc::SYS_connect, fd, raw.as_ptr(), raw.len()) });
    // A server that refuses TCP too is not running yet, and may well have SDP once it is. One that
    // has yet to answer is remembered, or each non-blocking call would wait for SDP again.
    if tcp::is_idle(movable.socket) {
        let _ = table::adopt_with_timeouts(fd, movable.candidate);
    } else {
        WITHOUT_SDP.rcu(|known| {
            let others = known.iter().copied().filter(|it| now < it.1).take(MAX_REMEMBERED - 1);
            std::iter::once((to, now + FALLBACK_TTL)).chain(others).collect::<Vec<_>>()
        });
    }
    outcome.map(drop)
}

fn move_connection(
    &Movable { socket, identity, ref options, .. }: &Movable<'_>,
    to: SocketAddr,
) -> std::result::Result<(), String> {
    let (stack, mut source) =
        (stack_with_own_ports(to)?, tcp::local_address(socket).map_err(error_text)?);
    let text = |error: std::io::Error| error.to_string();
    let (port, number) = match source.port() {
        0 => tcp::reserve_port(source.ip()).map_err(error_text)?,
        bound => (SpillableFd::new(Fd::open(|| socket.try_clone_to_owned()).map_err(text)?), bound),
    };
    source.set_port(number);
    let settings = default_options(identity, to.is_ipv6()).timeout(CONNECT_TIMEOUT).source(source);
    let stream =
        sdp::Socket::new().and_then(|it| it.connect(&stack, to, &settings)).map_err(text)?;
    stream.wait_connected().map_err(|error| stream.failure().unwrap_or_else(|| text(error)))?;
    let (descriptor, ours) =
        Sdp::connected(identity, stream, options.clone()).map_err(error_text)?;
    table::substitute(socket.as_raw_fd(), (descriptor, Arc::new(ours.holding(port))))
        .map_err(error_text)
}

/// Does the whole of `listen` for a TCP socket that may be moved. Any other gives [`NATIVE`].
pub(crate) fn listen(fd: c_int, asked: c_int) -> Result<()> {
    let Movable { socket, identity, options, .. } = Movable::take(fd)?;
    let bound = tcp::local_address(socket).or(Err(NATIVE))?;
    let open = |address: SocketAddr| {
        // Only one of the sockets that share a port could have SDP's, and would get every client.
        let opened = match options.number(SOL_SOCKET, libc::SO_REUSEPORT) {
            _ if !RULES.choose(Role::Listen, address) => return None,
            0 => listen_by_sdp(socket, identity, address, asked),
            _ => Err("the socket has SO_REUSEPORT".into()),
        };
        opened.map_err(|reason| fall_back("listen", address, &reason)).ok()
    };
    // SDP goes first if it can, so that a client who finds the TCP port open finds both.
    let early = (bound.port() != 0).then(|| open(bound));
    net::listen(socket, asked)?;
    let Some((mut listener, queue)) =
        early.unwrap_or_else(|| open(tcp::local_address(socket).ok()?))
    else {
        return Ok(());
    };
    let moved = listener.join(queue.as_fd(), socket).and_then(|descriptor| {
        let ours = Arc::new(Sdp::listening(identity, listener, options));
        table::substitute(fd, (descriptor, ours.clone()))?;
        ours.listener.get().inspect(|listener| listener.stop_blocking());
        Ok(())
    });
    moved.unwrap_or_else(|errno| fall_back("listen", bound, &error_text(errno)));
    Ok(())
}

/// Returns the listener and the descriptor of its accept queue.
fn listen_by_sdp(
    socket: BorrowedFd<'_>,
    identity: Identity,
    address: SocketAddr,
    asked: c_int,
) -> std::result::Result<(Listener, OwnedFd), String> {
    let options = default_options(identity, address.is_ipv6());
    let options = options.backlog(backlog(asked)).v6_only(ipv6_v6only(socket) == Ok(true));
    let listen = |stack: Stack| {
        let (listener, mut queue) = (stack.bind_with(address, &options)?, sdp::Socket::new()?);
        let descriptor = queue.take_descriptor()?;
        listener.listen(queue, &options)?;
        Ok((Listener::new(address, Some(listener)), descriptor))
    };
    listen(stack_with_own_ports(address)?).map_err(|error: std::io::Error| error.to_string())
}
