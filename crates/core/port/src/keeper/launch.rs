//! Starting the keeper's process, and entering it.

use std::io;

use softverbs_os::keeper::Entry;
use softverbs_os::{Fd, keeper_constructor};

use super::serve;

// SAFETY: the constructor below enters it.
static KEEPER: Entry = unsafe { Entry::new("wire/", run) };
keeper_constructor!(KEEPER, "00101");

/// Starts the keeper of `fabric` on its listener.
pub fn launch(fabric: &str, listener: Fd) -> io::Result<()> {
    std::hint::black_box(&CONSTRUCTOR);
    KEEPER.launch(fabric, &listener, Vec::new())
}

/// Starts a keeper that replaces the one to which `predecessor` is connected.
pub fn launch_successor(fabric: &str, predecessor: Fd) -> io::Result<()> {
    launch(&format!("{fabric}/next"), predecessor)
}

fn run(argument: &str, socket: Fd) {
    // No fabric's name has a slash.
    match argument.split_once('/') {
        Some((fabric, _)) => serve::succeed(fabric, socket),
        None => serve::run(argument, socket),
    }
}
