//! The work that the host's stack leaves to its adapter: checksums, and cutting TCP into segments.

use etherparse::TcpHeaderSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ip::{self, Malformed, Packet, Segments};

const NEEDS_CHECKSUM: u8 = 1;
const NO_SEGMENTS: u8 = 0;
const TCP_OVER_IPV4: u8 = 1;
const TCP_OVER_IPV6: u8 = 4;

/// A `virtio_net_hdr`, which precedes each packet on the TUN device. The default leaves nothing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offload {
    flags: u8,
    segment_kind: u8,
    headers_len: u16,
    segment_len: u16,
    /// The checksum covers all from here on, and holds the sum of the pseudo-header meanwhile.
    checksum_start: u16,
    checksum_offset: u16,
}

impl Offload {
    /// For a packet that stands for several TCP segments.
    pub fn of_segments(is_ipv4: bool, segments: Segments) -> Self {
        Self {
            flags: NEEDS_CHECKSUM,
            segment_kind: if is_ipv4 { TCP_OVER_IPV4 } else { TCP_OVER_IPV6 },
            headers_len: segments.data_at as u16,
            segment_len: segments.data_len as u16,
            checksum_start: segments.tcp_at as u16,
            checksum_offset: ip::TCP_CHECKSUM_AT as u16,
        }
    }

    /// Parses a packet from the host. Unless it has yet to be cut, it gets its checksum.
    pub fn complete(self, bytes: &mut [u8]) -> Result<Packet<'_>, Malformed> {
        let (start, segments) = (self.checksum_start.into(), self.segments(bytes)?);
        if self.flags & NEEDS_CHECKSUM != 0 && segments.is_none() {
            let covered = bytes.get_mut(start..).ok_or(Malformed)?;
            // To UDP, 0 means that there is none.
            let checksum = Some(ip::checksum(&[covered])).filter(|&it| it != 0).unwrap_or(u16::MAX);
            let field = covered.get_mut(self.checksum_offset.into()..).ok_or(Malformed)?;
            *field.first_chunk_mut().ok_or(Malformed)? = checksum.to_be_bytes();
        }
        let (len, packet) = (bytes.len(), Packet::parse(bytes)?);
        if segments.is_some() && (packet.bytes.len() != len || start < packet.header_len()) {
            return Err(Malformed);
        }
        Ok(Packet { segments, ..packet })
    }

    /// `None` unless the packet holds more than one.
    fn segments(self, bytes: &[u8]) -> Result<Option<Segments>, Malformed> {
        let (tcp_at, data_len) = (usize::from(self.checksum_start), self.segment_len.into());
        match self.segment_kind {
            NO_SEGMENTS => Ok(None),
            TCP_OVER_IPV4 | TCP_OVER_IPV6 if self.flags & NEEDS_CHECKSUM != 0 && data_len > 0 => {
                let tcp = TcpHeaderSlice::from_slice(bytes.get(tcp_at..).ok_or(Malformed)?)?;
                let data_at = tcp_at + tcp.slice().len();
                Ok((bytes.len() > data_at + data_len).then_some(Segments {
                    tcp_at,
                    data_at,
                    data_len,
                }))
            }
            _ => Err(Malformed),
        }
    }
}
