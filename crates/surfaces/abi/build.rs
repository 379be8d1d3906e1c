//! Gives the linker the options of `libsoftverbs.so`.

fn main() {
    let out = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let options = [
        "-soname=libsoftverbs.so",
        "-znodelete",
        // This function takes the dynamic loader's lock, so a thread of ours could not start while a
        // library's constructor runs. Rust's standard library does without it if it is missing.
        "--wrap=__cxa_thread_atexit_impl",
        // `softverbs-embed` learns the library's path from this file. Three folders up is one that all
        // the packages of a build share.
        &format!("--dependency-file={out}/../../../libsoftverbs.link"),
    ];
    for option in options {
        println!("cargo::rustc-link-arg-cdylib=-Xlinker");
        println!("cargo::rustc-link-arg-cdylib={option}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
