//! How many packets may be unacknowledged on a lossy link.
//!
//! RoCE expects a network that never drops. A socket's buffer does, and go-back-N makes each drop
//! dear, so the window grows while ACKs come and shrinks on a loss, as TCP's does (RFC 5681).

use softverbs_wire::Mtu;

use crate::ib::Shape;
use crate::verbs::QpAttr;

const INITIAL_BYTES: u32 = 32 << 10;
/// Losses of single packets, which may be mere noise, shrink the window no further than this.
const NOISY_BYTES: u32 = 512 << 10;
/// Each lost packet is repaired twice, so a loss rate of one in twice this is more than noise.
const LOSS_WEIGHT: u32 = 8;
const MIN_PACKETS: u32 = 4;
/// Well inside half of the PSN space, so that comparing PSNs stays meaningful.
const LOSSLESS_PACKETS: u32 = 1 << 21;
/// The most that one Read request asks for on a lossy link. A responder sends all of it at once, so a
/// long Read goes as several requests.
const READ_BYTES: u32 = 64 << 10;
/// The same for a softverbs peer, whose responses are sure of room in our socket.
const PACED_READ_BYTES: u32 = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct SendWindow {
    packets: u32,
    /// Below this the window doubles each round trip; above it, it grows slowly.
    threshold: u32,
    /// Packets acknowledged since the last slow step.
    credit: u32,
    /// Grows with each repair, and shrinks with each packet that is acknowledged.
    recent_losses: u32,
}

impl SendWindow {
    pub fn new(mtu: Mtu) -> Self {
        Self { packets: mtu.packets(INITIAL_BYTES), threshold: u32::MAX, ..Self::default() }
    }

    #[inline]
    pub fn limit(&self, shape: Shape) -> u32 {
        match shape {
            Shape::Lossless { .. } => LOSSLESS_PACKETS,
            Shape::Lossy { .. } => self.packets,
        }
    }

    /// The most PSNs for a new Read request. Four share the window if the read depth allows, so that
    /// the answer to one shows the loss of another.
    #[inline]
    pub fn read_span(&self, shape: Shape, attr: &QpAttr, is_paced: bool) -> u32 {
        match shape {
            Shape::Lossless { .. } => LOSSLESS_PACKETS,
            Shape::Lossy { .. } => {
                let share = self.packets.div_ceil(attr.max_rd_atomic.clamp(1, 4).into());
                share.min(attr.path_mtu.packets(if is_paced {
                    PACED_READ_BYTES
                } else {
                    READ_BYTES
                }))
            }
        }
    }

    #[inline]
    pub fn on_acknowledged(&mut self, packets: u32, shape: Shape, mtu: Mtu) {
        let Shape::Lossy { window } = shape else { return };
        self.recent_losses = self.recent_losses.saturating_sub(packets);
        if self.packets < self.threshold {
            self.packets += packets;
        } else {
            self.credit += packets;
            self.packets += self.credit / self.packets;
            self.credit %= self.packets;
        }
        self.packets = self.packets.min(mtu.packets(window).max(MIN_PACKETS));
    }

    /// The queue that overflowed is still full of packets that the peer will drop. So start small,
    /// and let ACKs open the window again as that queue drains.
    pub fn on_loss(&mut self) {
        self.threshold = (self.packets / 2).max(MIN_PACKETS);
        self.packets = MIN_PACKETS;
    }

    /// So many packets have been sent again, in place of going back.
    pub fn on_gap(&mut self, lost: u32, mtu: Mtu) {
        self.recent_losses += lost * LOSS_WEIGHT;
        if self.recent_losses > self.packets.max(16 * LOSS_WEIGHT) {
            self.packets = (self.packets / 2).max(MIN_PACKETS);
            (self.threshold, self.recent_losses) = (self.packets, 0);
            return;
        }
        let floor = self.packets.min(mtu.packets(NOISY_BYTES));
        self.packets = (self.packets - self.packets / 16).max(floor);
        self.threshold = self.threshold.min(self.packets.max(mtu.packets(NOISY_BYTES)));
    }

    /// The peer may only be slow, with its buffer full of our packets: send one, and see.
    pub fn on_timeout(&mut self) {
        if self.packets > 1 {
            self.threshold = (self.packets / 2).max(MIN_PACKETS);
        }
        self.packets = 1;
    }
}
