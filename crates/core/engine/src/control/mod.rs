//! The control channel, by which a command reaches the running processes of its user in a fabric.
//!
//! Each open device listens on one of a fixed range of names. A command connects to them all, sends
//! each one request, and gathers the answers for a limited time. A request waits in the socket of a
//! stopped process, which acts on it when it resumes. The device never waits for the command.

mod ask;
mod change;
mod change_log;
mod message;
mod requests;
mod serve;

use std::os::fd::AsFd;

pub use ask::{Answer, Unanswered, ask, is_any_open, is_stopped};
pub use change::{Change, change, change_for_good};
pub use change_log::recorded;
pub use requests::Request;
pub(crate) use serve::ControlChannel;
pub use softverbs_port::names::fabric_of;

use softverbs_os::trust;
use softverbs_os::unix::{self, Credentials};

/// Who is at the other end, if it is this user. Both ends ask.
fn own_user(socket: impl AsFd) -> Option<Credentials> {
    unix::credentials(socket).ok().filter(|&peer| trust::is_same_user(peer))
}
