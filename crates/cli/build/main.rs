//! Builds the drop-in libraries and writes `libraries.rs`, by which the program embeds them.

mod facade;

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const LIBRARY: &str = "libsoftverbs.so";

fn variable(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("cargo did not set {name}"))
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}

/// Asks to be run again when a crate of the libraries changes.
fn watch(crates: &Path) {
    for path in ["../Cargo.toml", "../Cargo.lock", "core", "softverbs", "upper", "surfaces"] {
        println!("cargo::rerun-if-changed={}", crates.join(path).display());
    }
}

/// Builds `softverbs-abi` as a shared library. Cargo cannot yet depend on one, so this runs it again.
fn build_library(crates: &Path, out: &Path) -> PathBuf {
    let release = variable("PROFILE") == "release";
    // Beside cargo's `build` folder, so that builds which differ only in features share the work.
    let parent = out.ancestors().nth(2).filter(|folder| folder.ends_with("build"));
    let target_dir = parent.and_then(Path::parent).unwrap_or(out).join("embedded");

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["rustc", "--lib", "--crate-type=cdylib", "--manifest-path"]);
    cargo.arg(crates.join("surfaces/abi/Cargo.toml")).arg("--target").arg(variable("TARGET"));
    cargo.arg("--target-dir").arg(&target_dir).args(release.then_some("--release"));
    cargo.args(["--", &format!("-Clink-arg=-Wl,-soname,{LIBRARY},-z,nodelete")]);
    // This function takes the dynamic loader's lock, so a thread of ours could not start while a
    // library's constructor runs. Rust's standard library does without it if it is missing.
    cargo.arg("-Clink-arg=-Wl,--wrap=__cxa_thread_atexit_impl");
    // The outer cargo holds the lock on its own build folder.
    cargo.env("CARGO_BUILD_BUILD_DIR", &target_dir).env_remove("RUSTC_WORKSPACE_WRAPPER");
    run(&mut cargo);

    let profile = if release { "release" } else { "debug" };
    target_dir.join(variable("TARGET")).join(profile).join("libsoftverbs_abi.so")
}

fn main() {
    let crates = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let out = PathBuf::from(variable("OUT_DIR"));

    let mut facades = Vec::new();
    // Clippy links no program, so an empty library will do.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    if env::var_os("CLIPPY_ARGS").is_some() {
        fs::write(out.join(LIBRARY), []).expect("an empty library");
    } else {
        watch(&crates);
        fs::copy(build_library(&crates, &out), out.join(LIBRARY)).expect("the built library");
        facades = facade::build_all(&crates.join("surfaces/loader/src/lib.rs"), &out);
    }

    let mut hasher = DefaultHasher::new();
    let mut embed = |name: &str| {
        hasher.write(&fs::read(out.join(name)).expect("a library"));
        format!(r#"({name:?}, include_bytes!(concat!(env!("OUT_DIR"), "/{name}")))"#)
    };
    let library = embed(LIBRARY);
    let facades = facades.into_iter().map(embed).collect::<Vec<_>>().join(",\n");
    let source = format!(
        "pub static LIBRARY: (&str, &[u8]) = {library};\n\
         pub static FACADES: &[(&str, &[u8])] = &[{facades}];\n\
         const CONTENT_HASH: &str = \"{:016x}\";\n",
        hasher.finish()
    );
    fs::write(out.join("libraries.rs"), source).expect("libraries.rs");
}
