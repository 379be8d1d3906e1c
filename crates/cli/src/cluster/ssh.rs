//! What this program does when a cluster's host calls it `ssh` or `rsh`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use softverbs_cluster::{Cluster, Outcome, Session, SignalRelay};

use super::job;
use crate::failure::Failure;

/// The status for a failure of `ssh` itself.
const FAILED: i32 = 255;
/// OpenSSH's options, without and with a value. Most concern a connection, and so mean nothing here.
const SWITCHES: &str = "1246AaCdfGgKkMNnqsTtVvXxYy";
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";
/// Those that ask for something other than running a command.
const UNSUPPORTED: &str = "DGLNOQRsWw";

pub fn is_our_name() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name().is_some_and(|name| name == "ssh" || name == "rsh")
}

/// Reads options up to the first other word, and leaves the rest under `words`.
fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<ArgMatches, Failure> {
    let option = |letter: char, action| Arg::new(letter.to_string()).short(letter).action(action);
    let switches = SWITCHES.chars().map(|letter| option(letter, ArgAction::Count));
    let with_value = WITH_VALUE.chars().map(|letter| option(letter, ArgAction::Append));
    let words = Arg::new("words").num_args(0..).trailing_var_arg(true);
    let parser = Command::new("ssh").no_binary_name(true).disable_help_flag(true);
    let parser =
        parser.args(switches).args(with_value).arg(words.value_parser(value_parser!(OsString)));
    parser.try_get_matches_from(arguments).map_err(Failure::usage)
}

fn words(matches: &ArgMatches) -> impl Iterator<Item = OsString> {
    matches.get_many("words").into_iter().flatten().cloned()
}

/// The user's shell, unless the account has none.
fn shell() -> OsString {
    let is_shell = |path: &OsString| {
        let path = Path::new(path);
        path.is_file() && !path.ends_with("nologin") && !path.ends_with("false")
    };
    std::env::var_os("SHELL").filter(is_shell).unwrap_or("/bin/sh".into())
}

pub fn run() -> Result<(), Failure> {
    match run_remotely().map_err(|failure| failure.with_status(FAILED))? {
        Some(Outcome::Ended(status)) if status.signal().is_some() => Err(Failure::silent(FAILED)),
        Some(lost @ Outcome::Lost(_)) => job::end_like(lost).map_err(|it| it.with_status(FAILED)),
        outcome => outcome.map_or(Ok(()), job::end_like),
    }
}

/// `None` if there is no command to wait for.
fn run_remotely() -> Result<Option<Outcome>, Failure> {
    // Options may come before the host and after it.
    let before = parse(std::env::args_os().skip(1))?;
    let after = parse(words(&before).skip(1))?;
    let has = |letter: char| {
        let source = |matches: &ArgMatches| matches.value_source(&letter.to_string());
        [source(&before), source(&after)].contains(&Some(clap::parser::ValueSource::CommandLine))
    };
    if has('V') {
        eprintln!("softverbs {}, standing in for ssh in a cluster", env!("CARGO_PKG_VERSION"));
        return Ok(None);
    }
    if let Some(letter) = UNSUPPORTED.chars().find(|&letter| has(letter)) {
        let reason =
            "only runs commands; the hosts share their files, and reach each other's ports";
        return Err(Failure::new(format!("-{letter}: a cluster's ssh {reason}")));
    }
    let cluster = Cluster::current()?.ok_or(Failure::new("this ssh works only in a cluster"))?;
    let destination = words(&before).next().ok_or(Failure::new("usage: ssh HOST [COMMAND]"))?;
    let destination = destination.to_string_lossy();
    let host = match (destination.rsplit('@').next().unwrap_or_default(), cluster.own_host()) {
        ("localhost" | "127.0.0.1" | "::1", Some(own)) => own,
        (name, _) => cluster.layout().host(name)?,
    };

    let line = words(&after).collect::<Vec<_>>().join(OsStr::new(" "));
    let command = if line.is_empty() { vec![shell()] } else { vec![shell(), "-c".into(), line] };
    let (relay, null) = (SignalRelay::new()?, File::open("/dev/null")?);
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let input = if has('n') || has('f') { null.as_fd() } else { stdin.as_fd() };
    let session = Session::Own { on_hangup: if has('f') { 0 } else { libc::SIGHUP } };
    let job =
        job::spawn(&cluster, host, command, session, [input, stdout.as_fd(), stderr.as_fd()])?;
    Ok(if has('f') { None } else { relay.wait(vec![job])?.pop() })
}
