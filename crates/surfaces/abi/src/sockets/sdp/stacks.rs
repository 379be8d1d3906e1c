//! The process's stacks, one for each device in use. Each ends with its last stream or listener.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use softverbs::Backend;
use softverbs_sdp::{Stack, WeakStack, is_shared};

use crate::errno::{Errno, Result};
use crate::export::keeping_errno;
use crate::sockets::common::NATIVE;
use crate::sockets::family::table;

/// It takes no lock, which a fork could leave held.
static STACKS: ArcSwapOption<Vec<WeakStack>> = ArcSwapOption::const_empty();
/// The process that last started one. Reading this is safe in a signal's handler.
static STARTER: AtomicU32 = AtomicU32::new(0);

/// How long [`flush_all`] waits. What is left is sent later, but is not counted.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

fn is_starter() -> bool {
    STARTER.load(Acquire) == std::process::id()
}

/// The stacks that belong to this process. The child of a `vfork` has none.
pub(super) fn all() -> Vec<Stack> {
    let known = is_starter().then(|| STACKS.load_full()).flatten();
    known.iter().flat_map(|all| all.iter()).filter_map(WeakStack::upgrade).collect()
}

pub(crate) fn is_any_running() -> bool {
    is_starter() && STACKS.load().iter().any(|all| all.iter().any(WeakStack::is_alive))
}

/// The stack of the device that has `address`, or a route to it.
pub(super) fn stack_for(address: IpAddr) -> Result<Stack> {
    static AT_EXIT: Once = Once::new();
    static HAS_ONE_DEVICE: LazyLock<bool> =
        LazyLock::new(|| Backend::Softverbs.list().is_ok_and(|all| all.len() == 1));
    let mut running = all();
    if let Some(stack) = running.pop_if(|_| *HAS_ONE_DEVICE) {
        return Ok(stack);
    }
    let device = Backend::Softverbs.open_for(address);
    let device = device.map_err(|error| Errno(libc::ENODEV).because(error))?;
    if let Some(stack) = running.into_iter().find(|it| it.device().name() == device.name()) {
        return Ok(stack);
    }
    // Sockets that were closed where the loader could not see would keep the stack alive.
    let stack = Stack::in_background(device, || keeping_errno(table::sweep));
    let stack = stack.map_err(|error| Errno(libc::ENOBUFS).because(error))?;
    STACKS.rcu(|known| {
        let others = known.iter().flat_map(|all| all.iter()).filter(|it| it.is_alive()).cloned();
        Some(others.chain([stack.downgrade()]).collect::<Vec<_>>().into())
    });
    STARTER.store(std::process::id(), Release);
    // The device has registered its own handler by now, so this one runs first.
    // SAFETY: the handler is sound at any time, and this library is never unloaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(flush_all) });
    Ok(stack)
}

/// Sends what is queued at exit, before the devices report their counters.
extern "C" fn flush_all() {
    let deadline = Instant::now() + EXIT_FLUSH_TIMEOUT;
    keeping_errno(|| all().iter().for_each(|stack| stack.flush(deadline)));
}

/// Once a socket is shared its descriptor carries the data, so the call is left to the kernel.
pub(super) fn sdp_errno(error: io::Error) -> Errno {
    if is_shared(&error) { NATIVE } else { error.into() }
}
