//! Starting a connection's queue pair, and hearing from the connection manager.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;
use softverbs::{Backend, ConnectOptions, ConnectRequest, Event, QueuePair};

use super::{Driver, State};
use crate::context::StackContext;
use crate::link::{Failure, StreamLink};
use crate::reactor::{Token, TokenWaker};
use crate::wire::{Redirect, Terms};

/// What is known of the two ends before the handshake is over.
#[derive(Clone, Copy)]
pub enum Handshake {
    /// With the port that our Hello gave.
    Connecting { port: u16 },
    /// With the listener that is to hear of the outcome.
    Accepting { terms: Terms, addresses: (SocketAddr, SocketAddr), listener: Token },
    /// A successor waits until then for the peer's request.
    Awaiting(Instant),
}

pub fn new_link(
    context: &StackContext,
    waker: &Arc<TokenWaker>,
    terms: Terms,
) -> Result<StreamLink, Failure> {
    let link = StreamLink::new(&context.domain, terms, waker.clone().into());
    let link = link.map_err(|error| Failure::of_set_up(&error))?;
    if context.domain.device().backend() != Backend::Softverbs {
        let events = rustix::event::epoll::EventFlags::IN;
        let watched = context.reactor.watch(waker.token, &link.completions, events);
        watched.map_err(|error| Failure { errno: Errno::NOBUFS, cause: error.to_string() })?;
    }
    Ok(link)
}

impl Driver {
    /// Has `start` begin the handshake.
    pub fn begin(
        &self,
        state: &mut State,
        handshake: Handshake,
        start: impl FnOnce(&QueuePair) -> softverbs::Result<()>,
    ) {
        let Some(link) = &state.connection.link else { return };
        let number = link.qp.number();
        self.reactor().own(self.token, state.queue_pair.replace(number), Some(number));
        state.handshake = Some(handshake);
        if let Err(error) = start(&link.qp) {
            state.connection.fail(Failure::of_set_up(&error));
            self.settle(state);
        }
    }

    pub fn accept(&self, state: &mut State, handshake: Handshake, request: ConnectRequest) {
        let hello_ack = state.connection.terms.hello_ack();
        let reply = ConnectOptions::new().private_data(&hello_ack).timeout(self.timeout);
        self.begin(state, handshake, |qp| qp.start_accept(request, &reply));
    }

    /// Connects to the successor that has the other end of the stream.
    pub fn follow(&self, state: &mut State, to: Redirect) {
        let Some((local, peer)) = state.connection.addresses else { return };
        let [local, mut peer] = [local, peer].map(|mut address| {
            address.set_ip(address.ip().to_canonical());
            address
        });
        peer.set_port(to.port);
        let mut hello = state.connection.terms.hello(local, peer.ip());
        to.mark(&mut hello);
        let (ends, options) =
            ((Some(local.ip()), peer), ConnectOptions::new().timeout(self.timeout));
        let start = |qp: &QueuePair| self.context.request(qp, ends, &hello, options);
        self.begin(state, Handshake::Connecting { port: local.port() }, start);
    }

    /// Replaces the link of a stream whose other end has gone to a successor.
    pub(super) fn follow_if_due(&self, state: &mut State) {
        if let Some(to) = state.connection.take_due() {
            state.connection.resume(new_link(&self.context, &self.waker, state.connection.terms));
            self.follow(state, to);
        }
    }

    pub(super) fn on_event(&self, state: &mut State, event: &Event) {
        // It may have been on its way when the link was replaced.
        if event.queue_pair().is_some_and(|number| Some(number) != state.queue_pair) {
            return;
        }
        let failure = match event {
            Event::Connected(_) => return self.on_connected(state),
            Event::ConnectFailed(_, error) if state.connection.is_connecting() => {
                Failure::of_set_up(error)
            }
            Event::Disconnected(_) => Failure::reset("the peer has gone"),
            Event::ConnectFailed(_, error) | Event::QueuePairFailed(_, error) => {
                Failure::reset(error)
            }
            Event::DeviceFailed => Failure::reset("the device has failed"),
            _ => return,
        };
        while state.connection.pump() {}
        state.connection.fail(failure);
    }

    fn on_connected(&self, state: &mut State) {
        let connection = &mut state.connection;
        let Some(peer) = connection.link.as_ref().and_then(|link| link.qp.peer()) else { return };
        match state.handshake.take() {
            Some(Handshake::Connecting { port }) => {
                let mut local = peer.local_address;
                local.set_port(port);
                match Terms::parse_hello_ack(&peer.private_data) {
                    Ok(terms) => connection.establish(terms, (local, peer.address)),
                    Err(violation) => {
                        connection.fail(Failure { errno: Errno::CONNREFUSED, ..violation.into() });
                    }
                }
            }
            Some(Handshake::Accepting { terms, addresses, listener }) => {
                connection.establish(terms, addresses);
                self.reactor().schedule(listener, Instant::now());
            }
            Some(Handshake::Awaiting(_)) | None => {}
        }
    }
}
