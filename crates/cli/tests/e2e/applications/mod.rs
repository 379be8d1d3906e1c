//! Middleware and applications from Debian, unmodified. Most can fall back to TCP in silence, so
//! each test also checks the device's counters. docs/compatibility.md gives their commands.

mod dapl;
pub mod middleware;
mod mpi;
mod qemu;
mod storage;

use crate::counters::crossing;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan, Test};

/// The least that a test must send through the device: messages, and bytes in all.
type Volume = (u64, u64);

/// Adds a test on a link. It needs a namespace, as these programs listen on every address, and the
/// machine to itself, as most of them poll.
fn add<'p>(
    plan: &'p mut Plan,
    link: Link,
    (name, program): (&str, &'static str),
    (messages, bytes): Volume,
    body: impl FnOnce(&Pair) + Send + 'static,
) -> &'p mut Test {
    let counted = move |pair: &Pair| crossing(link, pair, messages, bytes, body);
    link.add(plan, &format!("applications::{name}"), counted)
        .needs(&[Need::Root, Need::Program(program)])
        .alone()
}

/// Bytes that neither compress nor repeat.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn add_tests(plan: &mut Plan) {
    middleware::add_tests(plan);
    mpi::add_tests(plan);
    dapl::add_tests(plan);
    storage::add_tests(plan);
    qemu::add_tests(plan);
}
