//! Starting the process that takes over streams which must outlive this one.

use std::io;
use std::os::fd::AsFd;

use softverbs::keeper::{Channel, Keeper};
use softverbs_engine::Settings;
use softverbs_os::keeper::Entry;
use softverbs_os::{Fd, keeper_constructor};
use softverbs_sdp::{Successor, succeed};

// SAFETY: its constructor follows.
static SUCCESSOR: Entry = unsafe { Entry::new("sdp/1", |_, socket| succeed(&socket.into())) };
keeper_constructor!(SUCCESSOR, "00102");

pub(super) fn start_successor() -> io::Result<Successor> {
    let [ours, theirs] = Channel::pair()?;
    let theirs = Fd::open(|| theirs.as_fd().try_clone_to_owned())?;
    let mut settings = Keeper::settings();
    // The successor would overwrite the program's capture file.
    settings.retain(|setting| setting.0 != Settings::CAPTURE);
    SUCCESSOR.launch("", &theirs, settings)?;
    Ok(Successor::new(ours))
}
