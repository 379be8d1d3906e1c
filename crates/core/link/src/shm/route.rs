//! A connected QP's way to a peer on this host.

use std::sync::Arc;
use std::time::Duration;

use softverbs_config::Promote;
use softverbs_memory::direct::{Grant, Means, Requester};
use softverbs_os::{self as os, Choice};
use softverbs_port::pending::Pending;
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::{Cause, Note};
use softverbs_proto::ib::{SendError, Shortcut, Silence};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::KeyError;
use softverbs_report::Result;
use softverbs_ring::{Offer, Peer, PeerProcess, RouteChoice, Signal, Writer};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Key, Psn, Qpn};

use super::fabric::Fabric;
use super::mapped::{LastSeen, MappedRoute};
use super::outbound::{Outbound, Turn, discard_payload};
use super::peer_memory::PeerMemory;
use super::record::{Head, path_tag};
use super::ring::Pace;
use crate::environment::Environment;

/// From this size on, one copy and a system call beat two copies.
pub(crate) const LARGE: u32 = 16 << 10;
/// This many requests in a row with nothing heard from the peer are a stream.
const UNANSWERED: u32 = 8;
/// Pausing a stream so that it can change to the mapped route pays if this many requests then take it.
const REQUESTS_TO_REPAY_PAUSE: u8 = 4;
/// After a pause that did not pay, this many requests are sent without another.
const REQUESTS_BETWEEN_PAUSES: u16 = 1024;
/// If even the first request is to go by a QP ring, how long connecting waits for the peer to map those.
const POOL_TIMEOUT: Duration = Duration::from_millis(250);

pub struct LocalRoute {
    peer: Qpn,
    pub envelope: Envelope,
    /// The tags of the packets that go and come by this route.
    outgoing_tag: u16,
    pub incoming_tag: u16,
    service_level: u8,
    /// That of packets on the path that the QP has left for this one.
    retired_tag: Option<u16>,
    /// `None` if no process held the peer's slot.
    outbound: Option<Arc<Outbound>>,
    pending: Pending,
    /// A recorded response has found the ring full.
    is_backlogged: bool,
    /// The count of records that the peer must have read to have seen our last request.
    last_request: u32,
    last_was_one_sided: bool,
    unanswered: u32,
    /// The peer has dropped a request since the last time-out, or its answer made no sense.
    refused: bool,
    /// Until when a request follows the last small direct access back to back, which is for half as
    /// long as that took, and how many have done so.
    back_to_back: Time,
    streak: u32,
    choice: RouteChoice,
    /// In a QP's ring, large messages go by reference, or in the second way are copied through it.
    pub references: Choice,
    /// Whether the last Write or Read was for mapped memory.
    last_was_mapped: bool,
    /// The last key that was seen not to lead to mapped memory.
    unmapped_key: Option<Key>,
    last_seen: LastSeen,
    /// How many more requests must take the mapped route for the last pause to have paid.
    until_repaid: u8,
    /// How many more requests are sent before the next pause.
    until_next_pause: u16,
}

impl LocalRoute {
    pub(crate) fn new(fabric: &Arc<Fabric>, envelope: Envelope, peer: Qpn) -> Result<Self> {
        let outbound =
            Slot::of_qp(peer).map(|slot| fabric.live_outbound(slot)).transpose()?.flatten();
        if let (Promote::Always | Promote::Random, Some(outbound)) =
            (fabric.env.settings.promote, &outbound)
        {
            let deadline = os::now() + POOL_TIMEOUT;
            while outbound.pool(&fabric.env).is_none() && os::now() < deadline {
                os::sleep(POOL_TIMEOUT / 1000);
            }
        }
        Ok(Self {
            peer,
            envelope,
            outgoing_tag: path_tag(&envelope),
            incoming_tag: path_tag(&envelope.reversed()),
            service_level: envelope.infiniband.map_or(0, |routing| routing.lrh.service_level),
            retired_tag: None,
            outbound,
            pending: Pending::default(),
            is_backlogged: false,
            last_request: 0,
            last_was_one_sided: false,
            refused: false,
            back_to_back: Time::default(),
            streak: 0,
            unanswered: 0,
            choice: RouteChoice::default(),
            references: Choice::default(),
            last_was_mapped: false,
            unmapped_key: None,
            last_seen: LastSeen::default(),
            until_repaid: 0,
            until_next_pause: 0,
        })
    }

    #[inline]
    pub fn peer(&self) -> Qpn {
        self.peer
    }

    /// Whether a packet with `tag` from the process in `slot` came by this route.
    #[inline]
    pub(crate) fn brought(&self, slot: Slot, tag: u16) -> bool {
        tag == self.incoming_tag && Slot::of_qp(self.peer) == Some(slot)
    }

    /// Whether it may pass for one that did. Local peers need not agree on their addresses, or even
    /// name any, so only the path that the QP has left is shut out, and on InfiniBand a LID that is
    /// not ours.
    pub(crate) fn tolerates(&self, env: &Environment, slot: Slot, tag: u16) -> bool {
        let is_for_us = || env.ports.topology().answers_to(tag.to_be_bytes()[0]);
        Some(tag) != self.retired_tag
            && Slot::of_qp(self.peer) == Some(slot)
            && (self.envelope.infiniband.is_none() || is_for_us())
    }

    pub(crate) fn succeed(&mut self, old: &Self) {
        self.retired_tag = Some(old.incoming_tag);
    }

    /// Tells the peer that a fault has cost it an answer, or it would wait for ever.
    pub fn report_injected_loss(&self) {
        if let Some(outbound) = &self.outbound {
            outbound.send_urgent(&Head::InjectedLoss { requester: self.peer }, &[]);
        }
    }

    #[inline]
    pub fn may_go_directly(&self) -> bool {
        let grant = self.outbound.as_ref().and_then(|outbound| outbound.grant());
        grant.is_some_and(Grant::allows_system_calls)
    }

    pub fn peer_memory(&self) -> Option<PeerMemory> {
        self.outbound.as_ref().map(|outbound| PeerMemory::new(outbound, self.peer))
    }

    #[inline]
    pub(crate) fn note_packet(&mut self) {
        self.unanswered = 0;
    }

    pub fn note_refusal(&mut self) {
        self.refused = true;
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        turn: &mut Turn<'_>,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let fill = turn.capturing(&self.envelope, header, fill);
        let Some(outbound) = &self.outbound else { return discard_payload(len, fill) };
        let head = Head::Packet {
            source: turn.qpn,
            mtu: turn.mtu,
            path: self.outgoing_tag,
            service_level: self.service_level,
            header: *header,
        };
        if header.body.is_response() && len == 0 {
            let _ = fill([].as_mut_slice().into());
            self.is_backlogged |= !outbound.send_urgent(&head, &[]);
            return Ok(());
        }
        let pace = if self.unanswered >= UNANSWERED { Pace::Stream } else { Pace::Single };
        let written = outbound.send(turn, &head, (len, pace), fill)?;
        if !header.body.is_response() {
            self.unanswered = self.unanswered.saturating_add(1);
            self.last_request = written;
            self.until_next_pause = match std::mem::take(&mut self.until_repaid) {
                0 => self.until_next_pause.saturating_sub(1),
                _ => REQUESTS_BETWEEN_PAUSES,
            };
            self.last_was_one_sided = header.body.is_one_sided();
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn record_response(&mut self, responder: Qpn, response: &Header) {
        if let Some(outbound) = &self.outbound {
            self.pending.record(&outbound.ring.pending, (responder, response), || []);
        }
    }

    pub(crate) fn withdraw_response(&mut self, psn: Psn) {
        if let Some(outbound) = &self.outbound {
            self.pending.withdraw(&outbound.ring.pending, psn);
        }
    }

    #[inline]
    pub(crate) fn clear_pending(&mut self) {
        let Some(outbound) = self.outbound.as_ref().filter(|_| !self.pending.is_empty()) else {
            return;
        };
        if std::mem::take(&mut self.is_backlogged) {
            outbound.keep_pending(&mut self.pending);
        } else {
            self.pending.clear(|index| outbound.ring.pending.release(index));
        }
    }

    /// With its cause, unless the peer has told us that.
    pub(crate) fn silence(&mut self) -> (Silence, Option<Cause>) {
        match self.outbound.as_ref().filter(|outbound| outbound.is_alive()) {
            None => (Silence::Lost, Some(Cause::PeerGone)),
            Some(outbound) if !outbound.has_read(self.last_request) => {
                (Silence::Unread, Some(Cause::PeerStopped))
            }
            Some(outbound) if std::mem::take(&mut self.refused) => {
                (Silence::Lost, (!outbound.is_trusted()).then_some(Cause::Undisclosed))
            }
            Some(_) => (Silence::Alive, None),
        }
    }

    /// Whether any process held the peer's slot when the QP was connected.
    pub fn had_peer(&self) -> bool {
        self.outbound.is_some()
    }

    pub fn trusted_pid(&self) -> Option<u32> {
        let outbound = self.outbound.as_ref().filter(|outbound| outbound.is_trusted())?;
        Some(outbound.peer.pid.cast_unsigned())
    }

    pub(crate) fn tell(&self, from: Qpn, note: &Note) {
        self.outbound.as_ref().inspect(|outbound| outbound.tell((from, self.peer), note));
    }

    /// Whether the peer has mapped our QP rings. If not, it is asked to.
    pub(crate) fn has_qp_rings(&self, env: &Environment) -> bool {
        self.outbound.as_ref().is_some_and(|outbound| outbound.pool(env).is_some())
    }

    /// Offers the peer a ring for the requests from `psn` on. It can be written to at once.
    pub(crate) fn offer_ring(&self, turn: &Turn<'_>, psn: Psn) -> Option<Writer> {
        let outbound = self.outbound.as_ref()?;
        let peer = Peer { process: Arc::<Outbound>::clone(outbound), qpn: self.peer };
        let lease = outbound.pool(turn.env)?.lease(turn.qpn, psn)?;
        let (ring, lap, writer) = (lease.index(), lease.lap(), Writer::new(lease, peer, psn));
        let offer = Offer {
            ring,
            lap,
            source: turn.qpn,
            psn,
            mtu: turn.mtu,
            path: self.outgoing_tag,
            pkey: turn.pkey,
            service_level: self.service_level,
        };
        outbound.signal(self.peer, Signal::Offer(offer));
        Some(writer)
    }

    /// Whether an offer from the process in `slot` came by this route, from its QP.
    pub fn admits(&self, env: &Environment, slot: Slot, offer: &Offer) -> bool {
        let is_by_route = match self.envelope.infiniband {
            Some(_) => self.brought(slot, offer.path),
            None => self.tolerates(env, slot, offer.path),
        };
        offer.source == self.peer && is_by_route
    }

    /// A stream of Writes or Reads that has begun in the ring would stay there for good, since none
    /// may overtake the one before. One pause lets it change to the direct route.
    #[inline]
    pub(crate) fn prefers_to_wait(&mut self, turn: &Turn<'_>, len: u32) -> bool {
        if self.last_was_one_sided && self.last_was_mapped && self.until_next_pause == 0 {
            self.until_repaid = REQUESTS_TO_REPAY_PAUSE;
            return true;
        }
        self.last_was_one_sided && self.prefers_direct(turn, len)
    }

    /// Whether a Write or Read is so large that the direct route is worth waiting for.
    #[inline]
    pub(crate) fn prefers_direct(&mut self, turn: &Turn<'_>, len: u32) -> bool {
        len >= LARGE
            && self.may_go_directly()
            && !self.choice.takes_ring(os::now, turn.meter.local_bytes_sent(), &self.references)
    }

    /// Whether a small request with this key is better left to the ring than to [`Self::shortcut`]. One
    /// that `follows_stream` probably begins the next.
    #[inline]
    pub fn declines_shortcut(&self, rkey: Key, follows_stream: bool) -> bool {
        self.outbound.as_ref().is_none_or(|outbound| {
            self.unmapped_key == Some(rkey) && (follows_stream || outbound.reader_spins())
                || outbound.grant().is_none()
        })
    }

    /// Opens the region of a request that [`Self::shortcut`] has just carried out, if that is mapped.
    pub(crate) fn open_mapped(
        &self,
        turn: &Turn<'_>,
        request: &Shortcut<'_>,
    ) -> Option<MappedRoute> {
        let outbound = self.outbound.as_ref().filter(|_| self.last_was_mapped)?;
        let from = Requester { qpn: turn.qpn, peer: self.peer, mtu: turn.mtu, keys: turn.keys };
        let grant = outbound.grant()?;
        let request = &request.into();
        let region =
            grant.open(outbound.accesses(), &from, (request, &grant.locate(&from, request)?))?;
        Some(MappedRoute::new(outbound, self.peer, region))
    }

    #[inline]
    pub(crate) fn shortcut(&mut self, turn: &Turn<'_>, request: &Shortcut<'_>) -> bool {
        self.last_was_mapped = false;
        let Some(outbound) = self.outbound.as_ref().filter(|_| request.len > 0) else {
            return false;
        };
        let Some(grant) = outbound.grant() else { return false };
        let meter = turn.meter;
        let from = Requester { qpn: turn.qpn, peer: self.peer, mtu: turn.mtu, keys: turn.keys };
        let (copy, tag) = (request.into(), self.envelope.infiniband.map(|_| self.outgoing_tag));
        let is_next = || {
            grant.expects(from.peer, request.psn)
                && tag.is_none_or(|tag| grant.admits_path(from.peer, tag, turn.pkey))
        };
        let Some(target) = grant.locate(&from, &copy) else { return false };
        let carry_out = |means| {
            is_next()
                && grant
                    .carry_out(outbound.accesses(), &from, (&copy, &target), &means, is_next)
                    .is_some()
        };
        let mapping = grant.mapping_for(&target, &copy);
        self.unmapped_key = mapping.is_none().then_some(request.remote.rkey);
        let done = if let Some(mapping) = mapping {
            self.last_was_mapped = true;
            self.last_seen.is_alive(outbound) && carry_out(mapping)
        } else if !grant.allows_system_calls() {
            false
        } else if request.len >= LARGE {
            !self.choice.takes_ring(os::now, meter.local_bytes_sent(), &self.references) && {
                let (began, done, ended) = (os::now(), carry_out(Means::SystemCall), os::now());
                if done {
                    self.choice.note_direct(request.len, (began, ended), meter.local_bytes_sent());
                }
                done
            }
        } else {
            // A small request goes directly only to spare the peer a wake-up. One of a stream is
            // cheaper in the ring, where one wake-up serves many; so now and then the ring is
            // tried, to start one.
            if !request.idle || outbound.reader_spins() {
                return false;
            }
            let began = os::now();
            self.streak = if began < self.back_to_back { self.streak + 1 } else { 0 };
            self.streak != 4 && {
                let (done, ended) = (carry_out(Means::SystemCall), os::now());
                self.back_to_back = ended + (ended - began) / 2;
                done
            }
        };
        if done {
            self.until_repaid = self.until_repaid.saturating_sub(1);
            meter.count_direct(request.len.into());
        }
        done
    }
}
