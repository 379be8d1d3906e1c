//! The devices' files in a host's `/sys` and `/dev`, for programs that our preload does not reach.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::folder::{self, HOST};
use crate::linux::mounts;
use crate::plan::Driver;

pub struct DeviceFiles {
    write: fn(&Path) -> io::Result<()>,
    /// Parts of this folder are mounted where they belong.
    shown: PathBuf,
}

impl DeviceFiles {
    pub fn mount(driver: &Driver) -> io::Result<Self> {
        let files =
            Self { write: driver.write_device_files, shown: folder::path(HOST).join("devices") };
        fs::create_dir(&files.shown)?;
        (files.write)(&files.shown)?;
        merge(&files.shown, "/".as_ref()).map(|()| files)
    }

    /// Brings the files up to date. Each changes in one step.
    pub fn refresh(&self) -> io::Result<()> {
        let fresh = self.shown.with_extension("new");
        fs::create_dir(&fresh)?;
        let outcome = (self.write)(&fresh).and_then(|()| update(&self.shown, &fresh));
        fs::remove_dir_all(&fresh).and(outcome)
    }
}

fn is_folder(path: &Path) -> bool {
    mounts::kind_of(path) == Some(FileType::Directory)
}

/// Whether a folder of this name would hold the machine's own RDMA devices, which a host must not show.
fn is_for_rdma(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"infiniband")
}

/// Shows all that `ours` has in `system`, beside what that has already.
fn merge(ours: &Path, system: &Path) -> io::Result<()> {
    let (common, new): (Vec<_>, Vec<_>) = (mounts::entries(ours)?.into_iter())
        .partition(|name| is_folder(&ours.join(name)) && is_folder(&system.join(name)));
    if !new.is_empty() {
        mounts::add_entries(ours, &new, system)?;
    }
    for name in common {
        let show = if is_for_rdma(&name) { mounts::bind } else { merge };
        show(&ours.join(&name), &system.join(&name))?;
    }
    Ok(())
}

/// Makes `shown` like `fresh`, from which it takes what has changed.
fn update(shown: &Path, fresh: &Path) -> io::Result<()> {
    for name in mounts::entries(shown)? {
        let (old, new) = (shown.join(&name), fresh.join(&name));
        if mounts::kind_of(&new).is_none() {
            if is_folder(&old) { fs::remove_dir_all(old)? } else { fs::remove_file(old)? }
        }
    }
    for name in mounts::entries(fresh)? {
        let (old, new) = (shown.join(&name), fresh.join(&name));
        match mounts::kind_of(&old) {
            Some(FileType::Directory) => update(&old, &new)?,
            Some(FileType::RegularFile) if fs::read(&old).ok() == fs::read(&new).ok() => {}
            _ => fs::rename(new, old)?,
        }
    }
    Ok(())
}
