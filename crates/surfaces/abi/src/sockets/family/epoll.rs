//! Remembers which descriptors a program has put in epoll sets. A set refers to the socket and not
//! to its number, so a socket that replaces another must be added again. A wait on a set also
//! attends to the streams in it.

use std::ffi::c_int;
use std::sync::Arc;

use libc::epoll_event;

use crate::errno::{Result, checked};
use crate::sockets::common::DescriptorTable;

/// The sets that each number was last in. Entries outlive their sockets.
static MEMBERSHIPS: DescriptorTable<Vec<(c_int, epoll_event)>> = DescriptorTable::new();

pub(crate) fn change(
    set: c_int,
    operation: c_int,
    fd: c_int,
    mut event: epoll_event,
) -> Result<i64> {
    // SAFETY: the event is valid for the call.
    checked(unsafe { libc::syscall(libc::SYS_epoll_ctl, set, operation, fd, &raw mut event) })
}

/// Clears `EPOLLEXCLUSIVE`, which is only a hint. The descriptor of a socket of ours may itself be
/// an epoll set, for which the kernel refuses that flag.
pub(crate) fn without_exclusive(event: epoll_event) -> epoll_event {
    epoll_event { events: event.events & !(libc::EPOLLEXCLUSIVE as u32), ..event }
}

/// Records that the program is adding `fd` to `set`, or changing its event there.
pub(crate) fn remember(set: c_int, fd: c_int, event: epoll_event) -> Result<()> {
    MEMBERSHIPS.make_slot(fd)?.rcu(|known| {
        let others = known.iter().flat_map(|it| it.iter().copied()).filter(|it| it.0 != set);
        Some(Arc::new(others.chain([(set, event)]).collect()))
    });
    Ok(())
}

/// The events that the program last asked of this number in `set`, which it may since have left.
pub(crate) fn last_events(set: c_int, fd: c_int) -> Option<u32> {
    MEMBERSHIPS.slot(fd)?.load().as_ref()?.iter().find(|it| it.0 == set).map(|it| it.1.events)
}

/// Takes `fd` out of its sets for as long as `swap` runs.
pub(crate) fn carry_over<T>(fd: c_int, swap: impl FnOnce() -> T) -> T {
    let known = MEMBERSHIPS.slot(fd).and_then(|slot| slot.load_full()).unwrap_or_default();
    let is_current = |&&(set, event): &&_| change(set, libc::EPOLL_CTL_DEL, fd, event).is_ok();
    let current: Vec<_> = known.iter().filter(is_current).collect();
    let outcome = swap();
    for &(set, event) in current {
        // This does not fail for lack of room, since the old socket has just left the set.
        let _ = change(set, libc::EPOLL_CTL_ADD, fd, without_exclusive(event));
    }
    outcome
}
