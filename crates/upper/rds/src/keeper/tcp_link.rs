//! A flow's link over TCP, where a message is retired by TCP's own acknowledgement.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use softverbs_os::{Fd, unread_by_peer};

use super::flow::Flow;
use super::local_address::LocalAddress;
use super::tcp_input::Stream;
use crate::Result;
use crate::wire::{Extension, Header, RETRANSMITTED};

/// How much is gathered for one write.
const BATCH: usize = 256 << 10;
/// The keepalive's idle time and interval in seconds, and its count, as `rds_tcp` sets them.
const KEEPALIVE: u32 = 5;
/// TCP does not signal acknowledgements, so they are polled for, at intervals that grow between
/// these.
const ACK_POLL_INTERVALS: (Duration, Duration) =
    (Duration::from_micros(100), Duration::from_millis(200));

pub struct TcpLink {
    pub stream: Rc<Stream>,
    pub is_up: bool,
    /// The order of its input. A link that only asks the peer to connect has none.
    pub input: Option<u64>,
    /// The next bytes to write begin at `taken`.
    output: Vec<u8>,
    taken: usize,
    written: u64,
    /// Where each unacknowledged message ends in the stream, and its sequence number.
    marks: VecDeque<(u64, u64)>,
    last_progress: Instant,
}

/// A socket from which to connect.
pub fn socket_at(address: SocketAddr) -> Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        Fd::open(|| net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None))?;
    net::bind(&socket, &address).map(|()| socket)
}

impl TcpLink {
    pub fn new(stream: Rc<Stream>, input: Option<u64>) -> Result<Self> {
        let (socket, period) = (&stream.socket, Duration::from_secs(KEEPALIVE.into()));
        rustix::io::ioctl_fionbio(socket, true)?;
        sockopt::set_tcp_nodelay(socket, true)?;
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, period)?;
        sockopt::set_tcp_keepintvl(socket, period)?;
        sockopt::set_tcp_keepcnt(socket, KEEPALIVE)?;
        let (is_up, output, taken, written, marks) = Default::default();
        let last_progress = Instant::now();
        Ok(Self { stream, is_up, input, output, taken, written, marks, last_progress })
    }

    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        match net::connect(&self.stream.socket, &to) {
            Err(Errno::INPROGRESS) => Ok(()),
            outcome => outcome,
        }
    }

    /// Whether connecting has succeeded yet.
    pub fn is_answered(&self) -> Result<bool> {
        sockopt::socket_error(&self.stream.socket)??;
        Ok(net::getpeername(&self.stream.socket).is_ok())
    }

    /// For a link that has no input: whether the peer has not yet ended it.
    pub fn is_open(&self) -> bool {
        let outcome = net::recv(&self.stream.socket, &mut [0; 64], RecvFlags::empty());
        matches!(outcome, Ok((1.., _)) | Err(Errno::AGAIN))
    }

    /// Writes what it can, and returns when to be called again if nothing happens.
    pub fn transmit(&mut self, flow: &mut Flow, laddr: &LocalAddress) -> Result<Option<Instant>> {
        loop {
            if self.taken == self.output.len() {
                self.gather(flow, laddr);
            }
            if self.output.is_empty() {
                break;
            }
            match net::send(&self.stream.socket, &self.output[self.taken..], SendFlags::NOSIGNAL) {
                Ok(len) => {
                    (self.taken, self.written) = (self.taken + len, self.written + len as u64)
                }
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            }
        }
        let was_full = flow.is_window_full();
        self.retire(flow);
        let has_opened = was_full && !flow.is_window_full();
        let pause =
            (self.last_progress.elapsed() / 4).clamp(ACK_POLL_INTERVALS.0, ACK_POLL_INTERVALS.1);
        let soon = has_opened.then_some(Duration::ZERO);
        Ok(soon.or((!self.marks.is_empty()).then_some(pause)).map(|it| Instant::now() + it))
    }

    fn gather(&mut self, flow: &mut Flow, laddr: &LocalAddress) {
        self.output.clear();
        self.taken = 0;
        while self.output.len() < BATCH
            && let Some(frame) = flow.next_map(laddr).or_else(|| flow.next_message())
        {
            let (header, is_message) = (frame.header, frame.header.sequence != 0);
            let flags = if is_message { header.flags & RETRANSMITTED } else { header.flags };
            let extension = header.generation().map_or(header.extension, |_| Extension::OUR_PROBE);
            self.output.extend(Header { flags, ack: 0, extension, ..header }.to_bytes());
            frame.data().append_to(&mut self.output);
            if is_message {
                self.marks.push_back((self.written + self.output.len() as u64, header.sequence));
                self.last_progress = Instant::now();
            }
        }
    }

    pub fn retire(&mut self, flow: &mut Flow) {
        if !self.stream.is_taken.get() || self.marks.is_empty() {
            return;
        }
        let acknowledged = self.written.saturating_sub(unread_by_peer(&self.stream.socket) as u64);
        while let Some((_, sequence)) = self.marks.pop_front_if(|(end, _)| *end <= acknowledged) {
            flow.acknowledge(sequence);
            self.last_progress = Instant::now();
        }
    }
}
