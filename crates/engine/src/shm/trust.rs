//! Which local peers may use the direct route.

use std::os::unix::fs::MetadataExt;

use rustix::process::{geteuid, getpid};

use crate::os::unix::Credentials;

/// Only the same user in the same user and pid namespaces: inside a user namespace a uid may stand
/// for someone else, and across pid namespaces a pid for another process.
pub fn is_trusted(peer: Credentials) -> bool {
    let identity = |process: &str, kind: &str| {
        std::fs::metadata(format!("/proc/{process}/ns/{kind}"))
            .ok()
            .map(|file| (file.dev(), file.ino()))
    };
    let same = |kind| {
        identity("self", kind)
            .is_some_and(|ours| Some(ours) == identity(&peer.pid.to_string(), kind))
    };
    // A `/proc` of another pid namespace would describe some other process under this number.
    let proc_is_ours = || {
        let ours = getpid().as_raw_nonzero().to_string();
        std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == ours.as_str())
    };
    peer.uid == geteuid().as_raw() && peer.pid > 0 && proc_is_ours() && same("user") && same("pid")
}
