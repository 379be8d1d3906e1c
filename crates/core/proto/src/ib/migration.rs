//! Automatic path migration on the wire: the MigReq bit, and going on by the other path
//! (IBTA 17.2.8).
//!
//! The link knows the addresses. It hands a packet to [`Transport::receive`] if that came by the
//! current path, and otherwise to [`Transport::receive_off_path`].

use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Header};

use super::{Context, Link, Packet, State, Transport};
use crate::verbs::{AlternatePath, Discard, Host, MigState, PathOwner, QpAttr};

impl Transport {
    /// Migrates, if the QP is armed, and tells the peer. Returns whether it did.
    pub fn migrate(&mut self, cx: &mut Context<'_, impl Host, impl Link>) -> bool {
        let armed = cx.core.is_armed();
        if armed {
            self.lead(cx);
        }
        armed
    }

    pub(super) fn lead(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        self.change_path(cx);
        self.announce(cx);
        self.transmit(cx);
    }

    /// Loads a path that the CM has agreed on. The link must have it already.
    pub fn load_alternate(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        path: AlternatePath,
        path_owner: PathOwner,
    ) {
        cx.core.load_alternate(cx.host, path, path_owner);
        if let State::Rc(requester, _) = &mut self.0 {
            requester.follow_path_owner(cx);
        }
        if path_owner == PathOwner::Cm {
            self.announce(cx);
        }
    }

    /// Whether requests have gone unanswered for long enough to doubt the path.
    pub fn is_stalled(&self, host: &impl Host) -> bool {
        matches!(&self.0, State::Rc(requester, _) if requester.is_stalled(host.now()))
    }

    /// Acts on a packet that did not come by the current path, but perhaps `by_alternate`.
    #[cold]
    pub fn receive_off_path(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
        by_alternate: bool,
    ) -> Result<(), Discard> {
        // Under failover the peer may have been armed anew since it moved.
        let failover = cx.core.path_owner() == PathOwner::Failover;
        if !cx.core.is_armed() || !(packet.header.mig_req || failover) {
            let QpAttr { address, alternate, .. } = *cx.core.attr();
            let has_migrated = alternate.port != 0 && address == alternate.address;
            return Err(if has_migrated { Discard::OldPath } else { Discard::WrongPath });
        }
        let pkey = cx.host.pkey(cx.core.attr().alternate.pkey_index);
        if by_alternate && cx.admit(&packet.header, pkey).is_ok() {
            self.change_path(cx);
            let outcome = self.receive(cx, packet);
            self.transmit(cx);
            return outcome;
        }
        if !failover {
            cx.core.refuse_migration(cx.host);
        }
        Err(Discard::WrongPath)
    }

    /// Acts on the MigReq bit of a packet on the current path, while there is an alternate one.
    #[inline(never)]
    pub(super) fn heed_mig_req(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        mig_req: bool,
    ) -> Result<(), Discard> {
        match (cx.core.attr().path_mig_state, mig_req) {
            (MigState::Rearm, false) => {
                cx.core.arm();
                if cx.core.path_owner() == PathOwner::Cm {
                    self.announce(cx);
                }
            }
            // Under failover one end is armed a moment before the other.
            (MigState::Armed, true) if cx.core.path_owner() != PathOwner::Failover => {
                if !cx.core.paths_coincide() {
                    cx.core.refuse_migration(cx.host);
                    return Err(Discard::WrongPath);
                }
                self.change_path(cx);
                self.transmit(cx);
            }
            _ => {}
        }
        Ok(())
    }

    fn change_path(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        match &mut self.0 {
            State::Rc(requester, _) => requester.migrate(cx),
            _ => cx.take_alternate(),
        }
    }

    /// Sends a packet that means nothing but its path and its MigReq bit, since the QP may have
    /// nothing else to send for as long as the peer does not follow.
    fn announce(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        match &mut self.0 {
            State::Rc(_, responder) if cx.core.spec().kind.responds_reliably() => {
                responder.acknowledge_again(cx);
            }
            // It takes a PSN, which a program that runs its QP by hand may be counting.
            State::Uc(sender, _) if cx.core.path_owner() != PathOwner::Program => {
                sender.announce(cx)
            }
            _ => {}
        }
    }
}

impl<H: Host, L: Link> Context<'_, H, L> {
    /// The header of a packet to the peer.
    #[inline]
    pub(super) fn header(&self, psn: Psn, body: Body) -> Header {
        let mig_req = self.core.attr().path_mig_state == MigState::Migrated;
        Header {
            mig_req,
            pkey: self.core.pkey(),
            ..Header::new(self.service(), self.peer(), psn, body)
        }
    }

    pub(super) fn take_alternate(&mut self) {
        self.link.migrate();
        self.core.migrate(self.host);
    }
}
