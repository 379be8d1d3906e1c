//! The receive path: delivering frames from other hosts to sockets.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::io::Errno;
use softverbs_volatile::VolatileSlice;

use super::tcp_input::Input;
use super::{Keeper, RETRY_INTERVAL};
use crate::Result;
use crate::wire::{CONGESTION_MAP, Frame, Header, MAP_LEN, PROBE_PORT};

/// Pings go unanswered while a connection has this much queued.
const MAX_QUEUED_FOR_PONG: usize = 1 << 16;
/// Reads of a TCP link in one turn, after which other connections get theirs.
const READS_PER_TURN: usize = 8;

impl Keeper {
    /// Takes what has come by RDMA. The peer sends again what is refused.
    pub(super) fn take_frames(&mut self, index: usize) {
        for Frame { header, data } in std::mem::take(&mut self.connections[index].frames) {
            if self.on_frame(index, &header, data[..].into(), || ()).is_err() {
                self.connections[index].end_link();
                self.active.insert(index);
                return;
            }
        }
    }

    /// Takes what has come by TCP, oldest link first. Returns when to go on if nothing happens.
    pub(super) fn take_input(&mut self, index: usize) -> Option<Instant> {
        while let Some(mut input) = self.connections[index].inputs.pop_front() {
            match self.drain(index, &mut input) {
                Ok(due) => {
                    self.connections[index].inputs.push_front(input);
                    return due;
                }
                Err(_) if self.connections[index].is_link_of(&input) => {
                    self.connections[index].end_link()
                }
                Err(_) => {}
            }
        }
        None
    }

    /// Fails once the input has ended, or makes no sense. A frame that is refused stays where it is,
    /// and TCP then holds the peer back.
    fn drain(&mut self, index: usize, input: &mut Input) -> Result<Option<Instant>> {
        for _ in 0..READS_PER_TURN {
            let mut due = None;
            while let Some((header, data)) = input.frame()? {
                due = self.connections[index].await_generation(input, &header);
                if due.is_some() {
                    break;
                }
                if self.on_frame(index, &header, data, || input.consume(&header)).is_err() {
                    return Ok(Some(Instant::now() + RETRY_INTERVAL));
                }
            }
            if input.has_ended() {
                return Err(Errno::CONNRESET);
            }
            if !input.may_have_more {
                return Ok(due);
            }
            if input.read().is_err() {
                return Ok(Some(Instant::now() + RETRY_INTERVAL));
            }
        }
        Ok(Some(Instant::now()))
    }

    /// Deals with a frame, and runs `consume` in the same step. It fails if there is no room.
    fn on_frame(
        &mut self,
        index: usize,
        header: &Header,
        data: VolatileSlice<'_>,
        consume: impl FnOnce(),
    ) -> Result<()> {
        if header.flags == CONGESTION_MAP {
            self.on_map(index, data);
            consume();
            return Ok(());
        }
        let connection = &mut self.connections[index];
        let is_repeat = connection.flow.is_repeat(header);
        let Some(port) = connection.laddr.port(header.destination).filter(|_| !is_repeat) else {
            return connection.flow.journal().clone().atomically(|| {
                self.on_undeliverable(index, header)?;
                self.connections[index].flow.accept(header);
                consume();
                Ok(())
            });
        };
        if port.is_flooded() {
            return Err(Errno::NOBUFS);
        }
        let from = connection.laddr.peer(connection.ends.remote, header.source);
        let cookie = self.take_extension(&port, header.extension);
        port.deliver((from, cookie), data, || {
            self.connections[index].flow.accept(header);
            consume();
        })?;
        self.counters.recv_queued += 1;
        if port.is_congested() && !port.is_marked.replace(true) {
            port.sock().inspect(|sock| sock.congestion.is_known.store(true, SeqCst));
            self.announce_map(port.address.ip());
            self.review_congestion(&port);
        }
        Ok(())
    }

    fn on_map(&mut self, index: usize, data: VolatileSlice<'_>) {
        if data.len() == MAP_LEN {
            let (connection, mut map) = (&mut self.connections[index], [0; MAP_LEN]);
            data.copy_to(&mut map);
            let freed = connection.peer_map.0.replace(&map);
            connection.flow.is_peer_congested = map != [0; MAP_LEN];
            self.counters.cong_update_received += 1;
            self.relieve(freed);
        }
    }

    /// Counts a message that reaches no socket, and answers a ping.
    fn on_undeliverable(&mut self, index: usize, header: &Header) -> Result<()> {
        let connection = &mut self.connections[index];
        match (header.source, header.destination) {
            _ if connection.flow.is_repeat(header) => self.counters.recv_drop_old_seq += 1,
            (0, PROBE_PORT) => {}
            (source @ 1.., 0) if connection.flow.len() < MAX_QUEUED_FOR_PONG => {
                connection.send_empty(0, source)?;
                self.counters.recv_ping += 1;
                self.active.insert(index);
            }
            _ => self.counters.recv_drop_no_sock += 1,
        }
        Ok(())
    }
}
