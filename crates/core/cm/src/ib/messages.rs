//! Carries messages between the IB CM and the links, and turns its events into those of ids.

use softverbs_config::fault::Direction;
use softverbs_os as os;
use softverbs_proto::cm::{self as proto, Event, Ignored, Peer, ReadDepths, Slot};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::cm::{AprStatus, CommId, Mad, Rep, SidrRep, SidrStatus};

use super::faults::addressee;
use super::passive::IncomingRequest;
use super::state::IbCm;
use crate::common::{ConnParam, EventKind, IdKey, InjectedFault, Route};

impl IbCm {
    pub fn receive(&mut self, route: proto::Route, mad: &Mad) {
        if !self.ids.host.is_cut(&route)
            && self.start().is_ok()
            && self.passes_faults(Direction::In, route, mad)
            && let Some(manager) = &mut self.manager
        {
            // Duplicate and late messages are part of the protocol.
            if manager.handle_mad(os::now(), route, mad) == Err(Ignored::Duplicate) {
                self.ids.host.count_mad("cm_rx_duplicates", &route, mad);
            }
            self.ids.host.count_mad("cm_rx_msgs", &route, mad);
        }
    }

    pub fn on_peer_death(&mut self, slot: Slot) {
        self.manager.iter_mut().for_each(|manager| manager.handle_peer_death(os::now(), slot));
        self.ids.peer_died = true;
        self.drain_manager();
        self.ids.peer_died = false;
    }

    /// Passes on whatever the manager has to report and to send.
    pub(super) fn drain_manager(&mut self) {
        self.manager.iter_mut().for_each(|it| it.run_path_tasks(os::now(), &mut self.ids.host));
        while let Some((connection, event)) = self.manager.as_mut().and_then(|it| it.poll_event()) {
            self.on_event(connection, event);
        }
        for (id, exit_mad) in self.manager.iter_mut().flat_map(|it| it.drain_exit_mads()) {
            self.ids.host.set_exit_mads(id, &exit_mad);
        }
        while let Some(transmit) = self.manager.as_mut().and_then(|it| it.poll_transmit()) {
            self.ids.host.count_mad("cm_tx_msgs", &transmit.route, &transmit.mad);
            if transmit.is_repeat {
                self.ids.host.count_mad("cm_tx_retries", &transmit.route, &transmit.mad);
            }
            if self.ids.host.is_cut(&transmit.route) {
                // A port is down, so the connection times out even if the peer is alive.
                self.allow_timeout(transmit.mad.sender());
            } else if self.passes_faults(Direction::Out, transmit.route, &transmit.mad) {
                if self.ids.host.strict {
                    self.allow_timeout(transmit.mad.sender());
                }
                self.ids.host.send(&transmit);
            }
        }
    }

    fn on_event(&mut self, connection: CommId, event: Event) {
        let id = self.owners.get(&connection).copied();
        if id.is_some_and(|id| self.retries_after(id, connection, &event)) {
            return;
        }
        let (kind, private_data): (_, &[u8]) = match &event {
            Event::Request(route, req) => {
                return self.on_request(&IncomingRequest::from_req(connection, route, req));
            }
            Event::ResolutionRequest(route, req) => {
                return self.on_request(&IncomingRequest::from_sidr_req(connection, route, req));
            }
            Event::Reply(rep) => (EventKind::ConnectResponse(reply_param(rep)), &rep.private_data),
            Event::Established => (EventKind::Established, &[]),
            Event::Rejected(rej) => (EventKind::Rejected(rej.reason), &rej.private_data),
            Event::TimedOut => (EventKind::Unreachable, &[]),
            &Event::Disconnected { timed_out } => (EventKind::Disconnected { timed_out }, &[]),
            Event::TimeWaitExit => (EventKind::TimeWaitExit, &[]),
            Event::AlternatePath(Some(AprStatus::LOADED)) => (EventKind::AlternatePathLoaded, &[]),
            &Event::AlternatePath(status) => (EventKind::AlternatePathRefused(status), &[]),
            Event::Resolved(rep) => (self.resolution(id, rep), &rep.private_data),
        };
        if let Some(id) = id {
            self.ids.report(id, kind, private_data);
        }
    }

    fn resolution(&self, id: Option<IdKey>, rep: &SidrRep) -> EventKind {
        let route = id.and_then(|id| self.ids.records.get(&id)).map(|record| &record.route);
        match route.and_then(Route::address) {
            Some(address) if rep.status == SidrStatus::SUCCESS => {
                EventKind::DatagramService { address, qpn: rep.qpn, qkey: rep.qkey }
            }
            _ => EventKind::DatagramRefused(rep.status),
        }
    }

    /// Applies the injected faults to a message. Returns whether it goes on at once.
    fn passes_faults(&mut self, direction: Direction, route: proto::Route, mad: &Mad) -> bool {
        let host = &self.ids.host;
        let Some(Ok(message)) = host.has_faults().then(|| mad.message()) else { return true };
        let verdict =
            host.verdict(direction, message.name(), [route.local, route.remote], Mad::LEN);
        let lost = verdict.explains_silence().then_some(InjectedFault::Lost);
        if let Some(fault) = lost.or(verdict.rejected.map(|_| InjectedFault::Rejected)) {
            for connection in [mad.sender(), addressee(mad, &message)] {
                self.tell_of_fault(route.peer, connection, fault);
            }
        }
        if verdict.never_arrives() {
            let reason = if verdict.lost { Discard::Injected } else { Discard::BadIcrc };
            self.ids.host.count_discard(reason);
            return false;
        }
        self.delayed.apply(verdict, direction, route, mad, &message)
    }

    /// The ends of a local connection wait for each other for ever, unless they know of the fault.
    fn tell_of_fault(&mut self, peer: Peer, connection: CommId, fault: InjectedFault) {
        let told_peer = matches!(peer, Peer::Process(slot)
            if fault == InjectedFault::Lost
                && Slot::of(connection) == Some(slot)
                && self.ids.host.report_lost_mad(slot, connection));
        if !told_peer {
            self.note_injected(connection, fault);
        }
    }

    pub fn note_injected(&mut self, connection: CommId, fault: InjectedFault) {
        self.allow_timeout(connection);
        if let Some(&id) = self.owners.get(&connection) {
            self.ids.note_injected(id, fault);
        }
    }

    /// Local connections otherwise never time out, since the peer may be at a breakpoint.
    fn allow_timeout(&mut self, connection: CommId) {
        self.manager.iter_mut().for_each(|manager| manager.set_patient(connection, false));
    }

    pub(super) fn deliver_delayed(&mut self, now: Time) {
        let Some(manager) = &mut self.manager else { return };
        for (direction, message) in self.delayed.take_due(now) {
            match direction {
                _ if self.ids.host.is_cut(&message.route) => {}
                Direction::Out => self.ids.host.send(&message),
                Direction::In => drop(manager.handle_mad(now, message.route, &message.mad)),
            }
        }
    }
}

fn reply_param(rep: &Rep) -> ConnParam {
    ConnParam {
        depths: ReadDepths::from_peer(rep.responder_resources, rep.initiator_depth),
        retry_count: 0,
        rnr_retry_count: rep.rnr_retry_count,
        flow_control: rep.flow_control,
        remote_qpn: rep.local_qpn,
        remote_srq: rep.srq,
    }
}
