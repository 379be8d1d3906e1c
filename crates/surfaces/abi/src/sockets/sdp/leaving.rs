//! Leaving a process's streams in good hands when it exits or execs, as the kernel would.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use softverbs::Transport;
use softverbs::keeper::{Channel, Keeper};
use softverbs_engine::Settings;
use softverbs_os::keeper::Entry;
use softverbs_os::{Fd, keeper_constructor, warn};
use softverbs_sdp::{Stack, Successor, succeed};

use super::socket::Sdp;
use super::stacks;
use crate::export::quietly;
use crate::sockets::{files, table};

/// How long [`flush_all`] waits. What is left is sent later, but is not counted.
const EARLY_PATIENCE: Duration = Duration::from_secs(2);
/// A table is nearly full at this many eighths, and is relieved if there are more streams than this.
const FULL_EIGHTHS: u64 = 7;
const WORTH_A_SUCCESSOR: usize = 32;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// A destructor and no `atexit` handler, since the program's own handlers may still write.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

// SAFETY: its constructor follows.
static SUCCESSOR: Entry = unsafe { Entry::new("sdp/1", |_, socket| succeed(&socket.into())) };
keeper_constructor!(SUCCESSOR, "00102");

unsafe extern "C" {
    /// glibc's flushes every stream as `exit` does, and leaves it open and unbuffered.
    fn fcloseall() -> c_int;
}

pub(super) fn start_successor() -> io::Result<Successor> {
    let [ours, theirs] = Channel::pair()?;
    let theirs = Fd::open(|| theirs.as_fd().try_clone_to_owned())?;
    let mut settings = Keeper::settings();
    // It would write over the program's file.
    settings.retain(|setting| setting.0 != Settings::CAPTURE);
    SUCCESSOR.launch("", &theirs, settings)?;
    Ok(Successor::new(ours))
}

/// Follows the opening of a device, whose own handler then runs after ours.
pub(super) fn prepare() {
    static ONCE: Once = Once::new();
    // SAFETY: the handler is sound at any time, and this library is never unloaded.
    ONCE.call_once(|| _ = unsafe { libc::atexit(flush_all) });
}

/// Whether streams are being closed under threads that the kernel would have ended first.
pub(in crate::sockets) fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

/// Gets the data out before the devices report their counters.
extern "C" fn flush_all() {
    let deadline = Instant::now() + EARLY_PATIENCE;
    quietly(|| {
        stacks::all().iter().for_each(|stack| stack.flush(deadline));
        Ok(())
    });
}

extern "C" fn at_exit() {
    if stacks::is_any_running() {
        // SAFETY: `exit` is about to do the same, but too late for a relay to carry it.
        finish_all(|| _ = unsafe { fcloseall() });
    }
}

/// Stands before `_exit`.
pub(in crate::sockets) fn before_immediate_exit() {
    if stacks::is_any_running() {
        finish_all(|| ());
    }
}

fn finish_all(flush_standard_io: impl FnOnce()) {
    quietly(|| {
        HAS_BEGUN.store(true, SeqCst);
        let stacks = stacks::all();
        // What is shared ends only once no descriptor is left, and otherwise needs a successor.
        let shared: Vec<_> = own_sockets(Sdp::is_shared).collect();
        if !shared.is_empty() {
            flush_standard_io();
            shared.into_iter().for_each(|fd| _ = files::close(fd));
        }
        stacks.iter().for_each(hand_over);
        stacks.iter().for_each(Stack::finish);
        Ok(())
    });
}

fn own_sockets(picks: fn(&Sdp) -> bool) -> impl Iterator<Item = c_int> {
    table::opens().filter_map(move |(fd, open)| picks(Sdp::of(&*open.own_socket()?)?).then_some(fd))
}

fn hand_over(stack: &Stack) {
    if let Err(error) = stack.hand_over(start_successor) {
        warn(format_args!("SDP sockets that are still in use cannot be handed over: {error}"));
    }
}

/// Makes the streams, the shared listeners and perhaps the others independent of this
/// process. It may yet go on, as after a failed `exec`, and can then still use them.
pub(in crate::sockets) fn hand_over_all(with_listeners: bool) {
    if !stacks::is_any_running() {
        return;
    }
    let stacks = stacks::all();
    let picks = if with_listeners { |_: &Sdp| true } else { Sdp::is_stream };
    own_sockets(picks).for_each(|fd| _ = table::find(fd).map(|open| open.share(fd)));
    stacks.iter().for_each(hand_over);
    stacks.iter().for_each(Stack::deliver);
    own_sockets(Sdp::is_shared).for_each(|fd| _ = table::find(fd).map(|open| open.let_go(fd)));
}

/// Goes with a call that makes a connection at `fd`. On iWARP each stream also has a TCP socket in
/// the program's table, so when that is nearly full the streams go to a successor, which has its own.
pub(in crate::sockets) fn relieve_table(fd: c_int) {
    if !stacks::all().iter().any(|stack| stack.device().transport() == Transport::Iwarp) {
        return;
    }
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    let lowest_free = table::control(fd, libc::F_DUPFD_CLOEXEC, 0);
    // SAFETY: the structure is valid for the call, and nobody else has the new descriptor.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        lowest_free.iter().for_each(|&free| _ = libc::syscall(libc::SYS_close, free));
    }
    if !lowest_free.is_ok_and(|free| (free as u64) < limit.rlim_cur / 8 * FULL_EIGHTHS)
        && own_sockets(Sdp::is_stream).nth(WORTH_A_SUCCESSOR).is_some()
    {
        hand_over_all(false);
    }
}
