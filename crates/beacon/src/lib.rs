//! A real descriptor that shows `poll`, `select` and epoll the state of a socket in user space.
//!
//! It is the near end of a pair of Unix sockets. A byte from the far end makes it readable, and
//! ballast that the far end has not taken makes it unwritable. Nobody else may read or write it.
//!
//! ```
//! let mut beacon = softverbs_beacon::Beacon::new()?;
//! beacon.set_readable(true);
//! # std::io::Result::Ok(())
//! ```

#![deny(missing_docs)]
#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};
use softverbs_engine::guest::Fd;

/// More than a quarter of the smallest send buffer, which is when Linux stops reporting room.
const BALLAST: usize = 2048;
/// What [`Beacon::into_ends`] asks for. The kernel lowers it to its limit.
const FULL_BUFFER: usize = 1 << 20;
/// Unread pulses are cleared after this many, so that the far end's buffer never fills.
const MAX_PULSES: u8 = 32;

/// The descriptor and its state. A forked child keeps only the duplicates that were made of it.
#[derive(Debug)]
pub struct Beacon {
    near: Fd,
    /// Closing it is how failure is shown.
    far: Option<Fd>,
    pulses: u8,
    is_writable: bool,
    /// How the far end has been shut down.
    shut: Option<Shutdown>,
}

fn put(end: &Fd, bytes: &[u8]) {
    // It fails only once the beacon has hung up, and then every state shows already.
    let _ = net::send(end, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

fn take(end: &Fd, count: usize) {
    let _ = net::recv(end, &mut [0; BALLAST][..count], RecvFlags::DONTWAIT);
}

impl Beacon {
    /// One that is writable and not readable.
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn new() -> io::Result<Self> {
        let (near, far) = Fd::open_several(|adopt| {
            net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .map(|(near, far)| (adopt(near), adopt(far)))
        })?;
        set_socket_send_buffer_size(&near, 1)?;
        Ok(Self { near, far: Some(far), pulses: 0, is_writable: true, shut: None })
    }

    /// Sets `POLLIN`. This makes no system call if nothing changes.
    pub fn set_readable(&mut self, is_readable: bool) {
        match (is_readable, self.pulses) {
            (true, 0) => self.pulse(),
            (false, 1..) => take(&self.near, std::mem::take(&mut self.pulses).into()),
            _ => {}
        }
    }

    /// Sets `POLLIN`, with a new edge for `EPOLLET` even if it was set.
    pub fn pulse(&mut self) {
        let Some(far) = &self.far else { return };
        put(far, &[0]);
        self.pulses += 1;
        if self.pulses > MAX_PULSES {
            take(&self.near, MAX_PULSES.into());
            self.pulses = 1;
        }
    }

    /// Sets `POLLOUT`. This makes no system call if nothing changes.
    pub fn set_writable(&mut self, is_writable: bool) {
        let Some(far) = &self.far else { return };
        match (is_writable, std::mem::replace(&mut self.is_writable, is_writable)) {
            (true, false) => take(far, BALLAST),
            (false, true) => put(&self.near, &[0; BALLAST]),
            _ => {}
        }
    }

    /// Sets `POLLIN` and `POLLRDHUP` for good.
    pub fn end_input(&mut self) {
        self.shut(Shutdown::Write);
    }

    /// Sets `POLLIN`, `POLLOUT`, `POLLRDHUP` and `POLLHUP` for good.
    pub fn hang_up(&mut self) {
        self.set_writable(true);
        self.shut(Shutdown::Both);
    }

    /// Like [`Self::hang_up`], with `POLLERR` unless it has hung up already.
    pub fn fail(&mut self) {
        // A Unix socket that is closed with unread data resets its peer.
        self.set_writable(false);
        self.far = None;
    }

    /// Each `shutdown` is an edge for `EPOLLET`, even if it changes nothing.
    fn shut(&mut self, how: Shutdown) {
        if let Some(far) = self.far.as_ref().filter(|_| self.shut != Some(how)) {
            let _ = net::shutdown(far, how);
            self.shut = Some(how);
        }
    }

    /// Turns it into an ordinary, empty pair of sockets, near end first, which can carry data. The
    /// far end is missing if it has failed.
    pub fn into_ends(mut self) -> (Fd, Option<Fd>) {
        self.set_readable(false);
        self.set_writable(true);
        for end in std::iter::once(&self.near).chain(&self.far) {
            let _ = set_socket_send_buffer_size(end, FULL_BUFFER);
        }
        (self.near, self.far)
    }
}

impl AsFd for Beacon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.near.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags as Flags, Timespec, poll};

    use super::*;

    fn shown(beacon: &Beacon) -> Flags {
        let mut watched = [PollFd::new(beacon, Flags::IN | Flags::OUT | Flags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())).unwrap();
        watched[0].revents()
    }

    #[test]
    fn the_two_directions_are_independent() {
        let mut beacon = Beacon::new().unwrap();
        assert_eq!(shown(&beacon), Flags::OUT);
        (0..1000).for_each(|_| beacon.pulse());
        assert_eq!(shown(&beacon), Flags::IN | Flags::OUT);
        beacon.set_writable(false);
        assert_eq!(shown(&beacon), Flags::IN);
        beacon.set_readable(false);
        assert_eq!(shown(&beacon), Flags::empty());
        beacon.set_writable(true);
        assert_eq!(shown(&beacon), Flags::OUT);
    }

    #[test]
    fn each_end_shows_as_it_does_on_tcp() {
        let ended = Flags::IN | Flags::OUT | Flags::RDHUP;
        let ends: [(fn(&mut Beacon), _); 3] = [
            (Beacon::end_input, ended),
            (Beacon::hang_up, ended | Flags::HUP),
            (Beacon::fail, ended | Flags::HUP | Flags::ERR),
        ];
        for (end, expected) in ends {
            let mut beacon = Beacon::new().unwrap();
            end(&mut beacon);
            assert_eq!(shown(&beacon), expected);
        }
    }
}
