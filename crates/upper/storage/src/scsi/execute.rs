//! Doing an operation to a disk.

use std::io::{self, ErrorKind};
use std::ops::Range;

use super::decode::locate;
use super::fence::{Fence, Permit};
use super::{MAX_UNMAP_BLOCKS, MAX_UNMAP_RANGES, Operation, Sense};
use crate::Disk;
use crate::bytes::{get, put};

/// The most extents in an answer to GET LBA STATUS. Each costs system calls.
const MAX_EXTENTS: usize = 64;

/// Why an operation was not done.
#[derive(Debug)]
pub enum ExecError {
    Check(Sense),
    /// The backing file failed.
    Medium(Sense, io::Error),
    /// The command has been aborted, or the unit reset, since it arrived.
    Aborted,
}

impl From<Sense> for ExecError {
    fn from(sense: Sense) -> Self {
        Self::Check(sense)
    }
}

fn read_failed(error: io::Error) -> ExecError {
    ExecError::Medium(Sense::READ_ERROR, error)
}

fn write_failed(error: io::Error) -> ExecError {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let is_full = matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge);
    ExecError::Medium(if is_full { Sense::NO_SPACE } else { Sense::WRITE_ERROR }, error)
}

/// A logical unit, which all sessions share.
pub struct Unit {
    pub disk: Disk,
    pub fence: Fence,
}

impl Unit {
    pub fn new(disk: Disk) -> Self {
        Self { disk, fence: Fence::default() }
    }

    fn change(
        &self,
        permit: &Permit,
        work: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), ExecError> {
        // A command that waits here has changed nothing yet, so it can be aborted at once.
        self.disk.wait_until_writable().map_err(write_failed)?;
        self.fence.change(permit, work).ok_or(ExecError::Aborted)?.map_err(write_failed)
    }

    fn sync_if(&self, is_wanted: bool) -> Result<(), ExecError> {
        if is_wanted { self.disk.sync().map_err(write_failed) } else { Ok(()) }
    }

    /// Does what [`Self::execute`] does, if that takes no waiting. No write is of that kind: even
    /// one to the page cache waits when the file system is frozen or has too much to write back.
    pub fn execute_at_once(&self, operation: &Operation, buffer: &mut [u8]) -> Option<usize> {
        match *operation {
            Operation::Report(ref report) => Some(copy_report(report, buffer)),
            Operation::Read { ref range, fua: false } => {
                let into = &mut buffer[..(range.end - range.start) as usize];
                self.disk.read_cached(range.start, into).then_some(into.len())
            }
            _ => None,
        }
    }

    /// `buffer` holds `MAX_TRANSFER` bytes, and begins with the operation's data-out. Its data-in
    /// is left there, and the length of that returned.
    pub fn execute(
        &self,
        operation: &Operation,
        buffer: &mut [u8],
        permit: &Permit,
    ) -> Result<usize, ExecError> {
        let (disk, data) = (&self.disk, &buffer[..operation.data_out_len()]);
        match *operation {
            _ if self.fence.was_reset_since(permit) => return Err(ExecError::Aborted),
            Operation::Report(ref report) => return Ok(copy_report(report, buffer)),
            Operation::Read { ref range, fua } => {
                let into = &mut buffer[..(range.end - range.start) as usize];
                self.sync_if(fua)?;
                disk.read(range.start, into).map_err(read_failed)?;
                return Ok(into.len());
            }
            Operation::Write { ref range, fua } => {
                self.change(permit, || disk.write(range.start, data))?;
                self.sync_if(fua)?;
            }
            Operation::Sync => self.sync_if(true)?,
            Operation::Verify { ref range, is_whole, .. } => self.verify(range, is_whole, data)?,
            Operation::WriteSame { ref range, unmap, .. } => {
                let zeros = vec![0; disk.block_size() as usize];
                let block = if data.is_empty() { &zeros } else { data };
                self.change(permit, || match unmap && block == zeros {
                    true => disk.deallocate(range.clone()),
                    false => disk.fill(range.clone(), block),
                })?;
            }
            Operation::Unmap { .. } => {
                let mut ranges = unmap_ranges(disk, data)?.into_iter();
                self.change(permit, || ranges.try_for_each(|range| disk.deallocate(range)))?;
            }
            Operation::LbaStatus { block, allocation } => {
                return Ok(lba_status(disk, block, allocation, buffer));
            }
        }
        Ok(0)
    }

    fn verify(&self, range: &Range<u64>, is_whole: bool, data: &[u8]) -> Result<(), ExecError> {
        // It is the medium that is verified, so cached blocks are written first (SBC-3 4.15).
        self.sync_if(true)?;
        let mut stored = vec![0; (range.end - range.start) as usize];
        self.disk.read(range.start, &mut stored).map_err(read_failed)?;
        let difference = stored.iter().zip(data.iter().cycle()).position(|(a, b)| a != b);
        let Some(offset) = difference else { return Ok(()) };
        let information = is_whole.then_some(offset as u32);
        Err(Sense { information, ..Sense::MISCOMPARE }.into())
    }
}

fn copy_report(report: &[u8], buffer: &mut [u8]) -> usize {
    buffer[..report.len()].copy_from_slice(report);
    report.len()
}

/// Checks the whole parameter list of UNMAP (SBC-3 5.28.2), so that a bad one changes nothing.
fn unmap_ranges(disk: &Disk, list: &[u8]) -> Result<Vec<Range<u64>>, Sense> {
    if list.is_empty() {
        return Ok(Vec::new());
    }
    let body = list.get(8..).and_then(|body| body.get(..get(list, 2..4) as usize));
    let descriptors = body.ok_or(Sense::PARAMETER_LIST_LENGTH)?.as_chunks::<16>().0;
    let extents = descriptors.iter().map(|it| (get(it, 0..8), get(it, 8..12)));
    let ranges: Result<Vec<_>, _> = extents.clone().map(|extent| locate(disk, extent)).collect();
    let mut ranges = ranges?;
    let blocks: u64 = extents.map(|(_, count)| count).sum();
    if ranges.len() > MAX_UNMAP_RANGES || blocks > MAX_UNMAP_BLOCKS {
        return Err(Sense::INVALID_PARAMETER);
    }
    ranges.retain(|range| !range.is_empty());
    Ok(ranges)
}

/// SBC-3 5.6.2.
fn lba_status(disk: &Disk, mut block: u64, allocation: usize, buffer: &mut [u8]) -> usize {
    let room = (allocation.saturating_sub(8) / 16).clamp(1, MAX_EXTENTS);
    let mut len = 8;
    buffer[..8 + 16 * room].fill(0);
    while block < disk.blocks() && len < 8 + 16 * room {
        let (is_mapped, count) = disk.allocation(block);
        let count = count.min(u32::MAX.into());
        put(&mut buffer[len..], 0..8, block);
        put(&mut buffer[len..], 8..12, count);
        buffer[len + 12] = (!is_mapped).into();
        (block, len) = (block + count, len + 16);
    }
    put(buffer, 0..4, len as u64 - 4);
    len.min(allocation)
}
