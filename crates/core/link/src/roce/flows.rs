//! [Flow control](softverbs_proto::ib::flow) with the processes that this one sends to.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use softverbs_os::{self as os, lock};
use softverbs_port::mad::control_qpn;
use softverbs_port::udp::{OutboundBatch, Path};
use softverbs_proto::cm::Slot;
use softverbs_proto::ib::flow::{Allowance, Credit, Grants, Inquiry, Position, standing_window};
use softverbs_wire::cm::{Mad, Presence, Probe, VendorContent, VendorMessage};
use softverbs_wire::roce::Envelope;
use softverbs_wire::{Gid, Qpn};

use super::egress::Egress;
use crate::progress::{Contention, Timer, Wake};

/// Fewer flows than this are not searched for those that are out of use.
const MIN_SWEEP: usize = 1024;

/// Our address, the peer's, and the peer's slot.
type Name = (Gid, Gid, Slot);

pub(super) struct Flows {
    egress: Arc<Egress>,
    slot: Slot,
    table: Mutex<Table>,
}

/// A flow outlives the routes that use it, since a UD QP has none.
#[derive(Default)]
struct Table {
    flows: HashMap<Name, Arc<Flow>>,
    after_sweep: usize,
}

impl Flows {
    pub fn new(egress: &Arc<Egress>, slot: Slot) -> Arc<Self> {
        Arc::new(Self { egress: Arc::clone(egress), slot, table: Mutex::default() })
    }

    pub fn control_qpn(&self) -> Qpn {
        control_qpn(self.slot)
    }

    /// The flow to the process that has `qpn`. `None` if softverbs gives no such number.
    pub fn to(&self, path: &Envelope, qpn: Qpn) -> Option<Arc<Flow>> {
        Some(self.named((path.source, path.destination, Slot::of_qp(qpn)?)))
    }

    fn named(&self, name: Name) -> Arc<Flow> {
        let Table { flows, after_sweep } = &mut *lock(&self.table);
        if flows.len() >= MIN_SWEEP.max(2 * *after_sweep) {
            flows.retain(|_, flow| Arc::strong_count(flow) > 1 || lock(&flow.credit).is_busy());
            *after_sweep = flows.len();
        }
        Arc::clone(flows.entry(name).or_insert_with(|| Flow::new(&self.egress, self.slot, name)))
    }

    /// Acts on a message that has come to a socket with this `buffer`, which `grants` shares out.
    pub fn receive(
        &self,
        arrival: &Envelope,
        mad: &Mad,
        (grants, buffer): (&mut Grants<Arc<Flow>>, u32),
    ) {
        let Some(message) = mad.vendor_message() else { return };
        let Some(slot) = Slot::new(message.sender) else { return };
        let (flow, id) =
            (self.named((arrival.destination, arrival.source, slot)), mad.transaction_id());
        let inquiry = match message.content {
            VendorContent::Probe(probe) => {
                let from = (id, probe, Arc::clone(&flow));
                grants.on_probe((os::now(), buffer), from, |id, to, grant| {
                    to.send(id, VendorContent::Grant(grant));
                });
                flow.update(Credit::on_probe)
            }
            VendorContent::Grant(theirs) if id == flow.id => {
                let grant = grants.limit_to_responses((os::now(), buffer), id, theirs);
                flow.update(|credit| credit.on_grant(grant))
            }
            VendorContent::Presence(presence) if id == flow.id => {
                let standing = standing_window(buffer).min(presence.standing);
                flow.update(|credit| credit.on_presence(Presence { standing, ..presence }))
            }
            _ => return,
        };
        flow.inquire(inquiry);
        flow.serve();
    }
}

/// All that this process sends to one other, between two addresses.
pub(super) struct Flow {
    egress: Arc<Egress>,
    own_slot: Slot,
    name: Name,
    /// Tells our probes from those of the slot's last holder.
    id: u64,
    credit: Mutex<Credit>,
    timer: Timer,
    me: Weak<Self>,
    // Copies from `credit`, for the fast path.
    is_softverbs: AtomicBool,
    is_in_doubt: AtomicBool,
    window: AtomicU32,
}

impl Flow {
    fn new(egress: &Arc<Egress>, own_slot: Slot, name: Name) -> Arc<Self> {
        let credit = Credit::default();
        Arc::new_cyclic(|me| Self {
            egress: Arc::clone(egress),
            own_slot,
            name,
            id: os::random(),
            timer: egress.env.reactor.timer(Weak::<Self>::clone(me)),
            me: Weak::clone(me),
            is_softverbs: AtomicBool::new(false),
            is_in_doubt: AtomicBool::new(false),
            window: credit.window().into(),
            credit: Mutex::new(credit),
        })
    }

    #[inline]
    pub fn is_softverbs(&self) -> bool {
        self.is_softverbs.load(Relaxed)
    }

    #[inline]
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Relaxed)
    }

    #[inline]
    pub fn window(&self) -> u32 {
        self.window.load(Relaxed)
    }

    #[inline]
    pub fn update<R>(&self, change: impl FnOnce(&mut Credit) -> R) -> R {
        let mut credit = lock(&self.credit);
        let result = change(&mut credit);
        if let Some(deadline) = credit.start_timer(os::now) {
            self.timer.restart(deadline);
        }
        self.is_softverbs.store(credit.peer_is_softverbs(), Relaxed);
        self.is_in_doubt.store(credit.is_in_doubt(), Relaxed);
        self.window.store(credit.window(), Relaxed);
        result
    }

    /// Takes back an allowance. A probe that is due must then [follow](Self::push_probe) its packets.
    #[inline]
    pub fn settle(&self, allowance: Allowance) -> (Position, Option<Probe>) {
        let ((position, inquiry), needs_serving) =
            self.update(|credit| (credit.settle(allowance), credit.needs_serving()));
        if needs_serving {
            // Our caller has a QP locked, so the progress thread resumes the others.
            self.egress.env.reactor.wake_at(os::now(), Weak::<Self>::clone(&self.me));
        }
        if let Some(Inquiry::Probe(probe)) = inquiry {
            return (position, Some(probe));
        }
        self.inquire(inquiry);
        (position, None)
    }

    pub fn push_probe(&self, probe: Probe, batch: &mut OutboundBatch, path: &Path) {
        let mad = self.mad(self.id, VendorContent::Probe(probe));
        batch.push_mad((path, None), control_qpn(self.name.2), mad.bytes());
    }

    #[inline]
    pub fn inquire(&self, inquiry: Option<Inquiry>) {
        match inquiry {
            Some(Inquiry::Query) => self.send(self.id, VendorContent::Query),
            Some(Inquiry::Probe(probe)) => self.send(self.id, VendorContent::Probe(probe)),
            None => {}
        }
    }

    fn mad(&self, id: u64, content: VendorContent) -> Mad {
        let (sender, addressee) = (self.own_slot.get(), self.name.2.get());
        Mad::of_vendor(id, &VendorMessage { sender, addressee, content })
    }

    fn send(&self, id: u64, content: VendorContent) {
        let (local, remote, slot) = self.name;
        let to = if content == VendorContent::Query { Qpn::GSI } else { control_qpn(slot) };
        if let Some(path) = self.egress.plain_path((local, remote), to) {
            let mad = self.mad(id, content);
            self.egress.send_with(&path, |batch| batch.push_mad((&path, None), to, mad.bytes()));
        }
    }

    /// Resumes the QPs that wait, in turn, while there is credit. None may be locked.
    fn serve(&self) {
        while let Some(qpn) = self.update(Credit::next_turn) {
            self.egress.receiver.send_pending(qpn, None);
        }
    }
}

impl Wake for Flow {
    fn on_timer(self: Arc<Self>) {
        // An answer that is waiting to be read is no silence.
        self.egress.env.sockets.poll(Contention::Wait);
        let tick = self.update(|credit| credit.on_timer(os::now()));
        tick.inquiries.into_iter().for_each(|inquiry| self.inquire(Some(inquiry)));
        tick.resumed.into_iter().for_each(|qpn| self.egress.receiver.send_pending(qpn, None));
        self.serve();
    }
}
