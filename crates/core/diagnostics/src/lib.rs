//! What helps to test a program: injected faults, the causes of failures, and the findings of `--strict`.
//!
//! A QP is made with its part of each. None of them knows the QP's transport.

pub mod explain;
pub mod fault;
