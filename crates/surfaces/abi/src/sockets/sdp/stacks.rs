//! The process's stacks, one for each device in use. Each ends with its last stream or listener.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use arc_swap::ArcSwapOption;
use softverbs::Backend;
use softverbs_sdp::{Stack, WeakStack};

use super::leaving;
use crate::errno::{Errno, Result};
use crate::export::quietly;
use crate::sockets::table;

/// It takes no lock, which a fork could leave held.
static STACKS: ArcSwapOption<Vec<WeakStack>> = ArcSwapOption::const_empty();
/// The process that last started one. Reading this is safe in a signal's handler.
static STARTER: AtomicU32 = AtomicU32::new(0);

fn is_starter() -> bool {
    STARTER.load(Acquire) == std::process::id()
}

/// Those that belong to this process. The child of a `vfork` has none.
pub(super) fn all() -> Vec<Stack> {
    let known = is_starter().then(|| STACKS.load_full()).flatten();
    known.iter().flat_map(|all| all.iter()).filter_map(WeakStack::upgrade).collect()
}

pub(in crate::sockets) fn is_any_running() -> bool {
    is_starter() && STACKS.load().iter().any(|all| all.iter().any(WeakStack::is_alive))
}

/// The stack of the device that has `address`, or that leads there.
pub(super) fn stack_for(address: IpAddr) -> Result<Stack> {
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
    let stack = Stack::in_background(device, forget_closed);
    let stack = stack.map_err(|error| Errno(libc::ENOBUFS).because(error))?;
    STACKS.rcu(|known| {
        let others = known.iter().flat_map(|all| all.iter()).filter(|it| it.is_alive()).cloned();
        Some(others.chain([stack.downgrade()]).collect::<Vec<_>>().into())
    });
    STARTER.store(std::process::id(), Release);
    leaving::prepare();
    Ok(stack)
}

/// Sockets that were closed where the loader could not see would keep the stack alive.
fn forget_closed() {
    quietly(|| {
        table::sweep();
        Ok(())
    });
}
