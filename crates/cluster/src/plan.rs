//! What a cluster is made from.

use std::io;
use std::path::{Path, PathBuf};

use crate::folder::Description;

pub struct Plan {
    pub description: Description,
    pub driver: Driver,
}

/// What is installed on each host.
pub struct Driver {
    /// The `softverbs` program, which also stands in for `ssh` and `rsh`.
    pub program: PathBuf,
    /// The folder that has the libraries.
    pub libraries: PathBuf,
    /// The names of those that every program loads, and that take the place of the system's.
    pub preloaded: Vec<String>,
    /// The text of the hosts' configuration file.
    pub configuration: String,
    /// Writes the files of the calling host's devices, as `sys/...` and `dev/...` in a folder. Called
    /// again, it brings them up to date and keeps their folders.
    pub write_device_files: fn(&Path) -> io::Result<()>,
    /// Whether those files may have changed by themselves of late. It is called often.
    pub are_devices_busy: fn() -> bool,
    /// Sees to it that the calling host's own services run. It is called often, and with `true`
    /// when the host starts or a cable has changed.
    pub keep_services: fn(bool),
}
