//! What the disk says about itself: inquiry data, mode pages, its capacity and the list of LUNs.

use super::opcode::MODE_SENSE_10;
use super::{
    Cdb, Lun, MAX_TRANSFER, MAX_UNMAP_BLOCKS, MAX_UNMAP_RANGES, MAX_WRITE_SAME_BLOCKS, Sense, Unit,
};
use crate::Disk;
use crate::bytes::put;

const VENDOR: &[u8; 8] = b"SOFTVERB";
const PRODUCT: &[u8; 16] = b"softverbs disk  ";
const REVISION: &[u8; 4] = b"0001";
/// SAM-5, SPC-4 and SBC-3.
const STANDARDS: [u16; 3] = [0x00a0, 0x0460, 0x04c0];
/// File systems free space in pieces of this size.
const UNMAP_GRANULE: u64 = 4096;

pub fn inquiry(unit: Option<&Unit>, flags: u8, page: u8) -> Result<Vec<u8>, Sense> {
    match (flags & 3, page) {
        (0, 0) => Ok(standard_inquiry(unit.is_some())),
        (1, _) => vital_product_data(unit.ok_or(Sense::NO_SUCH_UNIT)?, page),
        _ => Err(Sense::INVALID_FIELD),
    }
}

/// SPC-4 6.6.2.
fn standard_inquiry(exists: bool) -> Vec<u8> {
    const LEN: u8 = 96;
    let (spc_4, hierarchical_format_2, queues_commands) = (0x06, 0x12, 0x02);
    let kind = if exists { 0x00 } else { 0x7f };
    let head = [kind, 0, spc_4, hierarchical_format_2, LEN - 5, 0, 0, queues_commands];
    let mut data = [&head[..], VENDOR, PRODUCT, REVISION].concat();
    data.resize(58, 0);
    data.extend(STANDARDS.iter().flat_map(|standard| standard.to_be_bytes()));
    data.resize(LEN.into(), 0);
    data
}

/// SPC-4 7.8 and SBC-3 6.6.
fn vital_product_data(unit: &Unit, page: u8) -> Result<Vec<u8>, Sense> {
    let serial = unit.disk.serial().as_str().as_bytes();
    let body = match page {
        0x00 => vec![0x00, 0x80, 0x83, 0xb0, 0xb1, 0xb2],
        0x80 => serial.into(),
        0x83 => {
            let (naa, text_len) = (unit.disk.serial().naa(), VENDOR.len() + serial.len());
            let heads = [[0x01, 0x03, 0, naa.len() as u8], [0x02, 0x01, 0, text_len as u8]];
            [&heads[0][..], &naa, &heads[1], VENDOR, serial].concat()
        }
        0xb0 => block_limits(&unit.disk).split_off(4),
        0xb1 => vec![0; 60],
        // Thin, with UNMAP and both WRITE SAMEs; unmapped blocks read as zeros.
        0xb2 => vec![0, 0xe4, 0x02, 0],
        _ => return Err(Sense::INVALID_FIELD),
    };
    Ok([vec![0, page, 0, body.len() as u8], body].concat())
}

fn block_limits(disk: &Disk) -> Vec<u8> {
    let size = u64::from(disk.block_size());
    let mut page = vec![0; 64];
    page[4] = 0x01; // WRITE SAME must name a count
    put(&mut page, 8..12, MAX_TRANSFER as u64 / size);
    put(&mut page, 12..16, MAX_TRANSFER as u64 / size);
    put(&mut page, 20..24, MAX_UNMAP_BLOCKS);
    put(&mut page, 24..28, MAX_UNMAP_RANGES as u64);
    put(&mut page, 28..32, (UNMAP_GRANULE / size).max(1));
    put(&mut page, 36..44, MAX_WRITE_SAME_BLOCKS);
    page
}

pub fn luns(count: usize, selection: u8) -> Result<Vec<u8>, Sense> {
    let count = match selection {
        0 | 2 => count,
        1 => 0, // only the well-known units
        _ => return Err(Sense::INVALID_FIELD),
    };
    let luns = (0..count as u16).filter_map(Lun::new).map(Lun::to_wire);
    Ok([(8 * count as u64) << 32].into_iter().chain(luns).flat_map(u64::to_be_bytes).collect())
}

pub fn short_capacity(disk: &Disk) -> Vec<u8> {
    let last = u32::try_from(disk.blocks() - 1).unwrap_or(u32::MAX);
    [last.to_be_bytes(), disk.block_size().to_be_bytes()].concat()
}

pub fn long_capacity(disk: &Disk) -> Vec<u8> {
    let mut data = vec![0; 32];
    put(&mut data, 0..8, disk.blocks() - 1);
    put(&mut data, 8..12, disk.block_size().into());
    data[14] = 0xc0; // thin, and unmapped blocks read as zeros
    data
}

/// The write cache is on: it is the host's page cache.
const CACHING: [u8; 20] = [0x08, 18, 0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// Each session has its own task set, simple commands may overtake each other, and those that
/// another session aborts end in TASK ABORTED.
const CONTROL: [u8; 12] = [0x0a, 10, 0x20, 0x10, 0, 0x40, 0, 0, 0xff, 0xff, 0, 0];

/// SPC-4 6.13 and 6.14.
pub fn mode(disk: &Disk, cdb: &Cdb) -> Result<Vec<u8>, Sense> {
    let (changeable, saved) = (1, 3);
    let control = cdb[2] >> 6;
    let pages: &[&[u8]] = match (cdb[2] & 0x3f, cdb[3]) {
        _ if control == saved => return Err(Sense::SAVING_UNSUPPORTED),
        (0x08, 0 | 0xff) => &[&CACHING],
        (0x0a, 0 | 0xff) => &[&CONTROL],
        (0x3f, 0 | 0xff) => &[&CACHING, &CONTROL],
        _ => return Err(Sense::INVALID_FIELD),
    };
    let is_ten = cdb[0] == MODE_SENSE_10;
    let descriptor = block_descriptor(disk, cdb[1] & 0x08 != 0, is_ten && cdb[1] & 0x10 != 0);
    // Write protection, and that FUA works.
    let traits = u8::from(disk.is_read_only()) << 7 | 0x10;
    let (len, is_long) = (descriptor.len() as u8, u8::from(descriptor.len() == 16));
    let mut data =
        if is_ten { vec![0, 0, 0, traits, is_long, 0, 0, len] } else { vec![0, 0, traits, len] };
    data.extend(descriptor);
    for page in pages {
        data.extend(&page[..2]);
        data.extend(page[2..].iter().map(|&byte| if control == changeable { 0 } else { byte }));
    }
    let (width, total) = (1 + usize::from(is_ten), data.len());
    put(&mut data, 0..width, (total - width) as u64);
    Ok(data)
}

fn block_descriptor(disk: &Disk, is_disabled: bool, is_long: bool) -> Vec<u8> {
    let (blocks, size) = (disk.blocks(), disk.block_size());
    match (is_disabled, is_long) {
        (true, _) => Vec::new(),
        (false, true) => [blocks, size.into()].map(u64::to_be_bytes).concat(),
        (false, false) => {
            [blocks.try_into().unwrap_or(u32::MAX), size].map(u32::to_be_bytes).concat()
        }
    }
}
