//! Sockets over RDMA: rsockets, which have calls of their own, and the families `AF_RDS` and
//! `AF_SDP`, which are reached through the C library's calls.
//!
//! Each module uses only those in the rows above it:
//!
//! | Module | Job |
//! | --- | --- |
//! | [`common`] | What all three share: descriptor tables, blocking, buffers and option values. |
//! | [`rsocket`] | `rsocket`, `rsend` and the rest, on `softverbs-rsocket`. |
//! | [`family`] | The trait that a family implements, and which descriptors stand for its sockets. |
//! | [`rds`], [`sdp`], [`netlink`], [`umad`] | The two families, RDMA netlink, and the devices for MADs. |
//! | [`calls`] | The C library's calls, which the loader offers to us. |

pub(crate) mod calls;
mod common;
mod family;
mod netlink;
mod rds;
pub(crate) mod rsocket;
mod sdp;
mod umad;
