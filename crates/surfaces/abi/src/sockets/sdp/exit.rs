//! Flushing a process's streams, or handing them to a successor, when it exits or execs. The
//! kernel's sockets outlive their process, and programs count on that.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::{Resource, getrlimit};
use softverbs::Transport;
use softverbs_os::warn;
use softverbs_sdp::Stack;

use super::socket::Sdp;
use super::stacks;
use super::successor::start_successor;
use crate::export::keeping_errno;
use crate::sockets::family::table;

/// The descriptor table counts as nearly full at this many eighths of its limit.
const FULL_EIGHTHS: u64 = 7;
/// A successor is started to free descriptors only if there are more streams than this.
const MIN_STREAMS_TO_HAND_OVER: usize = 32;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// This runs after all `atexit` handlers, since the program's own may still write.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

unsafe extern "C" {
    /// glibc's flushes every stream as `exit` does, and leaves it open and unbuffered.
    fn fcloseall() -> c_int;
}

/// Whether the process is exiting. Other threads then see their streams close, although the kernel
/// would have ended those threads first, so they get no `SIGPIPE`.
pub(crate) fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

extern "C" fn at_exit() {
    // SAFETY: `exit` is about to do the same, but too late for a relay to carry it.
    finish_all(|| _ = unsafe { fcloseall() });
}

/// Hands over or ends every socket before `exit` or `_exit`.
pub(crate) fn finish_all(flush_standard_io: impl FnOnce()) {
    if !stacks::is_any_running() {
        return;
    }
    keeping_errno(|| {
        HAS_BEGUN.store(true, SeqCst);
        let stacks = stacks::all();
        // A shared socket ends only if no process has a descriptor left. If one has, it needs a
        // successor.
        let shared: Vec<_> = own_sockets(Sdp::is_shared).collect();
        if !shared.is_empty() {
            flush_standard_io();
            shared.into_iter().for_each(|fd| _ = table::close(fd));
        }
        stacks.iter().for_each(hand_over);
        stacks.iter().for_each(Stack::finish);
    });
}

fn own_sockets(picks: fn(&Sdp) -> bool) -> impl Iterator<Item = c_int> {
    table::open_files()
        .filter_map(move |(fd, open)| picks(Sdp::of(&*open.own_socket()?)?).then_some(fd))
}

fn hand_over(stack: &Stack) {
    if let Err(error) = stack.hand_over(start_successor) {
        warn(format_args!("SDP sockets that are still in use cannot be handed over: {error}"));
    }
}

/// Hands the streams and the shared listeners to a successor, or `with_listeners` all of them. If
/// the process goes on, as after a failed `exec`, it can still use them.
pub(crate) fn hand_over_all(with_listeners: bool) {
    if !stacks::is_any_running() {
        return;
    }
    let stacks = stacks::all();
    let picks = if with_listeners { |_: &Sdp| true } else { Sdp::is_stream };
    own_sockets(picks).for_each(|fd| _ = table::find(fd).map(|open| open.share(fd)));
    stacks.iter().for_each(hand_over);
    stacks.iter().for_each(Stack::deliver);
    own_sockets(Sdp::is_shared).for_each(|fd| _ = table::find(fd).map(|open| open.detach(fd)));
}

/// Called when a connection is made at `fd`. On iWARP each stream also uses a descriptor for its
/// TCP socket, so when the program is nearly out of descriptors the streams are handed to a
/// successor.
pub(crate) fn hand_over_if_table_is_full(fd: c_int) {
    if !stacks::all().iter().any(|stack| stack.device().transport() == Transport::Iwarp) {
        return;
    }
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let lowest_free = table::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0);
    // SAFETY: nobody else has the new descriptor.
    lowest_free.iter().for_each(|&free| _ = unsafe { libc::syscall(libc::SYS_close, free) });
    if !lowest_free.is_ok_and(|free| (free as u64) < limit / 8 * FULL_EIGHTHS)
        && own_sockets(Sdp::is_stream).nth(MIN_STREAMS_TO_HAND_OVER).is_some()
    {
        hand_over_all(false);
    }
}
