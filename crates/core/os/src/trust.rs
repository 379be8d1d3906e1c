//! Which local peers may use the direct route, and which the control channel.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::unix::Credentials;
use crate::{process, user};

/// Only the same user in the same user and pid namespaces: inside a user namespace a uid may stand
/// for someone else, and across pid namespaces a pid for another process. The peer must be
/// that user still, and not only when it connected.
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
    let is_user = peer.uid == user() && peer.pid > 0 && process::uid_of(peer.pid) == Some(peer.uid);
    is_user && process::proc_is_ours() && same("user") && same("pid")
}

/// Whether the peer is this user, even if it has exited since it connected.
///
/// The kernel shows every uid that our user namespace does not map as one *overflow* uid. Any other
/// match is a true one.
pub fn is_same_user(peer: Credentials) -> bool {
    let overflow = std::fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    let overflow = overflow.trim().parse().unwrap_or(65534);
    peer.uid == user() && (peer.uid != overflow || maps_every_user() || is_trusted(peer))
}

/// Whether our user namespace does. Without `/proc`, the last answer holds.
pub fn maps_every_user() -> bool {
    static LAST: AtomicBool = AtomicBool::new(false);
    if let Ok(map) = std::fs::read_to_string("/proc/self/uid_map") {
        LAST.store(map.split_whitespace().eq(["0", "0", "4294967295"]), Relaxed);
    }
    LAST.load(Relaxed)
}
