//! Registered memory: regions and their keys, the ways to reach their bytes, and what keeps their pages.

mod access;
mod arena;
mod buffer;
mod device;
mod entry;
mod guard;
mod handler;
mod keys;
mod lease;
#[cfg(test)]
mod models;
mod pages;
mod paging;
pub mod pinning;
mod preload;
mod proxy;
mod published;
mod region;
mod transfer;
mod vma;
mod windows;

pub(crate) use arena::{ArenaName, PeerArena};
pub use arena::{copy_before_fork, install_in_child};
pub use buffer::Buffer;
pub use device::DeviceMemory;
pub(crate) use entry::Located;
pub(crate) use handler::prepare_thread;
pub(crate) use keys::{DirectPeers, KeyGuard, Keys};
pub(crate) use lease::Lease;
pub use pages::Pages;
pub use paging::Advice;
pub use preload::Preload;
pub use proxy::Proxy;
pub(crate) use published::PublishedKeys;
pub use region::Mr;
pub(crate) use windows::Windows;
pub use windows::{Mw, NullMr};
