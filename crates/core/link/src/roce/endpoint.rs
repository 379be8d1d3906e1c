//! The socket on which this process receives the packets for one of its addresses.

use std::io;
use std::sync::{Arc, Mutex};

use softverbs_os::{Fd, lock};
use softverbs_port::udp::{self, Binding, InboundBatch, InboundPackets};
use softverbs_proto::cm::Slot;
use softverbs_proto::ib::Packet;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::roce::{Body, Envelope, Header, ParseError};
use softverbs_wire::{Mtu, Psn, Qpn};

use crate::environment::Environment;
use crate::progress::{Contention, Polled, Socket};

/// More in flight than this only evicts it from the caches.
const MAX_WINDOW: usize = 1 << 20;
const DRAIN_BATCHES: u32 = 256;

/// A device's QPs, as the wire sees them. No QP is locked when these are called.
pub trait Receiver: Send + Sync {
    /// Takes packets for one QP. Returns `false`, having taken none, if there is no such QP.
    fn receive_run(&self, qpn: Qpn, run: &mut Run<'_>) -> bool;

    fn receive_multicast(&self, packet: &Packet<'_>) -> Result<(), Discard>;

    /// Sends the ACK that the QP has put off, unless the QP stays locked until `limit`.
    fn acknowledge(&self, qpn: Qpn, limit: Option<Time>);
}

pub(crate) struct Endpoint {
    env: Arc<Environment>,
    receiver: Arc<dyn Receiver>,
    binding: Binding,
    socket: Socket,
    inbound: Mutex<InboundBatch>,
    window: u32,
}

impl Endpoint {
    pub fn start(
        env: &Arc<Environment>,
        receiver: &Arc<dyn Receiver>,
        binding: Binding,
        socket: Fd,
    ) -> io::Result<Arc<Self>> {
        // The kernel charges a small packet about twice its size.
        let window =
            (rustix::net::sockopt::socket_recv_buffer_size(&socket)? / 2).min(MAX_WINDOW) as u32;
        let endpoint = Arc::new(Self {
            env: Arc::clone(env),
            receiver: Arc::clone(receiver),
            binding,
            socket: env.sockets.add(socket),
            inbound: Mutex::default(),
            window,
        });
        endpoint.socket.start(&endpoint)?;
        Ok(endpoint)
    }

    /// The bytes that a peer can probably buffer, if its host is set up like ours.
    pub(super) fn window(&self) -> u32 {
        self.window
    }

    /// Acts on what waits, within a bound in case more keeps coming.
    pub fn drain(&self) {
        let mut inbound = lock(&self.inbound);
        let _ = (0..DRAIN_BATCHES).all(|_| self.receive(&mut inbound));
    }

    pub fn await_batch(&self, limit: Time) {
        softverbs_os::await_release(&self.inbound, limit);
    }

    fn receive(&self, inbound: &mut InboundBatch) -> bool {
        if !inbound.fill(&self.socket, &self.binding) {
            return false;
        }
        let (env, mut arrivals) = (&*self.env, inbound.arrivals());
        if self.binding.gid.ip().is_multicast() {
            arrivals.for_each(|arrival| self.deliver_to_group(&arrival));
            return true;
        }
        let mut run = Run { env, has_packet: arrivals.advance(), arrivals };
        while run.has_packet {
            let qpn = run.arrivals.current.dest_qp();
            if !qpn.is_some_and(|qpn| self.receiver.receive_run(qpn, &mut run)) {
                if parse(env, &run.arrivals.current).is_some() {
                    capture(env, &run.arrivals.current, None);
                    env.counters.discard(Discard::NoSuchQp);
                }
                run.has_packet = run.arrivals.advance();
            }
        }
        true
    }

    fn deliver_to_group(&self, arrival: &udp::InboundPacket<'_>) {
        let Some(content) = parse(&self.env, arrival) else { return };
        let outcome = match &content {
            Content::TooLong => Err(Discard::BadLength),
            Content::Packet(packet) if content.sender().is_some() => {
                self.receiver.receive_multicast(packet)
            }
            _ => Err(Discard::BadOpcode),
        };
        capture(&self.env, arrival, content.sender());
        if let Err(reason) = outcome {
            self.env.counters.discard(reason);
        }
    }
}

impl Polled for Endpoint {
    fn poll(&self, contention: Contention) -> bool {
        contention.lock(&self.inbound).is_some_and(|mut inbound| self.receive(&mut inbound))
    }
}

/// Consecutive packets for one QP, which it takes under one lock.
pub struct Run<'a> {
    env: &'a Environment,
    arrivals: InboundPackets<'a>,
    has_packet: bool,
}

impl Run<'_> {
    /// Hands each packet to `take`, and counts those that it drops. `peer` is the QP's peer.
    #[inline(always)]
    pub fn for_each(
        &mut self,
        peer: Qpn,
        mut take: impl FnMut(&Arrival<'_>) -> Result<(), Discard>,
    ) {
        let qpn = self.arrivals.current.dest_qp();
        while self.has_packet && self.arrivals.current.dest_qp() == qpn {
            let current = &self.arrivals.current;
            if let Some(content) = parse(self.env, current) {
                capture(self.env, current, content.sender().or(Some(peer)));
                let (envelope, len) = (&current.envelope, current.datagram.len());
                if let Err(reason) = take(&Arrival { envelope, len, content }) {
                    self.env.counters.discard(reason);
                }
            }
            self.has_packet = self.arrivals.advance();
        }
    }
}

/// A packet that is sound enough to say which QP it is for.
pub struct Arrival<'a> {
    pub envelope: &'a Envelope,
    /// With its headers.
    pub len: usize,
    pub content: Content<'a>,
}

pub enum Content<'a> {
    Packet(Packet<'a>),
    /// Its payload is longer than any MTU.
    TooLong,
    UnknownOpcode {
        opcode: u8,
        psn: Psn,
    },
}

impl Content<'_> {
    /// Only a datagram names the QP that has sent it.
    #[inline(always)]
    fn sender(&self) -> Option<Qpn> {
        let Self::Packet(packet) = self else { return None };
        let Body::Datagram { deth, .. } = packet.header.body else { return None };
        Some(deth.src_qp)
    }
}

/// Counts and captures what it cannot parse.
#[inline(always)]
fn parse<'a>(env: &Environment, arrival: &'a udp::InboundPacket<'_>) -> Option<Content<'a>> {
    let reason = match arrival.packet.map(Header::parse) {
        Ok(Ok((_, payload))) if payload.len() > Mtu::B4096.bytes() as usize => {
            return Some(Content::TooLong);
        }
        Ok(Ok((header, payload))) => {
            let (payload, envelope) = (payload.into(), Some(&arrival.envelope));
            return Some(Content::Packet(Packet { header, payload, burst_mtu: None, envelope }));
        }
        Ok(Err(ParseError::Opcode { opcode, psn, .. })) => {
            return Some(Content::UnknownOpcode { opcode, psn });
        }
        Ok(Err(ParseError::CongestionNotification)) => Discard::BadOpcode,
        Ok(Err(_)) => Discard::Malformed,
        Err(reason) => reason,
    };
    capture(env, arrival, None);
    env.counters.discard(reason);
    None
}

/// Captures a packet, unless the QP `sender` has done so in the same file.
#[inline(always)]
fn capture(env: &Environment, arrival: &udp::InboundPacket<'_>, sender: Option<Qpn>) {
    if env.capture.is_some() {
        let capture = env.capture_from_wire(arrival.envelope.source, sender.and_then(Slot::of_qp));
        capture.inspect(|capture| capture.write_udp(&arrival.envelope, arrival.datagram));
    }
}
