//! The little that is done when a process starts.

use core::ffi::{c_char, c_int};

use crate::{memory, sockets};

type Handler = Option<extern "C" fn()>;

unsafe extern "C" {
    fn __register_atfork(prepare: Handler, parent: Handler, child: Handler, object: usize)
    -> c_int;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    // Handlers that are registered first prepare last and run first in the child, so these come
    // between the program's and the fork.
    // SAFETY: the handlers do nothing until the library is loaded, and this object is never
    // unloaded.
    unsafe { __register_atfork(Some(memory::before_fork), None, Some(memory::in_child), 0) };
    sockets::load_for_rules();
}

/// ThreadSanitizer asks for this. It cannot see the library's locks, which are not instrumented,
/// and would take what they protect for races.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"race:libsoftverbs.so\n".as_ptr()
}
