//! Which local peers may use the direct route, and which the control channel.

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

/// Whether the peer is this user, even if it has exited since it connected.
///
/// The kernel shows every uid that our user namespace does not map as one *overflow* uid. Any other
/// match is a true one.
pub fn is_same_user(peer: Credentials) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = || read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534);
    let maps_all = || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    peer.uid == geteuid().as_raw() && (peer.uid != overflow() || maps_all() || is_trusted(peer))
}
