//! Writes and links the facades: stateless libraries with rdma-core's names and symbol versions.
//!
//! They are assembled rather than compiled from Rust because rustc passes the linker a version
//! script of its own, which GNU ld will not combine with named nodes.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

pub fn variable(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("cargo did not set {name}"))
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}

struct Symbol {
    name: &'static str,
    node: &'static str,
    heading: &'static str,
}

macro_rules! symbols {
    ($($node:literal { $($heading:ident: $($name:ident)*;)* })*) => {
        &[$($($(Symbol { name: stringify!($name), node: $node, heading: stringify!($heading) },)*)*)*]
    };
}

const IBVERBS: &[Symbol] = include!("../../surfaces/abi/src/symbols/ibverbs.rs");
const RDMACM: &[Symbol] = include!("../../surfaces/abi/src/symbols/rdmacm.rs");

/// Each facade's name, its symbols and the facade that it depends on. Programs that load the
/// libraries themselves often try the names without a number first.
const FACADES: [(&str, &[Symbol], Option<&str>); 4] = [
    ("libibverbs.so.1", IBVERBS, None),
    ("librdmacm.so.1", RDMACM, Some("libibverbs.so.1")),
    ("libibverbs.so", IBVERBS, None),
    ("librdmacm.so", RDMACM, Some("libibverbs.so.1")),
];

/// Its names are exported with no version, which satisfies an import from any declared node.
const PRIVATE: &str = "IBVERBS_PRIVATE";
const PRIVATE_NUMBERS: RangeInclusive<u32> = 25..=99;

/// The functions that memory hooks patch. The loader's `interpose_unseen` says why each has two versions.
const PATCHED: [&str; 9] =
    ["mmap", "mmap64", "munmap", "mremap", "madvise", "shmat", "shmdt", "brk", "sbrk"];
const OWN_VERSION: &str = "SOFTVERBS";
/// A function that only programs which were linked to it may find, and its version in glibc.
const LINKED_ONLY: (&str, &str) = ("posix_spawn_file_actions_addchdir_np", "GLIBC_2.29");

/// What differs between processors.
struct Architecture {
    /// The first version of glibc.
    glibc: &'static str,
    jump: &'static str,
    /// Puts the addresses of a slot and a key in the registers that the loader documents.
    load: fn(&str, &str) -> String,
}

fn architecture() -> Architecture {
    match variable("CARGO_CFG_TARGET_ARCH").to_str() {
        Some("x86_64") => Architecture {
            glibc: "GLIBC_2.2.5",
            jump: "jmp",
            load: |slot, key| format!("lea {slot}(%rip), %r11\nlea {key}(%rip), %r10"),
        },
        Some("aarch64") => Architecture {
            glibc: "GLIBC_2.17",
            jump: "b",
            load: |slot, key| format!("adr x9, {slot}\nadr x10, {key}"),
        },
        other => panic!("softverbs runs on x86_64 and aarch64, not on {other:?}"),
    }
}

fn private_numbers(symbols: &[Symbol]) -> impl Iterator<Item = u32> {
    let has_private = symbols.iter().any(|symbol| symbol.node == PRIVATE);
    PRIVATE_NUMBERS.filter(move |_| has_private)
}

fn function(label: &str, body: &str) -> String {
    format!(
        ".text\n.balign 4\n.globl {label}\n.type {label}, %function\n{label}:\n\
         .cfi_startproc\n{body}\n.cfi_endproc\n.size {label}, . - {label}\n"
    )
}

/// Hands a slot and a key to the loader.
fn forwarder(label: &str, key: &str) -> String {
    let (slot, text) = (format!(".Lslot_{label}"), format!(".Lkey_{label}"));
    let Architecture { jump, load, .. } = architecture();
    function(label, &format!("{}\n{jump} softverbs_dispatch", load(&slot, &text)))
        + &format!(".bss\n.balign 8\n{slot}: .zero 8\n.section .rodata\n{text}: .asciz \"{key}\"\n")
}

/// A version that is not the default.
fn linked_version((name, version): (&str, &str)) -> String {
    let (linked, jump) = (format!("stub_linked_{name}"), architecture().jump);
    function(&linked, &format!("{jump} softverbs_linked_{name}"))
        + &format!(".symver {linked}, {name}@{version}\n")
}

fn both_versions(name: &str) -> String {
    let Architecture { glibc, jump, .. } = architecture();
    let indirect = format!("stub_indirect_{name}");
    linked_version((name, glibc))
        + &function(&indirect, &format!("{jump} softverbs_choose_{name}"))
            .replace("%function", "%gnu_indirect_function")
        + &format!(".symver {indirect}, {name}@@{OWN_VERSION}\n")
}

fn assembly(symbols: &[Symbol], interposes: bool) -> String {
    let mut text = String::from(".section .note.GNU-stack, \"\", %progbits\n");
    for (index, &Symbol { name, node, heading }) in symbols.iter().enumerate() {
        let label = if node == PRIVATE { name.to_owned() } else { format!("stub_{index}") };
        text += &match heading {
            "ignored" => function(&label, "ret"),
            "variable" => format!(".comm {label}, 8, 8\n"),
            _ => forwarder(&label, &format!("{name}@{node}")),
        };
        if node != PRIVATE {
            let superseded = symbols[index + 1..].iter().any(|later| later.name == name);
            let at = if superseded { "@" } else { "@@" };
            text += &format!(".symver {label}, {name}{at}{node}\n");
        }
    }
    for number in private_numbers(symbols) {
        text += &function(&format!("verbs_register_driver_{number}"), "ret");
    }
    if interposes {
        text.extend(PATCHED.map(both_versions));
        text += &linked_version(LINKED_ONLY);
    }
    text
}

fn version_script(symbols: &[Symbol], interposes: bool) -> String {
    let mut nodes: Vec<_> = symbols.iter().map(|symbol| symbol.node.to_owned()).collect();
    nodes.dedup();
    nodes.retain(|node| node != PRIVATE);
    nodes.extend(private_numbers(symbols).map(|number| format!("{PRIVATE}_{number}")));
    if interposes {
        // An import with no version takes a symbol of the first node, even one that is not the default.
        nodes.splice(..0, [architecture().glibc, OWN_VERSION, LINKED_ONLY.1].map(String::from));
    }
    // `_R` and `_ZN` begin the loader's mangled names.
    let first = format!("{} {{ local: stub_*; softverbs_*; _R*; _ZN*; }};\n", nodes[0]);
    nodes[1..].iter().fold(first, |script, node| script + node + " { };\n")
}

fn compile_loader(source: &Path, object: &Path, interposes: bool) {
    run(Command::new(variable("RUSTC"))
        .args(["--crate-name=softverbs_loader", "--crate-type=lib", "--edition=2024"])
        .args(["--emit=obj", "-O", "-Cpanic=abort", "-Ccodegen-units=1", "--target"])
        .args([variable("TARGET"), source.into(), "-o".into(), object.into()])
        .args(interposes.then_some(r#"--cfg=feature="interpose""#)));
}

/// Builds the facades in `out` and returns their names.
pub fn build_all(loader_source: &Path, out: &Path) -> Vec<&'static str> {
    for (index, (name, symbols, dependency)) in FACADES.into_iter().enumerate() {
        // Only the first facade carries the interposers, and the rest share one object.
        if index < 2 {
            compile_loader(loader_source, &out.join("loader.o"), index == 0);
        }
        fs::write(out.join("facade.s"), assembly(symbols, index == 0)).expect("facade.s");
        fs::write(out.join("facade.map"), version_script(symbols, index == 0)).expect("facade.map");
        run(Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()))
            .current_dir(out)
            .args(["-shared", "-nostartfiles", "-s", "facade.s", "loader.o", "-o", name])
            .arg(format!(
                "-Wl,-soname,{name},--version-script=facade.map,-z,defs,-z,nodelete,--no-as-needed"
            ))
            .args(dependency)
            .args(["-Wl,--as-needed", "-ldl"]));
    }
    FACADES.iter().map(|&(name, ..)| name).collect()
}
