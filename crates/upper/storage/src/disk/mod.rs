//! The file or block device behind a logical unit.

mod claim;
mod identity;
mod sys;
mod sysfs;

use std::fs::File;
use std::io::{self, IoSliceMut, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};
use softverbs_os::lock;

pub use self::claim::{Claim, Purpose};
use self::identity::Identity;
use crate::{Error, Result, Serial};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
const BLOCK_SIZES: [u32; 4] = [512, 1024, 2048, 4096];
/// How much [`Disk::fill`] writes at a time.
const FILL_LEN: u64 = 1 << 20;

/// How to [open](Disk::open) a disk.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct DiskOptions {
    read_only: bool,
    block_size: Option<u32>,
}

impl DiskOptions {
    /// Writable, with blocks of 512 bytes, or of a block device's own size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the disk write-protected. The file need not be writable then.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// The size of a logical block: 512, 1024, 2048 or 4096.
    pub fn block_size(self, size: u32) -> Self {
        Self { block_size: Some(size), ..self }
    }
}

#[derive(Debug, Default)]
struct Syncs {
    /// The number of the last one that ended.
    ended: u64,
    /// Linux reports a failed write-back once and drops the data, so no later sync may succeed.
    failure: Option<Errno>,
}

/// A file or block device to be served. It holds a [`Claim`] on that until it is dropped.
#[derive(Debug)]
pub struct Disk {
    claim: Claim,
    path: PathBuf,
    size: u64,
    block_size: u32,
    is_read_only: bool,
    is_in_memory: bool,
    serial: Serial,
    has_lasting_serial: bool,
    syncs_begun: AtomicU64,
    syncs: Mutex<Syncs>,
}

impl Disk {
    /// Opens a file that exists. Its size, in whole blocks, is the disk's for good.
    ///
    /// # Errors
    ///
    /// [`Error::File`] if it is missing, is no file or block device, is smaller than a block, or
    /// is in use. A read-only disk shares its file with other readers.
    pub fn open(path: impl AsRef<Path>, options: &DiskOptions) -> Result<Self> {
        if options.block_size.is_some_and(|size| !BLOCK_SIZES.contains(&size)) {
            return Err(Error::invalid(format!("the block size must be one of {BLOCK_SIZES:?}")));
        }
        let path = path.as_ref();
        let failed = |source| Error::File { action: "serve", path: path.into(), source };
        Self::claim(path, options).map_err(failed)
    }

    fn claim(path: &Path, options: &DiskOptions) -> io::Result<Self> {
        let claim =
            Claim::new(path, if options.read_only { Purpose::Read } else { Purpose::Write })?;
        let mut file = claim.file();
        let kind = file.metadata()?.file_type();
        let block_size = match options.block_size {
            Some(size) => size,
            None if kind.is_block_device() => rustix::fs::ioctl_blksszget(file)?,
            None => BLOCK_SIZES[0],
        };
        let size = file.seek(io::SeekFrom::End(0))?;
        if size < block_size.into() {
            return Err(io::Error::other(format!("it is smaller than a block of {block_size} B")));
        }
        let identity = Identity::of(path)?;
        Ok(Self {
            is_in_memory: kind.is_file() && rustix::fs::fstatfs(file)?.f_type == TMPFS_MAGIC,
            claim,
            path: path.into(),
            size,
            block_size,
            is_read_only: options.read_only,
            serial: Serial::locally_assigned(identity.hash),
            has_lasting_serial: identity.is_lasting,
            syncs_begun: 0.into(),
            syncs: Mutex::default(),
        })
    }

    /// Gives it this serial number in place of its own. No other disk may have the same.
    #[must_use]
    pub fn with_serial(self, serial: Serial) -> Self {
        Self { serial, has_lasting_serial: true, ..self }
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How many blocks it has.
    pub fn blocks(&self) -> u64 {
        self.size / u64::from(self.block_size)
    }

    /// The size of a block.
    pub fn block_size(&self) -> u32 {
        self.block_size
    }

    /// How many bytes of the file lie past the last whole block, and are not served.
    pub fn leftover(&self) -> u64 {
        self.size % u64::from(self.block_size)
    }

    /// Whether it is write-protected.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Its serial number. An image keeps its own when it is renamed, and a copy has another.
    pub fn serial(&self) -> &Serial {
        &self.serial
    }

    /// Whether its serial number will be the same after the host has restarted.
    pub fn has_lasting_serial(&self) -> bool {
        self.has_lasting_serial
    }

    /// For a read-only disk, who was already writing to its file when it was opened.
    pub fn other_writer(&self) -> Option<&str> {
        self.claim.other_writer.as_deref()
    }

    fn file(&self) -> &File {
        self.claim.file()
    }

    pub(crate) fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file().read_exact_at(into, offset)
    }

    /// Reads without waiting for the medium, and says whether that could be done.
    pub(crate) fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        if self.is_in_memory {
            return self.read(offset, into).is_ok();
        }
        let (len, parts) = (into.len(), &mut [IoSliceMut::new(into)]);
        rustix::io::preadv2(self.file(), parts, offset, ReadWriteFlags::NOWAIT) == Ok(len)
    }

    /// Whether the file has been cut short of this many bytes.
    fn ends_before(&self, end: u64) -> bool {
        rustix::fs::seek(self.file(), SeekFrom::End(0)).is_ok_and(|len| len < end)
    }

    /// Waits while the file system is frozen, by a write of no bytes.
    pub(crate) fn wait_until_writable(&self) -> io::Result<()> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::pwrite(self.file(), &[], 0)).map(drop)?)
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        // The write would grow the file again, and the blocks that were lost would read as zeros.
        if self.ends_before(offset + data.len() as u64) {
            return Err(io::Error::other("it has shrunk"));
        }
        self.file().write_all_at(data, offset)
    }

    /// Repeats a block over a range of bytes.
    pub(crate) fn fill(&self, range: Range<u64>, block: &[u8]) -> io::Result<()> {
        let pattern = block.repeat((range.end - range.start).min(FILL_LEN) as usize / block.len());
        range.clone().step_by(FILL_LEN as usize).try_for_each(|offset| {
            self.write(offset, &pattern[..(range.end - offset).min(FILL_LEN) as usize])
        })
    }

    /// Makes a range read as zeros, and frees its space if the file system can.
    pub(crate) fn deallocate(&self, range: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::fs::fallocate(self.file(), flags, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => {
                self.fill(range, &vec![0; self.block_size as usize])
            }
            punched => Ok(punched?),
        }
    }

    /// Whether a block has space in the file, and how many blocks from it on are known to be alike.
    pub(crate) fn allocation(&self, block: u64) -> (bool, u64) {
        let (size, blocks) = (u64::from(self.block_size), self.blocks());
        let next_data = match rustix::fs::seek(self.file(), SeekFrom::Data(block * size)) {
            Ok(offset) => (offset / size).min(blocks),
            // Lost blocks must not pass for zeros, which an initiator would not even read.
            Err(Errno::NXIO) if self.ends_before(blocks * size) => return (true, blocks - block),
            Err(Errno::NXIO) => blocks,
            Err(_) => block,
        };
        if next_data > block {
            return (false, next_data - block);
        }
        let next_hole = rustix::fs::seek(self.file(), SeekFrom::Hole(block * size));
        let end = next_hole.map_or(blocks, |offset| offset.div_ceil(size));
        (true, end.clamp(block + 1, blocks) - block)
    }

    /// Makes durable all that was written before the call. Callers that wait together share a sync.
    pub(crate) fn sync(&self) -> io::Result<()> {
        let too_early = self.syncs_begun.load(SeqCst);
        let mut syncs = lock(&self.syncs);
        if syncs.ended <= too_early && !self.is_read_only {
            syncs.ended = self.syncs_begun.fetch_add(1, SeqCst) + 1;
            let failure = rustix::fs::fdatasync(self.file()).err();
            syncs.failure = syncs.failure.or(failure);
        }
        syncs.failure.map_or(Ok(()), |errno| Err(errno.into()))
    }
}
