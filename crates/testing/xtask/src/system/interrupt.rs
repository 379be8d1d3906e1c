//! Turns a signal into an error of whatever is waiting, so that destructors run before we end.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// The number of the signal that has come, or 0.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn catch() {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register_usize(signal, CAUGHT.clone(), signal as usize)
            .expect("these signals can be caught");
    }
}

/// Fails once a signal has come.
pub fn check() -> Result<()> {
    ensure!(CAUGHT.load(Ordering::Relaxed) == 0, "interrupted");
    Ok(())
}

/// Ends the process by the signal that came, so that the caller's shell sees an interruption.
pub fn raise_if_caught() {
    if let signal @ 1.. = CAUGHT.load(Ordering::Relaxed) {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
}

pub fn sleep_ms(milliseconds: u64) -> Result<()> {
    std::thread::sleep(Duration::from_millis(milliseconds));
    check()
}

/// Waits until `probe` yields something or fails. A pause of the whole machine counts as a second.
pub fn wait_for<T>(
    what: &str,
    timeout: Duration,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let mut waited = Duration::ZERO;
    loop {
        let start = Instant::now();
        if let Some(found) = probe()? {
            return Ok(found);
        }
        ensure!(waited < timeout, "waited in vain for {what}");
        sleep_ms(20)?;
        waited += start.elapsed().min(Duration::from_secs(1));
    }
}
