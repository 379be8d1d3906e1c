//! What the built libraries export, against the system's libraries and the manual's table.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, c_char, c_void};
use std::fmt::Write;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const LIBRARIES: [&str; 2] = ["libibverbs.so", "librdmacm.so"];
const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/compatibility.md");
const TABLE_HEAD: &str = "| Version | Works | Fails with `EOPNOTSUPP` | Does nothing |\n";

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn unpacked() -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_softverbs"));
    printed(command.env_clear().args(["env", "--dir"]).arg(folder.path()));
    folder
}

/// Each `name@version` that a library defines, or `name@@version` if that version is the default.
fn listing(library: &Path) -> Vec<String> {
    let listing = printed(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    listing.lines().filter_map(|line| Some(line.split_whitespace().nth(2)?.to_owned())).collect()
}

/// Private names carry no version in the facades.
fn exports(library: &Path) -> BTreeSet<String> {
    let plain =
        |name: String| name.replace("@@", "@").split("@IBVERBS_PRIVATE").next().unwrap().to_owned();
    listing(library).into_iter().map(plain).collect()
}

#[test]
fn the_facades_export_all_that_the_systems_libraries_do() {
    let folder = unpacked();
    for name in LIBRARIES {
        let system = printed(Command::new("cc").arg(format!("-print-file-name={name}.1")));
        if !system.starts_with('/') {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "{name}.1 is not installed");
            eprintln!("SKIPPED: the comparison of symbols needs {name}.1");
            continue;
        }
        let theirs = exports(Path::new(system.trim()));
        for facade in [name, &format!("{name}.1")] {
            let ours = exports(&folder.path().join(facade));
            assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0], "{facade}");
        }
    }
}

/// Asks the library which function stands behind a `name@version`.
fn resolver(library: &Path) -> impl Fn(&str) -> *const c_void + use<> {
    type Lookup = unsafe extern "C" fn(*const c_char) -> *const c_void;
    let path = CString::new(library.as_os_str().as_bytes()).unwrap();
    // SAFETY: the library is ours, and its one function has this type.
    let lookup = unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null());
        let function = libc::dlsym(handle, c"softverbs_lookup".as_ptr());
        std::mem::transmute::<*mut c_void, Option<Lookup>>(function).unwrap()
    };
    // SAFETY: it takes any C string.
    move |key| unsafe { lookup(CString::new(key).unwrap().as_ptr()) }
}

macro_rules! symbols {
    ($($node:literal { $($heading:ident: $($name:ident)*;)* })*) => {
        &[$($($((concat!(stringify!($name), "@", $node), stringify!($heading)),)*)*)*]
    };
}

/// Each `name@version`, and the heading that it is declared under.
const DECLARED: [&[(&str, &str)]; 2] = [
    include!("../../surfaces/abi/src/symbols/ibverbs.rs"),
    include!("../../surfaces/abi/src/symbols/rdmacm.rs"),
];

/// Whether `key` is declared unsupported. If so its `function` must refuse when it is called.
fn refuses(key: &str, function: *const c_void) -> bool {
    let is_declared =
        DECLARED.concat().iter().any(|&(it, heading)| it == key && heading.starts_with("unsupp"));
    if is_declared {
        // SAFETY: such a function reads no argument.
        unsafe {
            *libc::__errno_location() = 0;
            std::mem::transmute::<*const c_void, extern "C" fn() -> isize>(function)();
        }
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EOPNOTSUPP), "{key}");
    }
    is_declared
}

fn table(folder: &Path) -> String {
    let resolve = resolver(&folder.join("libsoftverbs.so"));
    let mut rows = BTreeMap::<_, [Vec<String>; 3]>::new();
    for symbol in LIBRARIES.iter().flat_map(|name| listing(&folder.join(name))) {
        let Some((name, version)) = symbol.split_once("@@") else { continue };
        let key = format!("{name}@{version}");
        let column = match resolve(&key) {
            function if function.is_null() => 2,
            function => usize::from(refuses(&key, function)),
        };
        let (series, minor) = version.rsplit_once('.').unwrap();
        let row = rows.entry((series.to_owned(), minor.parse::<u32>().unwrap())).or_default();
        row[column].push(format!("`{name}`"));
    }
    let mut table = format!("{TABLE_HEAD}| --- | --- | --- | --- |\n");
    for ((series, minor), mut columns) in rows {
        columns.iter_mut().for_each(|names| names.sort());
        let cells = columns.map(|names| names.join(" ")).join(" | ");
        writeln!(table, "| {series}.{minor} | {cells} |").unwrap();
    }
    table
}

#[test]
fn the_manual_lists_the_symbols_of_the_built_library() {
    let (manual, table) = (fs::read_to_string(MANUAL).unwrap(), table(unpacked().path()));
    let (prose, listed) = manual.split_at(manual.find(TABLE_HEAD).unwrap());
    if std::env::var_os("SOFTVERBS_REWRITE").is_some() {
        return fs::write(MANUAL, format!("{prose}{table}")).unwrap();
    }
    assert!(listed == table, "run SOFTVERBS_REWRITE=1 cargo test --test symbols");
}
