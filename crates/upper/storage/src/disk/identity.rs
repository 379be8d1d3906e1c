//! A disk's serial number, when the user gives none.
//!
//! Initiators take disks with one identity for paths to one disk, and write to either. So it comes
//! only from what no other disk has, and where nothing of that kind lasts, it does not last either.
//! It is derived and not stored, because whatever is stored in or beside an image is copied with it.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{FsWord, StatVfsMountFlags, XattrFlags};
use softverbs_os::random;

use super::sys;
use super::sysfs::BlockDevice;
use crate::bytes::fingerprint;

const NFS_MAGIC: FsWord = 0x6969;
/// FAT and exFAT number a file anew each time that it is read from the disk.
const FAT_MAGICS: [FsWord; 2] = [0x4d44, 0x2011_bab0];
const NONCE_ATTRIBUTE: &str = "user.softverbs.nonce";

/// Where the drivers show a device's identifier: NVMe, SCSI, the device mapper, RAID, MMC, virtio.
const IDENTIFIERS: [&str; 6] =
    ["wwid", "device/wwid", "dm/uuid", "md/uuid", "device/cid", "serial"];

pub struct Identity {
    pub hash: u64,
    /// Whether it is the same after the host has restarted.
    pub is_lasting: bool,
}

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        let node = fs::metadata(path)?;
        if !node.file_type().is_block_device() {
            return Self::of_image(path, &node);
        }
        let device = BlockDevice::of_node(&node);
        let host = fs::read("/etc/machine-id").unwrap_or_default();
        Ok(device.as_ref().and_then(|it| Self::of_device(it, &host)).unwrap_or_else(|| {
            // Linux counts up this number whenever a device gets another medium.
            let whole = device.map(|it| it.parent().map_or(it, |(parent, _)| parent));
            let medium = whole.and_then(|it| it.attribute("diskseq")?.parse().ok());
            Self::for_this_boot(node.rdev(), medium.unwrap_or_else(random))
        }))
    }

    fn for_this_boot(device: u64, number: u64) -> Self {
        let boot = fs::read("/proc/sys/kernel/random/boot_id");
        let boot = boot.unwrap_or_else(|_| random().to_be_bytes().into());
        let hash = fingerprint(&[&boot, &device.to_be_bytes(), &number.to_be_bytes()]);
        Self { hash, is_lasting: false }
    }

    fn part(self, offset: u64, len: u64) -> Self {
        let [whole, offset, len] = [self.hash, offset, len].map(u64::to_be_bytes);
        Self { hash: fingerprint(&[&whole, &offset, &len]), ..self }
    }

    /// `host` tells apart identifiers that every virtual machine may have, such as `QM00001`.
    fn of_device(device: &BlockDevice, host: &[u8]) -> Option<Self> {
        if let Some((parent, offset)) = device.parent() {
            return Some(Self::of_device(&parent, host)?.part(offset, 0));
        }
        if let Some(device) = device.as_loop() {
            let (file, part) = (Self::of(device.file()?).ok()?, (device.offset, device.size_limit));
            return Some(if part == (0, 0) { file } else { file.part(part.0, part.1) });
        }
        let is_set = |text: &String| text.contains(|c: char| c.is_alphanumeric() && c != '0');
        let read = |name| Some((name, device.attribute(name).filter(is_set)?));
        let (name, text) = IDENTIFIERS.into_iter().find_map(read)?;
        let is_local = name == "serial" || ["t10.", "nvme."].iter().any(|it| text.starts_with(it));
        let hash = fingerprint(&[text.as_bytes(), if is_local { host } else { &[] }]);
        Some(Self { hash, is_lasting: true })
    }

    /// The inode tells an image from the others of its file system, and its birth from those that
    /// had the inode before. The file system and its device tell it from its snapshots.
    fn of_image(path: &Path, node: &Metadata) -> io::Result<Self> {
        let (kind, volume) = (rustix::fs::statfs(path)?.f_type, rustix::fs::statvfs(path)?);
        // A short identifier is only the device's number, which the next boot may change.
        let volume_id = if volume.f_fsid >> 32 == 0 { 0 } else { volume.f_fsid };
        let device = BlockDevice::with_number(node.dev()).and_then(|it| Self::of_device(&it, &[]));
        let device = device.filter(|it| it.is_lasting).map(|it| it.hash);

        let born =
            || node.created().ok()?.duration_since(UNIX_EPOCH).ok().filter(|it| !it.is_zero());
        let is_fixed = device.is_some() && volume.f_flag.contains(StatVfsMountFlags::RDONLY);
        let birth = (kind == NFS_MAGIC).then(|| sys::file_handle(path)).flatten();
        let birth = birth
            .or_else(|| born().map(|time| time.as_nanos().to_be_bytes().into()))
            .or_else(|| nonce(path))
            .or_else(|| is_fixed.then(Vec::new));
        let Some(birth) = birth else { return Ok(Self::for_this_boot(node.dev(), node.ino())) };
        let numbers = [node.ino(), volume_id, device.unwrap_or(0)].map(u64::to_be_bytes);
        let hash = fingerprint(&[&birth, numbers.as_flattened()]);
        Ok(Self { hash, is_lasting: !FAT_MAGICS.contains(&kind) })
    }
}

/// Stands for the time of birth where a file system keeps none. A copy that takes the attribute
/// along still has another inode.
fn nonce(path: &Path) -> Option<Vec<u8>> {
    // This fails if the file has the attribute already, or cannot have it.
    let _ =
        rustix::fs::setxattr(path, NONCE_ATTRIBUTE, &random().to_be_bytes(), XattrFlags::CREATE);
    let mut nonce = [0; 8];
    rustix::fs::getxattr(path, NONCE_ATTRIBUTE, &mut nonce).ok().map(|_| nonce.into())
}
