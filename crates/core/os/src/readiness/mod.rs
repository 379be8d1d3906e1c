//! A real descriptor that shows `poll`, `select` and epoll the state of a socket in user space.
//!
//! It is the *near* end of a pair of Unix sockets. A byte from the *far* end, a signal, makes it
//! readable. Filler that the far end has not read makes it unwritable. Nobody else may read or
//! write it.
//!
//! The near end may be the program's alone, so that a socket takes one descriptor and its closing
//! shows at the far end. Raising a state needs only the far end. Lowering one then waits for the
//! program's next call, which lends its descriptor to [`ReadinessFd::refresh`].
//!
//! ```
//! let mut readiness = softverbs_os::readiness::ReadinessFd::new()?;
//! readiness.set_readable(true);
//! # std::io::Result::Ok(())
//! ```

mod spillable;
mod table_thread;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};

pub use self::spillable::SpillableFd;
use crate::{Fd, unix};

/// Linux doubles this for the near end's send buffer, and reports room while at most a quarter of
/// that is taken. One byte takes less, and the filler more.
const SMALL_BUFFER: usize = 4096;
const FILLER: usize = 2048;
/// What ends that carry data ask for. The kernel lowers it to its limit.
const FULL_BUFFER: usize = 1 << 20;
/// Unread signals are cleared after this many, and no more are sent than the far end has room for.
const STALE_SIGNALS: usize = 32;
const MAX_SIGNALS: usize = 128;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// The descriptor and its state. A forked child keeps only the duplicates that were made of it.
///
/// One byte always lies unread at the far end. Closing that end therefore resets the near one.
#[derive(Debug, Default)]
pub struct ReadinessFd {
    near: Option<Fd>,
    /// Closing it is how failure is shown.
    far: Option<SpillableFd>,
    /// How many bytes at the near end are signals, and how many after those copy the last input.
    signals: usize,
    copied: Option<usize>,
    is_readable: bool,
    is_writable: bool,
    has_filler: bool,
    /// Whether it has been unwritable since the last refresh, which `EPOLLET` must get to see.
    owes_edge: bool,
    /// How the far end has been shut down.
    shut: Option<Shutdown>,
    /// Set when the ends start to carry data, until the near one is ready for that.
    pending_start: Option<Start>,
    is_carrying: bool,
    has_lost_signals: bool,
}

#[derive(Clone, Copy, Debug)]
struct Start {
    is_output_shut: bool,
}

fn put(end: BorrowedFd<'_>, bytes: &[u8]) -> bool {
    // It fails only after a hang-up, and then every state shows already.
    net::send(end, bytes, SEND).is_ok()
}

/// Returns whether there were that many.
fn take(end: BorrowedFd<'_>, mut count: usize) -> bool {
    let mut room = [0; 2 * FILLER];
    while count > 0 {
        match net::recv(end, &mut room[..count.min(2 * FILLER)], RecvFlags::DONTWAIT) {
            Ok((len @ 1.., _)) => count -= len,
            _ => return false,
        }
    }
    true
}

impl ReadinessFd {
    /// One that is writable and not readable.
    ///
    /// # Errors
    ///
    /// If the process has no descriptors left.
    pub fn new() -> io::Result<Self> {
        let [near, far] = unix::pair(SocketType::STREAM, SocketFlags::empty())?;
        set_socket_send_buffer_size(&near, SMALL_BUFFER)?;
        net::send(&near, &[0], SEND)?;
        Ok(Self {
            near: Some(near),
            far: Some(SpillableFd::new(far)),
            is_writable: true,
            ..Self::default()
        })
    }

    /// The near end, unless that has been given up.
    pub fn near(&self) -> Option<BorrowedFd<'_>> {
        self.near.as_ref().map(AsFd::as_fd)
    }

    /// Leaves the near end to its duplicates, whose users must [refresh](Self::refresh) it.
    pub fn give_up_near(&mut self) {
        self.near = None;
    }

    /// The far end, unless it has failed or been [taken](Self::take_far).
    pub fn far(&self) -> Option<&SpillableFd> {
        self.far.as_ref()
    }

    /// Which of `POLLIN` and `POLLOUT` are set.
    pub fn events(&self) -> PollFlags {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, self.is_readable);
        events.set(PollFlags::OUT, self.is_writable);
        events
    }

    /// Sets `POLLIN`. This makes no system call if nothing changes.
    pub fn set_readable(&mut self, is_readable: bool) {
        match (is_readable, std::mem::replace(&mut self.is_readable, is_readable)) {
            (true, false) => self.signal_input(),
            (false, true) => self.refresh_own(),
            _ => {}
        }
    }

    /// Sets `POLLIN`, with a new edge for `EPOLLET` even if it was set.
    pub fn signal_input(&mut self) {
        self.is_readable = true;
        if let Some(far) = self.far.as_ref().filter(|_| self.signals < MAX_SIGNALS) {
            self.signals += usize::from(far.with(|far| put(far, &[0])));
            self.refresh_own();
        }
    }

    /// Sets `POLLOUT`. This makes no system call if nothing changes.
    pub fn set_writable(&mut self, is_writable: bool) {
        if std::mem::replace(&mut self.is_writable, is_writable) == is_writable {
            return;
        }
        if is_writable {
            self.remove_filler();
        } else {
            self.owes_edge = true;
            self.refresh_own();
        }
    }

    fn remove_filler(&mut self) {
        if let Some(far) = self.far.as_ref().filter(|_| std::mem::take(&mut self.has_filler)) {
            far.with(|far| take(far, 1 + FILLER));
        }
    }

    fn refresh_own(&mut self) {
        if let Some(near) = self.near.take() {
            self.refresh(near.as_fd());
            self.near = Some(near);
        }
    }

    /// Does what needs the near end. This makes no system call if there is nothing to do.
    pub fn refresh(&mut self, near: BorrowedFd<'_>) {
        if let Some(Start { is_output_shut }) = self.pending_start.take() {
            take(near, std::mem::take(&mut self.signals));
            let _ = set_socket_send_buffer_size(near, FULL_BUFFER);
            if is_output_shut {
                let _ = net::shutdown(near, Shutdown::Write);
            }
        }
        if self.is_carrying || self.far.is_none() {
            return;
        }
        let kept = usize::from(self.is_readable);
        if self.signals > kept * STALE_SIGNALS && self.copied.is_none() {
            self.has_lost_signals |= !take(near, std::mem::replace(&mut self.signals, kept) - kept);
        }
        if std::mem::take(&mut self.owes_edge) && !self.has_filler {
            // The byte that stays must come last, and alone: a buffer counts until all of it is read.
            self.has_filler = put(near, &[0; FILLER]) && put(near, &[0]);
            if self.is_writable {
                self.remove_filler();
            }
        }
    }

    /// Whether somebody has read the near end, who took signals for data.
    pub fn has_been_read(&self) -> bool {
        self.has_lost_signals
    }

    /// Whether somebody has written to the near end.
    pub fn has_been_written(&self) -> bool {
        let own = if self.has_filler { FILLER + 2 } else { 1 };
        let unread =
            |far: &SpillableFd| far.with(|far| rustix::io::ioctl_fionread(far).unwrap_or(0));
        self.far.as_ref().is_some_and(|far| unread(far) > own as u64)
    }

    /// Whether the far end has been shut down both ways, so that it seems to have lost the near one.
    pub fn has_hung_up(&self) -> bool {
        self.shut == Some(Shutdown::Both)
    }

    /// Must come before the end of the input is shown, since nothing can be sent after that. It
    /// puts the input that is unread in the socket, in case the ends are yet to carry data.
    /// Returns false if that does not fit.
    pub fn copy_last_input(&mut self, input: &[u8]) -> bool {
        let Some(far) = self.far.as_ref().filter(|_| self.copied.is_none()) else { return true };
        let fits = |far: BorrowedFd<'_>| {
            let _ = set_socket_send_buffer_size(far, FULL_BUFFER);
            socket_send_buffer_size(far).is_ok_and(|size| input.len() <= size / 2)
        };
        let sent = |far: BorrowedFd<'_>| fits(far).then(|| net::send(far, input, SEND).ok())?;
        self.copied = if input.is_empty() { Some(0) } else { far.with(sent) };
        // Only a lack of memory cuts it short. What did arrive then counts as signals.
        self.signals += self.copied.take_if(|len| *len < input.len()).unwrap_or(0);
        self.copied.is_some()
    }

    /// Whether [`Self::copy_last_input`] has been done.
    pub fn has_last_input(&self) -> bool {
        self.copied.is_some()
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

    /// Like [`Self::hang_up`], with `POLLERR`.
    pub fn fail(&mut self) {
        self.far = None;
    }

    /// Each `shutdown` is an edge for `EPOLLET`, even if it changes nothing.
    fn shut(&mut self, how: Shutdown) {
        if let Some(far) = self.far.as_ref().filter(|_| self.shut != Some(how)) {
            let _ = far.with(|far| net::shutdown(far, how));
            self.shut = Some(how);
        }
    }

    /// Stops signalling, so that after the next refresh the near end can carry data. Of the last
    /// input, it keeps the `unread` bytes. This does not use the far end.
    pub fn start_carrying(&mut self, unread: usize, is_output_shut: bool) {
        self.signals += self.copied.map_or(0, |copied| copied.saturating_sub(unread));
        (self.is_carrying, self.pending_start) = (true, Some(Start { is_output_shut }));
    }

    /// Follows [`Self::start_carrying`]. The far end still has its one byte to read, and is missing
    /// if it has failed.
    pub fn take_far(&mut self) -> Option<SpillableFd> {
        self.refresh_own();
        self.give_up_near();
        self.remove_filler();
        let enlarge = |far: BorrowedFd<'_>| _ = set_socket_send_buffer_size(far, FULL_BUFFER);
        self.far.take().inspect(|far| far.with(enlarge))
    }

    /// Takes the far end's one byte, so that closing that end resets nothing.
    pub fn end_quietly(&mut self) {
        self.remove_filler();
        self.far.iter().for_each(|far| _ = far.with(|far| take(far, 1)));
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::PollFlags as Flags;

    use super::*;

    fn shown(near: BorrowedFd<'_>) -> Flags {
        crate::wait::ready_now(near, Flags::IN | Flags::OUT | Flags::RDHUP)
    }

    #[test]
    fn the_two_directions_are_independent() {
        let mut readiness = ReadinessFd::new().unwrap();
        let shown = |readiness: &ReadinessFd| shown(readiness.near().unwrap());
        assert_eq!(shown(&readiness), Flags::OUT);
        (0..1000).for_each(|_| readiness.signal_input());
        assert_eq!(shown(&readiness), Flags::IN | Flags::OUT);
        readiness.set_writable(false);
        assert_eq!(shown(&readiness), Flags::IN);
        readiness.set_readable(false);
        assert_eq!(shown(&readiness), Flags::empty());
        readiness.set_writable(true);
        assert_eq!(shown(&readiness), Flags::OUT);
    }

    #[test]
    fn each_end_shows_as_it_does_on_tcp() {
        let ended = Flags::IN | Flags::OUT | Flags::RDHUP;
        let ends: [(fn(&mut ReadinessFd), _); 3] = [
            (ReadinessFd::end_input, ended),
            (ReadinessFd::hang_up, ended | Flags::HUP),
            (ReadinessFd::fail, ended | Flags::HUP | Flags::ERR),
        ];
        for (end, expected) in ends {
            let mut readiness = ReadinessFd::new().unwrap();
            end(&mut readiness);
            assert_eq!(shown(readiness.near().unwrap()), expected);
        }
    }

    #[test]
    fn a_lent_near_end_is_lowered_by_a_refresh_and_then_carries_the_unread_input() {
        let mut readiness = ReadinessFd::new().unwrap();
        let near = readiness.near().unwrap().try_clone_to_owned().unwrap();
        readiness.give_up_near();
        readiness.signal_input();
        readiness.set_readable(false);
        readiness.set_writable(false);
        readiness.refresh(near.as_fd());
        assert_eq!(shown(near.as_fd()), Flags::empty());

        readiness.signal_input();
        assert!(readiness.copy_last_input(b"read, unread"));
        readiness.end_input();
        readiness.start_carrying(6, false);
        readiness.refresh(near.as_fd());
        assert_eq!(io::read_to_string(std::fs::File::from(near)).unwrap(), "unread");
    }
}
