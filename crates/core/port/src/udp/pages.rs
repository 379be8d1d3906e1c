//! One huge page, and the pipe by which parts of it get into a socket.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};
use softverbs_os::mapping::View;
use softverbs_os::{self as os, Fd};
use softverbs_volatile::VolatileSliceMut;

/// For the whole process.
const MAX_COUNT: usize = 4;
/// One copy in so many goes the slower way.
const TRIAL_INTERVAL: u32 = 32;

static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Linux splices into a segmented send by the same code as it copies since 6.5.
static KERNEL_SPLICES: LazyLock<bool> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|it| it.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6), Some(5))
});

/// Dropping it leaves to the kernel what that still refers to.
pub(crate) struct Pages {
    view: View,
    pub reader: Fd,
    writer: Fd,
    /// The nanoseconds that a KiB has lately taken through the caches, and past them.
    costs: [u64; 2],
    fills: u32,
}

impl Pages {
    pub const LEN: usize = 2 << 20;

    /// The pipe will hold `slot_len` bytes. `None` if the process has enough of them, or the system
    /// cannot make one.
    pub fn new(slot_len: usize) -> Option<Self> {
        if !*KERNEL_SPLICES || COUNT.load(Relaxed) >= MAX_COUNT {
            return None;
        }
        let (reader, writer) = Fd::open_several(|adopt| {
            let (reader, writer) =
                pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            Some((adopt(reader), adopt(writer)))
        })?;
        pipe::fcntl_setpipe_size(&writer, slot_len).ok()?;
        let view = View::huge(Self::LEN).ok()?;
        COUNT.fetch_add(1, Relaxed);
        Some(Self { view, reader, writer, costs: [64; 2], fills: 0 })
    }

    /// Copies `bytes` to `offset`. The receiver has last read those lines, so unless it shares our cache
    /// it is faster to bypass the caches. Now and then the slower way is timed again.
    pub fn fill(&mut self, offset: usize, bytes: &[u8]) {
        self.fills = self.fills.wrapping_add(1);
        let bypasses =
            (self.costs[1] <= self.costs[0]) != self.fills.is_multiple_of(TRIAL_INTERVAL);
        let (mut slot, began) = (VolatileSliceMut::from(self.slot(offset, bytes.len())), os::now());
        if bypasses {
            slot.copy_past_caches(bytes)
        } else {
            slot.copy_from(bytes)
        }
        let cost = ((os::now() - began).as_nanos() as u64) * 1024 / bytes.len().max(1) as u64;
        // One copy that was interrupted says little.
        let mean = &mut self.costs[usize::from(bypasses)];
        *mean = (3 * *mean + cost.min(2 * *mean + 16)) / 4;
    }

    /// Puts what has been filled into the pipe, and returns whether all of it is there.
    pub fn queue(&mut self, offset: usize, len: usize) -> bool {
        let bytes = IoSliceRaw::from_slice(self.slot(offset, len));
        // SAFETY: the writing end of a pipe only reads the bytes.
        unsafe { pipe::vmsplice(&self.writer, &[bytes], SpliceFlags::NONBLOCK) == Ok(len) }
    }

    fn slot<'a>(&self, offset: usize, len: usize) -> &'a mut [u8] {
        assert!(offset + len <= Self::LEN);
        // SAFETY: it lies within our private pages, which the kernel only reads. Both callers have
        // `self` to themselves, and drop the slice before they return.
        unsafe { std::slice::from_raw_parts_mut(self.view.start().add(offset), len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}
