//! Keeping other users off a file or block device, and keeping off one that they use.
//!
//! There are four signs of use: `flock`, QEMU's `fcntl` locks, a loop device over the file, and the
//! exclusive opening of a block device, which is how Linux holds one that is mounted.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use super::sys::{self, Extent};
use super::sysfs::{BlockDevice, Loop};

/// QEMU holds read locks on single bytes: from 100 for what it does to an image, and from 200 for
/// what others must not do.
const READS: Extent = Extent::Byte(100);
const WRITES: Extent = Extent::Byte(101);
const FORBIDS_WRITES: Extent = Extent::Byte(201);
const FORBIDS_RESIZING: Extent = Extent::Byte(203);

/// What a [`Claim`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// To serve the file beside other readers.
    Read,
    /// To serve it alone.
    Write,
    /// To overwrite or replace it. Where the file system has no locks, this does without them.
    Replace,
}

/// An open file or block device that is locked against other targets and QEMU until it is dropped.
#[derive(Debug)]
pub struct Claim {
    file: File,
    pub(super) other_writer: Option<String>,
    /// The file behind a loop device.
    _backing: Option<Box<Claim>>,
}

fn busy(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::ResourceBusy, reason.into())
}

fn locked() -> io::Error {
    busy("it is locked by another program, such as QEMU")
}

impl Claim {
    /// Opens a file or block device that exists.
    ///
    /// # Errors
    ///
    /// Those of opening it, and [`ErrorKind::ResourceBusy`] with the reason if it is in use.
    pub fn new(path: &Path, purpose: Purpose) -> io::Result<Self> {
        Self::beneath(None, path, purpose)
    }

    /// `above` is a loop device over the file that we have claimed ourselves.
    fn beneath(above: Option<&BlockDevice>, path: &Path, purpose: Purpose) -> io::Result<Self> {
        let node = fs::metadata(path)?;
        let file = match node.file_type() {
            kind if kind.is_block_device() => open_device(path, purpose)?,
            kind if kind.is_file() => open_image(path, purpose)?,
            _ => return Err(io::Error::other("it is neither a file nor a block device")),
        };
        let is_read = purpose == Purpose::Read;
        let is_written = is_read && sys::is_locked(&file, WRITES);
        let bytes: &[_] = match (is_read, is_written) {
            (true, true) => &[READS],
            (true, false) => &[READS, FORBIDS_WRITES, FORBIDS_RESIZING],
            (false, _) => &[READS, WRITES, FORBIDS_WRITES, FORBIDS_RESIZING],
        };
        // We lock before we look, so that of two who start together at least one sees the other.
        // Where these locks fail for another reason, nobody else has them either.
        let is_refused = |&byte| {
            sys::lock_shared(&file, byte).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
        };
        if bytes.iter().any(is_refused) || (!is_read && sys::is_locked(&file, Extent::Whole)) {
            return Err(locked());
        }
        let mut other_writer = is_written.then(|| "another program".into());
        for other in Loop::all().filter(|it| Some(&it.device) != above && it.is_over(&file, path)) {
            let name = other.node.display().to_string();
            if !is_read {
                return Err(busy(format!("it is mounted, or otherwise in use, through {name}")));
            } else if other.device.attribute("ro").as_deref() != Some("1") {
                other_writer = Some(name);
            }
        }
        let own = BlockDevice::of_node(&node).and_then(|device| device.as_loop());
        let backing = own.map(|own| Self::behind(&own, purpose)).transpose()?.flatten();
        Ok(Self { file, other_writer, _backing: backing.map(Box::new) })
    }

    /// A loop device over a whole file is that file by another name. Devices over parts of it may
    /// well be used side by side.
    fn behind(device: &Loop, purpose: Purpose) -> io::Result<Option<Self>> {
        let is_whole = device.offset == 0 && device.size_limit == 0;
        let Some(path) = device.file().filter(|_| is_whole) else { return Ok(None) };
        match Self::beneath(Some(&device.device), path, purpose) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                Err(busy(format!("its file is {}, and {error}", path.display())))
            }
            // The user may have been given the device, and not the file.
            claimed => Ok(claimed.ok()),
        }
    }

    /// The open file. It is writable unless the purpose is [`Purpose::Read`].
    pub fn file(&self) -> &File {
        &self.file
    }
}

fn open(path: &Path, purpose: Purpose, flags: i32) -> io::Result<File> {
    let mut options = File::options();
    options.write(purpose != Purpose::Read).custom_flags(flags);
    match options.read(true).open(path) {
        Err(error)
            if error.kind() == ErrorKind::PermissionDenied && purpose == Purpose::Replace =>
        {
            options.read(false).open(path)
        }
        opened => opened,
    }
}

fn open_image(path: &Path, purpose: Purpose) -> io::Result<File> {
    let file = open(path, purpose, 0)?;
    let outcome = if purpose == Purpose::Read { file.try_lock_shared() } else { file.try_lock() };
    match (outcome, purpose) {
        (Ok(()), _) | (Err(TryLockError::Error(_)), Purpose::Replace) => Ok(file),
        (Err(TryLockError::Error(error)), _) => Err(error),
        (_, Purpose::Replace) => Err(busy("it is being served, or is otherwise locked")),
        _ => Err(busy("it is already served, or is otherwise locked")),
    }
}

/// A device gets no `flock`, because udev holds one for a moment after each writer has closed it.
fn open_device(path: &Path, purpose: Purpose) -> io::Result<File> {
    match open(path, purpose, libc::O_EXCL) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
        opened => return opened,
    }
    // The first reader holds the device, and later ones join it.
    let has_reader = |it: &File| sys::is_locked(it, FORBIDS_WRITES) && !sys::is_locked(it, WRITES);
    let shared = (purpose == Purpose::Read).then(|| File::open(path)).transpose()?;
    shared.filter(has_reader).ok_or_else(|| busy("it is mounted or already served"))
}
