//! The emulated guest that runs the kernel's own rxe and siw; see scripts/kernel-peer.

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::process::Signal;

use crate::host::Host;
use crate::process::Process;
use crate::stage;

/// The host's side of the lab's network, or why it did not come up.
static LAB: OnceLock<Result<Arc<Host>, String>> = OnceLock::new();

fn name() -> String {
    format!("softverbs-tests-{}", std::process::id())
}

fn kernel_peer(verb: &str) -> Command {
    let mut command = Command::new(stage::sources().join("../../../scripts/kernel-peer"));
    command.env("KERNEL_PEER_NAME", name()).env("KERNEL_PEER_CPUS", "1").arg(verb);
    command
}

/// Boots the guest on first use.
pub fn host() -> Arc<Host> {
    let lab = LAB.get_or_init(|| {
        let mut up = Process::start("kernel-peer up".into(), &mut kernel_peer("up"));
        // The first time, this downloads a kernel and builds a module.
        let status = up.ends_within(Duration::from_secs(900));
        status.success().then(|| Host::at(&Path::new("/run/netns").join(name()))).ok_or(up.output())
    });
    lab.clone().unwrap_or_else(|output| panic!("the lab did not come up:\n{output}"))
}

/// Starts a shell command line in the guest.
pub fn start(line: &str) -> Process {
    let mut command = kernel_peer("guest");
    command.args(["sh", "-ec", &format!("PATH={}; {line}", stage::search_path().display())]);
    let mut process = Process::start(format!("[guest] {line}"), &mut command);
    process.last_signal = Signal::TERM; // which the script passes on to the guest
    process
}

pub fn shut_down() {
    if let Some(lab) = LAB.get() {
        if let Ok(host) = lab {
            host.clear();
        }
        assert!(kernel_peer("down").status().unwrap().success());
    }
}
