//! `mlockall(MCL_CURRENT)`, which Linux refuses if the whole address space is larger than the
//! program may lock. This library and glibc's arena for our thread make it so, and so we lock the
//! program's own mappings one by one.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::without_provenance;

use softverbs_os::maps::{self, Line};

use super::call::Pending;

pub(super) fn lock_all(call: &mut Pending<'_>) {
    let flags = call.call.arguments[0] as c_int;
    if call.succeeds() || call.errno != libc::ENOMEM {
        return;
    }
    let Ok(maps) = std::fs::read(maps::PATH) else { return };
    let on_fault = if flags & libc::MCL_ONFAULT == 0 { 0 } else { libc::MLOCK_ONFAULT };
    // SAFETY: locking changes no byte.
    let lock = |it: Range<usize>| unsafe {
        libc::mlock2(without_provenance(it.start), it.len(), on_fault) == 0
    };
    let is_locked = String::from_utf8_lossy(&maps).lines().filter_map(programs_mapping).all(lock);
    // SAFETY: as above. Without `MCL_CURRENT` the call is not refused for the size.
    unsafe {
        if !is_locked {
            libc::munlockall();
        } else if flags & libc::MCL_FUTURE == 0 || libc::mlockall(flags & !libc::MCL_CURRENT) == 0 {
            call.result = 0;
        }
    }
}

/// The range in a line of the list of mappings, unless it is ours, the kernel's or inaccessible.
fn programs_mapping(line: &str) -> Option<Range<usize>> {
    let Line { range, rights, name, .. } = Line::parse(line)?;
    let is_ours = ["/libsoftverbs.so", "/memfd:softverbs-"].iter().any(|ours| name.contains(ours))
        && !name.contains("softverbs-memory");
    (!is_ours && !rights.starts_with("---") && !name.starts_with("[v")).then_some(range)
}
