//! The file that `copy` writes.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use softverbs_storage::{Claim, Purpose};
use tempfile::TempPath;

/// Runs of zeros as long as this become holes in a new file.
const HOLE: usize = 64 << 10;
const ACL_ATTRIBUTE: &str = "system.posix_acl_access";
const MAX_ATTRIBUTE_LEN: usize = 64 << 10;

/// The size of a file or block device, which is left at its start. A pipe has none.
pub fn size_of(file: &mut File) -> io::Result<Option<u64>> {
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    if !kind.is_file() && !kind.is_block_device() {
        return Ok(None);
    }
    let size = file.seek(SeekFrom::End(0))?;
    file.rewind().map(|()| Some(size))
}

/// Where a download goes. A plain file is written under a temporary name, and renamed when it is
/// complete.
pub struct OutputFile {
    file: File,
    temporary: Option<(TempPath, PathBuf)>,
    /// Keeps targets and QEMU off the file that is being overwritten or replaced.
    claim: Option<Claim>,
}

/// Standard output, if that is the file. Opening it anew would lose its position, or fail.
fn standard_output(wanted: &Metadata) -> Option<File> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned().ok()?);
    let its = output.metadata().ok()?;
    ((its.dev(), its.ino()) == (wanted.dev(), wanted.ino())).then_some(output)
}

/// Fails only if the file is in use, and not if it is missing or cannot be opened.
fn claim_if_possible(path: &Path) -> io::Result<Option<Claim>> {
    match Claim::new(path, Purpose::Replace) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Err(error),
        claimed => Ok(claimed.ok()),
    }
}

/// Gives a temporary file the owner and permissions of the file that it replaces.
fn inherit(temporary: &File, replaced: &File) -> io::Result<()> {
    let old = replaced.metadata()?;
    // With an ACL, the mode's bits for the group are only a limit, and alone would grant too much.
    let mut acl = vec![0; MAX_ATTRIBUTE_LEN];
    match rustix::fs::fgetxattr(replaced, ACL_ATTRIBUTE, &mut acl) {
        Ok(len) => {
            rustix::fs::fsetxattr(temporary, ACL_ATTRIBUTE, &acl[..len], XattrFlags::empty())?
        }
        // The temporary file may have got one from its folder.
        Err(_) => _ = rustix::fs::fremovexattr(temporary, ACL_ATTRIBUTE),
    }
    // Each of these needs a right that the user may lack.
    let _ = fchown(temporary, None, Some(old.gid()));
    let _ = fchown(temporary, Some(old.uid()), None);
    // Set-user-ID and set-group-ID were meant for the old contents.
    temporary.set_permissions(Permissions::from_mode(old.mode() & 0o777))
}

impl OutputFile {
    pub fn open(path: &Path, len: u64) -> io::Result<Self> {
        let in_place = |file, claim| Ok(Self { file, temporary: None, claim });
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                return Self::beside(std::path::absolute(path)?, None);
            }
            found => found?,
        };
        if old.file_type().is_block_device() {
            let claim = Claim::new(path, Purpose::Replace)?;
            let mut device = claim.file().try_clone()?;
            if let Some(size) = size_of(&mut device)?.filter(|&size| size < len) {
                return Err(io::Error::other(format!("{len} bytes do not fit in its {size}")));
            }
            return in_place(device, Some(claim));
        }
        // A pipe or terminal is better opened anew, in case ours is set not to block.
        if (old.is_file() || old.file_type().is_socket())
            && let Some(output) = standard_output(&old)
        {
            return in_place(output, claim_if_possible(path)?);
        }
        if !old.is_file() {
            return in_place(File::options().write(true).open(path)?, None);
        }
        let claim = Claim::new(path, Purpose::Replace)?;
        // /dev/fd can lead to a file that has no name, which a rename cannot replace.
        if old.nlink() == 0 {
            claim.file().set_len(0)?;
            return in_place(claim.file().try_clone()?, Some(claim));
        }
        Self::beside(fs::canonicalize(path)?, Some(claim))
    }

    fn beside(place: PathBuf, claim: Option<Claim>) -> io::Result<Self> {
        let mut temporary = tempfile::Builder::new();
        let mode = claim.as_ref().map_or(0o666, |_| 0o600);
        temporary.prefix(".softverbs-copy-").permissions(Permissions::from_mode(mode));
        let (file, name) = temporary.tempfile_in(place.parent().unwrap_or(&place))?.into_parts();
        claim.as_ref().map(|old| inherit(&file, old.file())).transpose()?;
        Ok(Self { file, temporary: Some((name, place)), claim })
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        data.chunks(HOLE).try_for_each(|piece| {
            match self.temporary.is_some() && piece == [0; HOLE] {
                true => self.file.seek_relative(HOLE as i64),
                false => self.file.write_all(piece),
            }
        })
    }

    pub fn finish(self, len: u64) -> io::Result<()> {
        let Some((name, place)) = self.temporary else {
            let is_disk = self.file.metadata()?.file_type().is_block_device();
            return if is_disk { self.file.sync_all() } else { Ok(()) };
        };
        self.file.set_len(len)?;
        self.file.sync_all()?;
        // Meanwhile the file may have been mounted, or another may have been made in its place.
        drop(self.claim);
        let _claim = claim_if_possible(&place)?;
        name.persist(&place)?;
        // Not every folder can be opened or synced, and the copy is whole all the same.
        let _ = File::open(place.parent().unwrap_or(&place)).and_then(|it| it.sync_all());
        Ok(())
    }
}
