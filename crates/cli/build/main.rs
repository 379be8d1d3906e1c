//! Builds the facades, and tells `softverbs-embed` their names.

mod facade;

use std::env;
use std::path::Path;

use facade::variable;

fn main() {
    let loader = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../surfaces/loader/src");
    println!("cargo::rerun-if-changed=../surfaces/loader/src");
    // Clippy links no program, so it can do without the facades and a linker for the target.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let facades = match env::var_os("CLIPPY_ARGS") {
        Some(_) => Vec::new(),
        None => facade::build_all(&loader.join("lib.rs"), Path::new(&variable("OUT_DIR"))),
    };
    println!("cargo::rustc-env=SOFTVERBS_FACADES={}", facades.join(" "));
}
