//! The state of a QP behind its lock, and what is done to it whichever transport it has.

use std::sync::{Arc, Weak};

use softverbs_config::{self as config, Call};
use softverbs_link::Route;
use softverbs_link::progress::{Contention, Wake};
use softverbs_memory::BusyKeys;
use softverbs_os::BiasedMutex;
use softverbs_proto::cm::Slot;
use softverbs_proto::ib;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Core, Operation, QpAttr, QpMask, QpSpec, QpType, SendRequest, Sge};
use softverbs_report::{Result, check_epoch};
use softverbs_ring::{Offer, Reader, RingIndex, RingOwner, Side, WatchList};
use softverbs_wire::roce::{Envelope, Header};

use super::host::{QpHost, QpResources};
use super::ib::{Cx, IbTransport};
use super::iwarp::IwarpTransport;
use super::paths;
use super::sink::{NoPoll, Poll};

/// What carries a QP's requests. It is chosen when the QP is made.
#[expect(clippy::large_enum_variant, reason = "a box would cost most QPs a cache miss")]
pub(crate) enum Transport {
    Ib(IbTransport),
    Iwarp(IwarpTransport),
}

struct Locked {
    core: Core,
    transport: Transport,
}

/// A locked QP that may take one request by the shortest way.
pub struct PlainSend<'a> {
    core: &'a mut Core,
    ib: &'a mut IbTransport,
    host: (&'a QpHost, BusyKeys<'a>),
}

impl PlainSend<'_> {
    /// Says which operation will be pushed, so that the memory which it needs can be fetched meanwhile.
    #[inline(always)]
    pub fn expect(&self, operation: &Operation) {
        self.ib.expect(operation);
    }

    /// Posts and transmits the request if the QP has a ring and all is well, and otherwise does nothing.
    #[inline(always)]
    pub fn push(self, request: &SendRequest<'_>) -> Option<()> {
        self.ib.write_at_once(self.core, self.host, request, true)
    }
}

/// A locked QP that may take one receive by the shortest way.
pub struct PlainReceive<'a>(&'a mut Core);

impl PlainReceive<'_> {
    /// Posts the receive if all is well, and otherwise does nothing.
    #[inline(always)]
    pub fn push(self, wr_id: u64, sge: Sge) -> Option<()> {
        self.0.post_plain_recv(wr_id, sge).then_some(())
    }
}

/// The part of a QP that its table, its connection and its timers hold.
pub struct QpContext {
    pub(crate) host: QpHost,
    locked: BiasedMutex<Locked>,
    /// Those of the receive CQ and of the send CQ, which watch the [`Side`]s in that order.
    watch_lists: [Arc<WatchList<Self>>; 2],
}

impl QpContext {
    pub(crate) fn new(
        spec: QpSpec,
        resources: QpResources<'_>,
        watch_lists: [Arc<WatchList<Self>>; 2],
    ) -> Result<Arc<Self>> {
        let transport = match resources.links.env.settings.transport {
            config::Transport::Roce | config::Transport::Infiniband => {
                Transport::Ib(IbTransport::new(spec.kind))
            }
            config::Transport::Iwarp => Transport::Iwarp(IwarpTransport::default()),
        };
        let locked = BiasedMutex::new(Locked { core: Core::new(spec)?, transport });
        Ok(Arc::new_cyclic(|me| Self {
            host: QpHost::new(spec.qpn, resources, Weak::<Self>::clone(me)),
            locked,
            watch_lists,
        }))
    }

    /// Runs `call` on the locked QP, if it has one of InfiniBand's transports.
    #[inline]
    pub(crate) fn enter_ib<R>(
        &self,
        call: impl FnOnce(&mut ib::Transport, &mut Cx<'_, '_>) -> R,
    ) -> Option<R> {
        let Locked { core, transport: Transport::Ib(ib) } = &mut *self.locked.lock() else {
            return None;
        };
        Some(ib.run(core, &self.host, call))
    }

    /// Runs `call` on the locked QP, if it is an iWARP QP and `contention` lets it be locked.
    #[inline]
    pub(super) fn enter_iwarp<R>(
        &self,
        contention: Contention,
        call: impl FnOnce(&mut IwarpTransport, &mut Core) -> R,
    ) -> Option<R> {
        let mut locked = self.locked.lock_as(contention)?;
        let Locked { core, transport: Transport::Iwarp(iwarp) } = &mut *locked else { return None };
        Some(iwarp.run(core, &self.host, call))
    }

    /// Runs `call` on the verb core, and then has the transport act on what that has changed.
    pub(crate) fn enter<R>(&self, call: impl FnOnce(&mut Core) -> R) -> R {
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        let result = call(core);
        match transport {
            Transport::Ib(ib) => ib.run(core, host, |_, _| ()),
            Transport::Iwarp(iwarp) => iwarp.run(core, host, |it, core| it.transmit(core, host)),
        }
        result
    }

    /// Locks the QP, and sets nothing in motion.
    #[inline(always)]
    pub(crate) fn with_lock<R>(&self, call: impl FnOnce(&mut Core, &Transport) -> R) -> R {
        let Locked { core, transport } = &mut *self.locked.lock();
        call(core, transport)
    }

    /// Waits until the QP is seen unlocked, or gives up at `limit` and returns `false`.
    pub(crate) fn await_release(&self, limit: Time) -> bool {
        self.locked.await_release(limit)
    }

    /// Lets `post` add requests to the send queue, and then transmits them.
    #[inline(always)]
    pub(crate) fn post_send<R>(&self, post: impl FnOnce(&mut Core, &mut Transport) -> R) -> R {
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        let first = core.sq.posted();
        let result = post(core, transport);
        match transport {
            Transport::Ib(ib) => ib.transmit_posted(core, host, first),
            Transport::Iwarp(iwarp) => iwarp.transmit_posted(core, host, first),
        }
        result
    }

    /// Lets `post` send a request, if nothing is unusual.
    #[inline(always)]
    pub(crate) fn post_plain_send(
        &self,
        post: impl FnOnce(PlainSend<'_>) -> Option<()>,
    ) -> Option<()> {
        let host = self.host.is_plain().then_some(&self.host)?;
        let keys = host.busy_keys();
        self.locked.with_bias(
            #[inline(always)]
            |Locked { core, transport }| {
                let Transport::Ib(ib) = transport else { return None };
                post(PlainSend { core, ib, host: (host, keys) })
            },
        )
    }

    #[inline(always)]
    pub(crate) fn post_plain_recv(
        &self,
        post: impl FnOnce(PlainReceive<'_>) -> Option<()>,
    ) -> Option<()> {
        self.host.is_plain().then_some(())?;
        self.locked.with_bias(
            #[inline(always)]
            |locked| post(PlainReceive(&mut locked.core)),
        )
    }

    /// Sends what the QP has put off, or has had no room for.
    pub(crate) fn send_pending(&self) {
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        match transport {
            Transport::Ib(ib) => ib.send_pending(core, host),
            Transport::Iwarp(iwarp) => iwarp.send_pending(core, host),
        }
    }

    /// `routes` are where the two address vectors in `attr` lead, if `mask` selects them.
    pub(crate) fn modify(
        &self,
        attr: &QpAttr,
        mask: QpMask,
        routes: [Option<Route>; 2],
    ) -> Result<()> {
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        match transport {
            Transport::Ib(ib) => ib.modify(core, host, (attr, mask), routes),
            Transport::Iwarp(iwarp) => iwarp.modify(core, host, (attr, mask)),
        }
        .inspect(|()| host.follow_path(core))
    }

    /// The PSNs are those of the next request in each direction.
    pub(crate) fn query(&self) -> QpAttr {
        self.with_lock(|core, transport| {
            let Transport::Ib(ib) = transport else { return *core.attr() };
            let (sq_psn, rq_psn) = ib.psns(core);
            QpAttr { sq_psn, rq_psn, ..*core.attr() }
        })
    }

    /// Acts on a change of the ports.
    pub(crate) fn follow_ports(&self) {
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        match transport {
            Transport::Ib(ib) => {
                ib.local.datagrams.close();
                ib.run(core, host, |transport, cx| {
                    paths::follow_ports(transport, cx);
                    if cx.core.spec().kind == QpType::Ud {
                        transport.transmit(cx);
                    }
                });
            }
            Transport::Iwarp(iwarp) => iwarp.follow_ports(core, host),
        }
    }

    /// Counts a call on the QP, and fails if a fault says so or the handle is a forked child's.
    #[inline]
    pub(crate) fn check_call(&self, call: Call) -> Result<()> {
        check_epoch(self.host.epoch)?;
        if self.host.faults.table.any() { self.judge_call(call) } else { Ok(()) }
    }

    #[cold]
    fn judge_call(&self, call: Call) -> Result<()> {
        let site = self.with_lock(|core, _| self.host.faults.site(core));
        self.host.faults.table.judge_call(call, &site)
    }

    /// Lets go at once of all that faults have delayed.
    pub(crate) fn release_delayed(&self) {
        if self.host.faults.are_engaged() {
            self.enter(|_| {
                self.host.faults.hasten();
                self.host.faults.state().incoming.hasten();
            });
            self.run_fault_timer();
        }
    }

    /// Does what faults have put off until now.
    #[cold]
    fn run_fault_timer(&self) {
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        if host.faults.expire() {
            host.kill_device(core);
        }
        match transport {
            Transport::Ib(ib) => ib.resume_after_fault(core, host),
            Transport::Iwarp(iwarp) => iwarp.resume_after_fault(core, host),
        }
    }

    /// The process in `slot` offers a ring for its QP's requests.
    pub(crate) fn receive_offer(
        self: &Arc<Self>,
        slot: Slot,
        (offer, headers): (&Offer, Option<(Envelope, Header)>),
        reader: Reader,
    ) {
        match (&mut *self.locked.lock(), headers) {
            (Locked { core, transport: Transport::Ib(ib) }, None) => {
                ib.receive_offer(core, &self.host, (slot, offer), reader);
            }
            (Locked { core, transport: Transport::Ib(ib) }, Some((envelope, header))) => {
                return ib.receive_datagram_offer(
                    core,
                    &self.host,
                    (slot, envelope, header),
                    reader,
                );
            }
            _ => return reader.stop(),
        }
        self.watch(Side::Reader);
    }

    /// The QP has been reset for good. Only a ring of datagrams outlasts a reset.
    pub(crate) fn leave_rings(&self) {
        if let Transport::Ib(ib) = &mut self.locked.lock().transport {
            ib.leave_datagram_ring();
        }
    }

    /// The process in `slot` writes no more to a ring.
    pub(crate) fn close_ring(&self, slot: Slot, ring: RingIndex) {
        if let Locked { core, transport: Transport::Ib(ib) } = &mut *self.locked.lock() {
            ib.close_ring(core, &self.host, (slot, ring));
        }
    }

    /// Acts on the news in a ring whose doorbell has rung, and has it watched.
    pub(crate) fn watch(self: &Arc<Self>, side: Side) {
        RingOwner::serve(&**self, side);
        let end = self.with_lock(|_, transport| match transport {
            Transport::Ib(ib) => ib.local.end(side).cloned(),
            Transport::Iwarp(_) => None,
        });
        if let Some(end) = end {
            let list = &self.watch_lists[side as usize];
            self.host.links.watched.add(list, end, Arc::<Self>::clone(self));
        }
    }

    /// Acts on some of the news in one of the QP's rings. No QP may be locked.
    #[inline(always)]
    pub(crate) fn serve_for(&self, poll: &mut impl Poll, side: Side) {
        match side {
            Side::Reader => self.serve_requests(poll),
            Side::Writer => self.serve_progress(poll),
        }
    }

    #[inline(never)]
    fn serve_requests(&self, poll: &mut impl Poll) {
        if let Locked { core, transport: Transport::Ib(ib) } = &mut *self.locked.lock() {
            ib.serve_requests(core, &self.host, poll);
        }
    }

    #[inline(never)]
    fn serve_progress(&self, poll: &mut impl Poll) {
        if let Locked { core, transport: Transport::Ib(ib) } = &mut *self.locked.lock() {
            ib.serve_progress(core, &self.host, poll);
        }
    }

    /// Shows the completions that `--shake` has put off.
    pub fn release_late(&self) {
        self.host.queues.release_late();
    }

    /// Whether work has succeeded since the program found the CQ empty, and has yet to be polled.
    pub fn has_news(&self) -> bool {
        let QpHost { qpn, queues, .. } = &self.host;
        queues.send_cq.has_news_of(*qpn) || queues.recv_cq.has_news_of(*qpn)
    }
}

impl RingOwner for QpContext {
    fn serve(&self, side: Side) {
        self.serve_for(&mut NoPoll, side);
    }
}

/// One of the QP's timers has expired. Each part looks whether anything of its own is due.
impl Wake for QpContext {
    fn on_timer(self: Arc<Self>) {
        // An answer that is waiting to be read is no silence. A ring has none, and polling would disturb
        // the program's other QPs.
        if !self.with_lock(|_, it| matches!(it, Transport::Ib(ib) if ib.local.has_requester())) {
            self.host.links.poll();
        }
        if self.host.faults.are_engaged() {
            self.run_fault_timer();
        }
        let (Locked { core, transport }, host) = (&mut *self.locked.lock(), &self.host);
        if host.shake.as_ref().is_some_and(|shake| shake.releases_requests()) {
            match transport {
                Transport::Ib(ib) => ib.send_pending(core, host),
                Transport::Iwarp(iwarp) => {
                    iwarp.run(core, host, |it, core| it.transmit(core, host))
                }
            }
        }
        if let Transport::Ib(ib) = transport {
            ib.on_local_timer(core, host);
            ib.run(core, host, |transport, cx| transport.on_timer(cx));
        }
        host.diagnostics.on_timer(core);
    }
}
