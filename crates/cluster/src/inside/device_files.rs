//! The devices' files in a host's `/sys` and `/dev`, for programs that our preload does not reach.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::FileType;

use crate::folder::{self, HOST};
use crate::linux::mounts;
use crate::plan::Driver;

/// How often a host looks whether its counters have moved.
const INTERVAL: Duration = Duration::from_millis(500);

pub struct DeviceFiles {
    write: fn(&Path) -> io::Result<()>,
    are_busy: fn() -> bool,
    /// Parts of this folder are mounted where they belong.
    shown: PathBuf,
    next_look: Instant,
}

impl DeviceFiles {
    pub fn mount(driver: &Driver) -> io::Result<Self> {
        let files = Self {
            write: driver.write_device_files,
            are_busy: driver.are_devices_busy,
            shown: folder::path(HOST).join("devices"),
            next_look: Instant::now() + INTERVAL,
        };
        files.refresh()?;
        merge(&files.shown, "/".as_ref()).map(|()| files)
    }

    pub fn refresh(&self) -> io::Result<()> {
        (self.write)(&self.shown)
    }

    /// Refreshes the files if that is due, and returns how soon to call again.
    pub fn keep_fresh(&mut self) -> Duration {
        if Instant::now() >= self.next_look {
            if (self.are_busy)() {
                // A failure leaves the older counts, until the next time.
                let _ = self.refresh();
            }
            self.next_look = Instant::now() + INTERVAL;
        }
        self.next_look.saturating_duration_since(Instant::now())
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
