//! A socket that sends runs of packets, and holds those for which its buffer has no room.
//!
//! A *run* is packets of one length, with perhaps a shorter one at the end. With segmentation
//! offload the kernel takes a whole run as one datagram, and `sendmmsg` takes several runs at once.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Mutex, OnceLock, RwLock, RwLockWriteGuard};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, SendFlags};
use rustix::pipe::{self, SpliceFlags};
use softverbs_os::{Fd, lock};
use softverbs_wire::roce::{Envelope, icrc};

use super::socket::{Binding, ControlBuffer, ControlMessage, Direction, empty_message, transfer};

/// The most runs in one system call.
pub(super) const RUNS: usize = 32;
/// Requests wait while anything is held, but ACKs and CM messages keep coming.
const MAX_HELD_RUNS: usize = 1 << 16;

/// Where a run lies in a buffer.
#[derive(Clone, Copy)]
pub(super) struct GsoRun {
    pub start: usize,
    pub len: usize,
    pub packet_len: usize,
    pub packets: u16,
}

/// Where runs go, and with which IP header.
pub(super) type Target<'a> = (&'a SocketAddr, &'a Envelope);

struct HeldRun {
    destination: SocketAddr,
    envelope: Envelope,
    bytes: Box<[u8]>,
    run: GsoRun,
}

pub struct Sender {
    socket: Fd,
    pub(super) port: u16,
    /// Packets with this one need no control message, which makes sending them cheaper.
    hop_limit: u8,
    /// Whether the kernel segments for this socket.
    segments: AtomicBool,
    /// Set once it has been readied for multicast.
    pub(super) multicast: OnceLock<rustix::io::Result<()>>,
    held: Mutex<VecDeque<HeldRun>>,
    is_full: AtomicBool,
    /// Shared by those who send whole datagrams. Nobody waits for it, since a signal handler may exit.
    corking: RwLock<()>,
    /// Counts the InfiniBand packets that have been cut for it.
    cut: AtomicU16,
}

/// The socket for one thread alone, which sends a datagram in two calls.
pub(super) struct Cork<'a> {
    sender: &'a Sender,
    _alone: RwLockWriteGuard<'a, ()>,
}

impl Cork<'_> {
    /// Sends the run that is in `pipe`, and returns whether it has gone. If not, [`Self::send`] must follow.
    pub fn splice(&self, target: Target<'_>, pipe: &Fd, run: GsoRun) -> bool {
        let (sender, flags) = (self.sender, SpliceFlags::NONBLOCK);
        sender
            .send_runs(target, &[], &[GsoRun { start: 0, len: 0, ..run }], Direction::Begin)
            .is_ok()
            && pipe::splice(pipe, None, sender, None, run.len, flags) == Ok(run.len)
    }

    /// Like [`Sender::send`]. It also ends a datagram that [`Self::splice`] has left empty.
    pub fn send(&self, target: Target<'_>, bytes: &mut [u8], run: GsoRun) -> u64 {
        match self.sender.try_send(target, bytes, &[run]) {
            (0, _) => self.sender.hold(target, bytes, &[run]),
            (_, lost) => lost,
        }
    }
}

impl AsFd for Sender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Sender {
    pub(super) fn new(from: &Binding, hop_limit: u8) -> std::io::Result<Self> {
        let (socket, port, segments) = from.sending_socket(hop_limit)?;
        let (multicast, held, is_full, corking, cut) = Default::default();
        let segments = segments.into();
        Ok(Self { socket, port, hop_limit, segments, multicast, held, is_full, corking, cut })
    }

    /// `None` if packets are held, or another thread is sending.
    pub(super) fn cork(&self) -> Option<Cork<'_>> {
        let _alone = self.corking.try_write().ok().filter(|_| !self.is_full())?;
        Some(Cork { sender: self, _alone })
    }

    #[inline]
    pub(super) fn segments(&self) -> bool {
        self.segments.load(Relaxed)
    }

    /// A number that tells the pieces of a packet from those of its other packets.
    #[inline]
    pub(super) fn number_packet(&self) -> u16 {
        self.cut.fetch_add(1, Relaxed)
    }

    /// Whether packets are held. Call [`Self::send_held`] once the socket is writable.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full.load(Acquire)
    }

    /// Sends or holds `runs`, and returns how many packets are lost instead.
    #[inline]
    pub(super) fn send(&self, target: Target<'_>, bytes: &mut [u8], runs: &[GsoRun]) -> u64 {
        let (sent, lost) = match self.corking.try_read() {
            Ok(_shared) if !self.is_full() => self.try_send(target, bytes, runs),
            _ => (0, 0),
        };
        if sent == runs.len() { lost } else { lost + self.hold(target, bytes, &runs[sent..]) }
    }

    #[cold]
    fn hold(&self, (&destination, &envelope): Target<'_>, bytes: &[u8], runs: &[GsoRun]) -> u64 {
        let mut held = lock(&self.held);
        if held.len() >= MAX_HELD_RUNS {
            return runs.iter().map(|run| u64::from(run.packets)).sum();
        }
        held.extend(runs.iter().map(|run| HeldRun {
            destination,
            envelope,
            bytes: bytes[run.start..][..run.len].into(),
            run: GsoRun { start: 0, ..*run },
        }));
        self.is_full.store(true, Release);
        0
    }

    /// Sends what is held, as far as there is room, and returns how many packets are lost instead.
    pub fn send_held(&self) -> u64 {
        let Ok(_shared) = self.corking.try_read() else { return 0 };
        let (mut held, mut lost) = (lock(&self.held), 0);
        while let Some(HeldRun { destination, envelope, bytes, run }) = held.front_mut() {
            let (1, refused) = self.try_send((destination, envelope), bytes, &[*run]) else {
                return lost;
            };
            lost += refused;
            held.pop_front();
        }
        self.is_full.store(false, Release);
        lost
    }

    /// Returns how many runs it has dealt with before the buffer was full, and the packets of those
    /// that the kernel has refused.
    fn try_send(&self, target: Target<'_>, bytes: &mut [u8], runs: &[GsoRun]) -> (usize, u64) {
        let (mut done, mut refused) = (0, 0);
        while let Some(run) = runs.get(done) {
            done += match self.send_runs(target, bytes, &runs[done..], Direction::Send) {
                Ok(sent) => sent,
                Err(Errno::AGAIN) => break,
                // The interface or its driver cannot segment.
                Err(Errno::IO | Errno::INVAL | Errno::OPNOTSUPP) if run.packets > 1 => {
                    refused += self.send_singly(target, bytes, run);
                    1
                }
                Err(_) => {
                    refused += u64::from(run.packets);
                    1
                }
            };
        }
        (done, refused)
    }

    #[cold]
    fn send_singly(&self, target: Target<'_>, bytes: &mut [u8], run: &GsoRun) -> u64 {
        let mut refused = 0;
        for start in (run.start..run.start + run.len).step_by(run.packet_len) {
            let len = run.packet_len.min(run.start + run.len - start);
            // Only RoCE's ICRC covers the IP header.
            if target.1.infiniband.is_none() {
                let (packet, crc) =
                    bytes[start..start + len].split_last_chunk_mut().expect("it has an ICRC");
                *crc = icrc::compute(target.1, packet);
            }
            let single = GsoRun { start, len, packet_len: len, packets: 1 };
            match self.send_runs(target, bytes, &[single], Direction::Send) {
                // Only now is it certain that segmenting was the trouble, and not, say, the MTU.
                Ok(_) if len == run.packet_len => self.segments.store(false, Relaxed),
                Ok(_) => {}
                Err(_) => refused += 1,
            }
        }
        refused
    }

    /// Returns how many of `runs` went, which is at least one.
    #[inline]
    fn send_runs(
        &self,
        (destination, envelope): Target<'_>,
        bytes: &[u8],
        runs: &[GsoRun],
        direction: Direction,
    ) -> Result<usize, Errno> {
        if let ([run], Direction::Send) = (runs, direction)
            && control_for(envelope, run, self.hop_limit).1 == 0
        {
            // The kernel has less to read than for a message.
            let bytes = &bytes[run.start..][..run.len];
            return net::sendto(self, bytes, SendFlags::empty(), destination).map(|_| 1);
        }
        let mut parts: ArrayVec<(libc::iovec, ControlBuffer, usize), RUNS> = ArrayVec::new();
        for run in runs {
            let iovec = libc::iovec {
                iov_base: bytes[run.start..][..run.len].as_ptr().cast_mut().cast(),
                iov_len: run.len,
            };
            let (control, count) = control_for(envelope, run, self.hop_limit);
            parts.push((iovec, control, count));
        }
        let send = |name: *const rustix::net::addr::SocketAddrOpaque, name_len| {
            let mut messages: ArrayVec<_, RUNS> = ArrayVec::new();
            for (iovec, control, count) in &mut parts {
                let mut message = empty_message();
                let header = &mut message.msg_hdr;
                (header.msg_name, header.msg_namelen) = (name.cast_mut().cast(), name_len);
                (header.msg_iov, header.msg_iovlen) = (iovec, 1);
                header.msg_control = std::ptr::from_mut(control).cast();
                header.msg_controllen = *count * size_of::<ControlMessage>();
                messages.push(message);
            }
            // SAFETY: the name, the control messages and the ranges of `bytes` outlive the call.
            unsafe { transfer(&self.socket, direction, &mut messages) }
        };
        // SAFETY: the address is only read, and only during the call.
        unsafe { destination.with_sockaddr(send) }
    }
}

/// The control messages of a run, and how many there are. The socket's own `hop_limit` needs none.
#[inline]
fn control_for(envelope: &Envelope, run: &GsoRun, hop_limit: u8) -> (ControlBuffer, usize) {
    let (level, hops, class) = if envelope.is_ipv4() {
        (libc::SOL_IP, libc::IP_TTL, libc::IP_TOS)
    } else {
        (libc::SOL_IPV6, libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS)
    };
    let (mut control, mut count) = (ControlBuffer::default(), 0);
    let mut add = |level, kind, value: &[u8]| {
        control.0[count] = ControlMessage::new(level, kind, value);
        count += 1;
    };
    // Multicast has a default of its own.
    if envelope.hop_limit != hop_limit || envelope.destination.ip().is_multicast() {
        add(level, hops, &i32::from(envelope.hop_limit).to_ne_bytes());
    }
    if envelope.traffic_class != 0 {
        add(level, class, &i32::from(envelope.traffic_class).to_ne_bytes());
    }
    if run.packets > 1 {
        add(libc::SOL_UDP, libc::UDP_SEGMENT, &(run.packet_len as u16).to_ne_bytes());
    }
    (control, count)
}
