//! The `copy` command.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use softverbs_storage::{InitiatorOptions, Name, RemoteDisk, Url};

use super::output::{OutputFile, size_of};
use crate::failure::Failure;
use crate::options::{BackendOptions, DeviceOptions};

/// Enough to keep the queue of commands full.
const CHUNK: usize = 8 << 20;

#[derive(Args)]
pub struct Options {
    /// A file, or a disk: iser://HOST[:PORT]/TARGET/LUN or srp://HOST[:PORT]/TARGET/LUN
    source: OsString,
    /// A disk if the source is a file, and else a file
    destination: OsString,
    /// Begin at this byte of the disk
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    offset: u64,
    /// Copy this many bytes [default: the whole source]
    #[arg(long, value_name = "BYTES")]
    length: Option<u64>,
    /// The initiator's name [default: iqn.2026-01.invalid.softverbs:initiator]
    #[arg(long, value_name = "NAME")]
    initiator: Option<Name>,
    /// How many of the target's RDMA Reads to serve at once [default: the device's limit]
    #[arg(long, value_name = "N")]
    read_depth: Option<u8>,
    /// Give up when the target is silent for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

fn url(argument: &OsStr) -> Result<Option<Url>, Failure> {
    let is_scheme = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphabetic());
    let text =
        argument.to_str().filter(|it| it.split_once("://").is_some_and(|it| is_scheme(it.0)));
    let parse = |text: &str| text.parse().map_err(|error| Failure::new(format!("{text}: {error}")));
    text.map(parse).transpose()
}

fn failed(action: &str, path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::new(format!("cannot {action} {}: {error}", path.display()))
}

/// It is drawn only on a terminal.
fn progress_bar(len: Option<u64>) -> Result<ProgressBar, Failure> {
    let bar = len.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let whole = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    Ok(bar.with_style(ProgressStyle::with_template(
        len.map_or("{bytes} {bytes_per_sec}", |_| whole),
    )?))
}

/// The disk, and how many of its bytes lie beyond the offset.
fn connect(options: &Options, url: &Url) -> Result<(RemoteDisk, u64), Failure> {
    let mut initiator = InitiatorOptions::new().timeout(Duration::from_secs(options.timeout));
    if let Some(name) = &options.initiator {
        initiator = initiator.name(name.clone());
    }
    if let Some(depth) = options.read_depth {
        initiator = initiator.read_depth(depth);
    }
    let device = options.backend.open(Some(url.address.ip()))?;
    let disk = RemoteDisk::open(&device, url, &initiator)?;
    let (size, offset) = (disk.size(), options.offset);
    let beyond = || Failure::new(format!("the offset {offset} lies beyond a disk of {size} bytes"));
    Ok((disk, size.checked_sub(offset).ok_or_else(beyond)?))
}

fn upload(options: &Options, path: &Path, url: &Url) -> Result<u64, Failure> {
    let mut file = File::open(path).map_err(failed("read", path))?;
    let size = size_of(&mut file).map_err(failed("read", path))?;
    let short = |size| Failure::new(format!("{} has only {size} bytes", path.display()));
    if let Some(size) = size.filter(|&size| options.length.is_some_and(|len| len > size)) {
        return Err(short(size));
    }
    let (len, (mut disk, room)) = (options.length.or(size), connect(options, url)?);
    let full = || Failure::new(format!("{} does not fit in {room} bytes of disk", path.display()));
    if disk.is_read_only() {
        return Err(Failure::new(format!("{url} is read-only")));
    }
    if len.is_some_and(|len| len > room) {
        return Err(full());
    }
    let (bar, mut chunk) = (progress_bar(len)?, Vec::with_capacity(CHUNK));
    let mut source = file.take(options.length.unwrap_or(u64::MAX));
    while (&mut source).take(CHUNK as u64).read_to_end(&mut chunk).map_err(failed("read", path))?
        > 0
    {
        if bar.position() + chunk.len() as u64 > room {
            return Err(full());
        }
        disk.write_at(options.offset + bar.position(), &chunk)?;
        bar.inc(chunk.len() as u64);
        chunk.clear();
    }
    disk.flush()?;
    // The data is safe, whatever comes of the logout.
    let _ = disk.close();
    bar.finish();
    let copied = bar.position();
    if len.is_some_and(|len| len > copied) { Err(short(copied)) } else { Ok(copied) }
}

fn download(options: &Options, url: &Url, path: &Path) -> Result<u64, Failure> {
    let (mut disk, room) = connect(options, url)?;
    let len = options.length.unwrap_or(room);
    if len > room {
        return Err(Failure::new(format!("the disk has only {room} bytes to copy")));
    }
    // The first signal lets us remove the temporary file, and a second ends us at once.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())?;
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let mut output = OutputFile::open(path, len).map_err(failed("write", path))?;
    let (bar, mut chunk) = (progress_bar(Some(len))?, vec![0; CHUNK]);
    while bar.position() < len {
        if is_interrupted.load(Relaxed) {
            return Err(Failure::new("interrupted"));
        }
        let chunk = &mut chunk[..(len - bar.position()).min(CHUNK as u64) as usize];
        disk.read_at(options.offset + bar.position(), chunk)?;
        output.write(chunk).map_err(failed("write", path))?;
        bar.inc(chunk.len() as u64);
    }
    // The data is here, whatever comes of the logout.
    let _ = disk.close();
    output.finish(len).map_err(failed("write", path))?;
    bar.finish();
    Ok(len)
}

pub fn run(options: &Options) -> Result<(), Failure> {
    options.device.apply()?;
    super::survive_failed_writes()?;
    let (source, destination) = (&options.source, &options.destination);
    let copied = match (url(source)?, url(destination)?) {
        (None, Some(url)) => upload(options, source.as_ref(), &url)?,
        (Some(url), None) => download(options, &url, destination.as_ref())?,
        _ => return Err(Failure::new("one side must be a file, and the other iser:// or srp://")),
    };
    // Standard output may be where the data went.
    let _ = writeln!(io::stderr(), "copied {copied} bytes");
    Ok(())
}
