//! What verbs and protocols mean, with no I/O, clock or thread.
//!
//! Every state machine here is handed its time, randomness, memory and packets, so the engine and
//! the simulator run the same code.

#![forbid(unsafe_code)]

pub mod cm;
pub mod explain;
pub mod ib;
pub mod iwarp;
pub mod time;
pub mod verbs;
