//! Remembers what a program has put in epoll sets, which follow a socket and not its number. So a
//! socket that takes another's place can be put there too.

use std::ffi::c_int;
use std::sync::Arc;

use libc::epoll_event;

use super::NATIVE;
use super::table::{self, offered};
use crate::descriptors::Table;
use crate::errno::{Result, checked};

/// The sets that each number was last in. Entries outlive their sockets.
static MEMBERSHIPS: Table<Vec<(c_int, epoll_event)>> = Table::new();

fn change(set: c_int, operation: c_int, fd: c_int, mut event: epoll_event) -> Result<isize> {
    // SAFETY: the event is valid for the call.
    checked(
        unsafe { libc::syscall(libc::SYS_epoll_ctl, set, operation, fd, &raw mut event) } as isize
    )
}

/// A socket of ours may itself be an epoll set, for which the kernel refuses this flag. It is only
/// a hint.
fn inclusive(event: epoll_event) -> epoll_event {
    epoll_event { events: event.events & !(libc::EPOLLEXCLUSIVE as u32), ..event }
}

pub(super) unsafe extern "C" fn epoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *const epoll_event,
) -> isize {
    offered(|| {
        if operation == libc::EPOLL_CTL_DEL {
            return Err(NATIVE);
        }
        // SAFETY: the C caller passes null or an event.
        let event = *unsafe { event.as_ref() }.ok_or(NATIVE)?;
        MEMBERSHIPS.make_slot(fd).or(Err(NATIVE))?.rcu(|known| {
            let others = known.iter().flat_map(|it| it.iter().copied()).filter(|it| it.0 != set);
            Some(Arc::new(others.chain([(set, event)]).collect()))
        });
        table::find(fd).and_then(|_| change(set, operation, fd, inclusive(event)))
    })
}

/// Takes `fd` out of its sets for as long as `swap` runs.
pub(super) fn carry_over<T>(fd: c_int, swap: impl FnOnce() -> T) -> T {
    let known = MEMBERSHIPS.slot(fd).and_then(|slot| slot.load_full()).unwrap_or_default();
    let is_current = |&&(set, event): &&_| change(set, libc::EPOLL_CTL_DEL, fd, event).is_ok();
    let current: Vec<_> = known.iter().filter(is_current).collect();
    let outcome = swap();
    for &(set, event) in current {
        // The room that it has just given up is still there.
        let _ = change(set, libc::EPOLL_CTL_ADD, fd, inclusive(event));
    }
    outcome
}
