//! The `run` and `env` commands: the variables that put the drop-in libraries into a program.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::failure::Failure;
use crate::options::{DeviceOptions, set_variables};
use crate::sdp::SdpOptions;
use crate::unpack::{self, FACADES};

/// AddressSanitizer otherwise aborts when anything is preloaded ahead of it.
const ASAN_OPTION: &str = "verify_asan_link_order=0";

/// Names uDAPL's registry.
const DAT_OVERRIDE: &str = "DAT_OVERRIDE";
/// The libraries make this file, like the rest of its folder, for the host that they run on.
const DAT_CONF: &str = "/dev/infiniband/dat.conf";

/// The entries of a variable that holds a list.
fn entries(name: &str, separators: &[u8]) -> Vec<PathBuf> {
    let value = std::env::var_os(name).unwrap_or_default();
    if value.is_empty() {
        return Vec::new();
    }
    let entries = value.as_bytes().split(|byte| separators.contains(byte));
    entries.map(|entry| OsStr::from_bytes(entry).into()).collect()
}

fn join(entries: &[PathBuf]) -> OsString {
    entries.iter().map(|entry| entry.as_os_str()).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// The variables to set.
pub fn setup(
    device: &DeviceOptions,
    sdp: &SdpOptions,
    dir: Option<&Path>,
) -> Result<Vec<(&'static str, OsString)>, Failure> {
    let settings = [sdp.variables(&device.config()?)?, device.variables()?].concat();
    let mut variables =
        library_variables(dir.map_or_else(unpack::into_cache, unpack::into_chosen)?);
    variables.extend(settings.into_iter().map(|(name, value)| (name, value.into())));
    Ok(variables)
}

/// The variables that load the libraries in `folder`. They replace what an earlier `run` or `env` added,
/// and keep the rest.
///
/// Both loader variables are needed: a program's `DT_RPATH` beats the search path, and a preload
/// alone would not be found by a linker or a launcher that passes on only the search path.
pub fn library_variables(folder: PathBuf) -> Vec<(&'static str, OsString)> {
    let mut preload = entries("LD_PRELOAD", b": ");
    preload.retain(|entry| !FACADES.iter().any(|(name, _)| entry.ends_with(name)));
    // A space would split an entry, so such a folder is left to the search path.
    let has_space = unpack::has_any(&folder, b" ");
    if has_space {
        eprintln!("softverbs: with a space in --dir, a program's own RPATH can bypass softverbs");
    }
    let prefix = if has_space { Path::new("") } else { &folder };
    preload.extend(FACADES.iter().map(|(name, _)| prefix.join(name)));

    let mut search = entries("LD_LIBRARY_PATH", b":");
    search.retain(|entry| *entry != folder && !unpack::holds_only_ours(entry));
    search.insert(0, folder);

    let mut asan = entries("ASAN_OPTIONS", b":");
    asan.retain(|entry| entry != Path::new(ASAN_OPTION));
    asan.push(ASAN_OPTION.into());

    let mut variables = vec![
        ("LD_PRELOAD", join(&preload)),
        ("LD_LIBRARY_PATH", join(&search)),
        ("ASAN_OPTIONS", join(&asan)),
    ];
    if std::env::var_os(DAT_OVERRIDE).is_none_or(|path| path.is_empty() || path == DAT_CONF) {
        variables.push((DAT_OVERRIDE, DAT_CONF.into()));
    }
    variables
}

/// Becomes `command`, and so returns only a failure.
pub fn run(device: &DeviceOptions, sdp: &SdpOptions, command: &[OsString]) -> Result<(), Failure> {
    set_variables(setup(device, sdp, None)?);
    // Not `Command::exec`, which resets SIGPIPE.
    let arguments: Vec<_> =
        command.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
    let mut argv: Vec<_> = arguments.iter().map(|word| word.as_ptr()).collect();
    argv.push(std::ptr::null());
    // SAFETY: `argv` is a null-terminated list of C strings, and the parser required at least one.
    unsafe { libc::execvp(argv[0], argv.as_ptr()) };
    Err(cannot_run(&command[0], &io::Error::last_os_error()))
}

/// The failure, with a shell's status, for a `program` that `execvp` has refused.
pub fn cannot_run(program: &OsStr, error: &io::Error) -> Failure {
    // A search also fails with EACCES if it merely met a folder that this user cannot enter.
    let searched_in_vain = !program.as_bytes().contains(&b'/')
        && !entries("PATH", b":").iter().any(|folder| folder.join(program).is_file());
    let program = program.display();
    if error.kind() == io::ErrorKind::NotFound || searched_in_vain {
        Failure::new(format!("{program}: command not found")).with_status(127)
    } else {
        Failure::new(format!("cannot run {program}: {error}")).with_status(126)
    }
}

/// Prints the variables for a POSIX shell.
pub fn env(device: &DeviceOptions, sdp: &SdpOptions, dir: Option<&Path>) -> Result<(), Failure> {
    let mut script = Vec::new();
    for (name, value) in setup(device, sdp, dir)? {
        let value = value.into_vec();
        let quoted = value.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
        script.extend([b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat());
    }
    Ok(io::stdout().write_all(&script)?)
}
