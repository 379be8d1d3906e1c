//! Moving a stream to another connection, because its process is about to exit or exec.
//!
//! The side that leaves ends its messages with a Redirect, and the peer ends its own with a
//! RedirectAck. The first then has all that was sent to it, passes the stream to its successor and
//! disconnects. The peer connects to the successor. If both send a Redirect, each serves as the
//! other's answer, and the successor with the lower token connects.

use std::net::SocketAddr;

use super::{Connection, Output};
use crate::credits::Purpose;
use crate::link::{Failure, StreamLink};
use crate::wire::{Message, Redirect, Violation};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Settled,
    /// We have sent a Redirect.
    Asked,
    /// The peer has answered, perhaps with its own.
    Answered(Option<Redirect>),
    /// The peer has sent a Redirect, and we owe or have sent the answer.
    Told(Redirect),
    Following(Redirect),
    /// The old connection has ended, and the new one is yet to be started.
    Due(Redirect),
    /// The new one's handshake is not over.
    Resuming,
}

impl Phase {
    /// Whether the peer has said that no more of its stream comes by this connection.
    pub fn has_peer_left(self) -> bool {
        !matches!(self, Self::Settled | Self::Asked)
    }

    pub fn on_redirect(&mut self, to: Redirect) -> Result<(), Violation> {
        *self = match self {
            Self::Settled => Self::Told(to),
            Self::Asked => Self::Answered(Some(to)),
            _ => return Err(Violation("it sent a second Redirect")),
        };
        Ok(())
    }

    pub fn on_ack(&mut self) -> Result<(), Violation> {
        if *self != Self::Asked {
            return Err(Violation("it answers a Redirect that was not sent"));
        }
        *self = Self::Answered(None);
        Ok(())
    }
}

/// How a successor gets its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reconnect {
    /// The peer will connect, with this token.
    Await(u64),
    Connect(Redirect),
    /// The connection has ended, and only input is left.
    None,
}

/// What a successor needs to know of a stream, beside its unread input.
#[derive(Clone, Copy, Debug)]
pub struct Handoff {
    pub addresses: (SocketAddr, SocketAddr),
    pub reconnect: Reconnect,
    pub has_dis_conn: bool,
    pub is_output_shut: bool,
}

impl Connection {
    /// Takes no more output, and sends a Redirect once the peer has had what was taken.
    pub fn leave_for(&mut self, successor: Redirect) {
        (self.successor, self.is_hurried) = (Some(successor), true);
        self.transmit();
    }

    pub fn is_leaving(&self) -> bool {
        self.successor.is_some()
    }

    pub(super) fn send_redirect(&mut self) -> Result<(), Failure> {
        let Some(link) = self.link.as_mut().filter(|it| it.may_send(Purpose::Control)) else {
            return Ok(());
        };
        let is_drained =
            self.outbox.is_empty() && !self.source.is_busy() && self.output != Output::Closing;
        match (self.phase, self.successor) {
            (Phase::Told(to), _) => {
                link.signal(Message::RedirectAck)?;
                self.phase = Phase::Following(to);
            }
            (Phase::Settled, Some(to)) if is_drained && self.sink.is_quiet() => {
                link.signal(Message::Redirect(to))?;
                self.sink.forget_advert();
                self.phase = Phase::Asked;
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the end of the connection is a step of a redirection, which this then takes.
    pub(super) fn expects_end(&mut self) -> bool {
        match self.phase {
            _ if self.output == Output::Aborting || self.has_closed_both_ways() => return false,
            Phase::Following(to) => self.phase = Phase::Due(to),
            Phase::Due(_) => {}
            Phase::Answered(_) => self.link = None,
            _ => return false,
        }
        true
    }

    /// Where a new connection is now to be made to, which the caller gives to [`Self::resume`].
    pub fn take_due(&mut self) -> Option<Redirect> {
        let Phase::Due(to) = self.phase else { return None };
        self.link.take()?;
        self.phase = Phase::Resuming;
        // The receives are the old queue pair's, and nothing is posted while there is none.
        let _ = self.free_receives(usize::MAX);
        Some(to)
    }

    pub fn resume(&mut self, link: Result<StreamLink, Failure>) {
        (self.has_asked_for_room, self.awaited_receipt, self.owes_receipt) = (false, None, false);
        match link {
            Ok(link) => self.link = Some(link),
            Err(failure) => {
                self.outbox.clear();
                self.failure = Some(Failure::reset(failure.cause));
            }
        }
    }

    /// Once the stream is ready for its successor, what that needs.
    pub fn handoff(&self) -> Option<Handoff> {
        let has_ended = self.failure.is_some() || self.has_closed_both_ways();
        let is_idle = self.link.as_ref().is_none_or(|link| link.in_flight == 0);
        let reconnect = match (self.phase, self.successor?) {
            _ if has_ended && self.link.is_none() => Reconnect::None,
            _ if has_ended || !is_idle => return None,
            (Phase::Answered(Some(theirs)), ours) if ours.token < theirs.token => {
                Reconnect::Connect(theirs)
            }
            (Phase::Answered(_), ours) => Reconnect::Await(ours.token),
            _ => return None,
        };
        let (has_dis_conn, is_output_shut) = (self.has_dis_conn, self.is_output_shut());
        Some(Handoff { addresses: self.addresses?, reconnect, has_dis_conn, is_output_shut })
    }

    /// The successor has the stream. Disconnecting tells the peer so.
    pub fn depart(&mut self) {
        (self.link, self.phase) = (None, Phase::Settled);
        self.sink.discard();
    }

    /// Makes a new connection go on where another process has left off.
    pub fn inherit(&mut self, handoff: Handoff) {
        (self.addresses, self.has_dis_conn) = (Some(handoff.addresses), handoff.has_dis_conn);
        self.output = if handoff.is_output_shut { Output::Closed } else { Output::Open };
        self.phase = Phase::Resuming;
        if handoff.reconnect == Reconnect::None {
            self.fail(Failure::reset("the peer has gone"));
        }
    }
}
