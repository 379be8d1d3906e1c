//! How the long payloads of a stream are stored into a ring.
//!
//! Ordinary stores take each cache line from the reader's processor, which then takes it back. Where the
//! two share no cache, it is half as fast again to store past the caches, into memory.

use softverbs_os as os;
use softverbs_volatile::VolatileSliceMut;

use crate::choice::Choice;
use crate::data_area::{DataArea, LINE};

/// The clock is read once for this many bytes.
const BYTES_PER_LOOK: u32 = 64 << 10;

#[derive(Default)]
pub(crate) struct PayloadStores {
    /// The second way bypasses the caches.
    choice: Choice,
    unnoted: u32,
    /// Where a payload is put together before it goes that way.
    staging: Vec<u8>,
}

impl PayloadStores {
    /// Waiting for shorter payloads to reach memory would cost what it saves.
    pub const SHORTEST: u32 = 2 << 10;

    /// Has `fill` supply the `len` bytes at `to`.
    ///
    /// # Safety
    /// They must be a payload's room in a data area, which nobody else in this process is using.
    #[inline(always)]
    pub unsafe fn fill<E>(
        &mut self,
        (to, len): (*mut u8, u32),
        is_of_stream: bool,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let staged = if len >= Self::SHORTEST && is_of_stream { self.stage(len) } else { None };
        // SAFETY: either is room for `len` bytes. A hostile peer could write to the ring too, which
        // would garble only bytes that are sent to it.
        fill(unsafe { VolatileSliceMut::from_raw_parts(staged.unwrap_or(to), len as usize) })?;
        if staged.is_some() {
            // SAFETY: a payload's room is whole cache lines.
            unsafe { store_past_caches(to, &self.staging) };
        }
        Ok(())
    }

    #[inline(never)]
    fn stage(&mut self, len: u32) -> Option<*mut u8> {
        self.unnoted += len;
        if cfg!(target_arch = "x86_64") && self.unnoted >= BYTES_PER_LOOK {
            self.choice.note_start(self.unnoted, DataArea::LEN as u32, os::now());
        }
        self.unnoted *= u32::from(self.unnoted < BYTES_PER_LOOK);
        self.choice.takes_second().then(|| {
            self.staging.resize((len as usize).next_multiple_of(LINE), 0);
            self.staging.as_mut_ptr()
        })
    }
}

/// Later stores are seen after these.
///
/// # Safety
/// `to` must be the start of as many cache lines as `lines` fills.
#[inline(never)]
unsafe fn store_past_caches(to: *mut u8, lines: &[u8]) {
    // SAFETY: each load lies in `lines`, and each store is aligned and lies in the room at `to`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        for (at, bytes) in lines.as_chunks::<16>().0.iter().enumerate() {
            _mm_stream_si128(to.cast::<__m128i>().add(at), _mm_loadu_si128(bytes.as_ptr().cast()));
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (to, lines);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_payload_is_the_same_when_it_is_stored_past_the_caches() {
        #[repr(align(64))]
        struct Room([u8; 4096]);
        let (mut stores, mut room) = (PayloadStores::default(), Room([0; _]));
        stores.choice.note_failure(os::now());
        let data: Vec<u8> = (0..3001).map(|at| (at % 251) as u8).collect();
        let fill = |mut into: VolatileSliceMut<'_>| {
            into.copy_from(&data);
            Ok::<(), ()>(())
        };
        // SAFETY: the room is ours, and of whole cache lines.
        unsafe { stores.fill((room.0.as_mut_ptr(), 3001), true, fill) }.unwrap();
        assert_eq!((&room.0[..3001], stores.staging.len()), (&data[..], 3008));
    }
}
