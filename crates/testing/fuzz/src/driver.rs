//! What libFuzzer calls. `FUZZ_TARGET` chooses the target, and its seeds are written to the folder
//! `FUZZ_SEEDS`. With no such target, the names are listed.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use crate::{TARGETS, Target};

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(i32::from(!name.is_empty()))
    })
});

#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize(_argc: *mut c_void, _argv: *mut c_void) -> c_int {
    let seeds = (CHOSEN.seeds)();
    if let Some(folder) = env::var_os("FUZZ_SEEDS") {
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(Path::new(&folder).join(format!("seed-{index}")), seed).expect("a seed");
        }
    }
    0
}

/// A panic cannot leave this function, and so aborts.
///
/// # Safety
/// `bytes` must point to `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(bytes: *const u8, len: usize) -> c_int {
    // SAFETY: as the caller promises.
    (CHOSEN.run)(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(bytes, len) } });
    0
}
