//! `AF_SDP`, and the TCP sockets that `--sdp` moves onto it.

mod candidate;
pub(super) mod exit;
pub(super) mod from_tcp;
mod listener;
mod options;
mod socket;
pub(super) mod stacks;
mod successor;
mod tcp;

use std::ffi::c_int;
use std::sync::Arc;

use softverbs_sdp::describe;

use self::socket::Sdp;
use super::common::{Identity, NATIVE, offered};
use super::family::{Opened, table};
use crate::errno::{Errno, Result};

pub(super) fn open(domain: c_int, kind: c_int, protocol: c_int) -> Result<Opened> {
    if kind != libc::SOCK_STREAM {
        return Err(Errno(libc::ESOCKTNOSUPPORT).because("SDP has only SOCK_STREAM"));
    }
    if protocol != 0 && protocol != libc::IPPROTO_TCP {
        return Err(Errno(libc::EPROTONOSUPPORT));
    }
    let (descriptor, socket) = Sdp::new(Identity::tcp(domain))?;
    Ok((descriptor, Arc::new(socket)))
}

/// Takes up a socket that has come by `exec` or `SCM_RIGHTS`.
pub(super) extern "C" fn recognise(fd: c_int) -> isize {
    offered(|| {
        if table::find(fd).is_ok() {
            return Err(NATIVE);
        }
        let found = describe(table::borrowed(fd)).ok_or(NATIVE)?;
        table::adopt_with_timeouts(fd, Arc::new(Sdp::described(found)))?;
        // The child of a `vfork` cannot add to the table.
        table::find(fd).map(|_| 0)
    })
}
