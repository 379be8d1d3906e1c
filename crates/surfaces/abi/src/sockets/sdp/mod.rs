//! `AF_SDP`, and the TCP sockets that `--sdp` moves onto it.

mod candidate;
pub(super) mod leaving;
mod listener;
pub(super) mod moving;
mod socket;
pub(super) mod stacks;
mod stored;
mod tcp;

use std::ffi::c_int;
use std::io;
use std::sync::{Arc, LazyLock};

use softverbs_sdp::{Options, Rules, describe, is_shared};

use self::socket::Sdp;
use super::table::{self, offered};
use super::{Identity, NATIVE, Opened};
use crate::errno::{Errno, Result};

pub(super) const AF_SDP: c_int = 27;
/// Linux's default for `net.core.somaxconn`.
const MAX_BACKLOG: usize = 4096;
/// In a socket's label, beside its domain: its addresses are shown as IPv6.
const SHOWS_V6: u16 = 0x100;

pub(super) fn open(domain: c_int, kind: c_int, protocol: c_int) -> Result<Opened> {
    if kind != libc::SOCK_STREAM {
        return Err(Errno(libc::ESOCKTNOSUPPORT).because("SDP has only SOCK_STREAM"));
    }
    if protocol != 0 && protocol != libc::IPPROTO_TCP {
        return Err(Errno(libc::EPROTONOSUPPORT));
    }
    let (descriptor, socket) = Sdp::new(Identity { domain, kind, protocol: libc::IPPROTO_TCP })?;
    Ok((descriptor, Arc::new(socket)))
}

/// Takes up a socket that has come by `exec` or `SCM_RIGHTS`.
pub(super) extern "C" fn recognise(fd: c_int) -> isize {
    offered(|| {
        if table::find(fd).is_ok() {
            return Err(NATIVE);
        }
        let found = describe(table::borrowed(fd)).ok_or(NATIVE)?;
        let (domain, is_v6) = ((found.label & !SHOWS_V6).into(), found.label & SHOWS_V6 != 0);
        let identity = Identity { domain, kind: libc::SOCK_STREAM, protocol: libc::IPPROTO_TCP };
        table::adopt_as_it_is(fd, Arc::new(Sdp::described(identity, is_v6, found)))?;
        // The child of a `vfork` cannot add to the table.
        table::find(fd).map(|_| 0)
    })
}

fn backlog(asked: c_int) -> usize {
    (asked as usize).min(MAX_BACKLOG) + 1
}

fn default_options(identity: Identity, is_v6: bool) -> Options {
    static ZERO_COPY: LazyLock<Option<usize>> = LazyLock::new(|| {
        let given = std::env::var(Rules::ZERO_COPY_VARIABLE).ok().and_then(|it| it.parse().ok());
        Some(given.unwrap_or(Options::ZERO_COPY)).filter(|&len| len > 0)
    });
    let label = identity.domain as u16 | if is_v6 { SHOWS_V6 } else { 0 };
    Options::new().zero_copy_from(*ZERO_COPY).label(label)
}

/// A shared socket's descriptor does the work itself.
fn errno(error: io::Error) -> Errno {
    if is_shared(&error) { NATIVE } else { error.into() }
}
