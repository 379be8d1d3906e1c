//! What the program's descriptor does: it shows the stream's readiness, and once the stream is
//! shared it carries the data through a relay.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use softverbs_os::readiness::{ReadinessFd, SpillableFd};
use softverbs_os::wait::Deadline;

use super::{Driver, FLUSH_TIMEOUT, State};
use crate::link::Failure;
use crate::name::Description;
use crate::relay::{self, Relay, poll_state};

/// The end of the input shows once at most this much is unread, which is about what TCP can have
/// received ahead of its reader.
pub const LAST_INPUT: usize = 192 << 10;
/// How long sharing waits for a handshake, whose outcome another process could not learn.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub enum FdMode {
    /// The connection waits to be accepted.
    #[default]
    Unaccepted,
    Readiness,
    /// The descriptor has stopped showing readiness, and the relay is yet to start.
    Switching,
    Relay(Relay),
    None,
}

impl State {
    /// Brings the descriptor up to date. Unless `wholly`, it may show less than is true.
    pub fn update_readiness(&mut self, wholly: bool) {
        let Self { connection, mode: FdMode::Readiness, readiness: Some(readiness), .. } = self
        else {
            return;
        };
        if (connection.has_dis_conn || connection.failure.is_some())
            && !readiness.has_last_input()
            && connection.available() <= self.last_input
        {
            let input = connection.unread().map(|piece| piece.0).collect::<Vec<_>>().concat();
            if !readiness.copy_last_input(&input) {
                self.last_input = input.len() / 2;
            }
        }
        // An end of input or an error cannot be taken back, so it is shown only once a relay would
        // have nothing more to write.
        let end = if readiness.has_last_input() {
            connection.ending()
        } else {
            connection.end_of_input()
        };
        if let Some(Err(_)) = end {
            // First, so that whoever wakes sees the error with the rest.
            readiness.fail();
        }
        let (is_readable, is_writable) = (connection.is_readable(), connection.is_writable());
        if wholly && connection.take_new_input() && is_readable {
            readiness.signal_input();
        } else if wholly || !is_readable {
            readiness.set_readable(is_readable);
        }
        if wholly || !is_writable {
            readiness.set_writable(is_writable);
        }
        self.sleepers = [self.sleepers[0] && !is_readable, self.sleepers[1] && !is_writable];
        self.watching_thread.take_if(|_| is_readable);
        match end {
            Some(Ok(())) if connection.is_output_shut() => readiness.hang_up(),
            Some(Ok(())) => readiness.end_input(),
            _ => {}
        }
    }

    /// Whether the descriptor carries the data, which urgent data needs if it is the program's.
    pub fn is_relayed(&mut self) -> bool {
        let is_programs = || self.readiness.as_ref().is_some_and(|it| it.near().is_none());
        self.is_shared |= self.connection.has_urgent() && is_programs();
        self.is_shared && !self.connection.is_connecting()
    }

    /// Stops showing readiness if the stream is to be relayed. This uses no descriptor.
    fn stop_signalling(&mut self) {
        if matches!(self.mode, FdMode::Readiness)
            && self.is_relayed()
            && let Self { connection, readiness: Some(readiness), .. } = self
        {
            readiness.start_carrying(connection.available(), connection.is_output_shut());
            self.mode = FdMode::Switching;
        }
    }

    /// Deals with a program that has written to the descriptor by a call that we did not see.
    pub fn check_bare_write(&mut self) {
        if !matches!(self.mode, FdMode::Readiness)
            || !self.readiness.iter().any(ReadinessFd::has_been_written)
        {
            return;
        }
        if self.connection.has_written {
            self.connection.abort("the descriptor was also written by a bare system call");
        } else {
            self.is_shared = true;
        }
    }

    /// The program has closed a stream that it has not shared.
    pub fn close(&mut self) {
        self.check_bare_write();
        if self.is_relayed() || matches!(self.mode, FdMode::None) {
            return;
        }
        self.end_connection();
        (self.mode, self.readiness) = (FdMode::None, None);
    }

    pub(super) fn end_connection(&mut self) {
        self.connection.pump();
        if self.resets_on_close {
            self.connection.abort("the socket was closed with no time to linger");
        }
        self.connection.close();
    }
}

impl Driver {
    pub fn attach(&self, state: &mut State, mut readiness: ReadinessFd) {
        if state.connection.is_connecting() {
            readiness.set_writable(false);
        }
        // If this fails, only a close by a bare system call goes unnoticed.
        readiness.far().map(|far| self.reactor().watch_spillable(self.token, far, EventFlags::IN));
        (state.mode, state.readiness, state.watches_writes) =
            (FdMode::Readiness, Some(readiness), true);
    }

    /// Looks for a close or a write by a bare system call, which the loader cannot see.
    pub(super) fn on_descriptor(&self, state: &mut State) {
        let (FdMode::Readiness, Some(readiness)) = (&state.mode, &state.readiness) else { return };
        let Some(far) = readiness.far() else { return };
        if far.with(poll_state).contains(PollFlags::HUP) && !readiness.has_hung_up() {
            return state.close();
        }
        // The filler that clears `POLLOUT` would wake the reactor each time. A stray write is then
        // found at the close.
        if state.connection.has_written && std::mem::take(&mut state.watches_writes) {
            let _ = self.reactor().watch_spillable(self.token, far, EventFlags::empty());
        }
        state.check_bare_write();
    }

    /// Starts a relay if one is wanted, and gives it a turn.
    pub(super) fn turn_relay(&self, state: &mut State) {
        state.stop_signalling();
        if let (FdMode::Switching, Some(readiness)) = (&state.mode, &mut state.readiness) {
            let (has_input, far) = (readiness.has_last_input(), readiness.take_far());
            state.mode = FdMode::None;
            if has_input {
                state.connection.consume(state.connection.available());
            }
            if let (Some(far), Some((local, peer))) = (&far, state.connection.addresses) {
                far.with(|far| {
                    Description { label: self.label, local, peer: Some(peer) }.put_on(far)
                });
            }
            if let Some(Err(error)) = far.map(|far| self.start_relay(state, far)) {
                state.connection.fail(Failure::reset(error));
            }
        }
        let State { connection, mode, .. } = state;
        if let FdMode::Relay(relay) = mode
            && !relay.turn(connection)
        {
            *mode = FdMode::None;
            connection.close();
        }
    }

    pub fn start_relay(&self, state: &mut State, far: SpillableFd) -> io::Result<()> {
        self.reactor().watch_spillable(self.token, &far, relay::EVENTS)?;
        (state.mode, state.is_shared) = (FdMode::Relay(Relay::new(far)), true);
        Ok(())
    }

    /// Has the reactor start a relay, and waits for that. The caller may be the child of a `vfork`,
    /// which has our memory but not our descriptors.
    pub fn share(&self) {
        let Ok(mut state) = self.lock() else { return };
        (state.is_shared, state.is_polled) = (true, false);
        let is_pending =
            |state: &mut State| matches!(state.mode, FdMode::Readiness | FdMode::Switching);
        if is_pending(&mut state) {
            let limit =
                if state.connection.is_connecting() { HANDSHAKE_TIMEOUT } else { FLUSH_TIMEOUT };
            self.reactor().schedule(self.token, Instant::now());
            state.waiters += 1;
            Deadline::after(Some(limit)).wait_while(&self.changed, state, is_pending).waiters -= 1;
        }
    }

    pub fn refresh(&self, near: BorrowedFd<'_>) {
        let Ok(mut state) = self.lock() else { return };
        let State { connection, readiness: Some(readiness), .. } = &mut *state else { return };
        readiness.refresh(near);
        if readiness.has_been_read() && connection.failure.is_none() {
            connection.abort("the descriptor was read by a bare system call");
            self.leave(&mut state);
        }
    }
}
