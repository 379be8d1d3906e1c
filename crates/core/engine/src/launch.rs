//! The entry of the engine's two keepers: that of the wire, and that of the change log.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use softverbs_os::{Fd, keeper};

use crate::control::ledger;

const PREFIX: &str = "engine/";

/// What one of the engine's keepers is started for, with the name of its fabric.
#[derive(Clone, Copy)]
pub(crate) enum Task<'a> {
    /// Its socket is its listener.
    Wire(&'a str),
    Ledger(&'a str),
    /// Its socket is connected to the keeper that it replaces.
    NextWire(&'a str),
    /// The same, with the pid of the process that starts it.
    NextLedger(&'a str, i32),
}

impl<'a> Task<'a> {
    /// No fabric's name has a slash.
    fn text(self) -> String {
        match self {
            Self::Wire(fabric) => format!("wire/{fabric}"),
            Self::Ledger(fabric) => format!("ledger/{fabric}"),
            Self::NextWire(fabric) => format!("wire/{fabric}/next"),
            Self::NextLedger(fabric, pid) => format!("ledger/{fabric}/{pid}"),
        }
    }

    fn parse(text: &'a str) -> Option<Self> {
        Some(match text.split('/').collect::<Vec<_>>()[..] {
            ["wire", fabric] => Self::Wire(fabric),
            ["ledger", fabric] => Self::Ledger(fabric),
            ["wire", fabric, _] => Self::NextWire(fabric),
            ["ledger", fabric, pid] => Self::NextLedger(fabric, pid.parse().ok()?),
            _ => return None,
        })
    }

    fn run(self, socket: OwnedFd) {
        let Ok(socket) = Fd::open(|| Ok::<_, Errno>(socket)) else { return };
        match self {
            Self::Wire(fabric) => crate::keeper::serve::run(fabric, socket),
            Self::Ledger(fabric) => ledger::run(fabric, socket),
            Self::NextWire(fabric) => crate::keeper::serve::succeed(fabric, socket),
            Self::NextLedger(fabric, pid) => ledger::succeed(fabric, socket, pid),
        }
    }
}

#[used]
#[unsafe(link_section = ".init_array.00101")]
static CONSTRUCTOR: extern "C" fn() = become_keeper_if_asked;

extern "C" fn become_keeper_if_asked() {
    // SAFETY: this is a constructor. It ends the process before the host program's `main` or
    // destructors can run.
    unsafe {
        if let Some((task, socket)) = keeper::task_with(PREFIX) {
            Task::parse(&task).inspect(|task| task.run(socket));
            libc::_exit(0)
        }
    }
}

pub(crate) fn launch(task: Task<'_>, socket: Fd) -> io::Result<()> {
    // Keeps the constructor in a program that is linked statically.
    std::hint::black_box(&CONSTRUCTOR);
    let text = format!("{PREFIX}{}", task.text());
    keeper::launch(&text, &socket, Vec::new(), &|socket| task.run(socket))
}
