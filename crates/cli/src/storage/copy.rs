//! The `copy` command.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use softverbs_storage::{InitiatorOptions, Name, RemoteDisk, Url};
use tempfile::TempPath;

use crate::failure::Failure;
use crate::options::{BackendOptions, DeviceOptions};

/// Enough to keep the queue of commands full.
const CHUNK: usize = 8 << 20;
/// Runs of zeros as long as this become holes in a new file.
const HOLE: usize = 64 << 10;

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
    let mut terms = InitiatorOptions::new().timeout(Duration::from_secs(options.timeout));
    if let Some(name) = &options.initiator {
        terms = terms.name(name.clone());
    }
    if let Some(depth) = options.read_depth {
        terms = terms.read_depth(depth);
    }
    let device = options.backend.open(Some(url.address.ip()))?;
    let disk = RemoteDisk::open(&device, url, &terms)?;
    let (size, offset) = (disk.size(), options.offset);
    let beyond = || Failure::new(format!("the offset {offset} lies beyond a disk of {size} bytes"));
    Ok((disk, size.checked_sub(offset).ok_or_else(beyond)?))
}

/// The size of a file or block device, which is left at its start. A pipe has none.
fn size_of(file: &mut File) -> io::Result<Option<u64>> {
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    if !kind.is_file() && !kind.is_block_device() {
        return Ok(None);
    }
    let size = file.seek(SeekFrom::End(0))?;
    file.rewind().map(|()| Some(size))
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
    if len.is_some_and(|len| len > bar.position()) {
        Err(short(bar.position()))
    } else {
        Ok(bar.position())
    }
}

/// Where a download goes. A file is written beside its place, and takes that only when it is whole.
struct Sink {
    file: File,
    draft: Option<(TempPath, PathBuf)>,
    /// The file that will be replaced, locked so that no target starts on it meanwhile.
    _replaced: Option<File>,
}

/// Standard output, if that is the file. Opening it anew would lose its position, or fail.
fn standard_output(wanted: &Metadata) -> Option<File> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned().ok()?);
    let its = output.metadata().ok()?;
    ((its.dev(), its.ino()) == (wanted.dev(), wanted.ino())).then_some(output)
}

/// Opens a file or block device, unless a target serves it or it is mounted.
fn claim(path: &Path, is_device: bool) -> io::Result<File> {
    let flags = if is_device { libc::O_EXCL } else { 0 };
    let file = match File::options().write(true).custom_flags(flags).open(path) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
            return Err(io::Error::other("it is being served, or is mounted"));
        }
        opened => opened?,
    };
    if !is_device && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        return Err(io::Error::other("it is being served, or is otherwise locked"));
    }
    Ok(file)
}

impl Sink {
    fn open(path: &Path, len: u64) -> io::Result<Self> {
        let in_place = |file| Ok(Self { file, draft: None, _replaced: None });
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
                return Self::beside(std::path::absolute(path)?, None);
            }
            found => found?,
        };
        if old.file_type().is_block_device() {
            let mut device = claim(path, true)?;
            if let Some(size) = size_of(&mut device)?.filter(|&size| size < len) {
                return Err(io::Error::other(format!("{len} bytes do not fit in its {size}")));
            }
            return in_place(device);
        }
        // A pipe or terminal is better opened anew, in case ours is set not to block.
        if (old.is_file() || old.file_type().is_socket())
            && let Some(output) = standard_output(&old)
        {
            return in_place(output);
        }
        if !old.is_file() {
            return in_place(File::options().write(true).open(path)?);
        }
        let file = claim(path, false)?;
        // /dev/fd can lead to a file that has no name, and so no place to take.
        if old.nlink() == 0 {
            file.set_len(0)?;
            return in_place(file);
        }
        Self::beside(fs::canonicalize(path)?, Some(file))
    }

    fn beside(place: PathBuf, replaced: Option<File>) -> io::Result<Self> {
        let old = replaced.as_ref().map(File::metadata).transpose()?;
        let mut draft = tempfile::Builder::new();
        let mode = old.as_ref().map_or(0o666, |_| 0o600);
        draft.prefix(".softverbs-copy-").permissions(Permissions::from_mode(mode));
        let (file, name) = draft.tempfile_in(place.parent().unwrap_or(&place))?.into_parts();
        if let Some(old) = old {
            // Each of these needs a right that the user may lack.
            let _ = fchown(&file, None, Some(old.gid()));
            let _ = fchown(&file, Some(old.uid()), None);
            // Set-user-ID and set-group-ID were meant for the old contents.
            file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        }
        Ok(Self { file, draft: Some((name, place)), _replaced: replaced })
    }

    fn write(&mut self, data: &[u8]) -> io::Result<()> {
        data.chunks(HOLE).try_for_each(|piece| match self.draft.is_some() && piece == [0; HOLE] {
            true => self.file.seek_relative(HOLE as i64),
            false => self.file.write_all(piece),
        })
    }

    fn finish(self, len: u64) -> io::Result<()> {
        let Some((name, place)) = self.draft else {
            let is_disk = self.file.metadata()?.file_type().is_block_device();
            return if is_disk { self.file.sync_all() } else { Ok(()) };
        };
        self.file.set_len(len)?;
        self.file.sync_all()?;
        name.persist(&place)?;
        // Not every folder can be opened or synced, and the copy is whole all the same.
        let _ = File::open(place.parent().unwrap_or(&place)).and_then(|it| it.sync_all());
        Ok(())
    }
}

fn download(options: &Options, url: &Url, path: &Path) -> Result<u64, Failure> {
    let (mut disk, room) = connect(options, url)?;
    let len = options.length.unwrap_or(room);
    if len > room {
        return Err(Failure::new(format!("the disk has only {room} bytes to copy")));
    }
    // The first signal lets us remove the draft, and a second ends us at once.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())?;
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let mut sink = Sink::open(path, len).map_err(failed("write", path))?;
    let (bar, mut chunk) = (progress_bar(Some(len))?, vec![0; CHUNK]);
    while bar.position() < len {
        if is_interrupted.load(Relaxed) {
            return Err(Failure::new("interrupted"));
        }
        let chunk = &mut chunk[..(len - bar.position()).min(CHUNK as u64) as usize];
        disk.read_at(options.offset + bar.position(), chunk)?;
        sink.write(chunk).map_err(failed("write", path))?;
        bar.inc(chunk.len() as u64);
    }
    // The data is here, whatever comes of the logout.
    let _ = disk.close();
    sink.finish(len).map_err(failed("write", path))?;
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
