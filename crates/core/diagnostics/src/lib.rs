//! What helps to test a program: injected faults, the causes of failures, the findings of `--strict`,
//! and `--shake`.
//!
//! A QP is made with its part of each. None of them knows the QP's transport.

pub mod explain;
pub mod fault;
pub mod regions;
pub mod shake;
