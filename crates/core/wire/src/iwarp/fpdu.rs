//! FPDUs: length, padding, CRC32c and markers (RFC 5044 section 4).

use super::Cause;

/// The longest ULPDU that a sender may make (RFC 5044 section 3).
pub const MAX_ULPDU: usize = 64768;

const LENGTH: usize = 2;
const CRC: usize = 4;
const MARKER: usize = 4;
const PERIOD: usize = 512;
/// The bytes between two markers.
const RUN: usize = PERIOD - MARKER;

/// One direction of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    crc: bool,
    /// The bytes to go before the next marker, if there are markers.
    next_marker: Option<usize>,
}

/// The length of an FPDU without its markers.
const fn bare_len(ulpdu_len: usize) -> usize {
    (LENGTH + ulpdu_len).next_multiple_of(4) + CRC
}

#[inline]
fn crc32c(bytes: &[u8]) -> [u8; CRC] {
    crate::crc::crc32c(bytes).to_le_bytes()
}

impl Framing {
    pub fn new(crc: bool, markers: bool) -> Self {
        Self { crc, next_marker: markers.then_some(0) }
    }

    /// The length in the stream of the next FPDU, if it holds `ulpdu_len` bytes.
    #[inline]
    pub fn wire_len(&self, ulpdu_len: usize) -> usize {
        let bare = bare_len(ulpdu_len);
        bare + self.next_marker.map_or(0, |first| bare.saturating_sub(first).div_ceil(RUN) * MARKER)
    }

    /// Where the ULPDU is to be written before [`Self::seal`].
    #[inline]
    pub fn ulpdu(fpdu: &mut [u8], ulpdu_len: usize) -> &mut [u8] {
        &mut fpdu[LENGTH..][..ulpdu_len]
    }

    /// Completes the next FPDU in place. `fpdu` has [`Self::wire_len`] bytes.
    #[inline]
    pub fn seal(&mut self, fpdu: &mut [u8], ulpdu_len: usize) {
        debug_assert!(ulpdu_len <= MAX_ULPDU && fpdu.len() == self.wire_len(ulpdu_len));
        let mut end = bare_len(ulpdu_len);
        fpdu[..LENGTH].copy_from_slice(&(ulpdu_len as u16).to_be_bytes());
        fpdu[LENGTH + ulpdu_len..end].fill(0);
        for (earlier, at) in self.markers(fpdu.len()).enumerate().rev() {
            let start = at - earlier * MARKER;
            fpdu.copy_within(start..end, at + MARKER);
            fpdu[at..at + MARKER].copy_from_slice(&(self.pointer(at) as u32).to_be_bytes());
            end = start;
        }
        if self.crc {
            let (covered, crc) = fpdu.split_at_mut(fpdu.len() - CRC);
            crc.copy_from_slice(&crc32c(covered));
        }
        self.advance(fpdu.len());
    }

    /// Checks the FPDU that `stream` begins with, and closes up its markers in place. Returns its
    /// ULPDU and its length in the stream, or `None`, with nothing changed, until it is whole.
    #[inline]
    pub fn open<'a>(&mut self, stream: &'a mut [u8]) -> Result<Option<(&'a [u8], usize)>, Cause> {
        let Some(ulpdu_len) = self.ulpdu_len(stream) else { return Ok(None) };
        if ulpdu_len > MAX_ULPDU {
            return Err(Cause::MARKER_OR_LENGTH);
        }
        let len = self.wire_len(ulpdu_len);
        let Some(fpdu) = stream.get_mut(..len) else { return Ok(None) };
        if self.crc && fpdu[len - CRC..] != crc32c(&fpdu[..len - CRC]) {
            return Err(Cause::CRC);
        }
        for (earlier, at) in self.markers(len).enumerate() {
            // The first two bytes and the last two bits are reserved.
            if usize::from(u16::from_be_bytes([fpdu[at + 2], fpdu[at + 3] & !3]))
                != self.pointer(at)
            {
                return Err(Cause::MARKER_OR_LENGTH);
            }
            fpdu.copy_within(at + MARKER..len.min(at + PERIOD), at - earlier * MARKER);
        }
        self.advance(len);
        Ok(Some((Self::ulpdu(fpdu, ulpdu_len), len)))
    }

    /// Passes over the FPDU that `stream` begins with, if it is whole, and returns its length.
    pub fn skip(&mut self, stream: &[u8]) -> Option<usize> {
        let len =
            Some(self.wire_len(self.ulpdu_len(stream)?)).filter(|&len| len <= stream.len())?;
        self.advance(len);
        Some(len)
    }

    #[inline]
    fn ulpdu_len(&self, stream: &[u8]) -> Option<usize> {
        Some(u16::from_be_bytes(*stream.get(self.lead()..)?.first_chunk()?).into())
    }

    /// The offsets of the markers in the next FPDU.
    #[inline]
    fn markers(&self, len: usize) -> std::iter::StepBy<std::ops::Range<usize>> {
        (self.next_marker.unwrap_or(len)..len).step_by(PERIOD)
    }

    /// What precedes the length field: a marker that falls between FPDUs belongs to the later.
    #[inline]
    fn lead(&self) -> usize {
        if self.next_marker == Some(0) { MARKER } else { 0 }
    }

    fn pointer(&self, at: usize) -> usize {
        at.saturating_sub(self.lead())
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        if let Some(next) = &mut self.next_marker {
            *next = next.wrapping_sub(len) % PERIOD;
        }
    }
}
