//! A fuzz target for each parser, with the inputs to start from.
//!
//! `scripts/fuzz` runs them under libFuzzer. The tests here give each a few thousand seeded
//! mutations of those inputs.

#[path = "../../../core/wire/tests/common/mod.rs"]
mod captures;
mod driver;
mod flow;
mod infiniband;
mod seeds;
mod surfaces;
mod upper;
mod wire;

use softverbs_engine::fuzz as engine;
use softverbs_storage::fuzz as storage;
use softverbs_umad::fuzz as umad;

struct Target {
    name: &'static str,
    /// Takes any bytes, and must return without a panic.
    run: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

static TARGETS: [Target; 27] = [
    Target { name: "roce", run: wire::roce, seeds: seeds::roce },
    Target { name: "qp", run: wire::qp, seeds: wire::conversations },
    Target { name: "cm", run: wire::cm, seeds: seeds::mads },
    Target { name: "mad", run: softverbs_mad::fuzz::run, seeds: softverbs_mad::fuzz::seeds },
    Target { name: "umad", run: |bytes| umad::run(pieces(bytes)), seeds: seeds::umad },
    Target { name: "subnet", run: infiniband::subnet, seeds: infiniband::ports },
    Target { name: "pieces", run: infiniband::pieces, seeds: infiniband::runs },
    Target { name: "flow", run: flow::run, seeds: flow::seeds },
    Target { name: "mpa", run: wire::mpa, seeds: seeds::tcp },
    Target { name: "ring", run: |bytes| engine::ring(pieces(bytes)), seeds: seeds::rings },
    Target { name: "qp-ring", run: |bytes| engine::qp_ring(pieces(bytes)), seeds: seeds::qp_rings },
    Target { name: "control", run: engine::control, seeds: seeds::requests },
    Target { name: "xrc", run: softverbs_queues::fuzz_xrc, seeds: seeds::xrc },
    Target { name: "cluster", run: softverbs_cluster::fuzz::run, seeds: seeds::cluster },
    Target { name: "netlink", run: surfaces::netlink, seeds: surfaces::requests },
    Target { name: "paths", run: surfaces::path, seeds: surfaces::paths },
    Target { name: "config", run: engine::config, seeds: seeds::configs },
    Target { name: "devinfo", run: engine::devinfo, seeds: seeds::devinfo },
    Target { name: "faults", run: engine::faults, seeds: seeds::faults },
    Target { name: "rsockets", run: softverbs_rsocket::fuzz, seeds: seeds::rsockets },
    Target { name: "rds", run: softverbs_rds::wire::fuzz, seeds: || seeds::sends("rds") },
    Target { name: "sdp", run: upper::sdp, seeds: seeds::sdp },
    Target { name: "ipoib", run: softverbs_ipoib::fuzz, seeds: seeds::ipoib },
    Target { name: "iser", run: storage::iser, seeds: || seeds::sends("iser") },
    Target { name: "srp", run: storage::srp, seeds: || seeds::sends("srp") },
    Target { name: "scsi", run: upper::scsi, seeds: seeds::scsi },
    Target { name: "names", run: upper::names, seeds: seeds::names },
];

/// Cuts an input into several, each of which follows a byte with half its length.
fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&half, rest) = bytes.split_first()?;
        let piece;
        (piece, bytes) = rest.split_at(rest.len().min(2 * usize::from(half)));
        Some(piece)
    })
}

/// The reverse of [`pieces`].
fn joined(pieces: &[Vec<u8>]) -> Vec<u8> {
    pieces.iter().flat_map(|piece| [&[(piece.len() / 2) as u8], &piece[..]].concat()).collect()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::TARGETS;

    /// Headers come first, so most changes fall there.
    fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, other: &[u8]) {
        let reach = if rng.bool() { bytes.len().min(64) } else { bytes.len() };
        let at = rng.usize(..=reach);
        match (rng.u8(..8), bytes.get_mut(at)) {
            (0 | 1, Some(byte)) => *byte ^= 1 << rng.u8(..8),
            (2 | 3, Some(byte)) => *byte = rng.choice([0, 1, 0x7f, 0x80, 0xff, b'9']).unwrap(),
            (4, Some(byte)) => *byte = rng.u8(..),
            (5, _) => bytes.truncate(at),
            _ => drop(
                bytes.splice(at..at, other[rng.usize(..=other.len())..].iter().take(24).copied()),
            ),
        }
    }

    #[test]
    fn every_target_survives_mutations_of_its_seeds() {
        for target in &TARGETS {
            let (seeds, rng) = ((target.seeds)(), &mut Rng::with_seed(1));
            assert!(!seeds.is_empty(), "{} has no seeds", target.name);
            for _ in 0..1500 {
                let [bytes, other] = [(); 2].map(|()| rng.choice(&seeds).unwrap());
                let mut bytes = bytes.clone();
                (0..rng.u8(..4)).for_each(|_| mutate(rng, &mut bytes, other));
                let outcome = std::panic::catch_unwind(|| (target.run)(&bytes));
                assert!(outcome.is_ok(), "{} fails on \"{}\"", target.name, bytes.escape_ascii());
            }
        }
    }
}
