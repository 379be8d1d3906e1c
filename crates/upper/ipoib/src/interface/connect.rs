//! The requests and the events of connections.

use softverbs::{Event, Qpn, RejectReason};

use super::{Interface, POLL_BUDGET};
use crate::peers::ConnectFailure;
use crate::wire::link::{PrivateData, UdQp};
use crate::{Error, Result};

impl Interface {
    pub(super) fn take_requests(&mut self) {
        for _ in 0..POLL_BUDGET {
            let Some(request) = self.listener.as_ref().and_then(|it| it.poll()) else { break };
            let Ok(data) = PrivateData::parse(&request.peer().private_data) else {
                self.counters.dropped_malformed += 1;
                continue;
            };
            let ud_qp = UdQp { qpn: data.qpn, gid: request.peer().address.ip().to_canonical() };
            if !self.peers.answer((request, ud_qp), &self.datagrams, self.now) {
                self.counters.rejections_sent += 1;
            }
        }
    }

    pub(super) fn take_events(&mut self) -> Result<()> {
        for _ in 0..POLL_BUDGET {
            let Some(event) = self.events.poll() else { break };
            match event {
                Event::Connected(qp) => self.on_connected(qp),
                Event::ConnectFailed(qp, error) => self.on_connect_failed(qp, &error),
                Event::QueuePairFailed(qp, error) if qp == self.own.ud_qp.qpn => {
                    return Err(error.into());
                }
                Event::Disconnected(qp) | Event::QueuePairFailed(qp, _) => self.on_closed(qp),
                Event::ReceivesLow(_) => {
                    self.peers.shared.as_mut().map(|shared| shared.on_limit()).transpose()?;
                }
                Event::PortUp(_) => self.announcements.restart(),
                Event::DeviceFailed
                | Event::CompletionQueueFailed(_)
                | Event::SharedReceiveQueueFailed(_) => {
                    return Err(Error::Missing("the RDMA device has failed".into()));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn on_connected(&mut self, qp: Qpn) {
        let Some((ud_qp, reply)) = self.peers.reply_to(qp) else { return };
        let Ok(data) = PrivateData::parse(&reply) else {
            self.counters.dropped_malformed += 1;
            return self.on_closed(qp);
        };
        if let Some(peer) = self.peers.get_mut(ud_qp) {
            peer.outbound.iter_mut().for_each(|outbound| outbound.mtu = Some(data.mtu()));
            (peer.backoff, peer.last_heard) = (None, Some(self.now));
        }
        self.reroute_backlog(ud_qp);
    }

    fn on_connect_failed(&mut self, qp: Qpn, error: &softverbs::Error) {
        if let Some(introduction) = self.members.finish_introduction(qp, error) {
            return self.on_introduction(introduction);
        }
        // With no listener the interface has gone, and its address is about to be asked for again.
        let reason = error.rejection().map(|rejection| rejection.reason);
        let is_refusal = reason.is_some_and(|reason| reason != RejectReason::NO_LISTENER);
        let failure = if is_refusal { ConnectFailure::Rejected } else { ConnectFailure::Failed };
        self.close_connection(qp, failure);
    }

    pub(super) fn on_closed(&mut self, qp: Qpn) {
        self.close_connection(qp, ConnectFailure::Failed);
    }

    /// Closes a connection. `failure` is recorded only if we were still opening it.
    fn close_connection(&mut self, qp: Qpn, failure: ConnectFailure) {
        let Some((ud_qp, was_established)) = self.peers.close(qp) else { return };
        if let Some(peer) = self.peers.get_mut(ud_qp).filter(|_| !was_established) {
            peer.back_off(failure, self.now);
            if failure == ConnectFailure::Rejected {
                self.counters.rejections_received += 1;
            } else {
                self.counters.connections_failed += 1;
            }
        }
        self.reroute_backlog(ud_qp);
    }

    /// Routes a peer's queued packets again, after its connection has come up or gone down.
    fn reroute_backlog(&mut self, ud_qp: UdQp) {
        let waiting = self.peers.get_mut(ud_qp).map(|peer| peer.backlog.take());
        self.route_again(waiting.unwrap_or_default());
    }
}
