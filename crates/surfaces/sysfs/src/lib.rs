//! The files under `/sys` and `/dev` by which Linux shows an RDMA device.
//!
//! A [`Tree`] describes them. The preload shows it to programs at Linux's paths, and [`export`]
//! writes it as real files for those that bypass the C library.
//!
//! ```
//! use softverbs_engine::{Settings, devices};
//!
//! let device = devices::create(Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() })?;
//! let root = std::env::temp_dir().join(format!("softverbs-example-{}", std::process::id()));
//! softverbs_sysfs::export(&[device], &root)?;
//! let state = std::fs::read_to_string(root.join("sys/class/infiniband/sv0/ports/1/state"));
//! std::fs::remove_dir_all(root)?;
//! assert_eq!(state?, "4: ACTIVE\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod adapter;
mod classes;
pub mod counters;
mod live;
mod parent;
mod ports;
mod resolve;
mod tree;
mod write;

pub use adapter::{Adapter, DeviceNode};
pub use classes::describe;
pub use live::Live;
pub use resolve::{Resolved, resolve};
pub use tree::{Node, Tree};
pub use write::{export, export_with, failing_file, update_file, write_new};
