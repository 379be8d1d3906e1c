//! InfiniBand's transports on the links of a device, with the QP's faults between the two.

use softverbs_link::{Gatherer, Notice, Route, Routes, Transmitter};
use softverbs_os as os;
use softverbs_proto::explain::{Cause, Note};
use softverbs_proto::ib::{self, Context, Link, SendError, Shape, Shortcut, Silence};
use softverbs_proto::verbs::{Address, Core, Host, KeyError, QpAttr, QpMask, QpState, QpType};
use softverbs_report::{Carrier, Result};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::Header;
use softverbs_wire::{Mtu, Psn};

use super::host::QpHost;
use super::local::LocalTransport;
use super::local_datagrams::DatagramSender;
use super::{packet_faults, paths, subnet};

pub(crate) type Cx<'a, 'b> = Context<'a, QpHost, QpLink<'b>>;

pub(crate) struct IbTransport {
    pub state: ib::Transport,
    pub routes: Routes,
    pub(super) local: LocalTransport,
    gatherer: Gatherer,
}

impl IbTransport {
    pub(super) fn new(kind: QpType) -> Self {
        let (routes, local, gatherer) = Default::default();
        Self { state: ib::Transport::new(kind), routes, local, gatherer }
    }

    /// Like [`Self::run_packets`], in step with the local transport.
    #[inline]
    pub(super) fn run<R>(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        call: impl FnOnce(&mut ib::Transport, &mut Cx<'_, '_>) -> R,
    ) -> R {
        let is_engaged = self.local.is_engaged();
        if is_engaged {
            self.catch_up(core, host, false);
        }
        let result = self.run_packets(core, host, call);
        if is_engaged {
            self.settle(core, host);
        }
        result
    }

    /// Runs `call`, sends what it has left, and tells a local peer how the QP stands then.
    #[inline]
    pub(super) fn run_packets<R>(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        call: impl FnOnce(&mut ib::Transport, &mut Cx<'_, '_>) -> R,
    ) -> R {
        let tx = Transmitter::new(&host.links, &mut self.routes, core, &host.meter);
        let mut link = QpLink { host, tx, datagrams: &mut self.local.datagrams };
        let result = call(&mut self.state, &mut Context { core, host, link: &mut link });
        host.fail_if_overrun(core);
        link.finish(core, &self.state);
        result
    }

    /// Requests have been posted, from number `first` on.
    #[inline(always)]
    pub(super) fn transmit_posted(&mut self, core: &mut Core, host: &QpHost, first: u64) {
        if !self.transmit_locally(core, host) {
            self.transmit_packets(core, host, first);
        }
    }

    #[inline(never)]
    fn transmit_packets(&mut self, core: &mut Core, host: &QpHost, first: u64) {
        let gathers = host.meter.carrier() == Carrier::Roce && host.may_gather();
        if gathers && self.gatherer.holds(&host.links, core, first) {
            return;
        }
        self.run(core, host, |transport, cx| {
            if host.is_strict() && host.diagnostics.audit_posted(cx.core, first) {
                cx.link.tx.tell(&Note::Ask);
            }
            if host.faults.are_engaged() {
                host.inject_into_requests(cx.core, first);
            }
            if host.holds_requests(cx.core) {
                return;
            }
            // The program may now compute for a while, unless it has a backlog to see to.
            cx.link.tx.set_sends_all(cx.core.sq.started() == first);
            transport.transmit(cx);
            if cx.link.tx.has_request() {
                // A fault concerns one packet.
                if !host.faults.are_engaged() {
                    cx.link.tx.attach_next_ack();
                }
                transport.acknowledge(cx);
            }
        });
        if gathers {
            self.gatherer.note_sent();
        }
    }

    /// Sends what the QP has put off, or has had no room for.
    pub(super) fn send_pending(&mut self, core: &mut Core, host: &QpHost) {
        self.gatherer.release();
        self.run(core, host, |transport, cx| {
            transport.transmit(cx);
            transport.acknowledge(cx);
        });
    }

    pub(super) fn modify(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        (attr, mask): (&QpAttr, QpMask),
        [route, alternate]: [Option<Route>; 2],
    ) -> Result<()> {
        if self.gatherer.release() {
            self.send_pending(core, host);
        }
        self.catch_up(core, host, true);
        self.local.datagrams.close();
        self.run(core, host, |transport, cx| {
            if cx.core.state() == QpState::Sqe && attr.state == QpState::Rts {
                host.diagnostics.note_recovery();
            }
            // The same call may migrate to it.
            if let Some(alternate) = alternate {
                cx.core.check_modify(attr, mask)?;
                paths::set_alternate(cx, alternate, attr.alternate.port);
            }
            transport.modify(cx, attr, mask)?;
            if host.faults.are_engaged() && !cx.core.state().receives() {
                // What is delayed must leave while the QP still has its route.
                host.faults.hasten();
                packet_faults::send_due(cx.link);
                host.faults.reset();
            }
            if cx.core.state() == QpState::Reset {
                cx.link.tx.reroute(Route::default());
                cx.link.tx.routes.alternate = Route::default();
                host.purge();
            } else if let Some(route) = route.filter(|_| cx.core.attr().address == attr.address) {
                cx.link.tx.reroute(route);
            }
            if mask.contains(QpMask::AV) {
                let pid = cx.link.tx.local().and_then(|route| route.trusted_pid());
                host.diagnostics.note_peer(cx.core.attr(), pid);
            }
            if host.is_strict() && mask.contains(QpMask::SQ_PSN) {
                cx.link.tx.tell(&Note::Ask);
            }
            paths::follow_ports(transport, cx);
            Ok(())
        })
    }

    pub(super) fn resume_after_fault(&mut self, core: &mut Core, host: &QpHost) {
        self.run(core, host, |transport, cx| {
            packet_faults::receive_late(transport, cx);
            transport.acknowledge(cx);
            transport.transmit(cx);
        });
    }
}

/// A QP's link, for as long as the QP is locked.
pub(crate) struct QpLink<'a> {
    pub host: &'a QpHost,
    /// Sends beyond the faults.
    pub tx: Transmitter<'a>,
    datagrams: &'a mut DatagramSender,
}

impl QpLink<'_> {
    /// [`Link::send_to`], beyond the faults.
    pub(super) fn send_datagram(
        &mut self,
        address: &Address,
        packet: (&Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        if self.datagrams.takes((self.host, &mut self.tx), address, packet.0) {
            return self.datagrams.write(self.host, packet, fill);
        }
        self.tx.send_to(address, packet, fill, |cause| self.host.explain_drop(cause))
    }

    #[inline]
    fn finish(mut self, core: &Core, transport: &ib::Transport) {
        let faults = &self.host.faults;
        let has_faults = faults.are_engaged();
        if has_faults {
            let now = os::now();
            packet_faults::send_due(&mut self);
            faults.plan(now);
        }
        self.tx.flush();
        if !(transport.owes_response() || has_faults && faults.hold_back_packets()) {
            self.tx.routes.current.clear_pending();
        }
        if !has_faults
            && let (Some(route), Some(fabric)) = (self.tx.local(), self.host.links.fabric())
            && let Some(expected) = transport.open_to_shortcuts(core)
        {
            fabric.publish_qp(core, expected, route.incoming_tag);
        }
    }
}

impl Link for QpLink<'_> {
    #[inline]
    fn shape(&self) -> Shape {
        self.tx.routes.current.shape(self.host.faults.are_lossy())
    }

    #[inline(always)]
    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        if self.host.faults.are_engaged() {
            return packet_faults::send(self, (*header, None), len, fill);
        }
        self.tx.send(header, len, fill)
    }

    #[inline(always)]
    fn send_burst(
        &mut self,
        header: &Header,
        (len, mtu): (u32, Mtu),
        fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let packets = if self.host.faults.are_engaged() {
            packet_faults::admit_burst(self, header, len)?
        } else {
            self.tx.admit_burst(header, len)?
        };
        if packets == 0 {
            self.send_front(header, (len, mtu), fill)
        } else {
            self.tx.send_burst((header, len), packets, fill)
        }
    }

    #[inline]
    fn send_to(
        &mut self,
        address: &Address,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        if self.host.faults.are_engaged() {
            return packet_faults::send(self, (*header, Some(address)), len, fill);
        }
        self.send_datagram(address, (header, len), fill)
    }

    #[inline]
    fn record_response(&mut self, response: &Header) {
        self.tx.record_response(response);
    }

    fn withdraw_response(&mut self, psn: Psn) {
        self.tx.withdraw_response(psn);
    }

    #[inline]
    fn datagram_mtu(&self, port: u8) -> Mtu {
        self.host.links.env.ports.topology().port(port).map_or(Mtu::B256, |port| port.mtu)
    }

    fn silence(&mut self) -> Silence {
        let (host, (silence, cause)) = (self.host, self.tx.silence());
        let is_up = !matches!(silence, Silence::Unread) && cause != Some(Cause::PathDown);
        if is_up && host.faults.take_known_loss() && cause != Some(Cause::PeerGone) {
            host.suspect(Cause::Injected);
            return Silence::Lost;
        }
        let route = &self.tx.routes.current;
        cause.inspect(|&cause| host.suspect(subnet::cause_on(route, cause)));
        if host.is_strict() { Silence::Lost } else { silence }
    }

    fn may_be_unread(&mut self) -> bool {
        self.tx.may_be_unread()
    }

    #[inline]
    fn is_in_doubt(&self) -> bool {
        self.tx.is_in_doubt()
    }

    fn repairs_selectively(&self) -> bool {
        self.tx.repairs_selectively()
    }

    fn set_urgent(&mut self, is_urgent: bool) {
        self.tx.set_urgent(is_urgent);
    }

    #[inline]
    fn read_limit(&self) -> u32 {
        self.tx.read_limit()
    }

    fn explain_refusal(&mut self) {
        self.host.diagnostics.refusal().inspect(|note| self.tx.tell(note));
    }

    fn migrate(&mut self) {
        self.host.faults.leave_path();
        self.tx.migrate();
        let topology = self.host.links.env.ports.topology();
        let port = self.tx.routes.current.ends().and_then(|(source, _)| topology.port_with(source));
        port.inspect(|&port| self.host.meter.move_to_port(port));
        self.note_stall();
    }

    fn note_stall(&mut self) {
        self.host.links.env.notify_agent(Notice::Path(self.host.qpn));
    }

    #[inline]
    fn prefers_to_wait(&mut self, len: u32) -> bool {
        self.tx.prefers_to_wait(len) && !self.host.faults.are_engaged()
    }

    #[inline]
    fn shortcut(&mut self, request: &Shortcut<'_>) -> bool {
        !self.host.faults.are_engaged() && self.tx.shortcut(request)
    }
}
