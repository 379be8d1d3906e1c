//! Datagrams that arrive together, cut back into packets and checked.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;

use softverbs_proto::verbs::Discard;
use softverbs_wire::infiniband::Piece;
use softverbs_wire::roce::{Envelope, dest_qp, detach_ack, icrc, is_repeat, strip_filler};
use softverbs_wire::{Gid, Qpn};

use super::pieces::{self, Joiner, Reassembly};
use super::socket::{Binding, ControlBuffer, ControlMessage, Direction, empty_message, transfer};

const DATAGRAMS: usize = 8;
/// So many, if they are long. More would fall out of the processor's cache.
const LONG_DATAGRAMS: usize = 4;
/// Where datagrams begin within a page. Lent runs begin on a page, and AMD's processors copy several
/// times more slowly to an address that is just beyond the source's.
const PAGE_OFFSET: usize = 2048;
/// The kernel may join packets up to this size.
const DATAGRAM_BYTES: usize = 1 << 16;
/// Linux charges a socket more than this for each datagram's bookkeeping.
const MIN_OVERHEAD: u32 = 384;
/// A BTH and an ICRC.
const MIN_PACKET: usize = 12 + icrc::LEN;

/// One packet as it came.
#[derive(Clone, Copy)]
pub struct InboundPacket<'a> {
    pub envelope: Envelope,
    /// On InfiniBand, the packet that one or more datagrams have carried.
    pub datagram: &'a [u8],
    /// Its part from the BTH to the padding, if its ICRC is right.
    pub packet: Result<&'a [u8], Discard>,
}

#[derive(Clone, Copy, Default)]
struct Received {
    envelope: Envelope,
    len: usize,
    packet_len: usize,
}

pub struct InboundBatch {
    bytes: Box<[u8]>,
    /// Where the first datagram begins.
    start: usize,
    received: [Received; DATAGRAMS],
    count: usize,
    /// The IPv4 identification of the last packet, from which the next is guessed.
    identification: u16,
    icrc: icrc::Flow,
    reassembly: Reassembly,
}

impl Default for InboundBatch {
    fn default() -> Self {
        let bytes: Box<[u8]> = vec![0; DATAGRAMS * DATAGRAM_BYTES + 2 * PAGE_OFFSET].into();
        let start = PAGE_OFFSET.wrapping_sub(bytes.as_ptr().addr()) % (2 * PAGE_OFFSET);
        let (received, icrc, reassembly) = Default::default();
        Self { bytes, start, received, count: 0, identification: 0, icrc, reassembly }
    }
}

impl InboundBatch {
    /// Replaces the contents with what waits at `socket`, and returns whether there was anything.
    #[inline]
    pub fn fill(&mut self, socket: impl AsFd, here: &Binding) -> bool {
        match self.received[..self.count] {
            // After a pause one packet is the likely case, and asking for more would cost it a second look.
            [] => self.fill_with::<1>(socket, here),
            [Received { len, .. }, ..] if len > DATAGRAM_BYTES / 2 => {
                self.fill_with::<LONG_DATAGRAMS>(socket, here)
            }
            _ => self.fill_with::<DATAGRAMS>(socket, here),
        }
    }

    #[inline]
    fn fill_with<const MOST: usize>(&mut self, socket: impl AsFd, here: &Binding) -> bool {
        let mut names = [[0_u8; size_of::<libc::sockaddr_in6>()]; MOST];
        let mut controls = [ControlBuffer::default(); MOST];
        let start = self.bytes[self.start..][..MOST * DATAGRAM_BYTES].as_mut_ptr();
        let mut iovecs: [_; MOST] = std::array::from_fn(|i| libc::iovec {
            iov_base: start.wrapping_add(i * DATAGRAM_BYTES).cast(),
            iov_len: DATAGRAM_BYTES,
        });
        let mut messages = [empty_message(); MOST];
        for (((message, name), control), iovec) in
            messages.iter_mut().zip(&mut names).zip(&mut controls).zip(&mut iovecs)
        {
            let header = &mut message.msg_hdr;
            (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as _);
            (header.msg_iov, header.msg_iovlen) = (iovec, 1);
            (header.msg_control, header.msg_controllen) =
                (std::ptr::from_mut(control).cast(), size_of::<ControlBuffer>());
        }
        // SAFETY: the names, control buffers and disjoint ranges of `self.bytes` outlive the call.
        self.count = unsafe { transfer(socket, Direction::Receive, &mut messages) }.unwrap_or(0);
        for i in 0..self.count {
            let used = messages[i].msg_hdr.msg_controllen.div_ceil(size_of::<ControlMessage>());
            self.received[i] =
                describe(here, &names[i], &controls[i].0[..used], messages[i].msg_len as usize);
        }
        let first = self.bytes[self.start..].chunks(DATAGRAM_BYTES).map(Piece::parse);
        if first.take(self.count).any(|piece| piece.is_some()) {
            self.reassembly.reserve(self.received[..self.count].iter().map(|it| it.len).sum());
        }
        self.count > 0
    }

    /// The least that its datagrams have taken of the socket's buffer.
    pub fn buffer_bytes(&self) -> u32 {
        self.received[..self.count].iter().map(|it| it.len as u32 + MIN_OVERHEAD).sum()
    }

    #[inline]
    pub fn arrivals(&mut self) -> InboundPackets<'_> {
        let (envelope, packet) = (Envelope::default(), Err(Discard::Malformed));
        InboundPackets {
            received: &self.received[..self.count],
            bytes: &self.bytes[self.start..],
            ack: None,
            start: 0,
            last: &mut self.identification,
            icrc: &mut self.icrc,
            joiner: self.reassembly.joiner(),
            current: InboundPacket { envelope, datagram: &[], packet },
        }
    }
}

/// The packets of an [`InboundBatch`]. The fast path reads each in place: moving a value that was just
/// written field by field stalls the processor.
pub struct InboundPackets<'a> {
    received: &'a [Received],
    bytes: &'a [u8],
    /// Where the next packet begins in the first datagram.
    start: usize,
    /// What was attached to the current packet, and comes next.
    ack: Option<&'a [u8]>,
    last: &'a mut u16,
    icrc: &'a mut icrc::Flow,
    joiner: Joiner<'a>,
    pub current: InboundPacket<'a>,
}

impl InboundPackets<'_> {
    /// Whether the next packet has come in one datagram with the current one, and so by the same path.
    #[inline]
    pub fn has_more_in_datagram(&self) -> bool {
        self.start > 0 && self.ack.is_none()
    }

    /// Makes the next packet the current one, if there is one.
    #[inline]
    pub fn advance(&mut self) -> bool {
        if let Some(ack) = self.ack.take() {
            (self.current.datagram, self.current.packet) = (ack, Ok(ack));
            return true;
        }
        let Some((received, later)) = self.received.split_first() else { return false };
        let (InboundPacket { envelope, datagram, packet }, start) = (&mut self.current, self.start);
        if start == 0 {
            *envelope = received.envelope;
        }
        // An empty datagram is a packet too, to be counted.
        self.start = received.len.min(start + received.packet_len.max(1));
        *datagram = &self.bytes[start..self.start];
        if Piece::parse(datagram).is_some() {
            self.start = start;
            return self.advance_by_pieces();
        }
        envelope.infiniband = None;
        if self.start == received.len {
            (self.received, self.bytes, self.start) = (later, &self.bytes[DATAGRAM_BYTES..], 0);
        }
        // Our own packets count from 0 in each run, and other senders' just count.
        envelope.identification =
            if start == 0 && *self.last < 64 { 0 } else { self.last.wrapping_add(1) };
        *packet = match datagram.len() {
            ..MIN_PACKET => Err(Discard::Malformed),
            _ if start == 0 => self.icrc.verify(envelope, datagram).ok_or(Discard::BadIcrc),
            _ => self.icrc.verify_next(envelope, datagram).ok_or(Discard::BadIcrc),
        };
        if let Some((front, ack)) = packet.ok().and_then(detach_ack) {
            (*packet, self.ack) = (Ok(front), Some(ack));
        } else if let Some(front) = packet.ok().and_then(strip_filler) {
            *packet = Ok(front);
        }
        *self.last = envelope.identification;
        true
    }

    /// Moves on through the packets that differ from the current one only in their payloads and in counting
    /// their PSNs up, short of the datagram's last. Appends each one's last `len` bytes to `payloads`, and
    /// returns how many there were.
    #[inline]
    pub fn append_repeats(&mut self, len: usize, payloads: &mut Vec<u8>) -> usize {
        let InboundPacket { envelope, datagram, packet } = &mut self.current;
        let (step, mut count) = (datagram.len(), 0);
        let Some(received) = self.received.first().filter(|_| self.start > 0) else { return 0 };
        while let Ok(last) = *packet
            && last.len() + icrc::LEN == step
            && envelope.infiniband.is_none()
            && self.start + step < received.len
        {
            let next = &self.bytes[self.start..][..step];
            envelope.identification = self.last.wrapping_add(1);
            let is_repeat = is_repeat(&last[..last.len() - len], next);
            let Some(intact) = is_repeat.then(|| self.icrc.verify_next(envelope, next)).flatten()
            else {
                break;
            };
            payloads.extend_from_slice(&intact[intact.len() - len..]);
            (*datagram, *packet, *self.last) = (next, Ok(intact), envelope.identification);
            (self.start, count) = (self.start + step, count + 1);
        }
        count
    }

    /// The same, where a piece of an InfiniBand packet comes next.
    #[inline(never)]
    fn advance_by_pieces(&mut self) -> bool {
        while let Some((received, later)) = self.received.split_first() {
            let InboundPacket { envelope, datagram, packet } = &mut self.current;
            if self.start == 0 {
                *envelope = received.envelope;
            }
            let rest = &self.bytes[self.start..received.len];
            let first = &rest[..rest.len().min(received.packet_len.max(1))];
            let Some(piece) = Piece::parse(first) else { return self.advance() };
            let (taken, whole) = self.joiner.take(envelope, piece, rest);
            self.start += taken;
            if self.start == received.len {
                (self.received, self.bytes, self.start) = (later, &self.bytes[DATAGRAM_BYTES..], 0);
            }
            let Some(whole) = whole else { continue };
            (*datagram, *packet) = pieces::unwrap(envelope, whole);
            if let Some((front, ack)) = packet.ok().and_then(detach_ack) {
                (*packet, self.ack) = (Ok(front), Some(ack));
            }
            return true;
        }
        false
    }
}

impl<'a> Iterator for InboundPackets<'a> {
    type Item = InboundPacket<'a>;

    fn next(&mut self) -> Option<InboundPacket<'a>> {
        self.advance().then_some(self.current)
    }
}

impl InboundPacket<'_> {
    /// The datagram, or if that holds more than this packet, the one that this would have had by itself.
    pub fn alone(&self) -> Cow<'_, [u8]> {
        match (self.packet, &self.envelope.infiniband) {
            (Ok(packet), Some(routing)) => routing.wrap(packet).into(),
            (Ok(packet), None) if packet.len() + icrc::LEN != self.datagram.len() => {
                [packet, &icrc::compute(&self.envelope, packet)].concat().into()
            }
            _ => self.datagram.into(),
        }
    }

    /// The QP that it is for, if it is intact.
    #[inline]
    pub fn dest_qp(&self) -> Option<Qpn> {
        dest_qp(self.packet.ok()?)
    }
}

/// `name` is a `sockaddr_in` or a `sockaddr_in6`, as `here` implies.
fn describe(here: &Binding, name: &[u8; 28], control: &[ControlMessage], len: usize) -> Received {
    let source = match here.gid.ip() {
        IpAddr::V4(_) => IpAddr::V4(Ipv4Addr::new(name[4], name[5], name[6], name[7])).into(),
        IpAddr::V6(_) => Gid(std::array::from_fn(|i| name[8 + i])),
    };
    let mut envelope = Envelope {
        source,
        destination: here.gid,
        source_port: u16::from_be_bytes([name[2], name[3]]),
        destination_port: here.port,
        ..Envelope::default()
    };
    let mut packet_len = len;
    for message in control {
        match (message.level, message.kind) {
            (libc::SOL_UDP, libc::UDP_GRO) => packet_len = message.value() as usize,
            (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                envelope.hop_limit = message.value() as u8
            }
            (libc::SOL_IP, libc::IP_TOS) | (libc::SOL_IPV6, libc::IPV6_TCLASS) => {
                envelope.traffic_class = message.value() as u8
            }
            _ => {}
        }
    }
    Received { envelope, len, packet_len }
}
