//! Making, naming and connecting sockets.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::IntoRawFd;

use libc::{sockaddr, socklen_t};
use softverbs_sdp::HeldSignals;

use super::wait::{CallContext, block};
use crate::address::{self, SockAddr};
use crate::errno::{Errno, Result, WOULD_BLOCK, invalid};
use crate::sockets::common::{AF_SDP, DECLINED, NATIVE, NO_TYPE, offered, uninterrupted};
use crate::sockets::family::{Accepted, table};
use crate::sockets::sdp::{self, exit, from_tcp};
use crate::sockets::{netlink, rds};

const FLAGS: c_int = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
const TYPE_MASK: c_int = 0xf;

fn check_flags(flags: c_int) -> Result<()> {
    if flags & !FLAGS == 0 { Ok(()) } else { Err(invalid("there is no such SOCK_ flag")) }
}

pub(crate) extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> isize {
    uninterrupted(|| {
        // The loader offers these only for TCP, and under `--sdp`.
        if matches!(domain, libc::AF_INET | libc::AF_INET6) {
            return from_tcp::open(domain, kind & !TYPE_MASK).map(|fd| fd as isize);
        }
        // The loader has the same numbers.
        let open = match domain {
            _ if kind == NO_TYPE => return Err(NATIVE),
            libc::AF_RDS => rds::open,
            AF_SDP => sdp::open,
            libc::AF_NETLINK if protocol == netlink::NETLINK_RDMA => netlink::open,
            _ => return Err(NATIVE),
        };
        check_flags(kind & !TYPE_MASK)?;
        Ok(table::install(open(domain, kind & TYPE_MASK, protocol)?, kind)?.0 as isize)
    })
}

pub(crate) unsafe extern "C" fn bind(fd: c_int, to: *const sockaddr, len: socklen_t) -> isize {
    uninterrupted(|| {
        table::renew(fd)?;
        // SAFETY: the C caller passes an address of that length.
        table::socket(fd)?.bind(unsafe { address::given(to, len) }?).map(|()| 0)
    })
}

pub(crate) unsafe extern "C-unwind" fn connect(
    fd: c_int,
    to: *const sockaddr,
    len: socklen_t,
) -> isize {
    // SAFETY: the C caller passes an address of that length.
    let given = || unsafe { address::given(to, len) };
    let moved = offered(|| {
        let signals = HeldSignals::new();
        table::renew(fd)?;
        exit::hand_over_if_table_is_full(fd);
        from_tcp::connect(fd, given().or(Err(NATIVE))?, signals).map(|()| 0)
    });
    if moved != DECLINED {
        return moved;
    }
    let has_begun = Cell::new(false);
    let result = block(fd, libc::POLLOUT, 0, |call: &CallContext<'_>| {
        if has_begun.get() {
            return call.socket.connection().map(|()| 0);
        }
        match call.socket.connect(given()?) {
            Err(Errno(libc::EINPROGRESS | libc::EALREADY)) if call.blocks => {
                has_begun.set(true);
                Err(WOULD_BLOCK)
            }
            outcome => outcome.map(|()| 0),
        }
    });
    if result == -1 && has_begun.get() && Errno::last() == WOULD_BLOCK {
        Errno(libc::EINPROGRESS).set();
    }
    result
}

pub(crate) extern "C" fn listen(fd: c_int, backlog: c_int) -> isize {
    uninterrupted(|| {
        table::renew(fd)?;
        match from_tcp::listen(fd, backlog) {
            Err(NATIVE) => table::with_socket(fd, |socket| socket.listen(backlog)),
            outcome => outcome,
        }
        .map(|()| 0)
    })
}

pub(crate) unsafe extern "C-unwind" fn accept(
    fd: c_int,
    from: *mut sockaddr,
    len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    unsafe { accept4(fd, from, len, 0) }
}

pub(crate) unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    from: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> isize {
    block(fd, libc::POLLIN, 0, |call: &CallContext<'_>| {
        check_flags(flags)?;
        let report = |peer: SockAddr| {
            // SAFETY: the C caller passes null or room for an address.
            if from.is_null() { Ok(()) } else { unsafe { peer.report(from, len) } }
        };
        let fd = match call.socket.accept(table::borrowed(fd))? {
            Accepted::Ours(opened) => {
                report(opened.1.peer_address()?)?;
                let (fd, open) = table::install(opened, flags)?;
                open.set_timeouts(fd, call.open.timeouts());
                exit::hand_over_if_table_is_full(fd);
                fd
            }
            Accepted::Ordinary(descriptor, peer) => {
                report(peer)?;
                table::prepare(descriptor, flags)?.into_raw_fd()
            }
        };
        Ok(fd as usize)
    })
}

pub(crate) extern "C" fn shutdown(fd: c_int, how: c_int) -> isize {
    uninterrupted(|| {
        table::with_socket(fd, |socket| socket.shutdown(table::borrowed(fd), how)).map(|()| 0)
    })
}

pub(crate) unsafe extern "C" fn getsockname(
    fd: c_int,
    to: *mut sockaddr,
    len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller passes room for an address.
    uninterrupted(|| unsafe { table::socket(fd)?.local_address()?.report(to, len) }.map(|()| 0))
}

pub(crate) unsafe extern "C" fn getpeername(
    fd: c_int,
    to: *mut sockaddr,
    len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller passes room for an address.
    uninterrupted(|| unsafe { table::socket(fd)?.peer_address()?.report(to, len) }.map(|()| 0))
}
