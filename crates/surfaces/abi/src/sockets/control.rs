//! Making, naming and connecting sockets.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::IntoRawFd;

use libc::{sockaddr, socklen_t};

use super::sdp::{leaving, moving};
use super::table::{self, offered};
use super::wait::{Turn, block};
use super::{Accepted, DECLINED, FAMILIES, NATIVE, process};
use crate::address::{self, SockAddr};
use crate::errno::{Errno, Result, WOULD_BLOCK, invalid};

const FLAGS: c_int = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
const TYPE_MASK: c_int = 0xf;

fn check_flags(flags: c_int) -> Result<()> {
    if flags & !FLAGS == 0 { Ok(()) } else { Err(invalid("there is no such SOCK_ flag")) }
}

pub(super) extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> isize {
    offered(|| {
        // The loader offers these only for TCP, and under `--sdp`.
        if matches!(domain, libc::AF_INET | libc::AF_INET6) {
            return moving::open(domain, kind & !TYPE_MASK).map(|fd| fd as isize);
        }
        let family = FAMILIES.iter().find(|family| family.0 == domain && kind != process::NO_TYPE);
        let (_, open) = family.ok_or(NATIVE)?;
        check_flags(kind & !TYPE_MASK)?;
        Ok(table::install(open(domain, kind & TYPE_MASK, protocol)?, kind)?.0 as isize)
    })
}

pub(super) unsafe extern "C" fn bind(fd: c_int, to: *const sockaddr, len: socklen_t) -> isize {
    offered(|| {
        table::renew(fd)?;
        // SAFETY: the C caller passes an address of that length.
        table::socket(fd)?.bind(unsafe { address::given(to, len) }?).map(|()| 0)
    })
}

pub(super) unsafe extern "C-unwind" fn connect(
    fd: c_int,
    to: *const sockaddr,
    len: socklen_t,
) -> isize {
    // SAFETY: the C caller passes an address of that length.
    let given = || unsafe { address::given(to, len) };
    let moved = offered(|| {
        table::renew(fd)?;
        leaving::relieve_table(fd);
        moving::connect(fd, given().or(Err(NATIVE))?).map(|()| 0)
    });
    if moved != DECLINED {
        return moved;
    }
    let has_begun = Cell::new(false);
    let result = block(fd, libc::POLLOUT, 0, |turn: &Turn<'_>| {
        if has_begun.get() {
            return turn.socket.connection().map(|()| 0);
        }
        match turn.socket.connect(given()?) {
            Err(Errno(libc::EINPROGRESS | libc::EALREADY)) if turn.blocks => {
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

pub(super) extern "C" fn listen(fd: c_int, backlog: c_int) -> isize {
    offered(|| {
        table::renew(fd)?;
        match moving::listen(fd, backlog) {
            Err(NATIVE) => table::with_socket(fd, |socket| socket.listen(backlog)),
            outcome => outcome,
        }
        .map(|()| 0)
    })
}

pub(super) unsafe extern "C-unwind" fn accept(
    fd: c_int,
    from: *mut sockaddr,
    len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller's promise is passed on.
    unsafe { accept4(fd, from, len, 0) }
}

pub(super) unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    from: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> isize {
    block(fd, libc::POLLIN, 0, |turn: &Turn<'_>| {
        check_flags(flags)?;
        let report = |peer: SockAddr| {
            // SAFETY: the C caller passes null or room for an address.
            if from.is_null() { Ok(()) } else { unsafe { peer.report(from, len) } }
        };
        let fd = match turn.socket.accept(table::borrowed(fd))? {
            Accepted::Ours(opened) => {
                report(opened.1.peer_address()?)?;
                let (fd, open) = table::install(opened, flags)?;
                open.set_timeouts(fd, turn.open.timeouts());
                leaving::relieve_table(fd);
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

pub(super) extern "C" fn shutdown(fd: c_int, how: c_int) -> isize {
    offered(|| {
        table::with_socket(fd, |socket| socket.shutdown(table::borrowed(fd), how)).map(|()| 0)
    })
}

pub(super) unsafe extern "C" fn getsockname(
    fd: c_int,
    to: *mut sockaddr,
    len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller passes room for an address.
    offered(|| unsafe { table::socket(fd)?.local_address()?.report(to, len) }.map(|()| 0))
}

pub(super) unsafe extern "C" fn getpeername(
    fd: c_int,
    to: *mut sockaddr,
    len: *mut socklen_t,
) -> isize {
    // SAFETY: the C caller passes room for an address.
    offered(|| unsafe { table::socket(fd)?.peer_address()?.report(to, len) }.map(|()| 0))
}
