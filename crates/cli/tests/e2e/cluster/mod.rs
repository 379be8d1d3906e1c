//! `softverbs cluster`, as an ordinary user. The tests are shell scripts, as a user's would be.

mod control;
mod hosts;
mod infiniband;
mod lifetime;
mod management;
mod mpi;
mod python;
mod stacks;
mod terminal;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;

use crate::host::Host;
use crate::plan::{Need, Plan, Test};
use crate::process::Process;
use crate::site::NOBODY;
use crate::stage;

/// Every script begins with this.
const PRELUDE: &str = r#"
    await() {
        deadline=$(($(date +%s) + 45))
        until "$@" >/dev/null 2>&1; do
            [ $(date +%s) -lt $deadline ] || { echo "waited in vain for: $*"; exit 1; }
            sleep 0.02
        done
    }
    fails() { if "$@"; then echo "this should have failed: $*"; exit 1; fi; }
    listens() { softverbs status --host "$1" | grep -q "listening on .*:${2:-7174}"; }
    is() { [ "$1" = "$2" ] || { echo "expected '$2', and got '$1'"; exit 1; }; }
"#;

fn repository() -> PathBuf {
    stage::sources().join("../../..")
}

/// A user's machine, and a folder to work in.
struct Desk {
    machine: Arc<Host>,
    folder: TempDir,
    user: Option<u32>,
}

impl Desk {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Copies the files of `examples/cluster` here, since the user may be unable to read the sources.
    fn copy_examples(&self) {
        for entry in fs::read_dir(repository().join("examples/cluster")).unwrap().flatten() {
            if entry.path().is_file() {
                fs::write(
                    self.folder.path().join(entry.file_name()),
                    fs::read(entry.path()).unwrap(),
                )
                .unwrap();
            }
        }
    }

    /// A name that no other test's cluster has. That cluster is stopped when the test ends.
    fn name(&self) -> String {
        self.folder.path().file_name().unwrap().to_string_lossy().into()
    }

    /// Writes a script that can be run as `sh NAME`.
    fn script(&self, name: &str, text: &str) {
        fs::write(self.path(name), format!("set -e{PRELUDE}{text}")).unwrap();
    }

    /// Starts a script outside any cluster. `$NAME` is [`Self::name`].
    fn start(&self, script: &str) -> Process {
        let mut command = self.machine.command(self.user);
        command.current_dir(self.folder.path()).env("XDG_CACHE_HOME", stage::folder());
        command.env("HOME", self.folder.path()).env("TMPDIR", self.folder.path());
        command.env("NAME", self.name()).args(["sh", "-ec", &format!("{PRELUDE}{script}")]);
        Process::start(script.into(), &mut command)
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.start(script).succeeds()
    }

    /// Runs a script on `node1` of a cluster with these options.
    #[track_caller]
    fn run_inside(&self, options: &str, script: &str) -> String {
        self.script("inside", script);
        self.run(&format!("exec softverbs cluster {options} -- sh inside"))
    }

    /// The lines of the file `counters`.
    fn counters(&self) -> Vec<Value> {
        self.read("counters").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The bytes that they say were sent by `carrier`.
    fn bytes_sent(&self, carrier: &str) -> u64 {
        self.counters().iter().map(|line| line[carrier]["bytes_sent"].as_u64().unwrap()).sum()
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.start("softverbs cluster stop $NAME 2>/dev/null").ends();
    }
}

fn add<'p>(
    plan: &'p mut Plan,
    name: &str,
    body: impl FnOnce(&mut Desk) + Send + 'static,
) -> &'p mut Test {
    let test =
        || body(&mut Desk { machine: Host::new(), folder: stage::scratch(), user: Some(NOBODY) });
    plan.add(format!("cluster::{name}"), test).needs(&[Need::Namespaces])
}

/// Adds tests that are named after their functions.
macro_rules! add_all {
    ($plan:ident, $needs:expr, $($test:ident),* $(,)?) => {
        $(super::add($plan, stringify!($test), $test).needs($needs);)*
    };
}
use add_all;

pub fn add_tests(plan: &mut Plan) {
    hosts::add_tests(plan);
    lifetime::add_tests(plan);
    terminal::add_tests(plan);
    control::add_tests(plan);
    management::add_tests(plan);
    mpi::add_tests(plan);
    infiniband::add_tests(plan);
    python::add_tests(plan);
    stacks::add_tests(plan);
}
