//! Packets that leave together.
//!
//! A *run* is packets of one length, with perhaps a shorter one at the end. With segmentation
//! offload the kernel takes a whole run as one datagram, and `sendmmsg` takes several runs at once.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Envelope, Header, MAX_HEADER_LEN, icrc, pad_len};

use super::path::Path;
use super::socket::{ControlBuffer, ControlMessage, Direction, empty_message, transfer};
use crate::capture::Capture;
use crate::mad::{self, MAD_LEN};

/// The kernel's limits on one segmented send.
const RUN_PACKETS: u16 = 64;
const RUN_BYTES: usize = 65_000;
const RUNS: usize = 32;
/// Sending begins once this much is ready, so that the receiver works while we prepare more.
const FLUSH_BYTES: usize = 66 << 10;
const MAX_PACKET: usize = MAX_HEADER_LEN + 4096 + icrc::LEN;

#[derive(Clone, Copy)]
struct GsoRun {
    start: usize,
    len: usize,
    packet_len: usize,
    packets: u16,
}

impl GsoRun {
    fn takes(&self, packet_len: usize) -> bool {
        let ended = self.len < self.packet_len * usize::from(self.packets);
        !ended
            && packet_len <= self.packet_len
            && self.packets < RUN_PACKETS
            && self.len + packet_len <= RUN_BYTES
    }
}

/// All its packets go by one path. [`Self::flush`] must come before a change of path.
pub struct OutboundBatch {
    bytes: Box<[u8]>,
    len: usize,
    runs: ArrayVec<GsoRun, RUNS>,
    /// Packets that the kernel refused.
    unsent: u64,
    icrc: icrc::Flow,
}

impl Default for OutboundBatch {
    fn default() -> Self {
        let bytes = vec![0; FLUSH_BYTES + MAX_PACKET].into();
        Self { bytes, len: 0, runs: ArrayVec::new(), unsent: 0, icrc: icrc::Flow::default() }
    }
}

impl OutboundBatch {
    /// Adds a packet whose `len` bytes of payload, at most one MTU, `fill` supplies.
    #[inline]
    pub fn push<E>(
        &mut self,
        (path, capture): (&Path, Option<&Capture>),
        header: &Header,
        len: usize,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.len >= FLUSH_BYTES || self.runs.is_full() {
            self.send(path);
        }
        let (room, pad) = (&mut self.bytes[self.len..], pad_len(len));
        let header_len =
            header.encode(pad, room.first_chunk_mut().expect("there is room for a packet"));
        fill((&mut room[header_len..header_len + len]).into())?;
        room[header_len + len..][..pad].fill(0);
        self.seal(path, capture, header_len + len + pad + icrc::LEN);
        Ok(())
    }

    /// Sends a CM message at once, and returns whether the kernel took it.
    pub fn send_mad(
        &mut self,
        path: &Path,
        capture: Option<&Capture>,
        mad: &[u8; MAD_LEN],
    ) -> bool {
        let Ok(()) = self.push((path, capture), &mad::header(), MAD_LEN, |mut into| {
            into.copy_from(mad);
            Ok::<(), Infallible>(())
        });
        self.flush(path) == 0
    }

    /// Gives the packet at the end of the buffer its run, and then its ICRC, which depends on that.
    #[inline]
    fn seal(&mut self, path: &Path, capture: Option<&Capture>, packet_len: usize) {
        let joins = path.sender.segments.load(Relaxed)
            && self.runs.last().is_some_and(|run| run.takes(packet_len));
        if !joins {
            self.runs.push(GsoRun { start: self.len, len: 0, packet_len, packets: 0 });
        }
        let run = self.runs.last_mut().expect("a run was just ensured");
        let envelope = Envelope { identification: run.packets, ..path.envelope };
        let datagram = &mut self.bytes[self.len..self.len + packet_len];
        let (packet, crc) = datagram.split_last_chunk_mut().expect("it has room for its ICRC");
        *crc = self.icrc.compute(&envelope, packet);
        if let Some(capture) = capture {
            capture.write_sent(&envelope, datagram);
        }
        (run.len, run.packets) = (run.len + packet_len, run.packets + 1);
        self.len += packet_len;
    }

    /// Damages the newest packet in its ICRC. Elsewhere, the damage could pass for another IPv4
    /// identification.
    pub fn corrupt_last(&mut self) {
        self.bytes[..self.len].last_mut().into_iter().for_each(|byte| *byte ^= 1);
    }

    /// Sends everything, and returns how many packets the kernel has refused since the last call.
    #[inline]
    pub fn flush(&mut self, path: &Path) -> u64 {
        self.send(path);
        std::mem::take(&mut self.unsent)
    }

    fn send(&mut self, path: &Path) {
        let runs = self.runs.take();
        self.len = 0;
        let mut rest = &runs[..];
        while let Some(run) = rest.first() {
            let sent = self.send_runs(path, rest).unwrap_or_else(|error| {
                // The interface or its driver cannot segment.
                if run.packets > 1 && matches!(error, Errno::IO | Errno::INVAL | Errno::OPNOTSUPP) {
                    self.send_singly(path, run);
                } else {
                    self.unsent += u64::from(run.packets);
                }
                1
            });
            rest = &rest[sent..];
        }
    }

    #[cold]
    fn send_singly(&mut self, path: &Path, run: &GsoRun) {
        for start in (run.start..run.start + run.len).step_by(run.packet_len) {
            let len = run.packet_len.min(run.start + run.len - start);
            let (packet, crc) =
                self.bytes[start..start + len].split_last_chunk_mut().expect("it has an ICRC");
            *crc = self.icrc.compute(&path.envelope, packet);
            match self.send_runs(path, &[GsoRun { start, len, packet_len: len, packets: 1 }]) {
                // Only now is it certain that segmenting was the trouble, and not, say, the MTU.
                Ok(_) if len == run.packet_len => path.sender.segments.store(false, Relaxed),
                Ok(_) => {}
                Err(_) => self.unsent += 1,
            }
        }
    }

    /// Returns how many of `runs` went, which is at least one.
    fn send_runs(&self, path: &Path, runs: &[GsoRun]) -> Result<usize, Errno> {
        let mut parts: ArrayVec<(libc::iovec, ControlBuffer, usize), RUNS> = ArrayVec::new();
        for run in runs {
            let iovec = libc::iovec {
                iov_base: self.bytes[run.start..].as_ptr().cast_mut().cast(),
                iov_len: run.len,
            };
            let (control, count) = control_for(&path.envelope, run);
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
            // SAFETY: the name, the control messages and the ranges of `self.bytes` outlive the call.
            unsafe { transfer(&path.sender.socket, Direction::Send, &mut messages) }
        };
        // SAFETY: the address is only read, and only during the call.
        unsafe { path.destination.with_sockaddr(send) }
    }
}

/// The control messages of a run, and how many there are.
fn control_for(envelope: &Envelope, run: &GsoRun) -> (ControlBuffer, usize) {
    let (level, hops, class) = if envelope.is_ipv4() {
        (libc::SOL_IP, libc::IP_TTL, libc::IP_TOS)
    } else {
        (libc::SOL_IPV6, libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS)
    };
    let number =
        |kind, value: u8| ControlMessage::new(level, kind, &i32::from(value).to_ne_bytes());
    let packet_len = (run.packet_len as u16).to_ne_bytes();
    let control = ControlBuffer([
        number(hops, envelope.hop_limit),
        number(class, envelope.traffic_class),
        ControlMessage::new(libc::SOL_UDP, libc::UDP_SEGMENT, &packet_len),
    ]);
    (control, if run.packets > 1 { 3 } else { 2 })
}
