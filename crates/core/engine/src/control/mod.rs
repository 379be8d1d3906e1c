//! The control channel, by which a command reaches the running processes of its user in a fabric.
//!
//! Each open device listens on one of a fixed range of names. A command connects to them all, sends
//! each one request, and gathers the answers for a limited time. A request waits in the socket of a
//! stopped process, which acts on it when it resumes. The device never waits for the command.

mod ask;
mod change;
pub(crate) mod ledger;
mod message;
mod requests;
mod serve;

use std::os::fd::AsFd;

pub use ask::{Answer, Unanswered, ask, is_stopped};
pub use change::{Change, change};
pub use requests::Request;
pub(crate) use serve::Listener;

use crate::os::unix::{self, Credentials};
use crate::shm::trust;

/// The open devices of a fabric that commands can reach. Twice the slots, since a device takes one
/// of those only with its first QP.
const MAX_DEVICES: u32 = 512;

fn socket_names(fabric: &str) -> impl Iterator<Item = String> {
    (0..MAX_DEVICES).map(move |index| format!("softverbs/{fabric}/control/{index}"))
}

/// The fabric of the device that listens on an abstract socket of this name, if one does.
pub fn fabric_of(socket: &str) -> Option<&str> {
    let (fabric, _) = socket.strip_prefix("softverbs/")?.split_once("/control/")?;
    softverbs_config::parse_fabric(fabric).is_ok().then_some(fabric)
}

/// Who is at the other end, if it is this user. Both ends ask.
fn own_user(socket: impl AsFd) -> Option<Credentials> {
    unix::credentials(socket).ok().filter(|&peer| trust::is_same_user(peer))
}
