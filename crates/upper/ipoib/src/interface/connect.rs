//! The requests and the events of connections.

use softverbs::{Event, Qpn, RejectReason};

use super::{Interface, TURN};
use crate::peers::Obstacle;
use crate::wire::link::{PrivateData, Station};
use crate::{Error, Result};

impl Interface {
    pub(super) fn take_requests(&mut self) {
        for _ in 0..TURN {
            let Some(request) = self.listener.as_ref().and_then(|it| it.poll()) else { break };
            let Ok(data) = PrivateData::parse(&request.peer().private_data) else {
                self.counters.dropped_malformed += 1;
                continue;
            };
            let station =
                Station { qpn: data.qpn, gid: request.peer().address.ip().to_canonical() };
            if !self.peers.answer((request, station), &self.datagrams, self.now) {
                self.counters.rejections_sent += 1;
            }
        }
    }

    pub(super) fn take_events(&mut self) -> Result<()> {
        for _ in 0..TURN {
            let Some(event) = self.events.poll() else { break };
            match event {
                Event::Connected(qp) => self.on_connected(qp),
                Event::ConnectFailed(qp, error) => self.on_connect_failed(qp, &error),
                Event::QueuePairFailed(qp, error) if qp == self.own.station.qpn => {
                    return Err(error.into());
                }
                Event::Disconnected(qp) | Event::QueuePairFailed(qp, _) => self.on_closed(qp),
                Event::ReceivesLow(_) => {
                    self.peers.shared.as_mut().map(|shared| shared.on_limit()).transpose()?;
                }
                Event::PortUp(_) => self.announcements.begin_again(),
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
        let Some((station, reply)) = self.peers.reply_to(qp) else { return };
        let Ok(data) = PrivateData::parse(&reply) else {
            self.counters.dropped_malformed += 1;
            return self.on_closed(qp);
        };
        if let Some(peer) = self.peers.get_mut(station) {
            peer.outbound.iter_mut().for_each(|outbound| outbound.mtu = Some(data.mtu()));
            (peer.setback, peer.heard) = (None, Some(self.now));
        }
        self.release(station);
    }

    fn on_connect_failed(&mut self, qp: Qpn, error: &softverbs::Error) {
        if let Some(introduction) = self.members.conclude(qp, error) {
            return self.on_introduction(introduction);
        }
        // With no listener the interface has gone, and its address is about to be asked for again.
        let reason = error.rejection().map(|rejection| rejection.reason);
        let is_refusal = reason.is_some_and(|reason| reason != RejectReason::NO_LISTENER);
        self.end(qp, if is_refusal { Obstacle::Rejected } else { Obstacle::Failed });
    }

    pub(super) fn on_closed(&mut self, qp: Qpn) {
        self.end(qp, Obstacle::Failed);
    }

    /// The `obstacle` counts if we were still opening the connection.
    fn end(&mut self, qp: Qpn, obstacle: Obstacle) {
        let Some((station, was_established)) = self.peers.close(qp) else { return };
        if let Some(peer) = self.peers.get_mut(station).filter(|_| !was_established) {
            peer.set_back(obstacle, self.now);
            if obstacle == Obstacle::Rejected {
                self.counters.rejections_received += 1;
            } else {
                self.counters.connections_failed += 1;
            }
        }
        self.release(station);
    }

    /// The way to a peer has changed, so what waits for it is routed afresh.
    fn release(&mut self, station: Station) {
        let waiting = self.peers.get_mut(station).map(|peer| peer.backlog.take());
        waiting.into_iter().flatten().for_each(|packet| self.route_again(&packet));
    }
}
