//! The invariant CRC: a CRC-32 over the whole packet, from the IP header on, with the fields that
//! routers change set to ones (IBTA A17.3.3).

use super::Envelope;
use crate::crc::crc32;

pub const LEN: usize = 4;

/// Stands for InfiniBand's local route header.
const LRH_LEN: usize = 8;
const BTH_LEN: usize = 12;
/// The byte of the BTH that switches may mark.
const CONGESTION_BYTE: usize = 4;
/// The bytes of the IPv4 and UDP headers from the identification on.
const FROM_IDENTIFICATION: usize = 16 + 8;
/// CRC-32's polynomial, with x^0 in the top bit.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// The ICRC of `packet`, which runs from the BTH to the padding, as it is stored.
///
/// # Panics
/// If `packet` is shorter than a BTH.
#[inline]
pub fn compute(envelope: &Envelope, packet: &[u8]) -> [u8; LEN] {
    Flow::default().compute(envelope, packet)
}

/// Checks a received datagram as far as a UDP socket allows, and returns it without its ICRC.
///
/// The IPv4 identification is covered but cannot be seen. `envelope` holds a guess at it; if that
/// is wrong, the identification is solved for and stored there, which leaves 16 bits of protection.
#[inline]
pub fn verify<'a>(envelope: &mut Envelope, datagram: &'a [u8]) -> Option<&'a [u8]> {
    Flow::default().verify(envelope, datagram)
}

/// [`compute`] and [`verify`] for many packets. It remembers the CRC of the last IP and UDP headers,
/// which the next packet mostly shares but for the identification.
#[derive(Debug, Default)]
pub struct Flow {
    envelope: Envelope,
    /// That of the last packet, or 0.
    len: usize,
    /// With an identification of 0.
    headers_crc: u32,
    /// The same two for the length before that. A ping-pong has two by turns.
    other: (usize, u32),
}

impl Flow {
    /// See [`compute`].
    #[inline]
    pub fn compute(&mut self, envelope: &Envelope, packet: &[u8]) -> [u8; LEN] {
        self.prepare(envelope, packet.len());
        self.finish(envelope.identification, packet)
    }

    /// Says which envelope and length the next packets have, whatever their identification.
    #[inline]
    pub fn prepare(&mut self, envelope: &Envelope, len: usize) {
        let anonymous = Envelope { identification: 0, ..*envelope };
        if self.envelope != anonymous {
            *self = Self { envelope: anonymous, ..Self::default() };
        }
        if self.len != len {
            let (other_len, other_crc) =
                std::mem::replace(&mut self.other, (self.len, self.headers_crc));
            let is_known = other_len == len && len > 0;
            (self.len, self.headers_crc) =
                (len, if is_known { other_crc } else { headers_crc(&anonymous, len) });
        }
    }

    /// [`Self::compute`] for a packet that has been [prepared](Self::prepare) for.
    #[inline(always)]
    pub fn finish(&self, identification: u16, packet: &[u8]) -> [u8; LEN] {
        assert!(packet.len() >= BTH_LEN && packet.len() == self.len);
        // A CRC is linear, so what a byte would add can be added wherever the register stands.
        let mut crc = self.headers_crc ^ CONGESTION[usize::from(!packet[CONGESTION_BYTE])];
        if self.envelope.is_ipv4() {
            let [high, low] = identification.to_be_bytes().map(usize::from);
            crc ^= IDENTIFICATION[0][high] ^ IDENTIFICATION[1][low];
        }
        crc32(crc, packet).to_le_bytes()
    }

    /// See [`verify`].
    #[inline]
    pub fn verify<'a>(&mut self, envelope: &mut Envelope, datagram: &'a [u8]) -> Option<&'a [u8]> {
        self.prepare(envelope, datagram.len().checked_sub(LEN)?);
        self.verify_next(envelope, datagram)
    }

    /// Like [`Self::verify`], for an envelope that differs from the last in the identification at most.
    #[inline(always)]
    pub fn verify_next<'a>(
        &mut self,
        envelope: &mut Envelope,
        datagram: &'a [u8],
    ) -> Option<&'a [u8]> {
        let (packet, stored) = datagram.split_last_chunk::<LEN>()?;
        if packet.len() < BTH_LEN {
            return None;
        }
        if packet.len() != self.len {
            self.prepare(envelope, packet.len());
        }
        let computed = self.finish(envelope.identification, packet);
        let difference = u32::from_le_bytes(computed) ^ u32::from_le_bytes(*stored);
        if difference != 0 {
            // The difference is that of the two identifications, shifted along by all that follows
            // them. Shifting it back must leave those two bytes and nothing else.
            let error = unshift(difference, FROM_IDENTIFICATION + packet.len());
            let error = u16::try_from(error).ok().filter(|_| envelope.is_ipv4())?;
            envelope.identification ^= error.swap_bytes();
        }
        Some(packet)
    }
}

/// The CRC of all that precedes a packet of `len` bytes.
fn headers_crc(envelope: &Envelope, len: usize) -> u32 {
    let mut masked = [0xff; LRH_LEN + Envelope::MAX_LEN];
    let variant = Envelope { traffic_class: 0xff, hop_limit: 0xff, flow_label: !0, ..*envelope };
    let headers = masked[LRH_LEN..].first_chunk_mut().expect("the buffer has room");
    let end = LRH_LEN + variant.encode(len + LEN, headers);
    if envelope.is_ipv4() {
        masked[LRH_LEN + 10..LRH_LEN + 12].fill(0xff);
    }
    masked[end - 2..end].fill(0xff);
    crc32(0, &masked[..end])
}

/// What each value of these bytes adds to the register, as it stands before the BTH.
static CONGESTION: [u32; 256] = multiples(unshift(ONE, CONGESTION_BYTE));
static IDENTIFICATION: [[u32; 256]; 2] =
    [multiples(shift(ONE, FROM_IDENTIFICATION)), multiples(shift(ONE, FROM_IDENTIFICATION - 1))];

const fn multiples(factor: u32) -> [u32; 256] {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        table[byte] = multiply(byte as u32, factor);
        byte += 1;
    }
    table
}

/// Runs a CRC register over `bytes` zero bytes.
const fn shift(register: u32, bytes: usize) -> u32 {
    if bytes == 0 { register } else { shift(multiply(register, ONE >> 8), bytes - 1) }
}

/// The product of two polynomials, modulo CRC-32's.
const fn multiply(mut a: u32, b: u32) -> u32 {
    let (mut product, mut bit) = (0, 32);
    while bit > 0 {
        bit -= 1;
        product ^= a & (b >> bit & 1).wrapping_neg();
        a = (a >> 1) ^ (POLYNOMIAL & (a & 1).wrapping_neg());
    }
    product
}

/// Undoes running a CRC register over `bytes` zero bytes.
const fn unshift(mut register: u32, bytes: usize) -> u32 {
    /// Entry `i` is x^(-8 * 2^i).
    const POWERS: [u32; 17] = {
        let mut power = POLYNOMIAL << 1 | 1;
        let mut powers = [0; 17];
        let mut i = 0;
        while i < 3 + powers.len() {
            if i >= 3 {
                powers[i - 3] = power;
            }
            power = multiply(power, power);
            i += 1;
        }
        powers
    };
    let mut i = 0;
    while i < POWERS.len() {
        if bytes >> i & 1 == 1 {
            register = multiply(register, POWERS[i]);
        }
        i += 1;
    }
    register
}
