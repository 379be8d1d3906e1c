//! The `sysfs` command.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use softverbs_config::units::parse_seconds;
use softverbs_engine::devices;

use crate::failure::Failure;
use crate::options::DeviceOptions;

/// Marks a folder as one in which we may replace and remove files.
const MARK: &str = ".softverbs-sysfs";

#[derive(Args)]
pub struct Options {
    /// A new or empty folder, which gets `sys` and `dev/infiniband`
    dir: PathBuf,
    /// Go on, and bring the files up to date this often
    #[arg(long, value_name = "SECONDS", value_parser = parse_interval)]
    interval: Option<Duration>,
    #[command(flatten)]
    device: DeviceOptions,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_seconds(text).ok().filter(|interval| !interval.is_zero());
    interval.ok_or("expected a positive number of seconds".into())
}

pub fn run(Options { dir, interval, device }: &Options) -> Result<(), Failure> {
    let config = device.config()?.without_capture();
    let failed = |error| Failure::new(format!("cannot write to {}: {error}", dir.display()));
    let is_empty = std::fs::read_dir(dir).map_or(true, |mut entries| entries.next().is_none());
    if !is_empty && !dir.join(MARK).exists() {
        return Err(Failure::new(format!(
            "{} holds other files; name a new folder",
            dir.display()
        )));
    }
    // They are made anew each time, which is how they learn of `softverbs link`.
    let mut all = devices::create_all(&config)?;
    std::fs::create_dir_all(dir)
        .and_then(|()| std::fs::write(dir.join(MARK), ""))
        .map_err(failed)?;
    loop {
        softverbs_sysfs::export(&all, dir).map_err(failed)?;
        let Some(interval) = interval else { return Ok(()) };
        std::thread::sleep(*interval);
        // While an interface is missing, the ports stay as they were last seen, and go down.
        all = devices::create_all(&config).unwrap_or(all);
    }
}
