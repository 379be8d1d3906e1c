//! The options of TCP's that a socket of ours has been given.
//!
//! Each is tried on a passing TCP socket. So the kernel checks its value, and it reads back as
//! programs expect.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use libc::SOL_SOCKET;

use super::tcp;
use crate::errno::Result;
use crate::sockets::options::put;

/// No option that can be read back is longer.
const MAX_LEN: usize = 256;

/// By level and name. It takes no lock, so a forked child can read it.
#[derive(Default)]
pub(super) struct Stored(ArcSwap<Vec<(Key, Vec<u8>)>>);

type Key = (c_int, c_int);

impl Clone for Stored {
    fn clone(&self) -> Self {
        Self(ArcSwap::new(self.0.load_full()))
    }
}

/// The option that reads what this one has set.
fn readable(level: c_int, name: c_int) -> Key {
    match (level, name) {
        (SOL_SOCKET, libc::SO_SNDBUFFORCE) => (level, libc::SO_SNDBUF),
        (SOL_SOCKET, libc::SO_RCVBUFFORCE) => (level, libc::SO_RCVBUF),
        _ => (level, name),
    }
}

impl Stored {
    pub fn put(&self, level: c_int, name: c_int, value: Vec<u8>) {
        self.0.rcu(|all| {
            let others = all.iter().filter(|it| it.0 != (level, name)).cloned();
            Arc::new(others.chain([((level, name), value.clone())]).collect::<Vec<_>>())
        });
    }

    /// Stores what `socket` has for an option.
    pub fn note(&self, socket: BorrowedFd<'_>, level: c_int, name: c_int) {
        let ((level, name), mut value) = (readable(level, name), [0; MAX_LEN]);
        if let Ok(len) = tcp::option(socket, level, name, &mut value) {
            self.put(level, name, value[..len].to_vec());
        }
    }

    /// The same options, with the values that `socket` has.
    pub fn read_from(&self, socket: BorrowedFd<'_>) -> Self {
        let new = Self::default();
        self.0.load().iter().for_each(|&((level, name), _)| new.note(socket, level, name));
        new
    }

    pub fn set(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        let socket = tcp::new()?;
        tcp::set_option(socket.as_fd(), level, name, value)?;
        self.note(socket.as_fd(), level, name);
        Ok(())
    }

    /// Returns the option's length.
    pub fn get(&self, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize> {
        let mut length = 0;
        match self.0.load().iter().find(|it| it.0 == (level, name)) {
            Some((_, stored)) => put(value, &mut length, stored),
            None => length = tcp::option(tcp::new()?.as_fd(), level, name, value)?,
        }
        Ok(length)
    }

    /// The `int`s of an option that has been set.
    fn numbers<const N: usize>(&self, key: Key) -> Option<[c_int; N]> {
        let all = self.0.load();
        let (_, value) = all.iter().find(|it| it.0 == key)?;
        Some(value.as_chunks().0.first_chunk::<N>()?.map(c_int::from_ne_bytes))
    }

    pub fn number(&self, level: c_int, name: c_int) -> c_int {
        self.numbers((level, name)).map_or(0, |[number]| number)
    }

    pub fn linger(&self) -> Option<Duration> {
        let [is_on, seconds] = self.numbers((SOL_SOCKET, libc::SO_LINGER))?;
        (is_on != 0).then(|| Duration::from_secs(seconds.cast_unsigned().into()))
    }

    pub fn is_v6_only(&self) -> bool {
        self.number(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) != 0
    }
}
