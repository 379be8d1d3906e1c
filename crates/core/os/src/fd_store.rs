//! Keeping descriptors open across the death of the process that uses them.
//!
//! A *descriptor store* is a Unix datagram socket that is connected to itself. A descriptor that is
//! sent on it stays open, in flight, while any process has a copy of the store. A keeper gives its
//! clients such a copy, and the next keeper takes the descriptors from there.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, ReturnFlags, SocketType};

use crate::{Fd, unix};

/// The most descriptors in one message, which is Linux's `SCM_MAX_FD`.
pub const MAX_FDS: usize = 253;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_FDS));

/// Makes an empty store under an abstract name. Fails with `ADDRINUSE` while any process has an
/// earlier store of that name.
pub fn create(name: &str) -> Result<Fd> {
    let store = unix::bind(name, SocketType::DGRAM)?;
    net::connect(&store, &net::getsockname(&store)?)?;
    // Anybody could send to it before it was connected.
    while remove_oldest(&store).is_ok() {}
    Ok(store)
}

/// Adds one message: descriptors, and a label of 1 to [`MAX_FDS`] bytes that says what they are.
pub fn add(store: impl AsFd, label: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
    unix::send_with(&mut [MaybeUninit::uninit(); CONTROL_LEN], store, label, fds)
}

/// Lets go of the descriptors of the oldest message. Fails with `AGAIN` if there is none.
pub fn remove_oldest(store: impl AsFd) -> Result<()> {
    net::recv(store, &mut [0], RecvFlags::DONTWAIT).map(drop)
}

/// The label of each message and copies of its descriptors, oldest first. The store keeps them all.
/// Fails with `MFILE` if the copies do not fit the caller's table.
pub fn read(store: impl AsFd) -> Result<Vec<(Vec<u8>, Vec<Fd>)>> {
    // Each `MSG_PEEK` then goes on to the next message, starting with the first.
    unix::set_option(&store, libc::SOL_SOCKET, libc::SO_PEEK_OFF, &0_i32)?;
    let (mut messages, mut label) = (Vec::new(), [0; MAX_FDS]);
    let space = &mut [MaybeUninit::uninit(); CONTROL_LEN];
    loop {
        match unix::receive_with(space, &store, &mut label, RecvFlags::PEEK) {
            Ok((got, _)) if got.flags.contains(ReturnFlags::CTRUNC) => return Err(Errno::MFILE),
            Ok((got, fds)) => messages.push((label[..got.bytes].to_vec(), fds)),
            Err(Errno::AGAIN) => return Ok(messages),
            Err(error) => return Err(error),
        }
    }
}
