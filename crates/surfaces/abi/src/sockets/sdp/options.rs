//! The TCP options that an SDP socket has been given, and the settings of its stream.
//!
//! Each option is first set on a temporary TCP socket. So the kernel checks its value, and it reads
//! back as programs expect.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use libc::SOL_SOCKET;
use softverbs_sdp::{Options, Rules};

use super::tcp;
use crate::errno::Result;
use crate::sockets::common::{Identity, OptionKey, OptionOutput, int, linger};

/// Linux's default for `net.core.somaxconn`.
const MAX_BACKLOG: usize = 4096;
/// A shared socket's label is its domain, with this bit set if its addresses are reported as IPv6.
pub(super) const SHOWS_V6: u16 = 0x100;
/// No option that can be read back is longer.
const MAX_LEN: usize = 256;

/// The options that have been set. It takes no lock, so a forked child can read it.
#[derive(Default)]
pub(super) struct StoredOptions(ArcSwap<Vec<(OptionKey, Vec<u8>)>>);

impl Clone for StoredOptions {
    fn clone(&self) -> Self {
        Self(ArcSwap::new(self.0.load_full()))
    }
}

/// The option that reads what this one has set.
fn readable(key: OptionKey) -> OptionKey {
    match key {
        (SOL_SOCKET, libc::SO_SNDBUFFORCE) => (SOL_SOCKET, libc::SO_SNDBUF),
        (SOL_SOCKET, libc::SO_RCVBUFFORCE) => (SOL_SOCKET, libc::SO_RCVBUF),
        _ => key,
    }
}

impl StoredOptions {
    pub fn put(&self, key: OptionKey, value: Vec<u8>) {
        self.0.rcu(|all| {
            let others = all.iter().filter(|it| it.0 != key).cloned();
            Arc::new(others.chain([(key, value.clone())]).collect::<Vec<_>>())
        });
    }

    /// Stores the value that `socket` has for an option.
    pub fn note(&self, socket: BorrowedFd<'_>, key: OptionKey) {
        let mut value = [0; MAX_LEN];
        if let Ok(len) = tcp::option(socket, readable(key), &mut value) {
            self.put(readable(key), value[..len].to_vec());
        }
    }

    /// The same options, with the values that `socket` has.
    pub fn read_from(&self, socket: BorrowedFd<'_>) -> Self {
        let new = Self::default();
        self.0.load().iter().for_each(|it| new.note(socket, it.0));
        new
    }

    pub fn set(&self, key: OptionKey, value: &[u8]) -> Result<()> {
        let socket = tcp::new()?;
        tcp::set_option(socket.as_fd(), key, value).map(|()| self.note(socket.as_fd(), key))
    }

    /// Reads an option, which has TCP's default value if it has not been set.
    pub fn get(&self, key: OptionKey, output: &mut OptionOutput<'_>) -> Result<()> {
        if self.read(key, |value| Ok(output.put(value))).is_none() {
            output.len = tcp::option(tcp::new()?.as_fd(), key, output.buffer)?;
        }
        Ok(())
    }

    /// Parses the value of an option, if it has been set.
    fn read<T>(&self, key: OptionKey, parse: impl FnOnce(&[u8]) -> Result<T>) -> Option<T> {
        parse(&self.0.load().iter().find(|it| it.0 == key)?.1).ok()
    }

    pub fn number(&self, level: c_int, name: c_int) -> c_int {
        self.read((level, name), int).unwrap_or(0)
    }

    pub fn linger(&self) -> Option<Duration> {
        self.read((SOL_SOCKET, libc::SO_LINGER), linger)?
    }

    pub fn is_v6_only(&self) -> bool {
        self.number(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) != 0
    }
}

pub(super) fn backlog(asked: c_int) -> usize {
    (asked as usize).min(MAX_BACKLOG) + 1
}

pub(super) fn default_options(identity: Identity, is_v6: bool) -> Options {
    static ZERO_COPY: LazyLock<Option<usize>> = LazyLock::new(|| {
        let given = std::env::var(Rules::ZERO_COPY_VARIABLE).ok().and_then(|it| it.parse().ok());
        Some(given.unwrap_or(Options::ZERO_COPY)).filter(|&len| len > 0)
    });
    let label = identity.domain as u16 | if is_v6 { SHOWS_V6 } else { 0 };
    Options::new().zero_copy_from(*ZERO_COPY).label(label)
}
