//! Changing what a mount namespace shows, without touching the files of the machine.
//!
//! Paths go to the kernel through `rustix`, since the C library's functions may be our preload's, which
//! would answer for the very paths that are being made.

use std::ffi::{CString, OsStr, OsString, c_ulong};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Dir, FileType, Mode, OFlags};

use super::check;

fn mount(source: &Path, target: &Path, kind: &str, flags: c_ulong, data: &str) -> io::Result<()> {
    let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let (source, target) = (text(source)?, text(target)?);
    let (kind, data) = (CString::new(kind)?, CString::new(data)?);
    // SAFETY: all four are C strings.
    check(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, data.as_ptr().cast())
    })
}

/// Shows `source`, with what is mounted below it, at `target`.
pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    mount(source, target, "", libc::MS_BIND | libc::MS_REC, "")
}

/// Mounts an empty file system in memory.
pub fn tmpfs(target: &Path, mode: u32) -> io::Result<()> {
    mount("tmpfs".as_ref(), target, "tmpfs", libc::MS_NOSUID, &format!("mode={mode:o}"))
}

/// Mounts this process's own `proc`, `sysfs` or `mqueue` over the one at `target`.
pub fn renew(kind: &str, target: &Path) -> io::Result<()> {
    // In a user namespace the new one must have the restrictions of the old.
    let old = fs::statvfs(target)?.f_flag.bits();
    let same = [
        (libc::ST_RDONLY, libc::MS_RDONLY),
        (libc::ST_NOATIME, libc::MS_NOATIME),
        (libc::ST_NODIRATIME, libc::MS_NODIRATIME),
    ];
    let mut flags = libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
    flags |= same.iter().filter(|(has, _)| old & has != 0).map(|(_, flag)| flag).sum::<c_ulong>();
    if old & (libc::ST_NOATIME | libc::ST_RELATIME) == 0 {
        flags |= libc::MS_STRICTATIME;
    }
    mount(kind.as_ref(), target, kind, flags, "")
}

/// Shows the entries of `additions` in `folder`, in front of its own, and makes it read-only. This takes
/// Linux 5.11, and fails if the machine has mounted anything within `folder`.
pub fn overlay(additions: &Path, folder: &Path) -> io::Result<()> {
    let layers = format!("lowerdir={}:{}", additions.display(), folder.display());
    mount("overlay".as_ref(), folder, "overlay", libc::MS_RDONLY, &layers)
}

/// What kind of thing `path` itself is, if it exists.
pub fn kind_of(path: &Path) -> Option<FileType> {
    fs::lstat(path).ok().map(|stat| FileType::from_raw_mode(stat.st_mode))
}

pub fn entries(folder: &Path) -> io::Result<Vec<OsString>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut names = Vec::new();
    for entry in Dir::new(fs::open(folder, flags, Mode::empty())?)? {
        names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
    }
    names.retain(|name| name != "." && name != "..");
    Ok(names)
}

/// Makes the new entry `target`, which shows `source`. A symbolic link is copied.
pub fn attach(source: &Path, target: &Path) -> io::Result<()> {
    match kind_of(source) {
        // It has gone since it was listed.
        None => return Ok(()),
        Some(FileType::Symlink) => {
            return Ok(fs::symlink(fs::readlink(source, Vec::new())?, target)?);
        }
        Some(FileType::Directory) => fs::mkdir(target, Mode::from_raw_mode(0o755))?,
        Some(_) => fs::mknodat(fs::CWD, target, FileType::RegularFile, Mode::empty(), 0)?,
    }
    bind(source, target)
}

/// A folder that stays in reach when something is mounted over it.
pub struct Covered(OwnedFd);

impl Covered {
    pub fn hold(folder: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }
}

/// Covers `folder` with one in memory that can take new entries. It shows those of the old one, each by
/// a mount of its own, but for the names in `leave_out`.
pub fn make_extensible(folder: &Path, leave_out: &[OsString]) -> io::Result<Covered> {
    let (original, names) = (Covered::hold(folder)?, entries(folder)?);
    tmpfs(folder, 0o755)?;
    for name in names.iter().filter(|name| !leave_out.contains(name)) {
        attach(&original.join(name), &folder.join(name))?;
    }
    Ok(original)
}

/// Shows these entries of `additions` in `folder`, in place of any that it has of the same names.
pub fn add_entries(additions: &Path, names: &[OsString], folder: &Path) -> io::Result<()> {
    make_extensible(folder, names)?;
    names.iter().try_for_each(|name| attach(&additions.join(name), &folder.join(name)))
}
