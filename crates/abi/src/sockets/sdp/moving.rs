//! `--sdp`: putting a socket of ours in the place of a program's TCP socket.
//!
//! Whatever goes wrong before that, the TCP socket is untouched and the call goes on with it.

use std::any::Any;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use libc::{IPPROTO_TCP, SOL_SOCKET};
use softverbs_engine::explain;
use softverbs_engine::guest::Fd;
use softverbs_sdp::{self as sdp, Role, Rules, Stack};

use super::door::Door;
use super::socket::{Sdp, backlog};
use super::{default_options, stack_for, tcp};
use crate::export::{Errno, Result};
use crate::sockets::{Identity, NATIVE, address, checked, table};

/// How long a host may stay silent before TCP is tried. One without softverbs never answers.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a server that had no SDP is not asked again, and how many such are kept in mind.
const MEMORY: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 1024;

static RULES: LazyLock<Rules> = LazyLock::new(|| {
    let text = std::env::var(Rules::VARIABLE).unwrap_or_default();
    let parsed = (!text.is_empty()).then(|| text.parse::<Rules>()).transpose();
    let warn =
        |error: &_| softverbs_engine::guest::warn(format_args!("{}: {error}", Rules::VARIABLE));
    parsed.inspect_err(warn).ok().flatten().unwrap_or_default()
});
/// With the time when each is to be forgotten.
static WITHOUT_SDP: LazyLock<ArcSwap<Vec<(SocketAddr, Instant)>>> = LazyLock::new(ArcSwap::default);

/// What a TCP socket that is neither connected nor listening says of itself.
fn idle_tcp(socket: BorrowedFd<'_>) -> Result<Identity> {
    let mut state = [0];
    tcp::option(socket, IPPROTO_TCP, libc::TCP_INFO, &mut state).or(Err(NATIVE))?;
    let [domain, kind, protocol] = [libc::SO_DOMAIN, libc::SO_TYPE, libc::SO_PROTOCOL]
        .map(|name| tcp::int_option(socket, SOL_SOCKET, name).unwrap_or(-1));
    let is_idle_tcp = (state, kind, protocol) == ([tcp::CLOSED], libc::SOCK_STREAM, IPPROTO_TCP);
    is_idle_tcp.then_some(Identity { domain, kind, protocol }).ok_or(NATIVE)
}

/// On iWARP, a request would go to the very port on which the server expects plain TCP.
fn stack_beside_tcp(address: SocketAddr) -> std::result::Result<Stack, String> {
    let stack = stack_for(address.ip()).map_err(|_| "the device cannot be opened")?;
    let has_own_ports = stack.device().capabilities().service_ids;
    has_own_ports.then_some(stack).ok_or_else(|| "iWARP has no ports apart from TCP's".into())
}

fn words(errno: Errno) -> String {
    std::io::Error::from_raw_os_error(errno.0).to_string()
}

fn fall_back(call: &str, address: SocketAddr, reason: &str) {
    if explain::is_explaining() {
        let (call, fix) = (format!("{call} by SDP"), "TCP is used instead. Give both ends --sdp.");
        explain::failed_call(&call, &address.to_string(), Some(reason), Some(fix));
    }
}

/// Comes first in `connect`, and has done all of it unless it gives [`NATIVE`].
pub(in crate::sockets) fn connect(fd: c_int, raw: &[u8]) -> Result<()> {
    if let Ok(socket) = table::socket(fd) {
        let renewed = (&*socket as &dyn Any).downcast_ref().and_then(Sdp::renewed);
        if let Some((descriptor, fresh)) = renewed.transpose()? {
            table::substitute(fd, (descriptor, Arc::new(fresh)))?;
        }
        return Err(NATIVE);
    }
    let to = address::parse(raw).ok().filter(|&to| fd >= 0 && RULES.choose(Role::Connect, to));
    // SAFETY: the program is making a call on the descriptor, so it keeps it open.
    let (to, socket) = (to.ok_or(NATIVE)?, unsafe { BorrowedFd::borrow_raw(fd) });
    let (identity, now) = (idle_tcp(socket)?, Instant::now());
    let is_known = WITHOUT_SDP.load().iter().any(|&(server, until)| server == to && now < until);
    if is_known || (identity.domain == libc::AF_INET6) != to.is_ipv6() {
        return Err(NATIVE);
    }
    let Err(reason) = move_connection(socket, identity, to) else { return Ok(()) };
    fall_back("connect", to, &reason);
    // SAFETY: the address has that length.
    let outcome = checked(unsafe { libc::syscall(libc::SYS_connect, fd, raw.as_ptr(), raw.len()) });
    // A server that refuses TCP too is not running yet, and may well have SDP once it is. One that
    // has yet to answer is remembered, or each non-blocking call would wait for SDP again.
    if idle_tcp(socket).is_err() {
        WITHOUT_SDP.rcu(|known| {
            let others = known.iter().copied().filter(|it| now < it.1).take(MAX_REMEMBERED - 1);
            std::iter::once((to, now + MEMORY)).chain(others).collect::<Vec<_>>()
        });
    }
    outcome.map(drop)
}

fn move_connection(
    socket: BorrowedFd<'_>,
    identity: Identity,
    to: SocketAddr,
) -> std::result::Result<(), String> {
    let (stack, source) = (stack_beside_tcp(to)?, tcp::local_address(socket).map_err(words)?);
    let options = default_options().timeout(PATIENCE).source(source);
    let text = |error: std::io::Error| error.to_string();
    let stream =
        sdp::Socket::new().and_then(|it| it.connect(&stack, to, &options)).map_err(text)?;
    stream.wait_connected().map_err(|error| stream.failure().unwrap_or_else(|| text(error)))?;
    let descriptor = stream.descriptor().map_err(text)?;
    let original = Fd::open(|| socket.try_clone_to_owned()).map_err(text)?;
    let ours = Sdp::connected(identity, stream).with_options(original);
    table::substitute(socket.as_raw_fd(), (descriptor, Arc::new(ours))).map_err(words)
}

/// Stands for `listen` on an ordinary descriptor.
pub(in crate::sockets) fn listen(fd: c_int, asked: c_int) -> Result<()> {
    // SAFETY: the program is making a call on the descriptor, so it keeps it open.
    let socket = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) }).ok_or(NATIVE)?;
    let (identity, bound) = (idle_tcp(socket)?, tcp::local_address(socket).or(Err(NATIVE))?);
    let open = |address: SocketAddr| {
        let is_chosen = RULES.choose(Role::Listen, address);
        let door = is_chosen.then(|| open_door(socket, address, asked))?;
        door.map_err(|reason| fall_back("listen", address, &reason)).ok()
    };
    // SDP goes first if it can, so that a client who finds the TCP port open finds both.
    let early = (bound.port() != 0).then(|| open(bound));
    // SAFETY: the call has no precondition.
    checked(unsafe { libc::syscall(libc::SYS_listen, fd, asked) })?;
    let Some(mut door) = early.unwrap_or_else(|| open(tcp::local_address(socket).ok()?)) else {
        return Ok(());
    };
    let original = socket.try_clone_to_owned().map_err(Errno::from);
    let moved = original.and_then(|original| door.join(original)).and_then(|descriptor| {
        table::substitute(fd, (descriptor, Arc::new(Sdp::listening(identity, door))))
    });
    moved.unwrap_or_else(|errno| fall_back("listen", bound, &words(errno)));
    Ok(())
}

fn open_door(
    socket: BorrowedFd<'_>,
    address: SocketAddr,
    asked: c_int,
) -> std::result::Result<Door, String> {
    let options = default_options().backlog(backlog(asked)).v6_only(tcp::is_v6_only(socket));
    let listener = stack_beside_tcp(address)?.bind(address).map_err(|error| error.to_string())?;
    sdp::Socket::new().and_then(|it| listener.listen(it, &options)).map_err(|it| it.to_string())?;
    Door::new(listener).map_err(words)
}
