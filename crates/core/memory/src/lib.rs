//! Registered memory: regions, their keys, and the ways to reach their bytes.
//!
//! Each layer uses only those below it in this table.
//!
//! | Layer | Job |
//! | --- | --- |
//! | [`direct`] | Writes and Reads that a local peer carries out by itself |
//! | `regions` | Registration, memory windows, and access through a key |
//! | [`pinning`] | Keeping a region's pages when the program unmaps them |
//! | `keys` | The lock-free table of keys, and the copy that local peers read |
//! | `arena`, `guard` | Memory that local peers can map; copies that survive a fault |
//! | `atomic`, `preload`, `vma` | Atomics for loom; the preload's hooks; the kernel's mappings |
//!
//! ```
//! use softverbs_memory::{MemoryTable, Origin, Pages};
//! use softverbs_proto::verbs::{Access, KeyError, Memory, PdId, Place};
//!
//! let (table, pages) = (MemoryTable::new(&Default::default()), Pages::zeroed(64)?);
//! let (pd, needs, bytes) = (PdId(1), Access::LOCAL_WRITE, (pages.start().as_ptr(), 64));
//! // SAFETY: the pages outlive the region, and nothing else uses them.
//! let region = unsafe { table.register((pd, Origin::Library), bytes, 0, needs)? };
//! let place = Place { pd, key: region.key(), addr: 0, needs };
//! assert_eq!(table.keys.write(&place, b"hello"[..].into()), Ok(()));
//! drop(region);
//! assert_eq!(table.keys.check(&place, 5), Err(KeyError::Unknown));
//! # Ok::<(), softverbs_report::Error>(())
//! ```

mod arena;
mod atomic;
pub mod direct;
mod guard;
mod keys;
#[cfg(test)]
mod models;
pub mod pinning;
mod preload;
mod regions;
#[cfg(test)]
mod skip;
mod vma;

pub use arena::{copy_before_fork, install_in_child};
pub use guard::copy_from_program;
pub use keys::{DirectPeers, Keys, proxy::Proxy};
pub use preload::Preload;
pub use regions::MemoryTable;
pub use regions::access::{BusyKeys, QpMemory};
pub use regions::registration::{Origin, Registration};
pub use regions::window_keys::{NullKey, WindowKey};
pub use regions::{device_memory::DeviceMemory, pages::Pages, paging::Advice};
