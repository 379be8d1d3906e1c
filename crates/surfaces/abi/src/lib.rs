//! The C surface of softverbs: libibverbs and librdmacm, translated onto the engine.
//!
//! The program carries this crate as `libsoftverbs.so`, the one library that holds state.
//! Clients reach it through stateless facades that carry rdma-core's names and symbol versions.
//! Both are made from the tables in `src/symbols`, which also say what is unsupported.
//!
//! To export a function, write it with one of the barriers of `src/export.rs` around its body and
//! list it as `implemented`.

mod address;
mod errno;
mod export;
mod handle;
mod paths;
mod preload;
mod rdmacm;
mod sockets;
mod symbols;
mod verbs;

pub use symbols::softverbs_lookup;
