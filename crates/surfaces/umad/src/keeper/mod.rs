//! The management keeper, of which a user has one for each fabric on a host.
//!
//! One thread moves the MADs and never waits. A second answers for the host's adapters, for which
//! it asks the running programs for their counts. A third answers for the switches, for which it
//! asks the other hosts. Two hosts can so ask each other at once.

mod capture;
mod client;
pub mod fuzz;
mod host;
mod network;
mod port;
mod serve;
mod survey;
mod switching;
mod workers;

use std::io;

use softverbs_os::keeper::Entry;
use softverbs_os::{self as os, Fd, keeper_constructor};

// SAFETY: the constructor below enters it.
static KEEPER: Entry = unsafe { Entry::new("management/", serve::run) };
keeper_constructor!(KEEPER, "00102");

pub fn connect_or_launch(fabric: &str) -> io::Result<Fd> {
    std::hint::black_box(&CONSTRUCTOR);
    let name = format!("softverbs/{fabric}/management/1/{}", os::user());
    os::keeper::connect_or_launch(&name, |listener| KEEPER.launch(fabric, &listener, Vec::new()))
}
