//! The invariant CRC: a CRC-32 over the whole packet, from the IP header on, with the fields that
//! routers change set to ones (IBTA A17.3.3).

use super::Envelope;

pub const LEN: usize = 4;

/// Stands for InfiniBand's local route header.
const LRH_LEN: usize = 8;
const BTH_LEN: usize = 12;
/// The bytes of the IPv4 and UDP headers from the identification on.
const FROM_IDENTIFICATION: usize = 16 + 8;
/// CRC-32's polynomial, with x^0 in the top bit.
const POLYNOMIAL: u32 = 0xedb8_8320;

/// The ICRC of `packet`, which runs from the BTH to the padding, as it is stored.
///
/// # Panics
/// If `packet` is shorter than a BTH.
#[inline]
pub fn compute(envelope: &Envelope, packet: &[u8]) -> [u8; LEN] {
    let mut masked = [0xff; LRH_LEN + Envelope::MAX_LEN + BTH_LEN];
    let variant = Envelope { traffic_class: 0xff, hop_limit: 0xff, flow_label: !0, ..*envelope };
    let headers = masked[LRH_LEN..].first_chunk_mut().expect("the buffer has room");
    let bth = LRH_LEN + variant.encode(packet.len() + LEN, headers);
    if envelope.is_ipv4() {
        masked[LRH_LEN + 10..LRH_LEN + 12].fill(0xff);
    }
    masked[bth - 2..bth].fill(0xff);
    masked[bth..bth + BTH_LEN].copy_from_slice(&packet[..BTH_LEN]);
    masked[bth + 4] = 0xff;
    let mut crc = crc32fast::Hasher::new();
    crc.update(&masked[..bth + BTH_LEN]);
    crc.update(&packet[BTH_LEN..]);
    crc.finalize().to_le_bytes()
}

/// Checks a received datagram as far as a UDP socket allows, and returns it without its ICRC.
///
/// The IPv4 identification is covered but cannot be seen. `envelope` holds a guess at it; if that
/// is wrong, the identification is solved for and stored there, which leaves 16 bits of protection.
#[inline]
pub fn verify<'a>(envelope: &mut Envelope, datagram: &'a [u8]) -> Option<&'a [u8]> {
    let (packet, stored) = datagram.split_last_chunk::<LEN>()?;
    if packet.len() < BTH_LEN {
        return None;
    }
    let difference = u32::from_le_bytes(compute(envelope, packet)) ^ u32::from_le_bytes(*stored);
    if difference != 0 {
        // A CRC is linear: the difference is that of the two identifications, shifted along by
        // all that follows them. Shifting it back must leave those two bytes and nothing else.
        let error = unshift(difference, FROM_IDENTIFICATION + packet.len());
        let error = u16::try_from(error).ok().filter(|_| envelope.is_ipv4())?;
        envelope.identification ^= error.swap_bytes();
    }
    Some(packet)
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
fn unshift(register: u32, bytes: usize) -> u32 {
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
    let factors = POWERS.iter().enumerate().filter(|(i, _)| bytes >> i & 1 == 1);
    factors.fold(register, |register, (_, &power)| multiply(register, power))
}
