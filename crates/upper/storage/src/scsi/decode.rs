//! From a CDB to what is to be done, with every check that needs no data.

use std::ops::Range;

use super::opcode::*;
use super::{Cdb, MAX_TRANSFER, MAX_WRITE_SAME_BLOCKS, Sense, Unit, pages};
use crate::Disk;
use crate::bytes::get;

/// Normal ACA, in the control byte.
const NACA: u8 = 0x04;
/// RDPROTECT, WRPROTECT or VRPROTECT, in the second byte. The disk has no protection information.
const PROTECT: u8 = 0xe0;

/// What a command may have to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// It does not touch the medium.
    Report,
    Read,
    /// It changes the medium, or waits for the changes of others to reach it.
    Change,
}

impl Class {
    pub const COUNT: usize = 3;

    pub fn of(cdb: &Cdb) -> Self {
        match cdb[0] {
            READ_6 | READ_10 | READ_12 | READ_16 => Self::Read,
            SERVICE_ACTION_IN_16 if cdb[1] & 0x1f == GET_LBA_STATUS => Self::Read,
            WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 | WRITE_SAME_10 | WRITE_SAME_16 | UNMAP
            | VERIFY_10 | VERIFY_12 | VERIFY_16 | SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16
            | START_STOP_UNIT => Self::Change,
            _ => Self::Report,
        }
    }
}

/// A command that has passed its checks. Ranges are of bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    /// It only returns these bytes.
    Report(Vec<u8>),
    /// With `fua`, the cache is written back first.
    Read { range: Range<u64>, fua: bool },
    /// With `fua`, the cache is written back afterwards.
    Write { range: Range<u64>, fua: bool },
    /// The medium is compared with any data, which is one block to repeat unless `is_whole`.
    Verify { range: Range<u64>, is_whole: bool, data_len: usize },
    /// It writes the cache back.
    Sync,
    /// With no data, the block is zeros.
    WriteSame { range: Range<u64>, unmap: bool, data_len: usize },
    /// Its data lists the ranges.
    Unmap { data_len: usize },
    /// It returns up to `allocation` bytes on which blocks are mapped, from `block` on.
    LbaStatus { block: u64, allocation: usize },
}

impl Operation {
    /// How many bytes it needs from the initiator.
    pub fn data_out_len(&self) -> usize {
        match *self {
            Self::Write { ref range, .. } => (range.end - range.start) as usize,
            Self::Verify { data_len, .. }
            | Self::WriteSame { data_len, .. }
            | Self::Unmap { data_len } => data_len,
            _ => 0,
        }
    }

    /// Whether it can be done with a data-out buffer of this size. A write is never done in part,
    /// and of a longer buffer nobody knows which block was meant to be repeated.
    pub fn accepts_data_out(&self, offered: usize) -> bool {
        match self {
            Self::WriteSame { data_len, .. } => offered == *data_len,
            _ => offered >= self.data_out_len(),
        }
    }
}

fn valid(is_valid: bool) -> Result<(), Sense> {
    if is_valid { Ok(()) } else { Err(Sense::INVALID_FIELD) }
}

/// By the group code (SPC-4 4.2.5.1).
fn cdb_len(opcode: u8) -> Option<usize> {
    [Some(6), Some(10), Some(10), None, Some(16), Some(12), None, None][usize::from(opcode >> 5)]
}

/// The first block and the count, which lie alike in all commands of one length.
fn blocks(cdb: &Cdb) -> (u64, u64) {
    match cdb_len(cdb[0]) {
        Some(6) => (get(cdb, 1..4) & 0x1f_ffff, if cdb[4] == 0 { 256 } else { cdb[4].into() }),
        Some(10) => (get(cdb, 2..6), get(cdb, 7..9)),
        Some(12) => (get(cdb, 2..6), get(cdb, 6..10)),
        _ => (get(cdb, 2..10), get(cdb, 10..14)),
    }
}

pub(super) fn locate(disk: &Disk, (first, count): (u64, u64)) -> Result<Range<u64>, Sense> {
    let end = first.checked_add(count).filter(|&end| end <= disk.blocks());
    let size = u64::from(disk.block_size());
    end.map(|end| first * size..end * size).ok_or(Sense::OUT_OF_RANGE)
}

/// The range of a READ, WRITE or VERIFY, and its flags.
fn transfer(disk: &Disk, cdb: &Cdb) -> Result<(Range<u64>, u8), Sense> {
    let flags = if cdb_len(cdb[0]) == Some(6) { 0 } else { cdb[1] };
    valid(flags & PROTECT == 0)?;
    let range = locate(disk, blocks(cdb))?;
    valid(range.end - range.start <= MAX_TRANSFER as u64)?;
    Ok((range, flags))
}

fn report(mut data: Vec<u8>, allocation: u64) -> Operation {
    data.truncate(allocation as usize);
    Operation::Report(data)
}

/// `unit` is `None` if the LUN is not one of the target's `count`. `attention` is its pending unit
/// attention, which is taken if the command reports it.
pub fn decode(
    cdb: &Cdb,
    unit: Option<&Unit>,
    count: usize,
    attention: &mut Option<Sense>,
) -> Result<Operation, Sense> {
    let has_naca = cdb_len(cdb[0]).is_some_and(|len| cdb[len - 1] & NACA != 0);
    match cdb[0] {
        // These three work on any LUN, and pass a unit attention (SAM-5 5.11, 5.14).
        INQUIRY | REPORT_LUNS | REQUEST_SENSE if has_naca => Err(Sense::INVALID_FIELD),
        INQUIRY => Ok(report(pages::inquiry(unit, cdb[1], cdb[2])?, get(cdb, 3..5))),
        REPORT_LUNS => Ok(report(pages::luns(count, cdb[2])?, get(cdb, 6..10))),
        REQUEST_SENSE => {
            let sense = unit.map_or(Some(Sense::NO_SUCH_UNIT), |_| attention.take());
            let sense = sense.unwrap_or(Sense::NONE);
            let data =
                if cdb[1] & 1 == 0 { sense.fixed().into() } else { sense.descriptor().into() };
            Ok(report(data, cdb[4].into()))
        }
        _ => {
            let unit = unit.ok_or(Sense::NO_SUCH_UNIT)?;
            attention.take().map_or(Ok(()), Err)?;
            let operation = block_command(&unit.disk, cdb)?;
            valid(!has_naca).map(|()| operation)
        }
    }
}

fn block_command(disk: &Disk, cdb: &Cdb) -> Result<Operation, Sense> {
    Ok(match cdb[0] {
        WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 | WRITE_SAME_10 | WRITE_SAME_16 | UNMAP
            if disk.is_read_only() =>
        {
            return Err(Sense::WRITE_PROTECTED);
        }
        READ_6 | READ_10 | READ_12 | READ_16 => {
            let (range, flags) = transfer(disk, cdb)?;
            Operation::Read { range, fua: flags & FUA != 0 }
        }
        WRITE_6 | WRITE_10 | WRITE_12 | WRITE_16 => {
            let (range, flags) = transfer(disk, cdb)?;
            Operation::Write { range, fua: flags & FUA != 0 }
        }
        VERIFY_10 | VERIFY_12 | VERIFY_16 => verify(disk, cdb)?,
        SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 => {
            locate(disk, blocks(cdb)).map(|_| Operation::Sync)?
        }
        WRITE_SAME_10 | WRITE_SAME_16 => write_same(disk, cdb)?,
        UNMAP => {
            const ANCHOR: u8 = 0x01;
            valid(cdb[1] & ANCHOR == 0)?;
            Operation::Unmap { data_len: get(cdb, 7..9) as usize }
        }
        TEST_UNIT_READY => Operation::Report(Vec::new()),
        // The disk is always ready, but whoever stops it expects the cache to be written.
        START_STOP_UNIT => {
            let (has_power_condition, ejects) = (cdb[4] >> 4 != 0, cdb[4] & 0x02 != 0);
            valid(has_power_condition || !ejects).map(|()| Operation::Sync)?
        }
        MODE_SENSE_6 => report(pages::mode(disk, cdb)?, cdb[4].into()),
        MODE_SENSE_10 => report(pages::mode(disk, cdb)?, get(cdb, 7..9)),
        READ_CAPACITY_10 => Operation::Report(pages::short_capacity(disk)),
        SERVICE_ACTION_IN_16 => {
            let (block, allocation) = blocks(cdb);
            match cdb[1] & 0x1f {
                READ_CAPACITY_16 => report(pages::long_capacity(disk), allocation),
                GET_LBA_STATUS => {
                    locate(disk, (block, 1))?;
                    Operation::LbaStatus { block, allocation: allocation as usize }
                }
                _ => return Err(Sense::INVALID_FIELD),
            }
        }
        _ => return Err(Sense::INVALID_OPCODE),
    })
}

fn verify(disk: &Disk, cdb: &Cdb) -> Result<Operation, Sense> {
    let (range, flags) = transfer(disk, cdb)?;
    let len = (range.end - range.start) as usize;
    let (is_whole, data_len) = match flags >> 1 & 3 {
        0 => (false, 0),
        1 => (true, len),
        3 => (false, len.min(disk.block_size() as usize)),
        _ => return Err(Sense::INVALID_FIELD),
    };
    Ok(Operation::Verify { range, is_whole, data_len })
}

fn write_same(disk: &Disk, cdb: &Cdb) -> Result<Operation, Sense> {
    const MAY_UNMAP: u8 = 0x08;
    const NO_DATA_OUT: u8 = 0x01;
    let known = if cdb[0] == WRITE_SAME_16 { MAY_UNMAP | NO_DATA_OUT } else { MAY_UNMAP };
    let (first, count) = blocks(cdb);
    valid(cdb[1] & !known == 0 && (1..=MAX_WRITE_SAME_BLOCKS).contains(&count))?;
    Ok(Operation::WriteSame {
        range: locate(disk, (first, count))?,
        unmap: cdb[1] & MAY_UNMAP != 0,
        data_len: if cdb[1] & NO_DATA_OUT == 0 { disk.block_size() as usize } else { 0 },
    })
}
