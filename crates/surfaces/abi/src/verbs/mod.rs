//! libibverbs. Each `ibv_*` function has the contract of its manual page, which is also what its
//! `unsafe` blocks rely on: a pointer is null or valid, and a handle is one that we returned and
//! that no other thread is destroying.

mod ah;
mod builder;
mod channel;
mod context;
mod convert;
mod cq;
mod cq_ex;
mod device_memory;
mod domains;
mod family;
mod memory;
mod multicast;
mod names;
mod opening;
mod post;
mod qp;
mod query;
mod srq;
mod system;
#[cfg(test)]
mod tests;
mod window;
mod xrc;

pub(crate) use {
    ah::*, channel::*, context::*, cq::*, memory::*, multicast::*, names::*, qp::*, query::*,
    srq::*, system::*, xrc::keep_xrcd, xrc::open_xrcd,
};
