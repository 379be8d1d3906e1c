//! The program's calls that can take pages from a region, which the preload passes on to us. They
//! are translated here for the engine's pinning.
//!
//! These functions run inside allocators and other libraries' memory hooks, so they must not
//! allocate. `mlockall` is the exception.

mod call;
#[path = "../../../loader/src/hooks.rs"]
#[expect(dead_code, reason = "the preload uses the rest")]
mod hooks;
mod locking;
mod malloc;
mod mappings;
mod sanitizer;

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Once, OnceLock};

use softverbs_engine::preload::{self as engine, Preload};

use self::call::{Pending, function};
use self::hooks::{Attach, Call, Hooks, Name, PreloadState};

struct Attached {
    shared: &'static PreloadState,
    uses_glibc_malloc: bool,
}

static ATTACHED: OnceLock<Attached> = OnceLock::new();
static HOOKS: Hooks =
    Hooks { call: make_call, break_has_fallen: malloc::break_has_fallen, before_fork, in_child };

/// Joins the preload, if it is in the process's global scope. A program that has only loaded
/// `libibverbs` for itself does not call it.
pub(crate) fn attach() {
    static ONCE: Once = Once::new();
    if ONCE.is_completed() {
        return;
    }
    // Another thread may hold the dynamic loader's lock and come here too, so symbols are
    // looked up before `ONCE` is entered.
    // SAFETY: the preload's function of that name has this type.
    let attach = unsafe { function::<Attach>(hooks::ATTACH) };
    let shared = attach.map(|attach| attach(&HOOKS));
    let uses_glibc_malloc = shared.is_some_and(|it| malloc::is_glibcs(it.next_free.load(Relaxed)));
    let sanitizer = sanitizer::Allocator::find();
    ONCE.call_once(|| {
        if let Some(shared) = shared {
            ATTACHED.get_or_init(|| Attached { shared, uses_glibc_malloc });
            let PreloadState { signal_changes, uses_userfaultfd, .. } = shared;
            Preload {
                signal_changes,
                uses_userfaultfd,
                watch_mappings,
                on_loss: engine::note_loss,
            }
            .attach();
            sanitizer.into_iter().for_each(|it| it.watch(shared));
        }
    });
}

fn watch_mappings(watches: bool) {
    let Some(Attached { shared, uses_glibc_malloc }) = ATTACHED.get() else { return };
    malloc::watch(shared, watches && *uses_glibc_malloc);
    // Every thread reads the word's cache line, so it is written only when it changes.
    if shared.watches_mappings.load(Relaxed) != u64::from(watches) {
        shared.watches_mappings.store(watches.into(), Release);
    }
}

extern "C" fn before_fork() {
    engine::copy_before_fork();
}

/// A child has no regions.
extern "C" fn in_child() {
    engine::install_in_child();
    watch_mappings(false);
}

/// # Safety
///
/// The call must be one that the program has made.
unsafe extern "C" fn make_call(call: &Call) -> usize {
    // SAFETY: the C library gives each thread an `errno` that lives as long as the thread. The
    // functions make the program's call, by which it gives up the memory that the call names.
    unsafe {
        let mut pending = Pending { call, result: 0, errno: *libc::__errno_location() };
        match (call.name, ATTACHED.get()) {
            (Name::Free | Name::Realloc | Name::MallocTrim, Some(it)) if it.uses_glibc_malloc => {
                malloc::make(it.shared, &mut pending)
            }
            (Name::Mlockall, _) => locking::lock_all(&mut pending),
            _ => mappings::make(&mut pending),
        }
        *libc::__errno_location() = pending.errno;
        pending.result
    }
}
