//! Starting one run, keeping it within its time, and collecting what it has printed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use softverbs_config::{Config, Explain, Form, Setting, Settings};
use tempfile::TempDir;

use super::Options;
use super::outcome::{Outcome, Printed, Trial};
use crate::failure::Failure;
use crate::launch;

/// How long a run that is out of time gets to end by itself, as a launcher must to stop its ranks.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub struct Runner<'a> {
    options: &'a Options,
    /// Those of the configuration file, which a variable of ours would hide.
    faults: Vec<String>,
    /// Where the user has asked for explanations.
    explanations: Option<PathBuf>,
    folder: TempDir,
    is_interrupted: Arc<AtomicBool>,
}

impl<'a> Runner<'a> {
    pub fn new(options: &'a Options, config: &Config) -> Result<Self, Failure> {
        let is_interrupted = Arc::default();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
        }
        let first = &config.devices[0];
        let faults = first.faults.iter().map(ToString::to_string).collect();
        let explanations =
            if let Explain::File(path) = &first.explain { Some(path.clone()) } else { None };
        let folder = TempDir::with_prefix("softverbs-explore-")?;
        // A test may change its user, and must still reach the file for explanations.
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o711))?;
        Ok(Self { options, faults, explanations, folder, is_interrupted })
    }

    /// The variables that a run has beyond the user's.
    fn variables(&self, trial: Trial) -> Vec<(&'static str, String)> {
        let unless_given = |name| self.options.device.get(name).filter(|it| !it.trim().is_empty());
        let switches = [Settings::STRICT, Settings::SHAKE]
            .map(|name| (name, unless_given(name).unwrap_or("on".into())));
        let faults = trial.fault().map(|fault| [&self.faults[..], &[fault]].concat().join(";"));
        let faults = faults.map(|faults| (Settings::FAULT, faults));
        switches
            .into_iter()
            .chain([(Settings::SEED, trial.seed.to_string())])
            .chain(faults)
            .collect()
    }

    /// The test, as a shell takes it.
    pub fn test(&self) -> String {
        let words = self.options.command.iter().map(|word| quoted(&word.to_string_lossy()));
        words.collect::<Vec<_>>().join(" ")
    }

    /// A shell command that repeats `trial`.
    pub fn repeat(&self, trial: Trial) -> String {
        let Options { device, sdp, .. } = self.options;
        let (mut values, mut words) = (self.variables(trial), Vec::new());
        let sdp = device.config().and_then(|config| sdp.variables(&config)).unwrap_or_default();
        words.extend(sdp.iter().map(|(name, value)| format!("{name}={}", quoted(value))));
        words.push("softverbs run".into());
        values.push((Settings::EXPLAIN, "on".into()));
        for setting in Setting::all() {
            let ours = values.iter().find(|it| it.0 == setting.variable).map(|it| it.1.clone());
            let value =
                ours.or_else(|| device.get(setting.variable)).filter(|it| !it.trim().is_empty());
            words.extend(value.map(|value| match setting.form {
                Form::Switch | Form::SwitchOrFile if value == "on" => {
                    format!("--{}", setting.flag())
                }
                Form::Switch | Form::SwitchOrFile => {
                    format!("--{}={}", setting.flag(), quoted(&value))
                }
                _ => format!("--{} {}", setting.flag(), quoted(&value)),
            }));
        }
        format!("{} -- {}", words.join(" "), self.test())
    }

    /// `None` if a signal has asked us to stop.
    pub fn run(&self, trial: Trial) -> Result<Option<Outcome>, Failure> {
        let Options { command, device, sdp, timeout, .. } = self.options;
        // A process that an earlier run has left behind must not write to this run's files.
        let name =
            |kind: &str| self.folder.path().join(format!("{kind}-{:x}", softverbs_os::random()));
        let (output, explained) = (name("output"), name("explained"));
        let stream = File::options().append(true).create(true).open(&output)?;
        File::create(&explained)?.set_permissions(PermissionsExt::from_mode(0o622))?;
        let ours =
            self.variables(trial).into_iter().map(|(name, value)| (name, OsString::from(value)));
        let start = Instant::now();
        let mut child = Command::new(&command[0])
            .args(&command[1..])
            .envs(launch::setup(device, sdp, None)?.into_iter().chain(ours))
            .env(Settings::EXPLAIN, &explained)
            .stdin(Stdio::null())
            .stdout(stream.try_clone()?)
            .stderr(stream)
            .process_group(0)
            .spawn()
            .map_err(|error| launch::cannot_run(&command[0], &error))?;
        let status = self.finish(&mut child, *timeout)?;
        let (time, printed) = (start.elapsed(), Printed::read(&explained, &output)?);
        self.pass_on(&explained)?;
        [output, explained].iter().try_for_each(fs::remove_file)?;
        let outcome = || Outcome::judge(trial, (status, time, *timeout), printed);
        Ok((!self.is_interrupted.load(Relaxed)).then(outcome))
    }

    /// Waits for the test, and ends what it has left running. `None` if it had to be ended itself.
    fn finish(&self, child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
        let group = Pid::from_child(child);
        let has_ended = await_end(group, timeout, || self.is_interrupted.load(Relaxed))?;
        if !has_ended {
            let _ = kill_process_group(group, Signal::TERM);
            await_end(group, TERMINATION_TIMEOUT, || false)?;
        }
        // Until the leader is reaped, no other group can have its number.
        let _ = kill_process_group(group, Signal::KILL);
        Ok(Some(child.wait()?).filter(|_| has_ended))
    }

    fn pass_on(&self, explained: &Path) -> io::Result<()> {
        let Some(path) = &self.explanations else { return Ok(()) };
        File::options().append(true).create(true).open(path)?.write_all(&fs::read(explained)?)
    }
}

/// Returns whether the child has ended, and leaves it to be reaped.
fn await_end(child: Pid, timeout: Duration, gives_up: impl Fn() -> bool) -> io::Result<bool> {
    let (start, how) =
        (Instant::now(), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
    while waitid(WaitId::Pid(child), how)?.is_none() {
        if start.elapsed() >= timeout || gives_up() {
            return Ok(false);
        }
        std::thread::sleep((start.elapsed() / 16).clamp(LONGEST_PAUSE / 10, LONGEST_PAUSE));
    }
    Ok(true)
}

fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
