//! The local transport of a UD QP, as posts, polls and links reach it.

use softverbs_memory::BusyKeys;
use softverbs_proto::cm::Slot;
use softverbs_proto::verbs::{Core, Host, QpType, Queue, SendRequest};
use softverbs_report::Carrier;
use softverbs_ring::{Fragment, Reader, RingIndex};
use softverbs_wire::roce::{Body, Envelope, Header, Service};

use super::host::QpHost;
use super::ib::IbTransport;
use super::local_datagrams::DatagramReceiver;
use super::packet_faults::receive_datagram;
use super::sink::{NoPoll, Poll};
use super::subnet;

/// How many datagrams to take before the caller gets control back.
const BATCH: u32 = 32;

impl IbTransport {
    /// Writes a datagram, and then posts and completes it, if the QP has a ring for it and all is well.
    #[inline(always)]
    pub(super) fn write_datagram_at_once(
        &mut self,
        core: &mut Core,
        (host, keys): (&QpHost, BusyKeys<'_>),
        request: &SendRequest<'_>,
    ) -> Option<()> {
        let len = core
            .sq
            .admit_started(request, || host.polled())
            .filter(|_| !host.faults.are_engaged())?;
        self.local.datagrams.write_at_once(core, keys, (request, len))?;
        self.state.skip_datagram();
        host.meter.switch_to(Carrier::Ring);
        host.meter.count_promoted(Queue::Send, 1);
        core.post_completed(host, request, len);
        Some(())
    }

    /// Takes the ring that the process in `slot` offers for datagrams with these headers, if the QP has none.
    pub(super) fn receive_datagram_offer(
        &mut self,
        core: &Core,
        host: &QpHost,
        (slot, envelope, header): (Slot, Envelope, Header),
        reader: Reader,
    ) {
        let is_free = core.spec().kind == QpType::Ud
            && core.state().receives()
            && self.local.incoming.is_none();
        let is_plain = header.service == Service::Ud
            && core.admits_pkey(header.pkey)
            && subnet::reaches(&envelope, core)
            && !envelope.destination.ip().is_multicast();
        match header.body {
            Body::Datagram { deth, .. } if is_free && is_plain && !host.needs_packets() => {
                self.local.incoming =
                    Some(DatagramReceiver::accept(reader, slot, (envelope, header, deth)));
            }
            _ => reader.stop(),
        }
    }

    /// Takes a batch of datagrams.
    #[inline(never)]
    pub(super) fn serve_datagrams(&mut self, core: &mut Core, host: &QpHost, poll: &mut impl Poll) {
        let Some(mut incoming) = self.local.incoming.take() else { return };
        let keys = host.busy_keys();
        host.meter.switch_to(Carrier::Ring);
        for _ in 0..BATCH {
            let Some(fragment) = incoming.peek() else { break };
            let is_open = core.state().receives()
                && !host.faults.are_engaged()
                && !self.routes.current.is_down();
            if !is_open || incoming.deliver_plainly(core, (host, keys), poll, &fragment).is_none() {
                self.deliver_as_packet(core, host, &incoming, fragment);
            }
            incoming.ring.advance(&fragment, 0);
            host.meter.count_promoted(Queue::Receive, 1);
            let rests = fragment.descriptor.is_of_stream() && !incoming.ring.keeps_distance();
            if rests || poll.is_full() || host.has_overrun() {
                break;
            }
        }
        incoming.ring.publish();
        (self.local.incoming, self.local.datagrams.unanswered) = (Some(incoming), 0);
        host.fail_if_overrun(core);
    }

    fn deliver_as_packet(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        incoming: &DatagramReceiver,
        fragment: Fragment,
    ) {
        let packet = incoming.packet(&fragment);
        let outcome = self.run(core, host, |transport, cx| {
            receive_datagram(transport, cx, &packet, Carrier::Ring)
        });
        outcome.unwrap_or_else(|reason| host.links.env.counters.discard(reason));
    }

    /// The reader of the QP's ring has made room, or has stopped.
    #[cold]
    pub(super) fn resume_datagrams(&mut self, core: &mut Core, host: &QpHost) {
        if let Some(ring) = &mut self.local.datagrams.ring {
            ring.writer.refresh();
            if ring.writer.progress().has_stopped {
                self.local.datagrams.close();
            }
            self.run(core, host, |transport, cx| transport.transmit(cx));
        }
    }

    /// Takes what is left in a ring to which nothing more is written, and leaves it.
    pub(super) fn close_datagram_ring(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        ring: (Slot, RingIndex),
    ) {
        if self.local.incoming.as_ref().is_some_and(|it| (it.from, it.ring.index()) == ring) {
            for _ in 0..Reader::CAPACITY {
                if self.local.incoming.as_ref().is_some_and(|it| it.peek().is_some()) {
                    self.serve_datagrams(core, host, &mut NoPoll);
                }
            }
            self.leave_datagram_ring();
        }
    }

    pub(super) fn leave_datagram_ring(&mut self) {
        self.local.incoming.take().into_iter().for_each(|incoming| incoming.ring.stop());
    }
}
