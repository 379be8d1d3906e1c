//! The pytest plugin, from an installed wheel.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{Desk, add, repository};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};
use crate::process::Process;
use crate::stage;

const TOOLS: &str = "SOFTVERBS_PYTHON_TOOLS";

/// Writes a `cargo` that, when it is told to compile, reports the program that is under test. The wheel
/// then takes a second and not minutes.
fn write_cargo(path: &Path, program: &Path) {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let id = Command::new(env!("CARGO")).arg("pkgid").current_dir(package).output().unwrap().stdout;
    let target = json!({
        "name": "softverbs", "kind": ["bin"], "crate_types": ["bin"], "src_path": package.join("src/main.rs"),
    });
    let artifact: Value = json!({
        "reason": "compiler-artifact",
        "package_id": String::from_utf8(id).unwrap().trim(),
        "target": target,
        "profile": { "opt_level": "0", "debug_assertions": true, "overflow_checks": true, "test": false },
        "features": [],
        "filenames": [program],
        "executable": program,
        "fresh": true,
    });
    let real = env!("CARGO");
    let script = format!(
        "#!/bin/sh\n[ $1 = rustc ] || exec '{real}' \"$@\"\ncat <<'END'\n{artifact}\nEND\n"
    );
    fs::write(path, script).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

/// Builds the wheel, and installs it in the environment `venv`, which also sees Debian's pytest.
fn install_wheel(desk: &Desk) {
    fs::copy(stage::folder().join("softverbs"), desk.path("softverbs")).unwrap();
    write_cargo(&desk.path("cargo"), &desk.path("softverbs"));
    let script = format!(
        r#"umask 022
           PATH=$1:$PATH CARGO=$1/cargo "${TOOLS}/maturin" build --compatibility linux --auditwheel skip \
               --compression-method stored --target-dir $1/target --out $1
           /usr/bin/python3 -m venv --without-pip --system-site-packages $1/venv
           "${TOOLS}/pip" --python $1/venv/bin/python install --no-index $1/*.whl"#
    );
    let mut shell = Command::new("sh");
    shell.args(["-ec", &script, "sh"]).arg(desk.folder.path()).current_dir(repository());
    Process::start("building the wheel".into(), &mut shell).succeeds();
}

fn the_plugin_works_from_the_wheel(desk: &mut Desk) {
    install_wheel(desk);
    desk.copy_examples();
    fs::copy(stage::sources().join("programs/test_plugin.py"), desk.path("test_plugin.py"))
        .unwrap();
    // The program is not on this search path, so the plugin has to find the wheel's.
    let output = desk.run(
        "test -e venv/lib/*/site-packages/softverbs/py.typed
         PATH=/usr/bin:/usr/sbin venv/bin/python -m pytest -q -W error test_failover.py test_plugin.py
         is $(softverbs cluster list | wc -l) 1; fails ls -d softverbs-cluster-* 2>/dev/null",
    );
    assert_mentions(&output, &["9 passed"]);
}

pub fn add_tests(plan: &mut Plan) {
    let maturin = Need::Installed { variable: TOOLS, file: "maturin" };
    add(plan, "the_plugin_works_from_the_wheel", the_plugin_works_from_the_wheel)
        .needs(&[
            maturin,
            Need::Program("pytest-3"),
            Need::Program("rping"),
            Need::Program("iperf3"),
        ])
        .alone();
}
