//! iscsi-perf against `softverbs target` or tgt, both on softverbs, over one cached file.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use regex_lite::Regex;
use rustix::process::Signal;

use super::program::Program;
use crate::compare::testbed::{TIMEOUT, Turn};
use crate::system::interrupt::wait_for;
use crate::system::{Line, Log, Process};

const TARGET_NAME: &str = "iqn.2026-01.org.example:disk";
const ISER_PORT: u16 = 3260;
const DISK_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub enum IserTarget {
    Softverbs,
    Tgt,
}

#[derive(Clone, Copy, Debug)]
pub enum Reads {
    /// Random reads of 4 KiB, whose figure is in IOPS.
    SmallRandom,
    /// Sequential reads of 256 KiB, whose figure is in MiB/s.
    LargeSequential,
}

#[derive(Clone, Debug)]
pub struct IscsiPerf(pub IserTarget, pub Reads);

fn disk(turn: &Turn) -> Result<PathBuf> {
    let path = turn.testbed.workspace.path("disk");
    if !path.exists() {
        let mut file = File::create(&path)?;
        io::copy(&mut File::open("/dev/urandom")?.take(DISK_BYTES), &mut file)?;
        // Otherwise the kernel would write it back during a measurement.
        file.sync_all()?;
    }
    Ok(path)
}

fn start_target(turn: &Turn, line: &Line) -> Result<Process> {
    // tgtd ignores SIGTERM.
    let target = Process::start_with(&turn.server.then(line), Log::new()?, Signal::KILL)?;
    turn.wait_for_listener(&target, ISER_PORT)?;
    Ok(target)
}

fn start_softverbs(turn: &Turn, disk: &Path) -> Result<Process> {
    let options = format!("--iser {} --name {TARGET_NAME}", turn.address);
    start_target(turn, &turn.softverbs("target").words(options).arg(disk))
}

fn start_tgt(turn: &Turn, disk: &Path) -> Result<Process> {
    let mut socket = OsString::from("TGT_IPC_SOCKET=");
    socket.push(turn.testbed.workspace.path("tgt"));
    let env = Line::new("env").arg(socket);
    let tgtd = "tgtd -f --iscsi portal=127.0.0.1:3261 --iser pool_sz_mb=128";
    let tgtd = start_target(turn, &env.then(&turn.run("")).words(tgtd))?;

    let tgtadm = turn.server.then(&env).words("tgtadm --lld iser");
    wait_for("tgtd to answer", TIMEOUT, || {
        tgtd.check_running()?;
        Ok(tgtadm.words("--op show --mode target").run().ok())
    })?;
    let tgtadm = tgtadm.words("--tid 1");
    tgtadm.words("--op new --mode target -T").arg(TARGET_NAME).run()?;
    tgtadm.words("--op new --mode logicalunit --lun 1 -b").arg(disk).run()?;
    tgtadm.words("--op bind --mode target -I ALL").run()?;
    tgtadm.words("--op bind --mode target -Q").arg(TARGET_NAME).run()?;
    Ok(tgtd)
}

/// The reports of progress have averages too, but only the final report ends with them.
fn parse(output: &str, reads: Reads) -> Result<f64> {
    let averages = Regex::new(r"(?m)iops average (\d+) \((\d+) MB/s\) *$")?;
    let found = averages.captures(output).with_context(|| format!("no average in:\n{output}"))?;
    Ok(found[if matches!(reads, Reads::SmallRandom) { 1 } else { 2 }].parse()?)
}

impl Program for IscsiPerf {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let (&Self(target, reads), disk) = (self, disk(turn)?);
        let (_target, lun) = match target {
            IserTarget::Softverbs => (start_softverbs(turn, &disk)?, 0),
            IserTarget::Tgt => (start_tgt(turn, &disk)?, 1),
        };
        let pattern = match reads {
            Reads::SmallRandom => "-b 8 -r",
            Reads::LargeSequential => "-b 512",
        };
        let url = format!("iser://{}/{TARGET_NAME}/{lun}", turn.address);
        let perf = format!("iscsi-perf -i {TARGET_NAME} -t 1 -m 32 {pattern} {url}");
        let client = Process::start(&turn.client.then(&turn.run("")).words(perf))?;
        parse(&client.finish(TIMEOUT)?, reads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_final_averages_count() {
        let progress = "\r00:00:01 - lba 8, iops current 9 (1 MB/s), iops average 9 (1 MB/s), \
                        in_flight 32, busy 0    ";
        let output = format!("{progress}\riops average 81234 (317 MB/s)      \n\nfinished.\n");
        assert_eq!(parse(&output, Reads::SmallRandom).unwrap(), 81234.0);
        assert_eq!(parse(&output, Reads::LargeSequential).unwrap(), 317.0);
        assert!(parse(progress, Reads::SmallRandom).is_err());
    }
}
