//! Carries a stream through its descriptor, for other processes and for plain `read` and `write`.
//!
//! The program's end is then an ordinary Unix socket. If ours is closed with a byte unread, even by
//! `kill -9`, the kernel resets the program's. So the last byte that was passed on is always left
//! in the socket, and taken only after a proper end. Likewise, the program's end resets the stream if
//! it is closed with a byte unread, or after it has been given a name.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketAddrUnix};
use softverbs_beacon::Beacon;
use softverbs_engine::guest::Fd;

use crate::connection::Connection;

const CHUNK: usize = 64 << 10;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Relay {
    far: Fd,
    has_ended_input: bool,
    has_refused_output: bool,
    chunk: Vec<u8>,
}

/// Whether a socket has room, and how it has hung up.
pub fn shown(socket: impl AsFd) -> PollFlags {
    let mut watched = [PollFd::new(&socket, PollFlags::OUT | PollFlags::RDHUP)];
    poll(&mut watched, Some(&Timespec::default()))
        .map_or(PollFlags::empty(), |_| watched[0].revents())
}

/// Has the last close of a [shared](crate::Stream::share) stream's descriptor, in whatever process,
/// reset the stream. This cannot be undone.
///
/// # Errors
///
/// If it is not a Unix socket.
pub fn reset_on_close(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    // The kernel picks the name, and the other end can still read it after the close.
    Ok(net::bind(descriptor, &SocketAddrUnix::new_unnamed())?)
}

fn has_named_peer(far: &Fd) -> bool {
    let nameless = size_of::<net::AddressFamily>();
    matches!(net::getpeername(far), Ok(Some(peer)) if peer.addr_len() as usize > nameless)
}

impl Relay {
    pub fn new(beacon: Beacon, connection: &Connection) -> io::Result<Self> {
        let (near, far) = beacon.into_ends();
        let far = far.ok_or(Errno::CONNRESET)?;
        let _ = net::send(&near, &[0], SEND);
        if connection.is_output_shut() {
            net::shutdown(&near, Shutdown::Write)?;
        }
        Ok(Self { far, has_ended_input: false, has_refused_output: false, chunk: Vec::new() })
    }

    /// Moves what it can, both ways. Returns false once it has no more to do and must be dropped.
    pub fn turn(&mut self, connection: &mut Connection) -> bool {
        // Before reading, so that all which the program wrote first is seen.
        let seen = shown(&self.far);
        let is_drained = self.pass_output(connection);
        let is_gone = seen.contains(PollFlags::HUP);
        if is_gone && (seen.contains(PollFlags::ERR) || has_named_peer(&self.far)) {
            connection.abort("the socket was closed with data unread, or with no time to linger");
            return false;
        }
        if is_drained && seen.contains(PollFlags::RDHUP) {
            connection.shut_output();
        }
        if !is_gone {
            self.pass_input(connection);
        } else if is_drained || connection.link.is_none() {
            connection.close();
            return self.finish();
        }
        match connection.end_of_input() {
            Some(Err(_)) => false,
            Some(Ok(())) if connection.link.is_none() => self.finish(),
            None if connection.link.is_none() => self.refuse_output(),
            _ => true,
        }
    }

    /// The connection has gone with input left to pass on, which a program that is blocked in a
    /// write would never get to.
    fn refuse_output(&mut self) -> bool {
        if !std::mem::replace(&mut self.has_refused_output, true) {
            let _ = net::shutdown(&self.far, Shutdown::Read);
            let mut left = rustix::io::ioctl_fionread(&self.far).unwrap_or(0) as usize;
            while left > 1
                && let room = &mut self.chunk[..CHUNK.min(left - 1)]
                && let Ok((len @ 1.., _)) = net::recv(&self.far, room, RecvFlags::DONTWAIT)
            {
                left -= len;
            }
        }
        true
    }

    fn finish(&mut self) -> bool {
        let _ = net::shutdown(&self.far, Shutdown::Both);
        self.chunk.resize(CHUNK, 0);
        while let Ok((1.., _)) = net::recv(&self.far, &mut self.chunk[..], RecvFlags::DONTWAIT) {}
        false
    }

    /// Takes what the program has written. Returns whether that was all.
    pub fn pass_output(&mut self, connection: &mut Connection) -> bool {
        self.chunk.resize(CHUNK + 1, 0);
        loop {
            // With no room, this only finds out whether anything waits.
            let room = &mut self.chunk[..=connection.room().clamp(1, CHUNK)];
            let peeked = net::recv(&self.far, &mut *room, RecvFlags::PEEK | RecvFlags::DONTWAIT);
            let Ok((len @ 2.., _)) = peeked else { return true };
            let Ok(taken) = connection.write(&[IoSlice::new(&room[1..len])]) else { return false };
            let _ = net::recv(&self.far, &mut room[..taken], RecvFlags::DONTWAIT);
        }
    }

    fn pass_input(&mut self, connection: &mut Connection) {
        while let Some(bytes) = connection.front() {
            match net::send(&self.far, bytes, SEND) {
                Ok(len) => connection.consume(len),
                // The program has shut its input, or has just gone.
                Err(Errno::PIPE) if !shown(&self.far).contains(PollFlags::HUP) => {
                    connection.consume(bytes.len());
                }
                Err(_) => return,
            }
        }
        connection.prefetch();
        if connection.end_of_input() == Some(Ok(())) && !self.has_ended_input {
            self.has_ended_input = net::shutdown(&self.far, Shutdown::Write).is_ok();
        }
    }
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.far.as_fd()
    }
}
