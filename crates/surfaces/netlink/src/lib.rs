//! The answers of Linux's RDMA netlink, by which the `rdma` program and libraries look at devices.
//!
//! This crate turns a datagram of requests into datagrams of replies. It has no socket.
//!
//! ```
//! // `RDMA_NLDEV_CMD_GET` for all devices, of which there are none: the dump ends at once.
//! let (len, kind, flags) = (16_u32.to_ne_bytes(), 0x1401_u16.to_ne_bytes(), 0x301_u16.to_ne_bytes());
//! let request = [&len[..], &kind, &flags, &[0; 8]].concat();
//! let replies = softverbs_netlink::answer(&request, &Default::default(), &[]);
//! assert!(matches!(&replies[..], [done] if done[4..6] == 3_u16.to_ne_bytes()));
//! ```

#![forbid(unsafe_code)]

mod attributes;
mod devices;
mod framing;
mod request;
mod resources;
mod statistics;

pub use framing::{Session, answer};
