//! The InfiniBand transports, RC, XRC, UC and UD, over any link that carries their packets.

pub mod acks;
mod assembly;
pub mod flow;
mod link;
mod migration;
mod rc;
mod segment;
mod uc;
mod ud;

use softverbs_wire::infiniband::pkeys_match;
use softverbs_wire::roce::{Header, Service};
use softverbs_wire::{Psn, Qpn};

pub use link::{Link, Packet, SendError, Shape, Shortcut, Silence};
pub use rc::{Requester, Responder, Retries};
pub use ud::{datagram_delivery, grh_of};

use crate::explain::Cause;
use crate::verbs::{Core, Discard, Host, MigState, ModifyError, QpAttr, QpMask, QpState, QpType};

/// A QP with its surroundings, for the length of one call.
pub struct Context<'a, H, L> {
    pub core: &'a mut Core,
    pub host: &'a H,
    pub link: &'a mut L,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "most QPs are RC, and a box would cost them a miss")]
enum State {
    Rc(Requester, Responder),
    Uc(uc::Sender, uc::Receiver),
    Ud(ud::Sender),
}

/// The packet-level state of one QP.
///
/// Call [`transmit`](Self::transmit) after posting and whenever a full link has room again,
/// [`receive`](Self::receive) for each packet, [`acknowledge`](Self::acknowledge) after a batch of
/// them, and [`on_timer`](Self::on_timer) when the host was asked to.
#[derive(Debug)]
pub struct Transport(State);

impl Transport {
    pub fn new(kind: QpType) -> Self {
        Self(match kind {
            QpType::Rc | QpType::XrcSend | QpType::XrcRecv => {
                State::Rc(Requester::default(), Responder::default())
            }
            QpType::Uc => State::Uc(uc::Sender::default(), uc::Receiver::default()),
            QpType::Ud => State::Ud(ud::Sender::default()),
        })
    }

    /// Modifies the QP, or changes nothing.
    pub fn modify(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        attr: &QpAttr,
        mask: QpMask,
    ) -> Result<(), ModifyError> {
        // What was placed must be acknowledged while the QP still can.
        self.acknowledge(cx);
        let (from, was_armed) = (cx.core.state(), cx.core.is_armed() && !cx.core.takes_over(mask));
        cx.core.modify(cx.host, attr, mask)?;
        let QpAttr { state, rq_psn, sq_psn, .. } = *cx.core.attr();
        match (&mut self.0, from, state) {
            (_, _, QpState::Reset) => *self = Self::new(cx.core.spec().kind),
            (State::Rc(_, responder), QpState::Init, QpState::Rtr) => responder.start(rq_psn),
            (State::Uc(_, receiver), QpState::Init, QpState::Rtr) => receiver.start(rq_psn),
            (State::Rc(requester, _), QpState::Rtr, QpState::Rts) => requester.start(cx.core),
            (State::Uc(sender, _), QpState::Rtr, QpState::Rts) => sender.start(sq_psn),
            (State::Ud(sender), QpState::Rtr, QpState::Rts) => sender.start(sq_psn),
            (State::Rc(requester, _), ..) if mask.contains(QpMask::ALT_PATH) => {
                requester.follow_path_owner(cx);
            }
            _ => {}
        }
        if was_armed
            && mask.contains(QpMask::PATH_MIG_STATE)
            && attr.path_mig_state == MigState::Migrated
        {
            self.lead(cx);
        }
        self.transmit(cx);
        Ok(())
    }

    /// Sends what can be sent.
    #[inline]
    pub fn transmit(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        cx.core.flush(cx.host);
        match &mut self.0 {
            State::Rc(requester, responder) => {
                responder.answer(cx);
                requester.transmit(cx);
            }
            State::Uc(sender, _) => sender.transmit(cx),
            State::Ud(sender) => sender.transmit(cx),
        }
    }

    /// Whether [`Self::receive`] may be given this burst, which a lossy link has joined. If it repeats
    /// packets that have come before, it must be given them one by one.
    #[inline]
    pub fn takes_whole(&self, burst: &Packet<'_>) -> bool {
        match &self.0 {
            State::Rc(requester, _) if burst.header.body.is_response() => {
                requester.takes_whole(burst)
            }
            State::Rc(_, responder) => responder.takes_whole(burst),
            State::Uc(..) | State::Ud(_) => true,
        }
    }

    /// Acts on a packet, or says why it was dropped.
    #[inline(always)]
    pub fn receive(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
    ) -> Result<(), Discard> {
        let header = &packet.header;
        cx.admit(header, cx.core.pkey())?;
        if cx.core.attr().path_mig_state != MigState::Migrated {
            self.heed_mig_req(cx, header.mig_req)?;
        }
        match &mut self.0 {
            State::Rc(requester, _) if header.body.is_response() => requester.receive(cx, packet),
            State::Rc(_, responder) if cx.core.spec().kind != QpType::XrcSend => {
                responder.receive(cx, packet)
            }
            State::Uc(_, receiver) => receiver.receive(cx.core, cx.host, packet),
            State::Ud(_) => ud::receive(cx.core, cx.host, packet),
            State::Rc(..) => Err(Discard::BadOpcode),
        }
    }

    /// Acts on a packet whose opcode is reserved or unsupported.
    pub fn receive_unknown(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        opcode: u8,
        psn: Psn,
    ) {
        if let State::Rc(_, responder) = &mut self.0
            && opcode & 0xe0 == cx.service() as u8
            && cx.core.spec().kind.responds_reliably()
            && cx.core.state().receives()
        {
            responder.receive_unknown(cx, psn);
        }
    }

    /// Whether [`Self::acknowledge`] has something to send.
    #[inline]
    pub fn owes_acknowledgement(&self) -> bool {
        matches!(&self.0, State::Rc(_, responder) if responder.owes_acknowledgement())
    }

    /// Whether any response has yet to be handed to the link.
    #[inline]
    pub fn owes_response(&self) -> bool {
        matches!(&self.0, State::Rc(_, responder) if responder.owes_response())
    }

    /// Sends one ACK for all requests that have asked for one.
    #[inline]
    pub fn acknowledge(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if let State::Rc(_, responder) = &mut self.0 {
            responder.acknowledge(cx);
        }
    }

    pub fn on_timer(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        match &mut self.0 {
            State::Rc(_, responder) if cx.core.spec().kind == QpType::XrcRecv => {
                responder.on_timer(cx);
            }
            State::Rc(requester, _) => requester.on_timer(cx),
            _ => {}
        }
    }

    /// The PSN that the peer's next request must have, if a [`Shortcut`] may stand in for it.
    #[inline]
    pub fn open_to_shortcuts(&self, core: &Core) -> Option<Psn> {
        match &self.0 {
            State::Rc(_, responder)
                if core.spec().kind == QpType::Rc
                    && core.state().receives()
                    && core.attr().path_mig_state != MigState::Rearm
                    && !core.awaits_first_request() =>
            {
                responder.expected()
            }
            _ => None,
        }
    }

    /// The two halves of an RC or XRC QP, for a transport that stands in for either for a while.
    #[inline]
    pub fn halves(&mut self) -> Option<(&mut Requester, &mut Responder)> {
        match &mut self.0 {
            State::Rc(requester, responder) => Some((requester, responder)),
            _ => None,
        }
    }

    /// Another transport has sent a datagram of the QP, which takes a PSN.
    #[inline]
    pub fn skip_datagram(&mut self) {
        if let State::Ud(sender) = &mut self.0 {
            sender.skip();
        }
    }

    pub fn retries(&self) -> Retries {
        match &self.0 {
            State::Rc(requester, _) => requester.retries(),
            _ => Retries::default(),
        }
    }

    /// The PSNs of the next new request to be sent and of the next to be received.
    pub fn psns(&self, core: &Core) -> (Psn, Psn) {
        match &self.0 {
            State::Rc(requester, responder) => {
                (requester.next_new_psn(), responder.expected().unwrap_or(core.attr().rq_psn))
            }
            State::Uc(sender, receiver) => (sender.psn(), receiver.expected()),
            State::Ud(sender) => (sender.psn(), core.attr().rq_psn),
        }
    }
}

impl<H, L> Context<'_, H, L> {
    /// The checks that every packet must pass, on a path that has the P_Key `own`.
    #[inline]
    fn admit(&self, header: &Header, own: u16) -> Result<(), Discard>
    where
        H: Host,
    {
        if !self.core.state().receives() {
            // Latecomers to a QP that has left service are no mistake.
            if self.core.state() == QpState::Init {
                self.host.explain_drop(Cause::NotReady { state: QpState::Init });
            }
            return Err(Discard::QpState);
        }
        if !pkeys_match(own, header.pkey) {
            self.host.explain_drop(Cause::Pkey { own, sent: header.pkey });
            return Err(Discard::BadPkey);
        }
        if header.service != self.service() {
            self.host.explain_drop(Cause::OtherService);
            return Err(Discard::BadOpcode);
        }
        Ok(())
    }

    fn peer(&self) -> Qpn {
        self.core.attr().dest_qp
    }

    #[inline]
    fn service(&self) -> Service {
        match self.core.spec().kind {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            QpType::Ud => Service::Ud,
            QpType::XrcSend | QpType::XrcRecv => Service::Xrc,
        }
    }
}
