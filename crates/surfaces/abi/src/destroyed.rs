//! `--strict`: objects that the program has destroyed. Their memory is kept for a while, so that a
//! later use finds it as it was and can be reported.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, c_void};
use std::sync::Mutex;

use softverbs_engine::explain::{self, Cause, Trace};
use softverbs_os::{PerProcess, lock};

use crate::errno::c_struct_name;

const KEPT: usize = 4096;

static DESTROYED: PerProcess<Mutex<Destroyed>> = PerProcess::new();

#[derive(Default)]
struct Destroyed {
    by_address: HashMap<usize, Record>,
    oldest_first: VecDeque<usize>,
}

/// Frees an object's memory.
pub(crate) type Free = unsafe fn(*mut c_void);

struct Record {
    kind: &'static str,
    len: usize,
    call: Trace,
    free: Free,
}

/// Calls one of AddressSanitizer's functions for a range, if the program has them.
fn tell_sanitizer(function: &CStr, address: usize, len: usize) {
    // SAFETY: both functions take an address and a length, and only mark those bytes.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, function.as_ptr());
        let function =
            std::mem::transmute::<*mut c_void, Option<extern "C" fn(usize, usize)>>(function);
        function.inspect(|function| function(address, len));
    }
}

/// The current call destroys `object`, whose C structure is `C`.
///
/// # Safety
///
/// `free` must be sound to call with `object`, once, at any later time.
pub(crate) unsafe fn keep<C>(object: *mut C, free: Free) {
    let (address, len) = (object.expose_provenance(), size_of::<C>());
    let kind = match c_struct_name::<C>() {
        "verbs_context" => "ibv_context",
        name => name,
    };
    let record = Record { kind, len, call: Trace::here(), free };
    // A sanitizer is to report the program's own reads of the structure, as it would after `free`.
    tell_sanitizer(c"__asan_poison_memory_region", address, len);
    let mut destroyed = lock(DESTROYED.get());
    destroyed.by_address.insert(address, record);
    destroyed.oldest_first.push_back(address);
    let oldest = (destroyed.oldest_first.len() > KEPT).then(|| destroyed.oldest_first.pop_front());
    let oldest = oldest.flatten().and_then(|oldest| destroyed.by_address.remove_entry(&oldest));
    drop(destroyed);
    if let Some((address, Record { len, free, .. })) = oldest {
        tell_sanitizer(c"__asan_unpoison_memory_region", address, len);
        // SAFETY: the promise of the call that has kept it.
        unsafe { free(std::ptr::with_exposed_provenance_mut(address)) };
    }
}

/// The current call uses `object`. Reports that, and returns `true`, if it has been destroyed.
#[cold]
pub(crate) fn report_use<C>(object: *mut C) -> bool {
    let record = |it: &Record| (Cause::Destroyed { object: it.kind }, it.call.clone());
    let found = lock(DESTROYED.get()).by_address.get(&object.addr()).map(record);
    let report = |(cause, call): &(Cause, Trace)| {
        explain::finding_after(cause, cause, &Trace::here(), ("it was destroyed here", call));
    };
    found.inspect(report).is_some()
}
