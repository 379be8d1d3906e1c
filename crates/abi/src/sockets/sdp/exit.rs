//! Ending a process's streams when it exits, as the kernel would.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use softverbs_sdp::Stack;

use super::STACKS;
use super::socket::Sdp;
use crate::export::quietly;
use crate::sockets::{files, table};

/// How long [`flush_all`] waits. What is left is sent later, but is not counted.
const EARLY_PATIENCE: Duration = Duration::from_secs(2);

static HAS_STACK: Once = Once::new();
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// A destructor and no `atexit` handler, since the program's own handlers may still write.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = finish_all;

unsafe extern "C" {
    /// glibc's flushes every stream as `exit` does, and leaves it open and unbuffered.
    fn fcloseall() -> c_int;
}

/// Follows the opening of a device, whose own handler then runs after ours.
pub(super) fn prepare() {
    // SAFETY: the handler is sound at any time, and this library is never unloaded.
    HAS_STACK.call_once(|| _ = unsafe { libc::atexit(flush_all) });
}

/// Whether streams are being closed under threads that the kernel would have ended first.
pub(in crate::sockets) fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

/// Gets the data out before the devices report their counters.
extern "C" fn flush_all() {
    let deadline = Instant::now() + EARLY_PATIENCE;
    quietly(|| {
        STACKS.load().iter().for_each(|stack| stack.flush(deadline));
        Ok(())
    });
}

extern "C" fn finish_all() {
    if HAS_STACK.is_completed() && !table::is_borrowed() {
        quietly(|| {
            HAS_BEGUN.store(true, SeqCst);
            close_relayed();
            STACKS.load().iter().for_each(Stack::finish);
            Ok(())
        });
    }
}

/// A relay sends the end of its stream only once no descriptor is left.
fn close_relayed() {
    let is_relayed = |&fd: &c_int| {
        let socket = table::find(fd).ok().and_then(|open| open.own_socket());
        socket.is_some_and(|it| (&*it as &dyn Any).downcast_ref().is_some_and(Sdp::is_relayed))
    };
    let relayed: Vec<_> = table::marked().filter(is_relayed).collect();
    if !relayed.is_empty() {
        // SAFETY: `exit` is about to do the same, but too late for a relay to carry it.
        unsafe { fcloseall() };
        relayed.into_iter().for_each(|fd| _ = files::close(fd));
    }
}
