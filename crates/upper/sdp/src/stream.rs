//! A connected stream, as the program holds it.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs::{RegionOptions, RemoteAccess};
use softverbs_os::lock;

use crate::Stack;
use crate::connection::Connection;
use crate::driver::{Driver, FdMode, Guard, State};

/// The most that one SrcAvail offers, and that one Read places in a program's buffer.
const MAX_OFFER: usize = 64 << 20;
const MAX_READ: usize = 4 << 20;
/// A shorter buffer is not worth registering.
const MIN_READ: usize = 64 << 10;
/// How long an offer stands while none of it is taken. The peer may itself be writing.
const OFFER_TIMEOUT: Duration = Duration::from_millis(20);
/// How long closing waits for the data to get across, in case the process is then killed: for a
/// caller that blocks anyway, and for one that does not.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const BRIEF_CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// A caller that asks how much there is to read may be waiting for up to this much.
const AWAITED_INPUT: usize = 256 << 10;

/// What a caller will do if a call would block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// Watch the [descriptor](Stream::descriptor).
    Polling,
    /// Call again at once, and [prepare to sleep](Stream::prepare_to_sleep) before it sleeps.
    Blocking,
    /// Likewise, and it has no time limit. The call may lend its buffer to the device, and then
    /// waits for the peer.
    Patient,
}

#[derive(Debug, thiserror::Error)]
#[error("the socket is shared: use its descriptor")]
struct Shared;

pub(crate) fn shared() -> io::Error {
    io::Error::other(Shared)
}

/// Whether a call has failed because its stream or listener is [shared](Stream::share).
pub fn is_shared(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Shared>())
}

/// A byte stream, much like [`std::net::TcpStream`]. Threads may share it.
///
/// Dropping it sends what is queued and then the end of the stream, or with data unread a reset.
pub struct Stream {
    pub(crate) driver: Arc<Driver>,
    is_nonblocking: AtomicBool,
    has_blocking_writer: AtomicBool,
    is_closed: AtomicBool,
    /// For reading and for writing.
    timeouts: Mutex<[Option<Duration>; 2]>,
    stack: Stack,
}

impl Stream {
    pub(crate) fn new(driver: Arc<Driver>, stack: Stack) -> Self {
        let (is_nonblocking, has_blocking_writer, is_closed, timeouts) = Default::default();
        Self { driver, is_nonblocking, has_blocking_writer, is_closed, timeouts, stack }
    }

    /// Makes a change, and leaves the stream to the reactor. In a forked child it does nothing.
    fn change(&self, change: impl FnOnce(&mut State)) {
        if let Ok(mut state) = self.driver.lock() {
            change(&mut state);
            self.driver.leave(&mut state);
        }
    }

    /// The state, with what has arrived taken in.
    fn unshared(&self) -> io::Result<Guard<'_>> {
        let mut state = self.driver.lock()?;
        if !state.is_shared {
            state.connection.pump();
        }
        if state.is_relayed() {
            if !matches!(state.mode, FdMode::Relay(_) | FdMode::None) {
                self.driver.leave(&mut state);
            }
            return Err(shared());
        }
        Ok(state)
    }

    /// This side's address and the peer's.
    ///
    /// # Errors
    ///
    /// `WouldBlock` during the handshake, or what that has failed with.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        let Connection { addresses, failure, .. } = &self.driver.lock()?.connection;
        Ok(addresses.ok_or_else(|| failure.as_ref().map_or(Errno::AGAIN, |it| it.errno))?)
    }

    /// Waits for the end of the handshake.
    ///
    /// # Errors
    ///
    /// `ConnectionRefused`, `HostUnreachable` or `TimedOut`.
    pub fn wait_connected(&self) -> io::Result<()> {
        let is_over = |state: &mut State| !state.connection.is_connecting();
        self.driver.settle(&mut self.driver.wait(self.driver.lock()?, None, is_over).0);
        self.addresses().map(drop)
    }

    /// A new descriptor that `poll`, `select` and epoll can watch in place of the stream. Do not
    /// read or write it unless the stream is [shared](Self::share).
    ///
    /// # Errors
    ///
    /// If the process has none left, or the stream is shared already.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        let state = self.driver.lock()?;
        state.readiness.as_ref().and_then(|it| it.near()).ok_or_else(shared)?.try_clone_to_owned()
    }

    /// Like [`Self::descriptor`], but the stream keeps no duplicate, and closes when the last is
    /// closed. Each call on the stream must then be followed by [`Self::refresh`].
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn take_descriptor(&self) -> io::Result<OwnedFd> {
        let descriptor = self.descriptor()?;
        self.driver.lock()?.readiness.iter_mut().for_each(|readiness| readiness.give_up_near());
        Ok(descriptor)
    }

    /// Brings a descriptor that was [taken](Self::take_descriptor) up to date.
    pub fn refresh(&self, descriptor: BorrowedFd<'_>) {
        self.driver.refresh(descriptor);
    }

    /// Has closing reset the stream, as `SO_LINGER` with no time does.
    pub fn set_reset_on_close(&self, resets: bool) {
        self.driver.lock().iter_mut().for_each(|state| state.resets_on_close = resets);
    }

    /// Has the descriptor show input, and a blocking read return, only once there are this many
    /// bytes, as `SO_RCVLOWAT` does.
    pub fn set_low_water(&self, len: usize) {
        if let Ok(mut state) = self.unshared() {
            state.connection.set_low_water(len);
            self.driver.leave(&mut state);
        }
    }

    /// Whether `len` bytes are unread, or as many as there can be.
    pub fn has_input(&self, len: usize) -> bool {
        self.driver.lock().map_or(true, |state| state.connection.has_input(len))
    }

    /// Whether the descriptors carry the data.
    pub fn is_shared(&self) -> bool {
        self.driver.lock().is_ok_and(|mut state| state.is_relayed())
    }

    /// Has the descriptors carry the data from now on, as a Unix socket does, so that they can be
    /// given to other processes. This one must keep the [`Stack`]. The stream ends with the last
    /// descriptor, and its own reads and writes fail with an error that [`is_shared`] knows.
    pub fn share(&self) {
        self.driver.share();
    }

    /// Like [`Self::share`], but does not wait for the handshake.
    pub fn share_once_connected(&self) {
        self.change(|state| state.is_shared = true);
    }

    /// Has [`Read`] and [`Write`] fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, is_nonblocking: bool) {
        self.is_nonblocking.store(is_nonblocking, Relaxed);
    }

    /// Has a [`Read`] fail with `WouldBlock` after this long.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) {
        lock(&self.timeouts)[0] = timeout;
    }

    /// Has a [`Write`] fail with `WouldBlock` after this long. Its data is then always copied.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) {
        lock(&self.timeouts)[1] = timeout;
    }

    fn conclude(
        &self,
        state: &mut State,
        manner: Manner,
        outcome: Result<usize, Errno>,
    ) -> io::Result<usize> {
        self.driver.end_call(state, outcome, manner != Manner::Polling);
        Ok(outcome?)
    }

    /// One attempt at writing, for callers that do their own waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock`, `BrokenPipe` or `ConnectionReset`.
    pub fn try_send(&self, data: &[IoSlice<'_>], manner: Manner) -> io::Result<usize> {
        let mut state = self.unshared()?;
        self.has_blocking_writer.store(manner != Manner::Polling, Relaxed);
        let mut sent = 0;
        if let Some(first) = data.iter().find(|part| !part.is_empty())
            && manner == Manner::Patient
            && state.connection.would_offer(first.len())
        {
            (state, sent) = self.offer(state, &first[..first.len().min(MAX_OFFER)]);
        }
        let outcome = if sent > 0 { Ok(sent) } else { state.connection.write(data) };
        // A caller may take a short write to mean "full" and wait for an edge, even if there is room
        // again by the time that the call returns.
        if let (Manner::Polling, Ok(sent), Some(readiness)) =
            (manner, outcome, &mut state.readiness)
            && sent < data.iter().map(|part| part.len()).sum()
        {
            readiness.set_writable(false);
        }
        self.conclude(&mut state, manner, outcome)
    }

    /// Lets the peer read `data`, and returns how much it took.
    fn offer<'a>(&'a self, mut state: Guard<'a>, data: &[u8]) -> (Guard<'a>, usize) {
        let options = RegionOptions::new(RemoteAccess::READ).read_only();
        let (domain, start) = (&self.stack.context().domain, data.as_ptr().cast_mut());
        // SAFETY: the bytes are only read, and the region, which is never cloned, is dropped here.
        let Ok(region) = (unsafe { domain.register(start, data.len(), options) }) else {
            return (state, 0);
        };
        state.connection.start_offer(data, region.remote());
        while let before @ Some(_) = state.connection.offer_progress() {
            let has_moved = |state: &mut State| state.connection.offer_progress() != before;
            let moved;
            (state, moved) =
                self.driver.wait(state, Some(Instant::now() + OFFER_TIMEOUT), has_moved);
            if !moved {
                state.connection.cancel_offer();
                state = self.driver.wait(state, None, has_moved).0;
            }
        }
        let sent = state.connection.finish_offer();
        (state, sent)
    }

    /// One attempt at reading, for callers that do their own waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock`, or `ConnectionReset` if the stream has ended short.
    pub fn try_receive(&self, into: &mut [IoSliceMut<'_>], manner: Manner) -> io::Result<usize> {
        let mut state = self.unshared()?;
        let least = state.connection.low_water().min(capacity(into));
        if manner != Manner::Polling && !state.connection.has_input(least) {
            return self.finish_receive(state, (into, 0), manner);
        }
        let mut received = state.connection.peek(into);
        if received > 0 {
            state.connection.consume(received);
        }
        if manner == Manner::Patient && state.connection.on_offer() > 0 {
            let placed;
            (state, placed) = self.read_directly(state, rest(into, received));
            received += placed;
            // A caller that reads in such lengths will be back for the rest.
            if placed > 0 {
                return self.conclude(&mut state, manner, Ok(received));
            }
        }
        self.finish_receive(state, (into, received), manner)
    }

    /// Like [`Self::try_receive`], but leaves the bytes unread.
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn try_peek(&self, into: &mut [IoSliceMut<'_>], manner: Manner) -> io::Result<usize> {
        let mut state = self.unshared()?;
        state.connection.await_input(capacity(into));
        let seen = state.connection.peek(into);
        self.finish_receive(state, (into, seen), manner)
    }

    fn finish_receive(
        &self,
        mut state: Guard<'_>,
        (into, received): (&[IoSliceMut<'_>], usize),
        manner: Manner,
    ) -> io::Result<usize> {
        state.connection.prefetch();
        let outcome = match state.connection.end_of_input() {
            _ if received > 0 || into.iter().all(|part| part.is_empty()) => Ok(received),
            Some(end) => end.map(|()| 0).inspect_err(|_| state.connection.has_reported = true),
            None => Err(Errno::AGAIN),
        };
        self.conclude(&mut state, manner, outcome)
    }

    /// Fills the start of `room` by an RDMA Read, if it is long enough to be worth it.
    fn read_directly<'a>(&'a self, mut state: Guard<'a>, room: &mut [u8]) -> (Guard<'a>, usize) {
        // Less than this is left of a buffer of that length, after the SrcAvail's own payload.
        if room.len() < MIN_READ - (1 << 10) {
            return (state, 0);
        }
        let len = room.len().min(state.connection.on_offer()).min(MAX_READ);
        // An iWARP adapter places a Read's data as it does a Write's.
        let is_iwarp = self.stack.device().transport() == softverbs::Transport::Iwarp;
        let access = if is_iwarp { RemoteAccess::WRITE } else { RemoteAccess::NONE };
        // SAFETY: `room` is not touched until the Read has completed or its queue pair has gone,
        // and the region, which only the work holds, is dropped with either.
        let region =
            unsafe { self.stack.context().domain.register(room.as_mut_ptr(), len, access) };
        let Ok(region) = region else { return (state, 0) };
        state.connection.start_read(region.into(), len);
        let mut placed = None;
        let is_over = |state: &mut State| {
            placed = state.connection.finish_direct_read();
            placed.is_some()
        };
        let state = self.driver.wait(state, None, is_over).0;
        (state, placed.unwrap_or(0))
    }

    /// Makes sure that the descriptor will show when a read, or a write, can go on.
    pub fn prepare_to_sleep(&self, for_writing: bool) {
        self.change(|state| state.sleepers[usize::from(for_writing)] = true);
    }

    /// For a thread that is about to wait for the descriptor: takes in what has arrived and shows it
    /// there, which spares a busy stream the waking of two threads. `may_sleep` is false for a wait
    /// with a time-out of zero.
    ///
    /// Returns whether the stream now counts on the caller, who may repeat this call for a while and
    /// must [stop attending](Self::stop_attending) before it sleeps.
    pub fn attend(&self, now: Instant, may_sleep: bool) -> bool {
        self.driver.lock().is_ok_and(|mut state| self.driver.attend(&mut state, now, may_sleep))
    }

    /// Those of `POLLIN` and `POLLOUT` that the descriptor shows, while a wait for just those need not
    /// [attend](Self::attend). This takes no lock.
    pub fn shown_events(&self) -> i16 {
        self.driver.shown_events.load(Relaxed).cast_signed()
    }

    /// Leaves a stream that was [attended](Self::attend) to the stack's thread.
    pub fn stop_attending(&self) {
        self.driver.lock().iter_mut().for_each(|state| self.driver.stop_attending(state));
    }

    fn block(
        &self,
        for_writing: bool,
        mut attempt: impl FnMut(Manner) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.is_nonblocking.load(Relaxed) {
            return attempt(Manner::Polling);
        }
        let timeout = lock(&self.timeouts)[usize::from(for_writing)];
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let is_ready = |State { connection, is_shared, .. }: &mut State| {
            (*is_shared && !connection.is_connecting())
                || if for_writing { connection.is_writable() } else { connection.is_readable() }
        };
        loop {
            match attempt(if deadline.is_some() { Manner::Blocking } else { Manner::Patient }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let (mut state, ready) =
                        self.driver.wait(self.driver.lock()?, deadline, is_ready);
                    if !ready {
                        self.driver.leave(&mut state);
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// How many bytes can be read at once, and how many have been written and wait for credits.
    ///
    /// # Errors
    ///
    /// If the stream is shared.
    pub fn queued(&self) -> io::Result<(usize, usize)> {
        let mut state = self.unshared()?;
        state.connection.await_input(AWAITED_INPUT);
        self.driver.end_call(&mut state, Err(Errno::AGAIN), false);
        Ok((state.connection.available(), state.connection.queued()))
    }

    /// Ends one direction or both. The peer reads all that was written, and then the end.
    ///
    /// # Errors
    ///
    /// `NotConnected` if the handshake is not over, or the stream has been reset.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let mut state = self.unshared()?;
        state.check_bare_write();
        if state.is_relayed() {
            self.driver.leave(&mut state);
            return Err(shared());
        }
        let connection = &mut state.connection;
        if connection.addresses.is_none() || matches!(connection.ending(), Some(Err(_))) {
            self.driver.leave(&mut state);
            return Err(Errno::NOTCONN.into());
        }
        connection.is_input_shut |= how != Shutdown::Write;
        if how != Shutdown::Read {
            connection.shut_output();
        }
        self.driver.leave(&mut state);
        Ok(())
    }

    /// Resets the connection. What is queued, either way, is dropped.
    pub fn abort(&self) {
        self.change(|state| state.connection.abort("this side has aborted the connection"));
    }

    /// Waits until the peer's device has all that was written.
    ///
    /// # Errors
    ///
    /// `TimedOut`, or `ConnectionReset` if the connection has been lost.
    pub fn wait_delivered(&self, timeout: Duration) -> io::Result<()> {
        let (state, deadline) = (self.unshared()?, Instant::now().checked_add(timeout));
        let is_flushed = |state: &mut State| state.connection.is_flushed();
        let (mut state, is_flushed) = self.driver.wait(state, deadline, is_flushed);
        self.driver.leave(&mut state);
        match &state.connection.failure {
            Some(failure) => Err(failure.errno.into()),
            None => Ok(is_flushed.then_some(()).ok_or(Errno::TIMEDOUT)?),
        }
    }

    /// What the connection has failed with, the first time that this is asked.
    pub fn take_error(&self) -> Option<io::Error> {
        let mut state = self.driver.lock().ok()?;
        let has_ended_well = state.connection.has_dis_conn;
        let errno = state.connection.failure.as_ref().filter(|_| !has_ended_well)?.errno;
        (!std::mem::replace(&mut state.connection.has_reported, true)).then(|| errno.into())
    }

    /// Has the next call report the failure again, for a caller that could not pass it on.
    pub fn put_back_error(&self) {
        self.driver.lock().iter_mut().for_each(|state| state.connection.has_reported = false);
    }

    /// Why the connection has failed, in words.
    pub fn failure(&self) -> Option<String> {
        self.driver.lock().ok()?.connection.failure.clone().map(|failure| failure.cause)
    }

    /// Does what dropping does, for a stream that other threads may still be using.
    pub fn close(&self) {
        let Ok(mut state) = self.driver.lock() else { return };
        if self.is_closed.swap(true, Relaxed) {
            return;
        }
        state.connection.pump();
        let has_output = !state.connection.is_flushed();
        state.close();
        self.driver.leave(&mut state);
        // After the last stream the stack's thread and descriptors go, which must not be left until
        // the program has come to think that it holds none.
        let timeout = match has_output {
            _ if !state.is_closed() => return,
            _ if self.has_blocking_writer.load(Relaxed) || self.driver.is_last() => CLOSE_TIMEOUT,
            true => BRIEF_CLOSE_TIMEOUT,
            false => return,
        };
        let deadline = Some(Instant::now() + timeout);
        self.driver.leave(&mut self.driver.wait(state, deadline, |it| it.is_delivered()).0);
    }
}

fn capacity(parts: &[IoSliceMut<'_>]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// What is left of the first part that `filled` bytes do not fill.
fn rest<'a>(parts: &'a mut [IoSliceMut<'_>], mut filled: usize) -> &'a mut [u8] {
    for part in parts {
        match filled.checked_sub(part.len()) {
            Some(beyond) => filled = beyond,
            None => return &mut part[filled..],
        }
    }
    &mut []
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}

macro_rules! transfers {
    ($($stream:ty),*) => {$(
        impl Read for $stream {
            fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(into)])
            }

            fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                self.block(false, |manner| self.try_receive(into, manner))
            }
        }

        impl Write for $stream {
            fn write(&mut self, data: &[u8]) -> io::Result<usize> {
                self.write_vectored(&[IoSlice::new(data)])
            }

            fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
                self.block(true, |manner| self.try_send(data, manner))
            }

            /// Nothing is held back. See [`Stream::wait_delivered`].
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )*};
}

transfers!(Stream, &Stream);

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.addresses().ok()).finish()
    }
}
