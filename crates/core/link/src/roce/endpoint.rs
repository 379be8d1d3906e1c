//! The socket on which this process receives the packets for one of its addresses.

use std::io;
use std::sync::{Arc, Mutex};

use softverbs_os::{self as os, Fd, lock};
use softverbs_port::mad;
use softverbs_port::udp::{self, Binding, InboundBatch, MAX_WINDOW, receive_buffer, unread_bytes};
use softverbs_proto::ib::flow::Grants;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::cm::Mad;

use super::flows::{Flow, Flows};
use super::receiver::{Content, Receiver, Run, capture, parse};
use crate::environment::Environment;
use crate::progress::{Contention, Polled, Socket};

pub(crate) struct Endpoint {
    env: Arc<Environment>,
    receiver: Arc<dyn Receiver>,
    binding: Binding,
    socket: Socket,
    flows: Arc<Flows>,
    inbound: Mutex<Inbound>,
    window: u32,
}

#[derive(Default)]
struct Inbound {
    batch: InboundBatch,
    /// Room for the payload of a burst.
    joined: Vec<u8>,
    grants: Grants<Arc<Flow>>,
    /// The grants have changed since the socket was last found empty.
    has_granted: bool,
}

impl Endpoint {
    pub(super) fn start(
        env: &Arc<Environment>,
        (receiver, flows): (&Arc<dyn Receiver>, &Arc<Flows>),
        binding: Binding,
        socket: Fd,
    ) -> io::Result<Arc<Self>> {
        // The kernel charges a small packet about twice its size.
        let window = (receive_buffer(&socket) / 2).min(MAX_WINDOW);
        let endpoint = Arc::new(Self {
            env: Arc::clone(env),
            receiver: Arc::clone(receiver),
            binding,
            socket: env.sockets.add(socket),
            flows: Arc::clone(flows),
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

    /// Acts on all that waits, and on little of what keeps coming.
    pub fn drain(&self) {
        let mut inbound = lock(&self.inbound);
        let mut left = unread_bytes(&self.socket);
        while left > 0 && self.receive(&mut inbound) {
            left = left.saturating_sub(inbound.batch.buffer_bytes());
        }
    }

    pub fn await_batch(&self, limit: Time) {
        os::await_release(&self.inbound, limit);
    }

    fn receive(&self, Inbound { batch, joined, grants, has_granted }: &mut Inbound) -> bool {
        if !batch.fill(&self.socket, &self.binding) {
            if std::mem::take(has_granted) {
                grants.expire(os::now());
            }
            return false;
        }
        let (env, mut arrivals) = (&*self.env, batch.arrivals());
        if self.binding.gid.ip().is_multicast() {
            arrivals.for_each(|arrival| self.deliver_to_group(&arrival));
            return true;
        }
        let mut run = Run { env, has_packet: arrivals.advance(), arrivals, joined };
        while run.has_packet {
            let qpn = run.arrivals.current.dest_qp();
            if qpn == Some(self.flows.control_qpn())
                && self.take_control(&run.arrivals.current, grants)
            {
                (*has_granted, run.has_packet) = (true, run.arrivals.advance());
            } else if !qpn.is_some_and(|qpn| self.receiver.receive_run(qpn, &mut run)) {
                if parse(env, &run.arrivals.current).is_some() {
                    capture(env, &run.arrivals.current, None);
                    env.counters.discard(Discard::NoSuchQp);
                }
                run.has_packet = run.arrivals.advance();
            }
        }
        true
    }

    /// Returns whether the packet is a MAD.
    fn take_control(
        &self,
        arrival: &udp::InboundPacket<'_>,
        grants: &mut Grants<Arc<Flow>>,
    ) -> bool {
        let bytes = arrival.packet.and_then(|packet| mad::parse(packet, self.flows.control_qpn()));
        let Ok(Ok(mad)) = bytes.map(|bytes| Mad::parse(bytes)) else { return false };
        self.flows.receive(&arrival.envelope, mad, (grants, receive_buffer(&self.socket)));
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
