//! What the program's descriptor is connected to: first a beacon, and once it is shared a relay.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use softverbs_os::readiness::{ReadinessFd, SpillableFd};

use super::{Driver, FLUSH_PATIENCE, State};
use crate::link::Failure;
use crate::name::Description;
use crate::relay::{self, Relay, shown};

/// The end of the input shows once at most this much is unread, which is about what TCP can have
/// received ahead of its reader.
pub const LAST_INPUT: usize = 192 << 10;
/// How long sharing waits for a handshake, whose outcome another process could not learn.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Face {
    /// The connection waits to be accepted.
    Unaccepted,
    ReadinessFd,
    /// The beacon has stopped signalling, and the relay is yet to start.
    Changing,
    Relay(Relay),
    None,
}

impl State {
    /// Brings the descriptor up to date. Unless `wholly`, it may show less than is true.
    pub fn show(&mut self, wholly: bool) {
        let Self { connection, face: Face::ReadinessFd, beacon: Some(beacon), .. } = self else {
            return;
        };
        if (connection.has_whole_input() || connection.failure.is_some())
            && !beacon.has_last_input()
            && connection.available() <= self.last_input
        {
            let input = connection.unread().map(|piece| piece.0).collect::<Vec<_>>().concat();
            if !beacon.copy_last_input(&input) {
                self.last_input = input.len() / 2;
            }
        }
        // These are for good, so they wait until a relay would have nothing more to put in.
        let end =
            if beacon.has_last_input() { connection.ending() } else { connection.end_of_input() };
        if let Some(Err(_)) = end {
            // First, so that whoever wakes sees the error with the rest.
            beacon.fail();
        }
        let (is_readable, is_writable) = (connection.is_readable(), connection.is_writable());
        if wholly && connection.take_news() && is_readable {
            beacon.pulse();
        } else if wholly || !is_readable {
            beacon.set_readable(is_readable);
        }
        if wholly || !is_writable {
            beacon.set_writable(is_writable);
        }
        self.sleepers = [self.sleepers[0] && !is_readable, self.sleepers[1] && !is_writable];
        match end {
            Some(Ok(())) if connection.is_output_shut() => beacon.hang_up(),
            Some(Ok(())) => beacon.end_input(),
            _ => {}
        }
    }

    /// Whether the descriptor carries the data, which urgent data needs if it is the program's.
    pub fn is_relayed(&mut self) -> bool {
        let is_programs = || self.beacon.as_ref().is_some_and(|it| it.near().is_none());
        self.is_shared |= self.connection.has_urgent() && is_programs();
        self.is_shared && !self.connection.is_connecting()
    }

    /// Stops the beacon's signals if the stream is to be relayed. This uses no descriptor.
    fn stop_signalling(&mut self) {
        if matches!(self.face, Face::ReadinessFd)
            && self.is_relayed()
            && let Self { connection, beacon: Some(beacon), .. } = self
        {
            beacon.start_carrying(connection.available(), connection.is_output_shut());
            self.face = Face::Changing;
        }
    }

    /// Deals with a program that has written to the descriptor by a call that we did not see.
    pub fn screen(&mut self) {
        if !matches!(self.face, Face::ReadinessFd)
            || !self.beacon.iter().any(ReadinessFd::has_been_written)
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
        self.screen();
        if self.is_relayed() || matches!(self.face, Face::None) {
            return;
        }
        self.end_connection();
        (self.face, self.beacon) = (Face::None, None);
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
    pub fn attach(&self, state: &mut State, mut beacon: ReadinessFd) {
        if state.connection.is_connecting() {
            beacon.set_writable(false);
        }
        // If this fails, only a close by a bare system call goes unnoticed.
        beacon.far().map(|far| self.reactor().watch_aside(self.token, far, EventFlags::IN));
        (state.face, state.beacon, state.watches_writes) = (Face::ReadinessFd, Some(beacon), true);
    }

    /// Looks for what the program has done to a beacon's descriptor where the loader cannot see.
    pub(super) fn on_descriptor(&self, state: &mut State) {
        let (Face::ReadinessFd, Some(beacon)) = (&state.face, &state.beacon) else { return };
        let Some(far) = beacon.far() else { return };
        if far.with(shown).contains(PollFlags::HUP) && !beacon.has_hung_up() {
            return state.close();
        }
        // Ballast would wake the reactor each time. A stray write is then found at the close.
        if state.connection.has_written && std::mem::take(&mut state.watches_writes) {
            let _ = self.reactor().watch_aside(self.token, far, EventFlags::empty());
        }
        state.screen();
    }

    /// Starts a relay if one is wanted, and gives it a turn.
    pub(super) fn turn_relay(&self, state: &mut State) {
        state.stop_signalling();
        if let (Face::Changing, Some(beacon)) = (&state.face, &mut state.beacon) {
            let (has_input, far) = (beacon.has_last_input(), beacon.take_far());
            state.face = Face::None;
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
        let State { connection, face, .. } = state;
        if let Face::Relay(relay) = face
            && !relay.turn(connection)
        {
            *face = Face::None;
            connection.close();
        }
    }

    pub fn start_relay(&self, state: &mut State, far: SpillableFd) -> io::Result<()> {
        self.reactor().watch_aside(self.token, &far, relay::EVENTS)?;
        (state.face, state.is_shared) = (Face::Relay(Relay::new(far)), true);
        Ok(())
    }

    /// Has the reactor start a relay, and waits for that. The caller may be the child of a `vfork`,
    /// which has our memory but not our descriptors.
    pub fn share(&self) {
        let Ok(mut state) = self.lock() else { return };
        (state.is_shared, state.is_attended) = (true, false);
        let is_pending =
            |state: &mut State| matches!(state.face, Face::ReadinessFd | Face::Changing);
        if is_pending(&mut state) {
            let limit =
                if state.connection.is_connecting() { HANDSHAKE_TIMEOUT } else { FLUSH_PATIENCE };
            self.reactor().schedule(self.token, Instant::now());
            state.waiters += 1;
            let woken = self.changed.wait_timeout_while(state, limit, is_pending);
            woken.unwrap_or_else(PoisonError::into_inner).0.waiters -= 1;
        }
    }

    pub fn refresh(&self, near: BorrowedFd<'_>) {
        let Ok(mut state) = self.lock() else { return };
        let State { connection, beacon: Some(beacon), .. } = &mut *state else { return };
        beacon.refresh(near);
        if beacon.has_been_read() && connection.failure.is_none() {
            connection.abort("the descriptor was read by a bare system call");
            self.leave(&mut state);
        }
    }
}
