//! libibverbs. Each `ibv_*` function has the contract of its manual page, which is also what its
//! `unsafe` blocks rely on: a pointer is null or valid, and a handle is one that we returned and
//! that no other thread is destroying.

mod ah;
mod async_event;
mod batch;
mod builder;
mod channel;
mod context;
mod convert;
mod cq;
mod cq_ex;
mod device;
mod device_memory;
mod domains;
mod memory;
mod multicast;
mod names;
mod objects;
mod open_device;
mod post;
mod qp;
mod query;
mod srq;
mod system;
#[cfg(test)]
mod tests;
mod uobject;
mod window;
mod xrc;

pub(crate) use {
    ah::*, async_event::*, channel::*, context::*, cq::*, device::*, memory::*, multicast::*,
    names::*, objects::engine_qp, qp::*, query::*, srq::*, system::*, xrc::internal_xrcd,
    xrc::open_xrcd,
};
