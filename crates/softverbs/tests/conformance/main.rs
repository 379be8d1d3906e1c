//! The conformance suite of the safe API, on the engine. The end-to-end tests run the same cases
//! through the system back end.

mod suite;

use libtest_mimic::{Arguments, Trial};
use softverbs::Fabric;

fn main() -> std::process::ExitCode {
    let links: [(&str, &[(&str, &str)]); 5] = [
        ("shm", &[]),
        ("roce", &[("no-shm", "on")]),
        ("iwarp", &[("transport", "iwarp")]),
        ("ib_shm", &[("transport", "infiniband")]),
        ("ib_udp", &[("transport", "infiniband"), ("no-shm", "on")]),
    ];
    let mut trials = Vec::new();
    for (link, options) in links {
        let rig = move || {
            let fabric = Fabric::with_options(options).unwrap();
            suite::Rig::new([(); 2].map(|()| fabric.device().unwrap()), Fabric::ADDRESS)
        };
        let sample = rig();
        for case in suite::cases().filter(|case| sample.has(case.needs)) {
            trials.push(Trial::test(format!("{link}::{}", case.name), move || {
                (case.run)(&rig());
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
