//! The unreliable connected service: no acknowledgements, and a gap costs its message (IBTA 9.8.2).

use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Part, Reth};

use super::assembly::{Assembly, Refusal};
use super::segment::Segment;
use super::{Context, Link, Packet, SendError};
use crate::explain::Symptom;
use crate::verbs::{Core, Discard, Host, PlaceError, QpEvent, Status};

#[derive(Debug, Default)]
pub(super) struct Sender {
    psn: Psn,
    /// How much of the oldest request has been sent.
    offset: u32,
}

impl Sender {
    pub fn start(&mut self, psn: Psn) {
        self.psn = psn;
    }

    pub const fn psn(&self) -> Psn {
        self.psn
    }

    /// Sends an empty Write, unless a message is under way and will do as well.
    pub fn announce(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        let body = Body::Write { part: Part::Only, reth: Reth::default(), immediate: None };
        if cx.core.state().sends()
            && cx.core.sq.completed() == cx.core.sq.started()
            && cx.link.send(&cx.header(self.psn, body), 0, |_| Ok(())).is_ok()
        {
            self.psn += 1;
        }
    }

    pub fn transmit(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        while cx.core.state().sends() {
            let number = cx.core.sq.completed();
            if number == cx.core.sq.started() {
                if cx.core.startable().is_none() {
                    return;
                }
                cx.core.sq.start();
                self.offset = 0;
                if cx.core.carry_out_locally(cx.host, number) {
                    cx.core.complete_send(cx.host);
                    continue;
                }
            }
            if let Some(status) = cx.core.sq.wqe(number).failure {
                return cx.core.fail_send(cx.host, status);
            }
            let len = match Segment::at(cx, (number, self.offset), self.psn, u32::MAX).send(cx) {
                Ok(len) => len,
                Err(SendError::Full) => return,
                Err(SendError::Key(_)) => {
                    return cx.core.fail_send(cx.host, Status::LocalProtection);
                }
            };
            self.psn += cx.core.attr().path_mtu.packets(len);
            self.offset += len;
            if self.offset == cx.core.sq.wqe(number).len {
                cx.core.complete_send(cx.host);
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Receiver {
    expected: Psn,
    assembly: Assembly,
}

impl Receiver {
    pub fn start(&mut self, psn: Psn) {
        self.expected = psn;
    }

    pub const fn expected(&self) -> Psn {
        self.expected
    }

    pub fn receive(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        packet: &Packet<'_>,
    ) -> Result<(), Discard> {
        let (Body::Send { part, .. } | Body::Write { part, .. }) = packet.header.body else {
            return Err(Discard::BadOpcode);
        };
        // A new message is welcome at any PSN, and ends whatever came before it.
        if part.starts() || packet.header.psn != self.expected {
            self.assembly = Assembly::Between;
        }
        if !part.starts() && matches!(self.assembly, Assembly::Between) {
            return Err(Discard::OutOfSequence);
        }
        self.expected = packet.header.psn + packet.psn_count(core.attr().path_mtu);
        core.note_request(host);
        let Err(refusal) = self.assembly.accept(core, host, packet, || ()) else { return Ok(()) };
        self.assembly = Assembly::Between;
        refusal.blame(core, host, packet);
        if !matches!(refusal, Refusal::Receive(PlaceError::Key(_))) {
            host.explain(Symptom::Dropped);
        }
        Err(match refusal {
            Refusal::NoReceive => Discard::NoReceive,
            Refusal::Length | Refusal::Receive(PlaceError::TooLong) => Discard::BadLength,
            Refusal::Operation | Refusal::TooManyReads | Refusal::Key(_) => Discard::BadAccess,
            Refusal::Receive(PlaceError::Key(_)) => {
                core.fail_responder(host, Status::LocalProtection, QpEvent::Fatal);
                Discard::BadAccess
            }
        })
    }
}
