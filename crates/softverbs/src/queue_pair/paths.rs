//! Alternate paths, and moving to them.

use softverbs_engine::cm::PathEnds;
use softverbs_engine::verbs::{AlternatePath, MigState, QpAttr, QpMask};

use super::QueuePair;
use super::manual::ACK_TIMEOUT;
use crate::types::During;
use crate::{Device, Error, ErrorKind, Path, Result};

fn require_support(device: &Device) -> Result<()> {
    let unsupported = || Error::new(ErrorKind::Unsupported, "the device has no alternate paths");
    device.capabilities().alternate_paths.then_some(()).ok_or_else(unsupported)
}

/// What the connection manager takes of a path.
pub(super) fn ends(device: &Device, path: &Path) -> Result<PathEnds> {
    require_support(device)?;
    let (address, source) = path.resolve(device)?;
    Ok(PathEnds { source, destination: address.dgid.ip() })
}

impl QueuePair {
    /// Gives a connection a second path, to which it moves by itself when the first fails. After
    /// [`Event::PathMigrated`](crate::Event::PathMigrated) it needs another.
    ///
    /// The connection manager of softverbs loads both ends, and reports
    /// [`Event::AlternatePathLoaded`](crate::Event::AlternatePathLoaded). On a manual connection,
    /// or on an adapter, each end must call this with its own view of the path, and the path is
    /// ready once a message has passed each way.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device has no alternate paths, or
    /// [`ErrorKind::InvalidInput`] if the queue pair is not connected.
    pub fn set_alternate_path(&self, path: impl Into<Path>) -> Result<()> {
        let (device, path) = (self.domain.device(), path.into());
        let loaded = ends(device, &path).and_then(|ends| {
            let offered = self.agent().load_alternate_path(self.number, ends);
            offered.unwrap_or_else(|| self.load_manually(&path, None))
        });
        loaded.during("set an alternate path")
    }

    pub(super) fn load_manually(&self, path: &Path, timeout: Option<u8>) -> Result<()> {
        require_support(self.domain.device())?;
        let (address, _) = path.resolve(self.domain.device())?;
        let timeout = timeout.unwrap_or(ACK_TIMEOUT);
        let attr = QpAttr {
            alternate: AlternatePath { address, port: address.port, pkey_index: 0, timeout },
            path_mig_state: MigState::Rearm,
            ..QpAttr::default()
        };
        self.raw.modify(&attr, QpMask::ALT_PATH | QpMask::PATH_MIG_STATE)
    }

    /// Whether both ends have an alternate path, so that the connection can move to it.
    pub fn has_alternate_path(&self) -> bool {
        self.raw.query().is_ok_and(|attr| attr.path_mig_state == MigState::Armed)
    }

    /// Moves to the alternate path now.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] unless it [has one](Self::has_alternate_path).
    pub fn migrate(&self) -> Result<()> {
        let attr = QpAttr { path_mig_state: MigState::Migrated, ..QpAttr::default() };
        let migrated = if self.has_alternate_path() {
            self.raw.modify(&attr, QpMask::PATH_MIG_STATE)
        } else {
            Err(Error::invalid("no alternate path is ready"))
        };
        migrated.during("migrate")
    }
}
