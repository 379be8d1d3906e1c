//! How packets from the wire reach their QPs.

use softverbs_port::udp::{self, InboundPackets};
use softverbs_proto::cm::Slot;
use softverbs_proto::ib::Packet;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::roce::{Body, Envelope, Header, ParseError};
use softverbs_wire::{Mtu, Psn, Qpn};

use crate::environment::Environment;

/// A device's QPs, as the wire sees them. No QP is locked when these are called.
pub trait Receiver: Send + Sync {
    /// Takes packets for one QP. Returns `false`, having taken none, if there is no such QP.
    fn receive_run(&self, qpn: Qpn, run: &mut Run<'_>) -> bool;

    fn receive_multicast(&self, packet: &Packet<'_>) -> Result<(), Discard>;

    /// Sends what the QP has put off or had no room for, unless it stays locked until `limit`.
    fn send_pending(&self, qpn: Qpn, limit: Option<Time>);
}

/// Consecutive packets for one QP, which it takes under one lock.
pub struct Run<'a> {
    pub(super) env: &'a Environment,
    pub(super) arrivals: InboundPackets<'a>,
    pub(super) has_packet: bool,
    pub(super) joined: &'a mut Vec<u8>,
}

impl Run<'_> {
    /// Hands `take` each packet, or each burst that can be joined. It returns why it has dropped them.
    /// `peer` is the QP's peer, and `mtu` its path MTU.
    #[inline(always)]
    pub fn for_each(
        &mut self,
        (peer, mtu): (Qpn, Mtu),
        mut take: impl FnMut(&Arrival<'_>) -> Result<(), Discard>,
    ) {
        let (env, qpn) = (self.env, self.arrivals.current.dest_qp());
        while self.has_packet && self.arrivals.current.dest_qp() == qpn {
            let (current, mut burst) = (&self.arrivals.current, None);
            let arrival = match parse(env, current) {
                Some(Content::Packet(Packet { header, payload, .. }))
                    if self.arrivals.has_more_in_datagram()
                        && payload.len() == mtu.bytes() as usize
                        && header.may_continue(payload.len(), mtu)
                        && env.capture.is_none() =>
                {
                    self.joined.clear();
                    payload.append_to(self.joined);
                    let envelope = &*burst.insert(current.envelope);
                    let (header, len) = self.join(header, mtu);
                    let (payload, burst_mtu) = (self.joined[..].into(), Some(mtu));
                    let packet = Packet { header, payload, burst_mtu, envelope: Some(envelope) };
                    Some(Arrival { envelope, len, content: Content::Packet(packet) })
                }
                content => content.map(|content| {
                    capture(env, current, content.sender().or(Some(peer)));
                    Arrival { envelope: &current.envelope, len: current.datagram.len(), content }
                }),
            };
            if let Some(arrival) = &arrival
                && let Err(reason) = take(arrival)
            {
                env.counters.discard_many(reason, arrival.content.count().into());
            }
            if burst.is_none() {
                self.has_packet = self.arrivals.advance();
            }
        }
    }

    /// Adds to `joined` the packets that continue the current one, and moves on to the first that does
    /// not. Returns the burst's header, and its length with all its headers.
    #[inline(never)]
    fn join(&mut self, mut burst: Header, mtu: Mtu) -> (Header, usize) {
        let (mut len, routing) = (0, self.arrivals.current.envelope.infiniband);
        loop {
            len += self.arrivals.current.datagram.len();
            let is_same_path = self.arrivals.has_more_in_datagram();
            self.has_packet = self.arrivals.advance();
            match self.arrivals.current.packet.map(Header::parse) {
                Ok(Ok((next, payload)))
                    if is_same_path
                        && self.arrivals.current.envelope.infiniband == routing
                        && burst.join(self.joined.len(), (&next, payload.len()), mtu) =>
                {
                    self.joined.extend_from_slice(payload);
                    if next.may_continue(payload.len(), mtu) {
                        let repeats = self.arrivals.append_repeats(payload.len(), self.joined);
                        len += repeats * self.arrivals.current.datagram.len();
                    }
                }
                _ => return (burst, len),
            }
        }
    }
}

/// A burst, or a packet that is sound enough to say which QP it is for.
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
    CongestionNotification,
    UnknownOpcode {
        opcode: u8,
        psn: Psn,
    },
}

impl Content<'_> {
    /// How many packets it stands for.
    #[inline(always)]
    pub fn count(&self) -> u32 {
        if let Self::Packet(packet) = self { packet.count() } else { 1 }
    }

    /// Only a datagram names the QP that has sent it.
    #[inline(always)]
    pub fn sender(&self) -> Option<Qpn> {
        let Self::Packet(packet) = self else { return None };
        let Body::Datagram { deth, .. } = packet.header.body else { return None };
        Some(deth.src_qp)
    }
}

/// Counts and captures what it cannot parse.
#[inline(always)]
pub(super) fn parse<'a>(
    env: &Environment,
    arrival: &'a udp::InboundPacket<'_>,
) -> Option<Content<'a>> {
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
        Ok(Err(ParseError::CongestionNotification)) => {
            return Some(Content::CongestionNotification);
        }
        Ok(Err(_)) => Discard::Malformed,
        Err(reason) => reason,
    };
    capture(env, arrival, None);
    env.counters.discard(reason);
    None
}

/// Captures a packet, unless the QP `sender` has done so in the same file.
#[inline(always)]
pub(super) fn capture(env: &Environment, arrival: &udp::InboundPacket<'_>, sender: Option<Qpn>) {
    if env.capture.is_some() {
        let capture = env.capture_from_wire(arrival.envelope.source, sender.and_then(Slot::of_qp));
        capture.inspect(|capture| capture.write_udp(&arrival.envelope, &arrival.alone()));
    }
}
