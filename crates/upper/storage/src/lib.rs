//! SCSI disks over RDMA: a [`Target`] that serves files by iSER (RFC 7145) and SRP, and initiators
//! for both.
//!
//! ```
//! use softverbs::Fabric;
//! use softverbs_storage::*;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let file = tempfile::NamedTempFile::new()?;
//! # file.as_file().set_len(1 << 20)?;
//! # let path = file.path();
//! let fabric = Fabric::new()?;
//! let disks = vec![Disk::open(path, &DiskOptions::new())?];
//! let mut target = Target::new(disks, TargetOptions::new("iqn.2026-01.org.example:a".parse()?))?;
//! let url = target.listen(&fabric.device()?, Protocol::Iser, (Fabric::ADDRESS, 0).into())?;
//!
//! let mut disk = RemoteDisk::open(&fabric.device()?, &url, &InitiatorOptions::new())?;
//! disk.write_at(4096, b"hello")?;
//! disk.flush()?;
//! assert_eq!(&std::fs::read(path)?[4096..4101], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! [`RemoteDisk`] reads and writes bytes. The [`Session`] beneath it queues any SCSI command.

#![deny(missing_docs)]
#![deny(unsafe_code)]

mod bytes;
mod disk;
mod error;
#[doc(hidden)]
pub mod fuzz;
mod initiator;
mod iser;
mod link;
mod names;
mod scsi;
mod srp;
mod target;

pub use disk::{Claim, Disk, DiskOptions, Purpose};
pub use error::{Error, Result};
pub use initiator::{Data, InitiatorOptions, RemoteDisk, Reply, Session, discover};
pub use names::{Name, Network, PortId, Protocol, Serial, Url};
pub use scsi::{Function, Lun, MAX_TRANSFER, Managed, Residual, Sense, Status, Tag};
pub use target::{SessionInfo, Target, TargetOptions};
