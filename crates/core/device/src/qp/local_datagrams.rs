//! The local transport of a UD QP: a ring for a run of datagrams to one QP on this host.
//!
//! A datagram completes once it is written, so none may be left behind in a ring. The sender therefore
//! writes only after the receiver has accepted. The receiver reads until the sender closes the ring,
//! and gives whatever is not the good case to the UD transport, as a packet.

use softverbs_config::Promote;
use softverbs_link::Transmitter;
use softverbs_memory::BusyKeys;
use softverbs_proto::cm::Slot;
use softverbs_proto::ib::{self, Packet, SendError};
use softverbs_proto::verbs::{
    Address, Buffers, Core, Destination, Host, KeyError, Operation, QpState, Queue, Remote,
    SendFlags, SendRequest,
};
use softverbs_report::Carrier;
use softverbs_ring::{Descriptor, Fragment, Reader, Request, Writer};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Body, Deth, Envelope, Extra, GRH_LEN, Header};
use softverbs_wire::{Key, Psn};

use super::host::QpHost;
use super::promotion::{self, Promotion, Wish};
use super::sink::Poll;

/// With this many datagrams in a row and nothing received, more are likely to follow at once.
const STREAM: u32 = 8;

/// The sending half.
#[derive(Default)]
pub(super) struct DatagramSender {
    /// Where the last datagram went. Its Q_Key is the one that was sent.
    to: Option<Destination>,
    pub ring: Option<Box<OutgoingRing>>,
    sent: u64,
    /// How many datagrams have left since one arrived by a ring.
    pub unanswered: u32,
    promotion: Promotion,
}

pub(super) struct OutgoingRing {
    pub writer: Writer,
    is_accepted: bool,
    /// The port's MTU.
    max_len: u32,
    /// The count of datagrams sent at which the ring is left.
    limit: u64,
    /// A datagram has found no room, and stays in the send queue.
    pub is_full: bool,
}

#[inline(always)]
fn describe(len: u32, immediate: Option<u32>, solicited: bool, is_of_stream: bool) -> Descriptor {
    let (nowhere, extra) =
        (Remote { addr: 0, rkey: Key(0) }, immediate.map_or(Extra::None, Extra::Immediate));
    Descriptor::new(Request::Send, len, nowhere, extra).with(
        Psn::default(),
        solicited,
        is_of_stream,
    )
}

impl DatagramSender {
    /// Writes a datagram that has not been posted yet, if it is for the ring and all is well.
    #[inline(always)]
    pub fn write_at_once(
        &mut self,
        core: &Core,
        keys: BusyKeys<'_>,
        (request, len): (&SendRequest<'_>, u32),
    ) -> Option<()> {
        let Operation::Datagram { to, immediate } = request.operation else { return None };
        let ring = self.ring.as_deref_mut()?;
        let is_open = ring.is_accepted && self.sent < ring.limit && core.state() == QpState::Rts;
        if !is_open || len > ring.max_len || Some(to) != self.to {
            return None;
        }
        let buffers = Buffers::of(request, core.spec().pd);
        let solicited = request.flags.contains(SendFlags::SOLICITED);
        let descriptor = describe(len, immediate, solicited, self.unanswered >= STREAM);
        ring.writer
            .write(
                &descriptor,
                len,
                #[inline(always)]
                |into| buffers.gather(&keys, 0, into),
            )
            .ok()??;
        ring.writer.ring_if_needed();
        (self.sent, self.unanswered) = (self.sent + 1, self.unanswered.saturating_add(1));
        Some(())
    }

    /// Whether a datagram is to go by [`Self::write`], and not as a packet. This is where a ring is
    /// offered, taken into use, and left.
    pub fn takes(
        &mut self,
        (host, tx): (&QpHost, &mut Transmitter<'_>),
        address: &Address,
        header: &Header,
    ) -> bool {
        let Body::Datagram { deth: Deth { qkey, .. }, .. } = header.body else { return false };
        let to = Destination { address: *address, qpn: header.dest_qp, qkey };
        if self.ring.is_some() && self.to.is_some_and(|old| old.qpn != to.qpn) {
            return false;
        }
        let is_same = self.to.replace(to) == Some(to);
        let (mode, needs_packets) = (host.links.env.settings.promote, host.needs_packets());
        if !is_same || needs_packets || self.ring.as_ref().is_some_and(|it| self.sent >= it.limit) {
            self.close();
            if needs_packets || !matches!(mode, Promote::Always | Promote::Random) {
                self.promotion.restart(self.sent);
                return false;
            }
        }
        self.sent += 1;
        let Some(ring) = &mut self.ring else {
            self.promotion.note_posted(self.sent..self.sent, 0, mode);
            if self.promotion.wish != Wish::None {
                self.offer((host, tx), address, header);
            }
            return false;
        };
        if !ring.is_accepted {
            ring.writer.refresh();
            ring.is_accepted = ring.writer.is_accepted();
        }
        if ring.writer.progress().has_stopped {
            self.close();
        }
        self.ring.as_ref().is_some_and(|ring| ring.is_accepted)
    }

    fn offer(
        &mut self,
        (host, tx): (&QpHost, &mut Transmitter<'_>),
        address: &Address,
        header: &Header,
    ) {
        self.promotion.wish = Wish::None;
        let Some((writer, mtu)) = tx.offer_datagram_ring(address, header) else { return };
        let limit = self.sent.saturating_add(promotion::lifetime(host.links.env.settings.promote));
        let (max_len, is_accepted, is_full) = (mtu.bytes(), false, false);
        self.ring = Some(Box::new(OutgoingRing { writer, is_accepted, max_len, limit, is_full }));
        host.wake_at(self.promotion.note_promoted(self.sent));
    }

    /// Writes a datagram that [`Self::takes`]. On [`SendError::Full`] the reader's progress is awaited.
    pub fn write(
        &mut self,
        host: &QpHost,
        (header, len): (&Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let (Some(ring), Body::Datagram { immediate, .. }) = (&mut self.ring, header.body) else {
            return Ok(());
        };
        let descriptor = describe(len, immediate, header.solicited, self.unanswered >= STREAM);
        ring.is_full = !ring.writer.has_room_or_awaits(len);
        if ring.is_full {
            self.sent -= 1;
            return Err(SendError::Full);
        }
        ring.writer.write(&descriptor, len, fill).map_err(SendError::Key)?;
        ring.writer.notify();
        self.unanswered = self.unanswered.saturating_add(1);
        host.meter.switch_to(Carrier::Ring);
        host.meter.count_promoted(Queue::Send, 1);
        Ok(())
    }

    /// Gives back a ring that has carried nothing for a while, whether it is idle or its reader has stalled.
    pub fn on_timer(&mut self, host: &QpHost) {
        match self.ring.as_ref().and_then(|_| self.promotion.is_idle(self.sent)) {
            Some((false, next)) if self.ring.as_ref().is_some_and(|it| it.is_accepted) => {
                host.wake_at(next)
            }
            Some(_) => self.close(),
            None => {}
        }
    }

    /// The reader learns of it before any later packet, and first reads what is in the ring.
    pub fn close(&mut self) {
        if let Some(ring) = self.ring.take() {
            ring.writer.close();
            ring.writer.release();
            self.promotion.note_demoted(self.sent, false);
        }
    }
}

/// The receiving half.
pub(super) struct DatagramReceiver {
    pub ring: Reader,
    pub from: Slot,
    /// The headers that each datagram would have had as a packet.
    envelope: Envelope,
    header: Header,
    deth: Deth,
    /// The GRH of the last datagram, and that datagram's length.
    grh: (Option<[u8; GRH_LEN]>, u32),
}

impl DatagramReceiver {
    pub fn accept(
        mut ring: Reader,
        from: Slot,
        (envelope, header, deth): (Envelope, Header, Deth),
    ) -> Box<Self> {
        ring.accept();
        Box::new(Self {
            ring,
            from,
            envelope,
            header,
            deth,
            grh: (ib::grh_of(&envelope, 0, None), 0),
        })
    }

    /// The next datagram. A writer that claims more than a cell can hold gets an empty one sent.
    #[inline(always)]
    pub fn peek(&self) -> Option<Fragment> {
        let descriptor = self.ring.peek()?;
        self.ring.whole(descriptor).or_else(|| self.ring.whole(describe(0, None, false, false)))
    }

    /// Delivers a datagram by the shortest way, or else returns `None`, and it is still to do.
    #[inline(always)]
    pub fn deliver_plainly(
        &mut self,
        core: &mut Core,
        (host, keys): (&QpHost, BusyKeys<'_>),
        poll: &mut impl Poll,
        fragment: &Fragment,
    ) -> Option<()> {
        let Fragment { descriptor, len, .. } = *fragment;
        let has_keys = self.deth.qkey == core.attr().qkey && core.admits_pkey(self.header.pkey);
        if !descriptor.is_plain(Request::Send) || !has_keys {
            return None;
        }
        if len != self.grh.1 {
            self.grh = (ib::grh_of(&self.envelope, len as usize, None), len);
        }
        let payload = (GRH_LEN as u32, self.ring.payload(fragment));
        let wr_id = match &self.grh.0 {
            Some(grh) => host.place_whole((core, keys), [payload, (0, grh[..].into())]),
            None => host.place_whole((core, keys), [payload]),
        }?;
        self.envelope.infiniband.as_ref().inspect(|routing| core.note_lrh(&routing.lrh));
        let delivery = ib::datagram_delivery(
            &self.envelope,
            (self.deth, None),
            len,
            descriptor.is_solicited(),
        );
        host.complete_to(poll, Queue::Receive, core.receive_completion(host, wr_id, &delivery));
        Some(())
    }

    pub fn packet(&self, fragment: &Fragment) -> Packet<'_> {
        let immediate = if let Extra::Immediate(data) = fragment.descriptor.extra() {
            Some(data)
        } else {
            None
        };
        let (body, solicited) =
            (Body::Datagram { deth: self.deth, immediate }, fragment.descriptor.is_solicited());
        Packet {
            header: Header { body, solicited, ..self.header },
            payload: self.ring.payload(fragment),
            burst_mtu: None,
            envelope: Some(&self.envelope),
        }
    }
}
