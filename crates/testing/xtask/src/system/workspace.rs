//! What a task takes from the repository: the program, the tests' C programs and the scripts.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use tempfile::TempDir;

use super::{Line, Process};

pub fn root() -> &'static Path {
    let manifest_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest_folder.ancestors().nth(3).expect("this crate is in crates/testing")
}

pub fn target_folder() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), PathBuf::from)
}

/// Installs those of the Debian packages that are missing. It stays in our process group, where a
/// Control-C reaches apt, which knows when it can stop safely.
pub fn install_packages(packages: &str) -> Result<()> {
    let mut bash = Command::new("bash");
    bash.args(["-c", r#". scripts/packages.sh; install_packages "$@""#, "bash"]);
    bash.args(packages.split_whitespace()).current_dir(root()).stderr(Stdio::inherit());
    let output = bash.output().context("cannot start bash")?;
    let absent = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "please install {}", absent.trim_end());
    Ok(())
}

#[derive(Args)]
pub struct ProgramOption {
    /// A softverbs that is already built [default: build the release]
    #[arg(long, value_name = "PATH", value_parser = |path: &str| fs::canonicalize(path))]
    program: Option<PathBuf>,
}

/// The program under test, and a temporary folder for the files of one run.
pub struct Workspace {
    pub softverbs: Line,
    folder: TempDir,
}

impl Workspace {
    pub fn new(option: &ProgramOption) -> Result<Self> {
        let program = option.program.clone().map_or_else(build_release, Ok)?;
        Ok(Self { softverbs: Line::default().arg(program), folder: TempDir::new()? })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Builds a C file, or a folder of them, from `crates/cli/tests`, unless that has been done.
    pub fn compile(&self, source: &str, flags: &str) -> Result<Line> {
        let source = root().join("crates/cli/tests").join(source);
        let program = self.folder.path().join(source.file_stem().context("a source has a name")?);
        if !program.exists() {
            let mut files: Vec<_> = match fs::read_dir(&source) {
                Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
                Err(_) => vec![source],
            };
            files.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
            files.sort();
            let cc = files.iter().fold(Line::new("cc -O2"), |line, file| line.arg(file));
            cc.words(flags).arg("-o").arg(&program).run()?;
        }
        Ok(Line::default().arg(program))
    }
}

fn build_release() -> Result<PathBuf> {
    // These are the units that `cargo run --release` builds, so either finds the other's work.
    let cargo = Line::new("cargo build --quiet --release --bin softverbs --manifest-path");
    let cargo = cargo.arg(root().join("Cargo.toml")).arg("--target-dir").arg(target_folder());
    Process::start(&cargo)?.finish(Duration::MAX)?;
    Ok(fs::canonicalize(target_folder().join("release/softverbs"))?)
}
