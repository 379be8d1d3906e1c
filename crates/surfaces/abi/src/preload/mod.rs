//! The program's calls that can take pages from a region, which the preload passes on to us. They are
//! translated here for the engine's pinning.
//!
//! These functions run inside allocators and other libraries' memory hooks, so they must not allocate.
//! `mlockall` is the exception.

#[path = "../../../loader/src/hooks.rs"]
#[expect(dead_code, reason = "the preload uses the rest")]
mod hooks;
mod locking;
mod malloc;
mod mappings;
mod sanitizer;

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Once, OnceLock};

use softverbs_engine::preload::{self as engine, Preload};

use self::hooks::{Attach, Call, Hooks, Name, Shared};

struct Attached {
    shared: &'static Shared,
    uses_glibc_malloc: bool,
}

static ATTACHED: OnceLock<Attached> = OnceLock::new();
static HOOKS: Hooks =
    Hooks { call: make_call, break_has_fallen: malloc::break_has_fallen, before_fork, in_child };

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Joins the preload, if it is in the process's global scope. A program that has only loaded
/// `libibverbs` for itself does not call it.
pub(crate) fn attach() {
    static ONCE: Once = Once::new();
    if ONCE.is_completed() {
        return;
    }
    // Another thread may hold the dynamic loader's lock and come here too, so we ask the loader first.
    // SAFETY: the preload's function of that name has this type.
    let attach =
        unsafe { std::mem::transmute::<*mut c_void, Option<Attach>>(symbol(hooks::ATTACH)) };
    let shared = attach.map(|attach| attach(&HOOKS));
    let uses_glibc_malloc = shared.is_some_and(|it| malloc::is_glibcs(it.next_free.load(Relaxed)));
    let sanitizer = sanitizer::Allocator::find();
    ONCE.call_once(|| {
        if let Some(shared) = shared {
            ATTACHED.get_or_init(|| Attached { shared, uses_glibc_malloc });
            let Shared { signal_changes, uses_userfaultfd, .. } = shared;
            Preload { signal_changes, uses_userfaultfd, watch_mappings }.attach();
            sanitizer.into_iter().for_each(sanitizer::Allocator::watch);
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

fn is_watching() -> bool {
    ATTACHED.get().is_some_and(|it| it.shared.watches_mappings.load(Relaxed) != 0)
}

extern "C" fn before_fork() {
    engine::copy_before_fork();
}

/// A child has no regions.
extern "C" fn in_child() {
    engine::install_in_child();
    watch_mappings(false);
}

/// A call of the program's, and what came of it.
struct Pending<'a> {
    call: &'a Call,
    result: usize,
    errno: libc::c_int,
}

impl Pending<'_> {
    /// Makes the call, and returns its result.
    fn make(&mut self) -> usize {
        type Function =
            unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
        let Call { arguments: [a, b, c, d, e, f], number, next, .. } = *self.call;
        // SAFETY: the program has asked for this call, and a function ignores arguments beyond its own.
        unsafe {
            let next = std::mem::transmute::<*mut c_void, Function>(next);
            *libc::__errno_location() = self.errno;
            self.result = match number {
                Call::BY_NAME => next(a, b, c, d, e, f, 0),
                _ => next(number, a, b, c, d, e, f),
            };
            self.errno = *libc::__errno_location();
        }
        self.result
    }

    /// Makes a call that returns -1 for failure, whether as an `int` or as an address.
    fn succeeds(&mut self) -> bool {
        self.make() as i32 != -1
    }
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
