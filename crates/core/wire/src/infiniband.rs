//! InfiniBand's link and network layers (IBTA 7.7 and 8.3), and the pieces in which its packets
//! cross an IP network.

use crate::roce::{Envelope, GRH_LEN, icrc};
use crate::{Gid, Lid, Qpn, crc32};

pub const LRH_LEN: usize = 8;
const BTH_LEN: usize = 12;
/// The byte of the BTH that switches may mark.
const CONGESTION_BYTE: usize = 4;
/// The values of the LRH's next header field, and the GRH's for a BTH.
const NEXT_BTH: u8 = 2;
const NEXT_GRH: u8 = 3;
const GRH_NEXT_BTH: u8 = 0x1b;
/// In a P_Key, this bit stands for full membership, and the others name the partition.
pub const FULL_MEMBER: u16 = 0x8000;

/// Whether the holders of two P_Keys may talk: they share a partition, and one is a full member
/// (IBTA 10.9.3).
#[inline]
pub const fn pkeys_match(a: u16, b: u16) -> bool {
    (a ^ b) & !FULL_MEMBER == 0 && (a | b) > FULL_MEMBER
}

/// The local route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lrh {
    pub source: Lid,
    pub destination: Lid,
    pub service_level: u8,
    pub virtual_lane: u8,
}

/// The global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grh {
    pub source: Gid,
    pub destination: Gid,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Grh {
    /// `len` counts from the BTH to the ICRC.
    pub fn encode(&self, len: usize) -> [u8; GRH_LEN] {
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        let mut bytes = [0; GRH_LEN];
        bytes[..4].copy_from_slice(&first.to_be_bytes());
        bytes[4..6].copy_from_slice(&(len as u16).to_be_bytes());
        bytes[6..8].copy_from_slice(&[GRH_NEXT_BTH, self.hop_limit]);
        bytes[8..].copy_from_slice([self.source.0, self.destination.0].as_flattened());
        bytes
    }

    fn parse(bytes: &[u8; GRH_LEN]) -> Option<Self> {
        let Envelope { source, destination, flow_label, traffic_class, hop_limit, .. } =
            Envelope::from_ipv6(bytes);
        let grh = Self { source, destination, flow_label, traffic_class, hop_limit };
        (bytes[0] >> 4 == 6 && bytes[6] == GRH_NEXT_BTH).then_some(grh)
    }
}

/// The headers that precede a packet's BTH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    pub lrh: Lrh,
    pub grh: Option<Grh>,
}

impl Routing {
    pub const MAX_LEN: usize = LRH_LEN + GRH_LEN;

    #[inline]
    pub const fn header_len(&self) -> usize {
        if self.grh.is_some() { Self::MAX_LEN } else { LRH_LEN }
    }

    /// Those of a packet that goes the other way.
    #[must_use]
    pub fn reversed(self) -> Self {
        let Self { lrh, grh } = self;
        Self {
            lrh: Lrh { source: lrh.destination, destination: lrh.source, ..lrh },
            grh: grh.map(|grh| Grh { source: grh.destination, destination: grh.source, ..grh }),
        }
    }

    /// Writes the headers of a packet that has `len` bytes from its BTH to its ICRC.
    ///
    /// # Panics
    /// If `out` is shorter than [`Self::header_len`].
    #[inline]
    pub fn encode(&self, len: usize, out: &mut [u8]) {
        let Lrh { source, destination, service_level, virtual_lane } = self.lrh;
        let next = if self.grh.is_some() { NEXT_GRH } else { NEXT_BTH };
        let words = ((self.header_len() + len) / 4) as u16;
        let first = [virtual_lane << 4, service_level << 4 | next];
        let lrh = [first, destination.0.to_be_bytes(), words.to_be_bytes(), source.0.to_be_bytes()];
        out[..LRH_LEN].copy_from_slice(lrh.as_flattened());
        if let Some(grh) = &self.grh {
            out[LRH_LEN..Self::MAX_LEN].copy_from_slice(&grh.encode(len));
        }
    }

    /// Also returns the length that the LRH gives, which runs from itself to the ICRC.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<(Self, usize)> {
        let (lrh, rest) = bytes.split_first_chunk::<LRH_LEN>()?;
        let word = |at: usize| u16::from_be_bytes([lrh[at], lrh[at + 1]]);
        let grh = match (lrh[0] & 0x0f, lrh[1] & 3) {
            (0, NEXT_BTH) => None,
            (0, NEXT_GRH) => Some(Grh::parse(rest.first_chunk()?)?),
            _ => return None,
        };
        let (source, destination) = (Lid(word(6)), Lid(word(2)));
        let (service_level, virtual_lane) = (lrh[1] >> 4, lrh[0] >> 4);
        let lrh = Lrh { source, destination, service_level, virtual_lane };
        Some((Self { lrh, grh }, usize::from(word(4) & 0x7ff) * 4))
    }

    /// Completes a packet whose BTH and all that follows are in place, but for the ICRC.
    ///
    /// # Panics
    /// If `packet` has no room for these headers, a BTH and an ICRC.
    #[inline]
    pub fn seal(&self, packet: &mut [u8]) {
        self.encode(packet.len() - self.header_len(), packet);
        let (covered, crc) = packet.split_last_chunk_mut().expect("it has room for its ICRC");
        *crc = self.icrc(covered);
    }

    /// The whole packet that has `transport` from its BTH to its padding.
    pub fn wrap(&self, transport: &[u8]) -> Vec<u8> {
        let mut packet =
            [&[0; Self::MAX_LEN][..self.header_len()], transport, &[0; icrc::LEN]].concat();
        self.seal(&mut packet);
        packet
    }

    /// The part of `packet` from the BTH to the padding, if its ICRC is right.
    #[inline]
    pub fn verify<'a>(&self, packet: &'a [u8]) -> Option<&'a [u8]> {
        let (covered, crc) = packet.split_last_chunk()?;
        let transport = covered.get(self.header_len()..).filter(|it| it.len() >= BTH_LEN)?;
        (self.icrc(covered) == *crc).then_some(transport)
    }

    /// What switches and routers may change counts as ones (IBTA 7.8.1).
    #[inline]
    fn icrc(&self, covered: &[u8]) -> [u8; icrc::LEN] {
        let (headers, rest) = covered.split_at(self.header_len() + BTH_LEN);
        let masked = &mut [0; Self::MAX_LEN + BTH_LEN][..headers.len()];
        masked.copy_from_slice(headers);
        masked[0] |= 0xf0;
        if self.grh.is_some() {
            masked[..LRH_LEN].fill(0xff);
            masked[LRH_LEN..LRH_LEN + 4].copy_from_slice(&[0x6f, 0xff, 0xff, 0xff]);
            masked[LRH_LEN + 7] = 0xff;
        }
        masked[self.header_len() + CONGESTION_BYTE] = 0xff;
        crc32(crc32(0, masked), rest).to_le_bytes()
    }
}

/// The variant CRC, which ends a packet on a cable (IBTA 7.8.2). Only captures have it.
pub fn vcrc(packet: &[u8]) -> [u8; 2] {
    /// x^16 + x^12 + x^3 + x + 1, with x^0 in the top bit.
    const POLYNOMIAL: u16 = 0xd008;
    const TABLE: [u16; 256] = {
        let (mut table, mut step) = ([0; 256], 0);
        while step < 256 * 8 {
            let crc = if step % 8 == 0 { (step / 8) as u16 } else { table[step / 8] };
            table[step / 8] = crc >> 1 ^ POLYNOMIAL & (crc & 1).wrapping_neg();
            step += 1;
        }
        table
    };
    let add = |crc: u16, &byte: &u8| crc >> 8 ^ TABLE[usize::from(crc as u8 ^ byte)];
    (!packet.iter().fold(!0, add)).to_le_bytes()
}

/// The header of a UDP datagram that carries a packet, or one of several equal pieces of it. The
/// last piece is filled up with zeros.
///
/// It has the destination QP where a BTH has, so that the same rule finds the receiving process. In
/// place of the opcode it has one of those that are left to manufacturers, which RoCE never uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub index: u8,
    pub count: u8,
    /// Tells the packet from the others that its socket has sent lately.
    pub packet: u16,
    pub dest_qp: Qpn,
}

impl Piece {
    pub const LEN: usize = 8;
    pub const MAX_COUNT: usize = 16;
    const OPCODE: u8 = 0xf1;

    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let ([high, low], [_, a, b, c]) =
            (self.packet.to_be_bytes(), self.dest_qp.get().to_be_bytes());
        [Self::OPCODE, self.index << 4 | (self.count - 1), high, low, 0, a, b, c]
    }

    /// Splits a datagram into its header and its bytes of the packet, if it is a piece.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (&[Self::OPCODE, place, high, low, _, a, b, c], bytes) =
            datagram.split_first_chunk()?
        else {
            return None;
        };
        let piece = Self {
            index: place >> 4,
            count: (place & 0x0f) + 1,
            packet: u16::from_be_bytes([high, low]),
            dest_qp: Qpn::new(u32::from_be_bytes([0, a, b, c])),
        };
        (piece.index < piece.count).then_some((piece, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LRH: Lrh =
        Lrh { source: Lid(0x102), destination: Lid(0x304), service_level: 5, virtual_lane: 0 };

    fn sealed(routing: &Routing) -> Vec<u8> {
        let mut packet = vec![7; routing.header_len() + BTH_LEN + 8 + icrc::LEN];
        routing.seal(&mut packet);
        packet
    }

    #[test]
    fn limited_members_reach_only_full_ones() {
        let pairs = [(0x8001, 0x8001), (0x8001, 1), (1, 1), (0x8001, 0x8002), (0x8000, 0x8000)];
        assert_eq!(pairs.map(|(a, b)| pkeys_match(a, b)), [true, true, false, false, false]);
    }

    #[test]
    fn the_lrh_has_the_specified_layout() {
        assert_eq!(sealed(&Routing { lrh: LRH, grh: None })[..8], [0, 0x52, 3, 4, 0, 8, 1, 2]);
    }

    #[test]
    fn the_icrc_covers_all_but_the_variant_fields() {
        let grh = Grh { source: Gid([1; 16]), flow_label: 9, hop_limit: 2, ..Grh::default() };
        for (grh, variant) in [(None, vec![0, 12]), (Some(grh), (0..12).chain([15, 52]).collect())]
        {
            let routing = Routing { lrh: LRH, grh };
            let packet = sealed(&routing);
            assert_eq!(Routing::parse(&packet), Some((routing, packet.len())));
            for at in 0..packet.len() {
                let mut changed = packet.clone();
                changed[at] ^= if at == LRH_LEN { 1 } else { 0x10 };
                assert_eq!(routing.verify(&changed).is_some(), variant.contains(&at), "{at}");
            }
        }
    }
}
