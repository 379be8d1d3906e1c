//! The C surface of softverbs: libibverbs and librdmacm, translated onto the engine.
//!
//! The program carries this crate as `libsoftverbs.so`, the one library that holds state.
//! Clients reach it through stateless facades that carry rdma-core's names and symbol versions.
//! Both are made from the tables in `src/symbols`, which also say what is unsupported.
//!
//! Each module uses only those in the rows above it:
//!
//! | Modules | Job |
//! | --- | --- |
//! | `errno`, `export`, `destroyed`, `handle`, `address` | Errors, panic barriers, and C's pointers and addresses. |
//! | `paths`, `preload`, `libiscsi` | The files under `/sys` and `/dev`; the hooks on the program's memory. |
//! | `verbs`, `sockets` | libibverbs; rsockets, SDP and RDS. |
//! | `rdmacm` | librdmacm's connection manager. |
//! | `symbols` | The function behind each exported name. |
//!
//! To export a function, write it with one of the barriers of `src/export.rs` around its body and
//! list it as `implemented`.

mod address;
mod destroyed;
mod errno;
mod export;
mod handle;
mod libiscsi;
mod paths;
mod preload;
mod rdmacm;
mod sockets;
mod symbols;
mod verbs;

pub use symbols::softverbs_lookup;
