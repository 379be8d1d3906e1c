//! The C structures and constants that we use of libibverbs and librdmacm, as of rdma-core 65.
//!
//! Names are those of the C headers. A C enum is a plain integer here, because a caller may pass
//! any value. Every structure is valid when zeroed, which is what `Default` gives:
//!
//! ```
//! use softverbs_sys::{IBV_QPS_INIT, ibv_qp_attr};
//!
//! let attr = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() };
//! assert_eq!(attr.qkey, 0);
//! ```
//!
//! Building needs no C headers. The tests compare every declaration with them.

#![allow(non_camel_case_types, non_snake_case)]

#[macro_use]
mod declare;
mod convert;
#[cfg(test)]
mod layout;

modules!(cm, completion, context, device, memory, queue, work);

/// A 16-bit value in network byte order.
pub type be16 = u16;
/// A 32-bit value in network byte order.
pub type be32 = u32;
/// A 64-bit value in network byte order.
pub type be64 = u64;

/// A function pointer whose signature is not declared here, because it is only ever null.
pub type unused_fn = Option<unsafe extern "C" fn()>;
