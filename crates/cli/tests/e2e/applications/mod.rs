//! Middleware and applications from Debian, unmodified. Most can fall back to TCP in silence, so
//! each test also checks the device's counters. docs/compatibility.md gives their commands.

mod dapl;
mod findings;
pub mod middleware;
mod mpi;
mod qemu;
mod storage;

use std::sync::Arc;

use crate::counters::crossing;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan, Test};

/// The least that a test must send through the device: messages, and bytes in all.
type Volume = (u64, u64);

/// The default tier runs each application under `--strict` on one link. The long one runs the rest.
fn is_strict_by_default(link: Link, name: &str) -> bool {
    let on_shm = [
        "ucx_rc_tag_bw",
        "ucx_ud_tag_lat",
        "libfabric_msg",
        "libfabric_dgram",
        "mpich",
        "dtest",
        "fio_write",
    ];
    let on_veth =
        ["ucx_rc_ucp_get", "open_mpi_ucx", "qperf_rc", "dapltest", "iser", "qemu_migration"];
    match link {
        Link::Shm => on_shm.contains(&name),
        Link::Veth => on_veth.contains(&name),
        Link::Iwarp => ["libfabric_rdm", "open_mpi_ofi"].contains(&name),
        _ => false,
    }
}

/// Adds a test on a link, under `--explain`, and again under `--strict`. It needs a namespace, as these programs listen on every address, and the
/// machine to itself, as most of them poll.
fn add<'p>(
    plan: &'p mut Plan,
    link: Link,
    (name, program): (&str, &'static str),
    (messages, bytes): Volume,
    body: impl Fn(&Pair) + Send + Sync + 'static,
) -> &'p mut Test {
    let (needs, is_strict_by_default) =
        ([Need::Root, Need::Program(program)], is_strict_by_default(link, name));
    let (application, body) = (name.to_owned(), Arc::new(body));
    let run = move |options: &'static str| {
        let (application, body) = (application.clone(), Arc::clone(&body));
        move |pair: &Pair| {
            let counted = |pair: &Pair| crossing(link, pair, messages, bytes, &*body);
            findings::checked(&application, &pair.with_options(options), counted);
        }
    };
    let strict = link.add(plan, &format!("applications::strict::{name}"), run("--strict"));
    strict.needs(&needs).alone().long_if(!is_strict_by_default);
    link.add(plan, &format!("applications::{name}"), run("")).needs(&needs).alone()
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
