//! Carries a stream through its descriptor, for other processes and for plain `read` and `write`.
//!
//! The program's end is then an ordinary Unix socket. If ours is closed with a byte unread, even by
//! `kill -9`, the kernel resets the program's. So the last byte that was passed on is always left
//! in the socket, and taken only after a proper end. Likewise, the program's end resets the stream if
//! it is closed with a byte unread, or after it has been given a name.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketAddrUnix};
use softverbs_os::readiness::SpillableFd;
use softverbs_os::wait::ready_now;

use crate::connection::Connection;

const CHUNK: usize = 64 << 10;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
/// The events of the far end that wake a relay.
pub const EVENTS: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP);

pub struct Relay {
    pub far: SpillableFd,
    /// Whether every descriptor for the program's end has been closed.
    pub is_gone: bool,
    has_urgent: bool,
    has_ended_input: bool,
    has_refused_output: bool,
    chunk: Vec<u8>,
}

/// Whether a socket has room or urgent data, and how it has hung up.
pub fn poll_state(socket: BorrowedFd<'_>) -> PollFlags {
    ready_now(socket, PollFlags::OUT | PollFlags::PRI | PollFlags::RDHUP)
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

fn has_named_peer(far: BorrowedFd<'_>) -> bool {
    let nameless = size_of::<net::AddressFamily>();
    matches!(net::getpeername(far), Ok(Some(peer)) if peer.addr_len() as usize > nameless)
}

impl Relay {
    /// `far` has its one byte to read.
    pub fn new(far: SpillableFd) -> Self {
        let _ = far.with(|far| net::sockopt::set_socket_oobinline(far, true));
        let (is_gone, has_urgent, has_ended_input, has_refused_output) = Default::default();
        Self { far, is_gone, has_urgent, has_ended_input, has_refused_output, chunk: Vec::new() }
    }

    /// Moves what it can, both ways. Returns false once it has no more to do and must be dropped.
    pub fn turn(&mut self, connection: &mut Connection) -> bool {
        // Whatever happens at the socket from now on is for the successor to find.
        if connection.is_leaving() {
            return true;
        }
        // Before reading, so that all which the program wrote first is seen.
        let seen = self.far.with(poll_state);
        (self.is_gone, self.has_urgent) =
            (seen.contains(PollFlags::HUP), seen.contains(PollFlags::PRI));
        let is_drained = self.pass_output(connection);
        if self.is_gone && (seen.contains(PollFlags::ERR) || self.far.with(has_named_peer)) {
            connection.abort("the socket was closed with data unread, or with no time to linger");
            return false;
        }
        if seen.contains(PollFlags::RDHUP) {
            if is_drained { connection.shut_output() } else { connection.hurry() }
        }
        if !self.is_gone {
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

    fn receive(&mut self, len: usize, flags: RecvFlags) -> usize {
        self.chunk.resize(CHUNK + 1, 0);
        let room = &mut self.chunk[..len];
        self.far.with(|far| net::recv(far, room, flags | RecvFlags::DONTWAIT)).map_or(0, |it| it.0)
    }

    fn waiting(&self) -> usize {
        self.far.with(|far| rustix::io::ioctl_fionread(far)).unwrap_or(0) as usize
    }

    fn shut(&self, how: Shutdown) -> bool {
        self.far.with(|far| net::shutdown(far, how)).is_ok()
    }

    /// The connection has gone with input left to pass on, which a program that is blocked in a
    /// write would never get to.
    fn refuse_output(&mut self) -> bool {
        if !std::mem::replace(&mut self.has_refused_output, true) {
            self.shut(Shutdown::Read);
            let mut left = self.waiting();
            while left > 1
                && let len @ 1.. = self.receive(CHUNK.min(left - 1), RecvFlags::empty())
            {
                left -= len;
            }
        }
        true
    }

    fn finish(&mut self) -> bool {
        self.shut(Shutdown::Both);
        while self.receive(CHUNK, RecvFlags::empty()) > 0 {}
        false
    }

    /// Takes what the program has written. Returns whether that was all.
    fn pass_output(&mut self, connection: &mut Connection) -> bool {
        loop {
            // With no room, this only finds out whether anything waits.
            let room = 1 + connection.room().clamp(1, CHUNK);
            match self.receive(room, RecvFlags::PEEK) {
                len @ 2.. => match connection.write(&[IoSlice::new(&self.chunk[1..len])]) {
                    Ok(taken) => _ = self.receive(taken, RecvFlags::empty()),
                    Err(_) => return false,
                },
                _ if !self.has_urgent || self.waiting() < 2 => return true,
                // Only an urgent byte stops a read short of what waits.
                _ if self.receive(2, RecvFlags::PEEK) == 2 => {}
                _ if connection.room() == 0 => return false,
                _ => {
                    self.receive(1, RecvFlags::empty());
                    self.receive(1, RecvFlags::PEEK);
                    connection.write_urgent(self.chunk[0]);
                }
            }
        }
    }

    fn pass_input(&mut self, connection: &mut Connection) {
        loop {
            let Some((bytes, is_urgent)) = connection.unread().next() else { break };
            let send = |far: BorrowedFd<'_>| match bytes {
                // A kernel that has no urgent data for Unix sockets gets it in line.
                [_] if is_urgent => net::send(far, bytes, SEND | SendFlags::OOB).or_else(|errno| {
                    if errno == Errno::OPNOTSUPP { net::send(far, bytes, SEND) } else { Err(errno) }
                }),
                _ => net::send(far, &bytes[..bytes.len() - usize::from(is_urgent)], SEND),
            };
            match self.far.with(send) {
                Ok(len) => connection.consume(len),
                // The program has shut its input, or has just gone.
                Err(Errno::PIPE) if !self.far.with(poll_state).contains(PollFlags::HUP) => {
                    connection.consume(bytes.len());
                }
                Err(_) => return,
            }
        }
        connection.prefetch();
        if connection.end_of_input() == Some(Ok(())) && !self.has_ended_input {
            self.has_ended_input = self.shut(Shutdown::Write);
        }
    }
}
