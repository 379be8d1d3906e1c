//! The names of a fabric's abstract Unix sockets, by which its processes find each other.

use softverbs_config::limits::MAX_OPEN_DEVICES;
use softverbs_config::parse_fabric;

/// The names on which open devices listen for commands.
pub fn control_sockets(fabric: &str) -> impl Iterator<Item = String> {
    (0..MAX_OPEN_DEVICES).map(move |index| format!("softverbs/{fabric}/control/{index}"))
}

/// The fabric of the device that listens on an abstract socket of this name, if one does.
pub fn fabric_of(socket: &str) -> Option<&str> {
    let (fabric, _) = socket.strip_prefix("softverbs/")?.split_once("/control/")?;
    parse_fabric(fabric).is_ok().then_some(fabric)
}

/// The keeper's socket. The version keeps releases that would not understand each other apart.
pub fn keeper_of(fabric: &str, user: u32) -> String {
    format!("softverbs/{fabric}/keeper/3/{user}")
}

pub fn own_keeper(fabric: &str) -> String {
    keeper_of(fabric, softverbs_os::user())
}
