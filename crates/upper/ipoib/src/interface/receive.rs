//! From the link to the host.

use softverbs::{Completion, Qpn, Status};

use super::{Interface, POLL_BUDGET};
use crate::host::Host;
use crate::status::Counters;
use crate::wire::ip::Malformed;
use crate::wire::link::UdQp;
use crate::wire::offload::Offload;
use crate::wire::{Frame, ip};
use crate::{Error, Mode, Result, datagrams, peers};

fn deliver(host: &Host, counters: &mut Counters) -> impl FnMut(Offload, &[u8], u16) {
    |offload, packet, count| {
        if host.tun.write(offload, packet) {
            counters.packets_received += u64::from(count);
        } else {
            counters.dropped_by_host += u64::from(count);
        }
    }
}

impl Interface {
    /// Handles a batch of completions, and returns whether there were any. If so, it must be called
    /// again before the loop sleeps.
    pub(super) fn take_completions(&mut self) -> Result<bool> {
        let mut polled = std::mem::take(&mut self.polled);
        let count = self.completions.poll_many(&mut polled, POLL_BUDGET)?;
        if polled.iter().all(|completion| completion.id() == peers::SEND) {
            self.coalescer.flush(deliver(&self.host, &mut self.counters));
        }
        for completion in polled.drain(..) {
            match completion.id() {
                datagrams::RECEIVE => self.on_datagram(completion)?,
                peers::RECEIVE => self.on_message(completion)?,
                _ => self.on_sent(completion),
            }
        }
        self.polled = polled;
        Ok(count > 0)
    }

    fn on_datagram(&mut self, completion: Completion) -> Result<()> {
        let sender = completion.sender();
        let sender = sender.and_then(|it| Some(UdQp { qpn: it.queue_pair, gid: it.address? }));
        let frame = completion.into_buffer().map_err(Error::Device)?;
        match sender {
            // Multicast loops our own broadcasts back.
            Some(sender) if sender == self.own.ud_qp => {}
            Some(sender) => self.on_frame(&frame, sender, Mode::Datagram),
            None => self.counters.dropped_malformed += 1,
        }
        self.datagrams.receive_into(frame)
    }

    fn on_message(&mut self, completion: Completion) -> Result<()> {
        let (qp, status) = (completion.queue_pair(), completion.status());
        let Some(frame) = completion.into_payload().into_buffer() else { return Ok(()) };
        if status != Status::Success {
            self.counters.dropped_malformed += u64::from(status == Status::LocalLength);
            self.on_closed(qp);
        } else if let Some(sender) = self.note_activity(qp) {
            self.on_frame(&frame, sender, Mode::Connected);
        }
        self.peers.receive_into(qp, frame)
    }

    fn on_sent(&mut self, completion: Completion) {
        let qp = completion.queue_pair();
        if completion.into_buffer().is_err() {
            self.counters.dropped_unsent += 1;
            return self.on_closed(qp);
        }
        let Some(ud_qp) = self.note_activity(qp) else { return };
        if let Some(outbound) = self.peers.get_mut(ud_qp).and_then(|it| it.outbound.as_mut()) {
            (outbound.in_flight, outbound.progress) = (outbound.in_flight - 1, self.now);
        }
        self.drain(ud_qp);
    }

    /// A connection has carried something. Returns its peer, unless it has since been closed.
    fn note_activity(&mut self, qp: Qpn) -> Option<UdQp> {
        let (ud_qp, peer) = self.peers.by_connection(qp)?;
        (peer.last_heard, peer.active) = (Some(self.now), self.now);
        Some(ud_qp)
    }

    fn on_frame(&mut self, frame: &[u8], sender: UdQp, mode: Mode) {
        match Frame::parse(frame) {
            Ok(Frame::Ip(packet)) => {
                if mode == Mode::Datagram
                    && let Some(peer) = self.peers.get_mut(sender)
                {
                    peer.last_heard = Some(self.now);
                    peer.has_fallen_back |= ip::is_unicast(packet.destination);
                }
                self.coalescer.push(&packet, deliver(&self.host, &mut self.counters));
            }
            Ok(Frame::Resolution(message)) => {
                let outcome = self.on_resolution(message, sender);
                self.counters.dropped_malformed += u64::from(outcome.is_err());
            }
            Ok(Frame::Unsupported) => self.counters.dropped_unsupported += 1,
            Err(Malformed) => self.counters.dropped_malformed += 1,
        }
    }
}
