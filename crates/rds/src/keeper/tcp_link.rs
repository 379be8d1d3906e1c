//! A flow's link over TCP, where a message is retired by TCP's own acknowledgement.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};

use super::flow::{Flow, Parcel};
use super::home::Home;
use crate::Result;
use crate::wire::{Deframer, Frame, Header, RETRANSMITTED};

/// How much is gathered for one write, and taken by one read.
const BATCH: usize = 256 << 10;
/// Reads in one turn, after which other connections get theirs.
const READS: usize = 8;
/// Linux's, for the idle time, the interval and the count.
const KEEPALIVE: u32 = 5;
/// Nothing signals an acknowledgement, so it is looked for, ever less often.
const LOOKS: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(200));

pub struct TcpLink {
    stream: OwnedFd,
    pub is_up: bool,
    pub may_have_input: bool,
    /// Whether the peer has taken the link, which it shows by sending its congestion map. Before
    /// that Linux may still refuse it, and discard what its TCP has acknowledged.
    is_taken: bool,
    deframer: Deframer,
    input: Vec<u8>,
    /// The next bytes to write begin at `taken`.
    output: Vec<u8>,
    taken: usize,
    written: u64,
    /// Where each unacknowledged message ends in the stream, and its sequence number.
    marks: VecDeque<(u64, u64)>,
    last_progress: Instant,
}

impl TcpLink {
    pub fn new(stream: OwnedFd, is_up: bool) -> Result<Self> {
        let period = Duration::from_secs(KEEPALIVE.into());
        rustix::io::ioctl_fionbio(&stream, true)?;
        sockopt::set_tcp_nodelay(&stream, true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, period)?;
        sockopt::set_tcp_keepintvl(&stream, period)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE)?;
        let (deframer, input, output, marks) = Default::default();
        let (taken, written, last_progress) = (0, 0, Instant::now());
        Ok(Self {
            stream,
            is_up,
            may_have_input: true,
            is_taken: false,
            deframer,
            input,
            output,
            taken,
            written,
            marks,
            last_progress,
        })
    }

    pub fn dial(from: SocketAddr, to: SocketAddr) -> Result<Self> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let this = Self::new(
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?,
            false,
        )?;
        net::bind(&this.stream, &from)?;
        match net::connect(&this.stream, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(this),
            Err(error) => Err(error),
        }
    }

    /// Whether dialling has succeeded yet.
    pub fn is_answered(&self) -> Result<bool> {
        sockopt::socket_error(&self.stream)??;
        Ok(net::getpeername(&self.stream).is_ok())
    }

    /// Fails once the link has ended.
    pub fn read(&mut self, frames: &mut Vec<Frame>) -> Result<()> {
        for _ in 0..READS {
            if !self.may_have_input {
                break;
            }
            self.input.clear();
            self.input.reserve(BATCH);
            match net::recv(&self.stream, spare_capacity(&mut self.input), RecvFlags::empty()) {
                Ok((0, _)) => return Err(Errno::CONNRESET),
                Ok(_) => {
                    self.is_taken = true;
                    self.deframer.push(&self.input, frames).or(Err(Errno::PROTO))?;
                }
                Err(Errno::AGAIN) => self.may_have_input = false,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Writes what it can, and returns when to be called again if nothing happens.
    pub fn pump(&mut self, flow: &mut Flow, home: &Home) -> Result<Option<Instant>> {
        loop {
            if self.taken == self.output.len() {
                self.gather(flow, home);
            }
            if self.output.is_empty() {
                break;
            }
            match net::send(&self.stream, &self.output[self.taken..], SendFlags::NOSIGNAL) {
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
        let pause = (self.last_progress.elapsed() / 4).clamp(LOOKS.0, LOOKS.1);
        let soon = (self.may_have_input || has_opened).then_some(Duration::ZERO);
        Ok(soon.or((!self.marks.is_empty()).then_some(pause)).map(|it| Instant::now() + it))
    }

    fn gather(&mut self, flow: &mut Flow, home: &Home) {
        self.output.clear();
        self.taken = 0;
        while self.output.len() < BATCH
            && let Some(Parcel { header, data }) =
                flow.next_map(home).or_else(|| flow.next_message())
        {
            let is_message = header.sequence != 0;
            let flags = if is_message { header.flags & RETRANSMITTED } else { header.flags };
            self.output.extend(Header { flags, ack: 0, ..header }.to_bytes());
            self.output.extend_from_slice(&data);
            if is_message {
                self.marks.push_back((self.written + self.output.len() as u64, header.sequence));
                self.last_progress = Instant::now();
            }
        }
    }

    fn retire(&mut self, flow: &mut Flow) {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the request stores one `int`.
        let ask = |into: &mut libc::c_int| unsafe {
            libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, into)
        };
        if !self.is_taken || self.marks.is_empty() || ask(&mut unacknowledged) != 0 {
            return;
        }
        let acknowledged = self.written.saturating_sub(unacknowledged as u64);
        while let Some((_, sequence)) = self.marks.pop_front_if(|(end, _)| *end <= acknowledged) {
            flow.acknowledge(sequence);
            self.last_progress = Instant::now();
        }
    }

    /// Takes all that TCP has acknowledged, since the peer will not send that again.
    pub fn close(mut self, is_sound: bool, frames: &mut Vec<Frame>) {
        // From here on, more data draws a reset.
        let _ = net::shutdown(&self.stream, Shutdown::Both);
        self.may_have_input = is_sound && self.is_up;
        while self.may_have_input && self.read(frames).is_ok() {}
        // What is still unsent must not arrive after what the next link carries.
        let _ = sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
    }
}

impl AsFd for TcpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
