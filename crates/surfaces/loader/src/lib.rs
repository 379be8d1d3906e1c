//! The code that is preloaded into every process under `softverbs run`.
//!
//! Most of those processes never touch RDMA, so this allocates nothing and
//! loads `libsoftverbs.so` only when a function is first called. The program's build compiles
//! this crate alone to an object and links it into each facade (`libibverbs.so.1` and the rest).
//! It must therefore need nothing from `core` at run time, which rules out panics.
//!
//! Each function of a facade is a stub that puts the addresses of its slot and of its key in two
//! scratch registers and jumps to [`softverbs_dispatch`]. Only jumps lie between the caller and
//! the real function, so thread cancellation and debuggers meet no frame of ours.

#![no_std]

#[macro_use]
mod dispatch;
mod dlerror;
#[cfg_attr(not(feature = "interpose"), expect(dead_code))]
mod elf;
#[cfg(feature = "interpose")]
#[expect(dead_code, reason = "the library uses the rest")]
mod hooks;
mod libc;
#[cfg(feature = "interpose")]
mod libiscsi;
mod library;
mod locked;
#[cfg(feature = "interpose")]
mod memory;
#[cfg(feature = "interpose")]
mod next;
#[cfg(feature = "interpose")]
mod old_libc;
#[cfg(feature = "interpose")]
mod paths;
#[cfg(feature = "interpose")]
mod signals;
#[cfg(feature = "interpose")]
mod sockets;
#[cfg(feature = "interpose")]
mod start;

use crate::library::bind;

/// Jumps to the function in a slot, first binding it by its key if it is empty.
///
/// # Safety
///
/// Only a facade's stubs may jump here, with the registers that `dispatch!` names.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn softverbs_dispatch() {
    dispatch!(bind)
}
