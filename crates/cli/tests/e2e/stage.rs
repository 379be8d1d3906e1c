//! A folder that every user can read, holding `softverbs` and the tests' C programs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use tempfile::TempDir;

use crate::process::Process;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

const C_FLAGS: &str = "-O1 -g -D_GNU_SOURCE -pthread -Wall -Wextra -Wno-unused-parameter \
                       -Wno-override-init -Wno-missing-field-initializers";

pub fn folder_in(parent: &Path, mode: u32) -> TempDir {
    let folder = TempDir::with_prefix_in("softverbs-tests-", parent).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(mode)).unwrap();
    folder
}

/// It lies in /tmp because `TMPDIR` may be closed to other users and hidden from the guest.
pub fn folder() -> &'static Path {
    FOLDER.get_or_init(|| {
        let folder = folder_in(Path::new("/tmp"), 0o1777).keep();
        let program = prebuilt("softverbs").unwrap_or(env!("CARGO_BIN_EXE_softverbs").into());
        install(&program, &folder.join("softverbs"));
        folder
    })
}

/// The program of this name in the folder `SOFTVERBS_PREBUILT`, which is tested in place of our own build.
fn prebuilt(name: &str) -> Option<PathBuf> {
    let folder = PathBuf::from(std::env::var_os("SOFTVERBS_PREBUILT")?);
    assert!(folder.is_dir(), "SOFTVERBS_PREBUILT: {} is no folder", folder.display());
    Some(folder.join(name)).filter(|program| program.exists())
}

fn install(program: &Path, copy: &Path) {
    fs::copy(program, copy).unwrap();
    fs::set_permissions(copy, Permissions::from_mode(0o755)).unwrap();
}

/// A folder that every user can write to.
pub fn scratch() -> TempDir {
    folder_in(folder(), 0o1777)
}

pub fn remove() {
    if let Some(folder) = FOLDER.get() {
        fs::remove_dir_all(folder).unwrap();
    }
}

pub fn search_path() -> OsString {
    let mut path = folder().as_os_str().to_owned();
    path.push(":/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin");
    path
}

pub fn sources() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests"))
}

pub fn can_compile() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let mut cc = Command::new("cc");
        cc.args(["-E", "-include", "rdma/rdma_cma.h", "-xc", "/dev/null"]);
        cc.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success())
    });
    *ANSWER
}

/// Builds the program `name`, once, from a C file or a folder of them under `tests/`.
pub fn compile(name: &'static str, source: &str, flags: &str) -> &'static str {
    static BUILT: Mutex<BTreeMap<&str, Arc<OnceLock<()>>>> = Mutex::new(BTreeMap::new());
    let built = BUILT.lock().unwrap().entry(name).or_default().clone();
    built.get_or_init(|| build(name, source, flags));
    name
}

fn build(name: &str, source: &str, flags: &str) {
    if let Some(program) = prebuilt(name) {
        return install(&program, &folder().join(name));
    }
    let source = sources().join(source);
    let mut files = match fs::read_dir(&source) {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
        Err(_) => vec![source],
    };
    files.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
    files.sort();
    let program = folder().join(name);
    let mut cc = Command::new("cc");
    cc.args(C_FLAGS.split_whitespace()).args(files).arg("-o").arg(&program);
    let title = format!("cc -o {name}");
    let mut compiler = Process::start(title, cc.args(flags.split_whitespace()));
    assert!(compiler.ends().success(), "{name} does not compile:\n{}", compiler.output());
    fs::set_permissions(program, Permissions::from_mode(0o755)).unwrap();
}
