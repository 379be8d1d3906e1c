//! Initiators against `softverbs target` or tgt, both on softverbs, over one cached file.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use regex_lite::Regex;
use rustix::process::Signal;

use super::program::{MIB, Program, figure_in};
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

/// The MiB/s of `qemu-img bench`, with 32 writes of so many bytes queued.
#[derive(Clone, Debug)]
pub struct QemuWrites(pub IserTarget, pub u64);

/// The MiB/s at which `softverbs copy` reads the whole disk, in commands of 256 KiB. The scheme of
/// the URL is `iser`, or for our target `srp`.
#[derive(Clone, Debug)]
pub struct DiskCopy(pub IserTarget, pub &'static str);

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
    let options = format!("--srp {0} --iser {0} --name {TARGET_NAME}", turn.address);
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
    // The second is the name that QEMU gives itself.
    for initiator in [TARGET_NAME, "iqn.2008-11.org.linux-kvm"] {
        tgtadm.words("--op bind --mode target -Q").arg(initiator).run()?;
    }
    Ok(tgtd)
}

impl IserTarget {
    /// Returns its process, and the URL of its disk without the scheme.
    fn start(self, turn: &Turn) -> Result<(Process, String)> {
        let (process, lun) = match self {
            IserTarget::Softverbs => (start_softverbs(turn, &disk(turn)?)?, 0),
            IserTarget::Tgt => (start_tgt(turn, &disk(turn)?)?, 1),
        };
        Ok((process, format!("{}/{TARGET_NAME}/{lun}", turn.address)))
    }
}

/// The reports of progress have averages too, but only the final report ends with them.
fn parse(output: &str, reads: Reads) -> Result<f64> {
    let averages = Regex::new(r"(?m)iops average (\d+) \((\d+) MB/s\) *$")?;
    let found = averages.captures(output).with_context(|| format!("no average in:\n{output}"))?;
    Ok(found[if matches!(reads, Reads::SmallRandom) { 1 } else { 2 }].parse()?)
}

impl Program for IscsiPerf {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let ((_target, disk), reads) = (self.0.start(turn)?, self.1);
        let pattern = match reads {
            Reads::SmallRandom => "-b 8 -r",
            Reads::LargeSequential => "-b 512",
        };
        let perf = format!("iscsi-perf -i {TARGET_NAME} -t 1 -m 32 {pattern} iser://{disk}");
        let client = Process::start(&turn.client.then(&turn.run("")).words(perf))?;
        parse(&client.finish(TIMEOUT)?, reads)
    }
}

impl Program for QemuWrites {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let ((_target, disk), bytes) = (self.0.start(turn)?, self.1);
        let count = (2 * DISK_BYTES / bytes).min(20_000);
        let bench = format!("qemu-img bench -w -f raw -d 32 -c {count} -s {bytes} iser://{disk}");
        let client = Process::start(&turn.client.then(&turn.run("")).words(bench))?;
        let seconds = figure_in(&client.finish(TIMEOUT)?, |words| match words {
            ["Run", "completed", "in", seconds, _] => seconds.parse().ok(),
            _ => None,
        })?;
        // Otherwise the kernel would write it back during another measurement.
        File::open(self::disk(turn)?)?.sync_all()?;
        Ok((count * bytes) as f64 / MIB / seconds)
    }
}

impl Program for DiskCopy {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let (_target, disk) = self.0.start(turn)?;
        let copy = format!("--initiator {TARGET_NAME} {}://{disk} /dev/null", self.1);
        let copy = turn.softverbs("copy").words(copy);
        let start = Instant::now();
        turn.client.then(&copy).run()?;
        Ok(DISK_BYTES as f64 / MIB / start.elapsed().as_secs_f64())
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
