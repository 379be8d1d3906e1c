//! `AF_SDP`, and the TCP sockets that `--sdp` moves onto it.

mod door;
pub(super) mod exit;
pub(super) mod moving;
mod socket;
mod tcp;

use std::ffi::c_int;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use softverbs::Backend;
use softverbs_sdp::{Options, Rules, Stack, is_shared};

use self::socket::Sdp;
use super::{Identity, NATIVE, Opened};
use crate::export::{Errno, Result};

pub(super) const AF_SDP: c_int = 27;

/// One for each device in use. It takes no lock, which a fork could leave held.
static STACKS: LazyLock<ArcSwap<Vec<Stack>>> = LazyLock::new(ArcSwap::default);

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

/// The stack of the device that has `address`, or that leads there.
fn stack_for(address: IpAddr) -> Result<Stack> {
    static HAS_ONE_DEVICE: LazyLock<bool> =
        LazyLock::new(|| Backend::Softverbs.list().is_ok_and(|all| all.len() == 1));
    let find = |name: Option<&str>| {
        let suits =
            |it: &&Stack| !it.is_inherited() && name.is_none_or(|name| it.device().name() == name);
        STACKS.load().iter().find(suits).cloned()
    };
    if let Some(stack) = find(None).filter(|_| *HAS_ONE_DEVICE) {
        return Ok(stack);
    }
    let device = Backend::Softverbs.open_for(address);
    let device = device.map_err(|error| Errno(libc::ENODEV).because(error))?;
    if let Some(stack) = find(Some(device.name())) {
        return Ok(stack);
    }
    let stack = Stack::new(device).map_err(|error| Errno(libc::ENOBUFS).because(error))?;
    STACKS.rcu(|all| [&all[..], std::slice::from_ref(&stack)].concat());
    exit::prepare();
    Ok(stack)
}

fn default_options() -> Options {
    static ZERO_COPY: LazyLock<Option<usize>> = LazyLock::new(|| {
        let given = std::env::var(Rules::ZERO_COPY_VARIABLE).ok().and_then(|it| it.parse().ok());
        Some(given.unwrap_or(Options::ZERO_COPY)).filter(|&len| len > 0)
    });
    Options::new().zero_copy_from(*ZERO_COPY)
}

/// A shared socket's descriptor does the work itself.
fn errno(error: io::Error) -> Errno {
    if is_shared(&error) { NATIVE } else { error.into() }
}
