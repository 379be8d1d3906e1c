//! What a transport needs from whatever carries its packets.

use std::ops::Range;
use std::time::Duration;

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Mtu, Psn};

use crate::explain::Cause;
use crate::verbs::{Address, Buffers, KeyError, Remote};

/// An arriving packet, or a burst: consecutive packets of one message, joined under the first
/// one's PSN.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub header: Header,
    pub payload: VolatileSlice<'a>,
    /// The path MTU by which packets have been joined.
    pub burst_mtu: Option<Mtu>,
    /// Needed for datagrams only.
    pub envelope: Option<&'a Envelope>,
}

impl Packet<'_> {
    /// How many packets it stands for.
    #[inline]
    pub fn count(&self) -> u32 {
        self.burst_mtu.map_or(1, |mtu| self.psn_count(mtu))
    }

    /// Some of those packets.
    #[must_use]
    pub fn slice(&self, packets: Range<u32>) -> Self {
        let Some(mtu) = self.burst_mtu else { return *self };
        let offset = |packet: u32| self.payload.len().min((packet * mtu.bytes()) as usize);
        let payload = self.payload.slice(offset(packets.start)..offset(packets.end));
        Self { header: self.header.of_packets(packets, self.count()), payload, ..*self }
    }

    /// Like [`Self::slice`], with each alone, as it was before it was joined.
    pub fn packets(&self, packets: Range<u32>) -> impl Iterator<Item = Self> {
        packets.map(|i| Self { burst_mtu: None, ..self.slice(i..i + 1) })
    }

    /// Whether the payload has a length that a sender with path MTU `mtu` could have given it.
    #[inline]
    pub(super) fn fits(&self, mtu: Mtu, ends: bool) -> bool {
        let (len, full) = (self.payload.len(), mtu.bytes() as usize);
        match self.burst_mtu {
            Some(theirs) if theirs == mtu => ends || (len > 0 && len.is_multiple_of(full)),
            Some(theirs) => ends && len <= mtu.min(theirs).bytes() as usize,
            None => len == full || (ends && len < full),
        }
    }

    /// Why it does not fit.
    pub(super) fn misfit(&self, mtu: Mtu) -> Cause {
        match self.burst_mtu.filter(|&sender| sender != mtu) {
            Some(sender) => Cause::PathMtu { receiver: mtu, sender },
            None => Cause::PacketLength { len: self.payload.len() as u32, mtu },
        }
    }

    #[inline]
    pub(super) fn psn_count(&self, mtu: Mtu) -> u32 {
        mtu.packets(self.payload.len() as u32)
    }
}

/// The most packets that a lossy link is offered at once.
const MAX_OFFER: u32 = 64;

/// How a link wants to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Keeps order, loses nothing, and says when it is full. It takes bursts of up to `burst` bytes,
    /// a multiple of every MTU.
    Lossless { burst: u32 },
    /// Takes single packets and drops what it cannot carry. The peer can probably buffer `window`
    /// bytes.
    Lossy { window: u32 },
}

impl Shape {
    /// The most payload for one call of [`Link::send_burst`], if `packets` may go on a lossy link.
    #[inline]
    pub(super) fn offer(self, mtu: Mtu, packets: u32) -> u32 {
        match self {
            Self::Lossless { burst } => burst,
            Self::Lossy { .. } => packets.min(MAX_OFFER) * mtu.bytes(),
        }
    }

    /// The most payload for one call of [`Link::send`].
    #[inline]
    pub(super) const fn burst(self, mtu: Mtu) -> u32 {
        match self {
            Self::Lossless { burst } => burst,
            Self::Lossy { .. } => mtu.bytes(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    /// Nothing was sent. The link will have the transport transmit again.
    Full,
    /// The payload could not be read.
    Key(KeyError),
}

/// What a link knows about a peer that has not answered. A slow peer is not a dead peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Silence {
    /// The peer is alive and has yet to read our requests: wait.
    Unread,
    /// The peer is alive and has refused nothing: ask again, and never give up.
    Alive,
    /// Ask again. Give up once the retries are spent and `floor` has passed.
    Unexplained { floor: Duration },
    /// The requests are known to be lost: spend retries as specified.
    Lost,
}

/// A Write or Read that a link may carry out by itself, with no packet and no PSN.
#[derive(Clone, Copy, Debug)]
pub struct Shortcut<'a> {
    pub writes: bool,
    pub local: Buffers<'a>,
    pub remote: Remote,
    pub len: u32,
    /// The peer has executed all earlier requests exactly if it expects this PSN.
    pub psn: Psn,
    /// No earlier request awaits its acknowledgement.
    pub idle: bool,
}

/// One QP's way to its peer.
pub trait Link {
    fn shape(&self) -> Shape;

    /// Sends a packet of a connected QP, with `len` bytes of payload that `fill` supplies.
    /// An acknowledgement is never refused as [`SendError::Full`].
    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError>;

    /// Sends one or more packets from the front of a burst of `len` bytes, and returns their bytes.
    /// `fill` is told where in the burst the bytes that it is to supply begin.
    #[inline(always)]
    fn send_burst(
        &mut self,
        header: &Header,
        burst: (u32, Mtu),
        fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        self.send_front(header, burst, fill)
    }

    /// [`Self::send_burst`] by one call of [`Self::send`].
    #[inline(always)]
    fn send_front(
        &mut self,
        header: &Header,
        (len, mtu): (u32, Mtu),
        mut fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let taken = len.min(self.shape().burst(mtu));
        let header = header.of_packets(0..mtu.packets(taken), mtu.packets(len));
        self.send(&header, taken, |into| fill(0, into)).map(|()| taken)
    }

    /// Like [`Self::send`], for a datagram.
    fn send_to(
        &mut self,
        address: &Address,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError>;

    /// Has a response with no payload reach the peer even if this process ends before sending it.
    ///
    /// A program may end as soon as it sees a request's effect, so the record comes first: before
    /// a receive completes, and before the last store to private memory, which nobody can miss once
    /// the process has ended. Other memory outlives it, so there the store comes first.
    fn record_response(&mut self, _response: &Header) {}

    /// Takes back what was just recorded for `psn`, if anything.
    fn withdraw_response(&mut self, _psn: Psn) {}

    /// The longest datagram that `port` sends.
    fn datagram_mtu(&self, port: u8) -> Mtu;

    /// A NAK follows. A link that can say more passes on what was blamed for it.
    fn explain_refusal(&mut self) {}

    /// Asked at each time-out and NAK.
    fn silence(&mut self) -> Silence;

    /// Asked before an early resend: whether the requests may only be waiting to be read.
    fn may_be_unread(&mut self) -> bool {
        false
    }

    /// Whether the link may be full only because the peer is dead.
    fn is_in_doubt(&self) -> bool {
        false
    }

    /// Whether the peer is known to take part in selective repair.
    fn repairs_selectively(&self) -> bool {
        false
    }

    /// Says whether packets go even without credit, as those do that take the place of lost ones.
    fn set_urgent(&mut self, _is_urgent: bool) {}

    /// The most PSNs that one Read request may ask for, since its response must find room.
    fn read_limit(&self) -> u32 {
        u32::MAX
    }

    /// From now on, packets go and come by the alternate path.
    fn migrate(&mut self) {}

    /// Under failover, requests have gone unanswered for long enough to try another path.
    fn note_stall(&mut self) {}

    /// Whether a Write or Read of `len` bytes should wait until all earlier requests are
    /// acknowledged, since it could then take a shortcut.
    fn prefers_to_wait(&mut self, _len: u32) -> bool {
        false
    }

    /// Carries out the whole request, or returns `false` so that it is sent as packets.
    fn shortcut(&mut self, _request: &Shortcut<'_>) -> bool {
        false
    }
}
