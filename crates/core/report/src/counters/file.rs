//! The file of `--counters`, and the keeper that writes a device's line if its process cannot.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketFlags, SocketType};
use softverbs_os::keeper::Entry;
use softverbs_os::mapping::Mapping;
use softverbs_os::wait::poll_one;
use softverbs_os::{self as os, Fd, keeper_constructor, lock, unix};

use super::device::Counters;
use super::line;
use super::table::Table;
use crate::{Error, Result};

// SAFETY: the constructor below enters it.
static KEEPER: Entry = unsafe { Entry::new("counters/", keep) };
keeper_constructor!(KEEPER, "00101");

/// It is kept open, since a change of user or root may put its path out of reach.
pub struct CountersFile {
    path: Box<Path>,
    file: Option<Fd>,
    counters: Arc<Counters>,
    heading: String,
    /// Its hang-up tells the keeper of our death. There is none if a limit forbids a keeper.
    keeper: Option<Fd>,
}

/// A plain file is opened for reading too, so that a line can be found again.
pub(crate) fn open(path: &Path) -> io::Result<Fd> {
    let flags = OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let open = |more| Fd::open(|| fs::open(path, flags | more, Mode::from_raw_mode(0o666)));
    let file = open(OFlags::WRONLY | OFlags::CREATE)?;
    let is_plain = fs::FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file();
    Ok(is_plain.then(|| open(OFlags::RDWR).ok()).flatten().unwrap_or(file))
}

impl CountersFile {
    /// For a device that is being opened, and so has no QP.
    pub fn open(path: &Path, counters: &Arc<Counters>) -> Self {
        let (file, heading) = (open(path).ok(), line::heading(&counters.settings.name));
        let keeper = file.as_ref().and_then(|file| launch_keeper(file, &heading, counters).ok());
        Self { path: path.into(), file, counters: Arc::clone(counters), heading, keeper }
    }

    /// Creates the file if need be, so that a bad path is found before the program runs.
    pub fn prepare(path: &Path) -> Result<()> {
        open(path).map(drop).map_err(Error::os("open the counters file"))
    }

    /// Brings the device's line up to date.
    pub fn report(&self) {
        let Self { path, file, counters, heading, .. } = self;
        // Held until the line is written, or a thread that exits would find no news and cut it off.
        let mut reported = lock(&counters.reported);
        let mut write = |file: &Fd| reported.write(file, heading, counters.totals());
        let written = match file {
            Some(file) => write(file),
            None => open(path).and_then(|file| write(&file)),
        };
        counters.table.load().iter().for_each(|table| table.reported.store(&reported));
        if let Err(error) = written {
            os::warn(format_args!("cannot write the counters to {}: {error}", path.display()));
        }
    }

    /// The last report of this opening of the device, after which the keeper writes nothing.
    pub fn close(&self) {
        self.report();
        self.keeper.iter().for_each(|keeper| _ = unix::send(keeper, &[0], &[]));
    }
}

fn launch_keeper(file: &Fd, heading: &str, counters: &Counters) -> io::Result<Fd> {
    let [ours, theirs] = unix::pair(SocketType::SEQPACKET, SocketFlags::empty())?;
    unix::send(&ours, &[0], &[file.as_fd(), counters.share()?.as_fd()])?;
    std::hint::black_box(&CONSTRUCTOR);
    KEEPER.launch(heading, &theirs, Vec::new()).map(|()| ours)
}

fn keep(heading: &str, socket: Fd) {
    // A signal that is sent to a whole job must leave the keeper time to speak for it.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let _ = write_after_death(heading, &socket);
}

fn write_after_death(heading: &str, socket: &Fd) -> io::Result<()> {
    let (_, files) = unix::receive(socket, &mut [0], RecvFlags::empty())?;
    let [file, table] = &files[..] else { return Err(Errno::PROTO.into()) };
    let table = Mapping::<Table>::of_peer(table, false)?;
    rustix::io::retry_on_intr(|| poll_one(socket, PollFlags::IN, None))?;
    match unix::receive(socket, &mut [0], RecvFlags::empty()) {
        Ok((1.., _)) => Ok(()),
        _ => table.reported.load().write(file, heading, table.totals()),
    }
}
