//! What Linux says of block devices, and of the files behind loop devices.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

use super::sys;

/// sysfs counts sizes in this unit.
const SECTOR: u64 = 512;

/// A block device's folder in sysfs.
#[derive(Clone, PartialEq)]
pub struct BlockDevice(PathBuf);

impl BlockDevice {
    pub fn with_number(number: u64) -> Option<Self> {
        let link = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        fs::canonicalize(link).ok().map(Self)
    }

    /// `None` unless the file is a block device.
    pub fn of_node(node: &Metadata) -> Option<Self> {
        node.file_type().is_block_device().then(|| Self::with_number(node.rdev()))?
    }

    pub fn attribute(&self, name: &str) -> Option<String> {
        fs::read(self.0.join(name)).ok().map(|text| String::from_utf8_lossy(&text).trim().into())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.attribute(name)?.parse().ok()
    }

    /// For a partition, its disk and its offset there.
    pub fn parent(&self) -> Option<(Self, u64)> {
        Some((Self(self.0.parent()?.into()), self.number("start")? * SECTOR))
    }

    /// `None` unless it is a loop device that has a file.
    pub fn as_loop(&self) -> Option<Loop> {
        let path = fs::read(self.0.join("loop/backing_file")).ok()?;
        let node = Path::new("/dev").join(self.0.file_name()?);
        Some(Loop {
            device: self.clone(),
            path: OsStr::from_bytes(path.strip_suffix(b"\n")?).into(),
            inode: File::open(&node).ok().and_then(|device| sys::backing_inode(&device)),
            node,
            offset: self.number("loop/offset")?,
            size_limit: self.number("loop/sizelimit")?,
        })
    }
}

pub struct Loop {
    pub device: BlockDevice,
    pub node: PathBuf,
    /// It leads elsewhere if the file has lost that name, or is in another mount namespace.
    path: PathBuf,
    /// Only those who may open the device learn this.
    inode: Option<(u64, u64)>,
    pub offset: u64,
    /// It is 0 if the device reaches to the file's end.
    pub size_limit: u64,
}

fn inode(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

impl Loop {
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/sys/block").into_iter().flatten().flatten();
        entries.filter_map(|entry| BlockDevice(entry.path().canonicalize().ok()?).as_loop())
    }

    /// The path of its file, if that leads there.
    pub fn file(&self) -> Option<&Path> {
        let found = fs::metadata(&self.path).ok()?;
        self.inode.is_none_or(|known| known == inode(&found)).then_some(&self.path)
    }

    /// Whether its file is this one, which was opened by `path`.
    pub fn is_over(&self, file: &File, path: &Path) -> bool {
        let Ok(ours) = file.metadata() else { return false };
        if let Some(known) = self.inode {
            return known == inode(&ours);
        }
        let named = fs::metadata(&self.path).ok();
        if named.as_ref().is_some_and(|named| inode(named) == inode(&ours)) {
            return true;
        }
        // In a container neither the device nor the path can be followed, so we go by what a loop
        // device over our file would look like.
        let rest = ours.len().saturating_sub(self.offset);
        let size = if self.size_limit == 0 { rest } else { rest.min(self.size_limit) };
        let (is_hidden, has_our_name) =
            (named.is_none(), self.path.file_name() == path.file_name());
        ours.is_file()
            && (is_hidden || has_our_name)
            && self.device.number("size") == Some(size / SECTOR)
            && sys::has_other_openers(file).unwrap_or(is_hidden && has_our_name)
    }
}
