//! One huge page, and the pipe by which parts of it get into a socket.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};
use softverbs_os::Fd;
use softverbs_os::mapping::View;
use softverbs_volatile::VolatileSliceMut;

/// For the whole process.
const MAX_COUNT: usize = 4;

static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Linux splices into a segmented send by the same code as it copies since 6.5.
static KERNEL_SPLICES: LazyLock<bool> = LazyLock::new(|| {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|it| it.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6), Some(5))
});

/// Dropping it leaves to the kernel what that still refers to.
pub(super) struct Pages {
    view: View,
    pub reader: Fd,
    writer: Fd,
}

impl Pages {
    pub const LEN: usize = 2 << 20;
    /// The pipe holds one slot.
    pub const SLOT_LEN: usize = 64 << 10;

    /// `None` if the process has enough of them, or the system cannot make one.
    pub fn new() -> Option<Self> {
        if !*KERNEL_SPLICES || COUNT.load(Relaxed) >= MAX_COUNT {
            return None;
        }
        let (reader, writer) = Fd::open_several(|adopt| {
            let (reader, writer) =
                pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            Some((adopt(reader), adopt(writer)))
        })?;
        pipe::fcntl_setpipe_size(&writer, Self::SLOT_LEN).ok()?;
        let view = View::huge(Self::LEN).ok()?;
        COUNT.fetch_add(1, Relaxed);
        Some(Self { view, reader, writer })
    }

    /// Copies `bytes` to `offset`. The receiver has last read those lines, and would give them up one by one.
    pub fn fill(&mut self, offset: usize, bytes: &[u8]) {
        VolatileSliceMut::from(self.slot(offset, bytes.len())).copy_past_caches(bytes);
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
