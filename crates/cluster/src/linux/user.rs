//! Who the user is in the cluster's user namespace: the same as outside.

use std::fs;
use std::io;

use rustix::process::{Pid, getegid, geteuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// What root keeps, so that its files, its changes of user and `ping` work as they do outside.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW);

/// A map in which each id that this process's own `map` has stands for itself.
fn every_id(map: &str) -> io::Result<String> {
    let identity = |line: &str| {
        let [first, _, count] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(format!("{first} {first} {count}\n"))
    };
    Ok(fs::read_to_string(format!("/proc/self/{map}"))?.lines().filter_map(identity).collect())
}

/// Maps this user and group to themselves in the new user namespace of `child`. Root maps all ids.
pub fn map_ids(child: Pid) -> io::Result<()> {
    let write = |file: &str, text: &str| fs::write(format!("/proc/{child}/{file}"), text);
    for (map, own) in [("uid_map", geteuid().as_raw()), ("gid_map", getegid().as_raw())] {
        if geteuid().is_root() && write(map, &every_id(map)?).is_ok() {
            continue;
        }
        if map == "gid_map" {
            write("setgroups", "deny")?;
        }
        write(map, &format!("{own} {own} 1\n"))?;
    }
    Ok(())
}

/// Gives up the power over the cluster's namespaces, for this process and for the programs that it runs.
pub fn drop_capabilities() -> io::Result<()> {
    let mut kept = CapabilitySet::empty();
    // Root's programs get the whole bounding set back on `exec`.
    if geteuid().is_root() {
        kept = ROOT_CAPABILITIES;
        let each = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
        for capability in each.filter(|&capability| !kept.contains(capability)) {
            match thread::remove_capability_from_bounding_set(capability) {
                Err(rustix::io::Errno::INVAL) => break,
                outcome => outcome?,
            }
        }
    }
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
