//! A remote disk as bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use softverbs::{Device, SharedRegion};

use super::{Data, InitiatorOptions, Reply, Session};
use crate::bytes::{get, put};
use crate::error::require;
use crate::scsi::Cdb;
use crate::scsi::opcode::*;
use crate::{Error, Lun, MAX_TRANSFER, Residual, Result, Sense, Status, Url};

/// How often a command is sent while the target answers BUSY or with a unit attention, and how long
/// a busy target is given.
const ATTEMPTS: u32 = 16;
const BUSY_PAUSE: Duration = Duration::from_millis(5);

enum Transfer<'a> {
    Read(&'a mut [u8]),
    Write { data: &'a [u8], fua: bool },
}

/// One LUN of a target, read and written at any offset.
///
/// A long transfer is cut into commands that are queued together. Part of a block is written by
/// reading the block first, which is not atomic against other initiators.
#[derive(Debug)]
pub struct RemoteDisk {
    session: Session,
    lun: Lun,
    blocks: u64,
    block_size: usize,
    max_transfer: usize,
    max_unmap_blocks: u64,
    is_read_only: bool,
}

/// Whether a command is worth sending again, after any pause that this has made.
fn should_retry(reply: &Reply, attempt: u32) -> bool {
    let is_busy = [Status::BUSY, Status::TASK_SET_FULL].contains(&reply.status);
    if is_busy {
        std::thread::sleep(BUSY_PAUSE * attempt);
    }
    let is_transient =
        reply.status == Status::TASK_ABORTED || reply.sense.is_some_and(Sense::is_unit_attention);
    attempt < ATTEMPTS && (is_busy || is_transient)
}

fn long_cdb(opcode: u8, flags: u8, block: u64, count: usize) -> Cdb {
    let mut cdb = [0; 16];
    (cdb[0], cdb[1]) = (opcode, flags);
    put(&mut cdb, 2..10, block);
    put(&mut cdb, 10..14, count as u64);
    cdb
}

impl RemoteDisk {
    /// Logs in, and learns the disk's size and limits.
    ///
    /// # Errors
    ///
    /// Those of [`Session::connect`]; [`Error::InvalidInput`] if the LUN is not a disk.
    pub fn open(device: &Device, url: &Url, options: &InitiatorOptions) -> Result<Self> {
        let mut disk = Self {
            session: Session::connect(device, url, options)?,
            lun: url.lun,
            blocks: 0,
            block_size: 0,
            max_transfer: MAX_TRANSFER,
            max_unmap_blocks: 0,
            is_read_only: false,
        };
        match disk.command(&[INQUIRY, 0, 0, 0, 36], Data::In(36))?.first() {
            Some(0) => {}
            Some(1..0x20) => return Err(Error::invalid(format!("LUN {} is not a disk", url.lun))),
            _ => return Err(Error::invalid(format!("the target has no LUN {}", url.lun))),
        }
        disk.learn_capacity()?;
        let mode = disk.optional(&[MODE_SENSE_6, 0x08, 0x3f, 0, 192], 192)?;
        disk.is_read_only = mode.get(2).is_some_and(|traits| traits & 0x80 != 0);
        let limits = disk.optional(&[INQUIRY, 1, 0xb0, 0, 64], 64)?;
        let limit =
            |field: Range<usize>| if limits.len() < field.end { 0 } else { get(&limits, field) };
        let own = MAX_TRANSFER / disk.block_size;
        let blocks = if limit(8..12) == 0 { own } else { own.min(limit(8..12) as usize) };
        (disk.max_transfer, disk.max_unmap_blocks) = (blocks * disk.block_size, limit(20..24));
        Ok(disk)
    }

    fn learn_capacity(&mut self) -> Result<()> {
        let long = self.optional(&long_cdb(SERVICE_ACTION_IN_16, READ_CAPACITY_16, 0, 32), 32)?;
        let (last, size) = if long.len() >= 12 {
            (get(&long, 0..8), get(&long, 8..12))
        } else {
            let short = self.command(&[READ_CAPACITY_10], Data::In(8))?;
            require(short.len() == 8, "the disk's capacity is cut short")?;
            (get(&short, 0..4), get(&short, 4..8))
        };
        let bytes = last.checked_add(1).and_then(|blocks| blocks.checked_mul(size));
        let is_possible = bytes.is_some() && (1..=MAX_TRANSFER as u64).contains(&size);
        require(is_possible, "the disk's capacity is impossible")?;
        (self.blocks, self.block_size) = (last + 1, size as usize);
        Ok(())
    }

    fn command(&mut self, cdb: &[u8], data: Data<'_>) -> Result<Vec<u8>> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let reply = self.session.execute(self.lun, cdb, data)?;
            if !should_retry(&reply, attempt) {
                return reply.into_data();
            }
        }
    }

    /// Returns nothing if the disk lacks the command or the page.
    fn optional(&mut self, cdb: &[u8], len: usize) -> Result<Vec<u8>> {
        match self.command(cdb, Data::In(len)) {
            Err(Error::Command {
                sense: Some(Sense::INVALID_OPCODE | Sense::INVALID_FIELD),
                ..
            }) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.blocks * self.block_size as u64
    }

    /// The size of a logical block.
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// Whether it is write-protected.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Its session, for other commands.
    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.size()) {
            return Ok(());
        }
        Err(Error::invalid(format!("{len} bytes at {offset} overrun a disk of {}", self.size())))
    }

    /// Cuts `len` bytes at `offset` into part of a block, whole blocks, and part of a block. Each
    /// piece comes with its offset.
    fn pieces(&self, offset: u64, len: usize) -> Result<Vec<(u64, Range<usize>)>> {
        self.check_range(offset, len as u64)?;
        let size = self.block_size;
        let head = len.min((offset.next_multiple_of(size as u64) - offset) as usize);
        let tail = len - (len - head) % size;
        let pieces = [0..head, head..tail, tail..len].into_iter().filter(|it| !it.is_empty());
        Ok(pieces.map(|piece| (offset + piece.start as u64, piece)).collect())
    }

    /// The offset of the block that holds a byte, its contents, and the byte's place in them.
    fn block_around(&mut self, offset: u64) -> Result<(u64, Vec<u8>, usize)> {
        let (skip, mut block) = (offset % self.block_size as u64, vec![0; self.block_size]);
        self.transfer(offset - skip, Transfer::Read(&mut block))?;
        Ok((offset - skip, block, skip as usize))
    }

    /// Fills `into` from the disk.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] if the bytes are not all on the disk, [`Error::Command`] if it fails,
    /// or why the session has ended.
    pub fn read_at(&mut self, offset: u64, into: &mut [u8]) -> Result<()> {
        for (at, piece) in self.pieces(offset, into.len())? {
            let into = &mut into[piece];
            if into.len() >= self.block_size {
                self.transfer(at, Transfer::Read(into))?;
            } else {
                let (_, block, skip) = self.block_around(at)?;
                into.copy_from_slice(&block[skip..skip + into.len()]);
            }
        }
        Ok(())
    }

    /// Writes `data`, which may stay in the target's cache until a [flush](Self::flush).
    ///
    /// # Errors
    ///
    /// Those of [`Self::read_at`]. After the last two, any part of the data may have been written.
    pub fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.write(offset, data, false)
    }

    /// Like [`Self::write_at`], with FUA: the data is durable once this returns.
    ///
    /// # Errors
    ///
    /// Those of [`Self::write_at`].
    pub fn write_through_at(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.write(offset, data, true)
    }

    fn write(&mut self, offset: u64, data: &[u8], fua: bool) -> Result<()> {
        for (at, piece) in self.pieces(offset, data.len())? {
            let data = &data[piece];
            if data.len() >= self.block_size {
                self.transfer(at, Transfer::Write { data, fua })?;
            } else {
                let (start, mut block, skip) = self.block_around(at)?;
                block[skip..skip + data.len()].copy_from_slice(data);
                self.transfer(start, Transfer::Write { data: &block, fua })?;
            }
        }
        Ok(())
    }

    /// Moves whole blocks. After a failure it still waits for the commands that it has sent.
    fn transfer(&mut self, offset: u64, mut transfer: Transfer<'_>) -> Result<()> {
        let len = match &transfer {
            Transfer::Read(into) => into.len(),
            Transfer::Write { data, .. } => data.len(),
        };
        let (size, most) = (self.block_size, self.max_transfer);
        let piece = |start: usize| (start..len.min(start + most), 1);
        let mut unsent: Vec<_> = (0..len).step_by(most).rev().map(piece).collect();
        let (mut sent, mut outcome) = (HashMap::<_, (Range<usize>, _)>::new(), Ok(()));
        loop {
            while outcome.is_ok()
                && sent.len() < self.session.queue_depth()
                && let Some((piece, attempt)) = unsent.pop()
            {
                let (opcode, flags, data) = match &transfer {
                    Transfer::Read(_) => (READ_16, 0, Data::In(piece.len())),
                    Transfer::Write { data, fua } => {
                        (WRITE_16, if *fua { FUA } else { 0 }, Data::Out(&data[piece.clone()]))
                    }
                };
                let block = (offset + piece.start as u64) / size as u64;
                let cdb = long_cdb(opcode, flags, block, piece.len() / size);
                sent.insert(self.session.submit(self.lun, &cdb, data)?, (piece, attempt));
            }
            if sent.is_empty() {
                return outcome;
            }
            let mut place = |tag, data: &SharedRegion| match (&mut transfer, sent.get(&tag)) {
                (Transfer::Read(into), Some((piece, _))) if piece.len() == data.len() => {
                    data.read_at(0, &mut into[piece.clone()]);
                    true
                }
                _ => false,
            };
            let reply = self.session.wait_for(|tag| sent.contains_key(&tag), &mut place)?;
            let Some((piece, attempt)) = sent.remove(&reply.tag) else { continue };
            if should_retry(&reply, attempt) {
                unsent.push((piece, attempt + 1));
                continue;
            }
            let is_whole = matches!(reply.residual, Residual::None | Residual::Underflow(0));
            let data = reply.into_data().and_then(|data| {
                require(is_whole, "the disk moved only part of the data").map(|()| data)
            });
            if let (Ok(data), Transfer::Read(into)) = (&data, &mut transfer)
                && !data.is_empty()
            {
                into[piece].copy_from_slice(data);
            }
            outcome = outcome.and(data.map(drop));
        }
    }

    /// Makes all completed writes durable.
    ///
    /// # Errors
    ///
    /// [`Error::Command`] if the disk cannot, or why the session has ended.
    pub fn flush(&mut self) -> Result<()> {
        self.command(&[SYNCHRONIZE_CACHE_10], Data::None).map(drop)
    }

    /// Tells the disk that a range of bytes is no longer needed. Ours then reads it as zeros.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] unless the range is of whole blocks and the disk has UNMAP, and those
    /// of [`Self::flush`].
    pub fn unmap(&mut self, offset: u64, len: u64) -> Result<()> {
        self.check_range(offset, len)?;
        let (size, most) = (self.block_size as u64, self.max_unmap_blocks);
        if most == 0 || !offset.is_multiple_of(size) || !len.is_multiple_of(size) {
            return Err(Error::invalid(
                "the disk has no UNMAP, or the range is not of whole blocks",
            ));
        }
        let end = (offset + len) / size;
        for block in (offset / size..end).step_by(most as usize) {
            let mut list = [0; 24];
            (list[1], list[3]) = (22, 16);
            put(&mut list, 8..16, block);
            put(&mut list, 16..20, most.min(end - block));
            self.command(&[UNMAP, 0, 0, 0, 0, 0, 0, 0, list.len() as u8], Data::Out(&list))?;
        }
        Ok(())
    }

    /// Logs out. It does not flush.
    ///
    /// # Errors
    ///
    /// Those of [`Session::log_out`].
    pub fn close(self) -> Result<()> {
        self.session.log_out()
    }
}
