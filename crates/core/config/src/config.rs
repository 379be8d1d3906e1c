//! Merges the variables and the file into the devices of a process. A variable overrides a device's
//! key in the file, which overrides the same key at the file's top level.

use std::path::{Path, PathBuf};

use crate::file::{self, Section, Target};
use crate::settings::{Settings, SettingsError};
use crate::text::FileError;

/// The hosts of a cluster have this file, which holds wherever no variable names another.
pub const CLUSTER_CONFIG: &str = "/etc/softverbs/cluster.toml";

type Result<T> = std::result::Result<T, Error>;

/// A bad value in a variable, or a mistake in the file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Variable(#[from] SettingsError),
    #[error(transparent)]
    File(#[from] FileError),
}

pub struct Config {
    /// At least one, each with a name of its own.
    pub devices: Vec<Settings>,
    path: PathBuf,
    /// What each device has from the file.
    pub(crate) sections: Vec<Section>,
}

impl Config {
    pub fn from_env() -> Result<Self> {
        Self::from_lookup(|name| std::env::var_os(name).map(|value| value.to_string_lossy().into()))
    }

    /// Reads each variable through `lookup`, and the file that one of them names.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let lookup = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let in_cluster = || Path::new(CLUSTER_CONFIG).exists().then(|| CLUSTER_CONFIG.into());
        let path = lookup(Settings::CONFIG).or_else(in_cluster);
        match path.as_deref().map(|path| Path::new(path.trim())) {
            Some(path) => Self::merge(path, file::read(path)?, lookup),
            None => Self::merge(Path::new(""), vec![Section::default()], lookup),
        }
    }

    /// As if `text` were in the file at `path`.
    pub fn from_text(
        path: &Path,
        text: &str,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        Self::merge(path, file::parse(path, text)?, lookup)
    }

    fn merge(
        path: &Path,
        mut sections: Vec<Section>,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let mut devices: Vec<Settings> = Vec::new();
        for (index, section) in sections.iter_mut().enumerate() {
            section.entries.retain(|_, entry| match entry.target {
                Target::Setting(setting) => {
                    !setting.has_variable() || lookup(setting.variable).is_none()
                }
                Target::Limit(_) => true,
            });
            let mut settings =
                Settings { name: format!("sv{index}"), ..Settings::from_lookup(&lookup)? };
            for entry in section.entries.values() {
                let stored = entry.store(&mut settings);
                stored.map_err(|problem| FileError::new(path, Some(entry.line), problem))?;
            }
            if devices.iter().any(|earlier| earlier.name == settings.name) {
                let problem = format!("two devices are named {}", settings.name);
                return Err(FileError::new(path, section.line, problem).into());
            }
            let pci_address = settings.identity.pci_address;
            if let Some(taken) = pci_address
                && devices.iter().any(|earlier| earlier.identity.pci_address == pci_address)
            {
                let problem = format!("two devices have the PCI address {taken}");
                return Err(FileError::new(path, section.line, problem).into());
            }
            devices.push(settings);
        }
        share_addresses(&mut devices);
        Ok(Self { devices, path: path.into(), sections })
    }

    /// For a process that only looks at the devices, and so must leave an earlier capture as it is.
    #[must_use]
    pub fn without_capture(mut self) -> Self {
        self.devices.iter_mut().for_each(|device| device.capture = None);
        self
    }

    /// Makes the error for a value that a device has refused. If the value came from the file, the
    /// error names its line.
    pub fn locate(&self, device: usize, refused: SettingsError) -> Error {
        let found = self.sections[device].entries.iter().find(|(_, entry)| {
            matches!(entry.target, Target::Setting(setting) if setting.variable == refused.variable)
        });
        let Some((key, entry)) = found else { return refused.into() };
        let problem = format!("bad value for `{key}`: {:?}: {}", refused.value, refused.problem);
        FileError::new(&self.path, Some(entry.line), problem).into()
    }
}

/// Gives the InfiniBand devices that may have an address in common their places among its LIDs.
fn share_addresses(devices: &mut [Settings]) {
    let mut devices: Vec<_> = devices.iter_mut().filter(|it| it.is_infiniband()).collect();
    let mut places: Vec<u8> = Vec::new();
    for device in &devices {
        let overlaps = |other: &Settings| {
            let (ours, theirs) = (&device.ports, &other.ports);
            ours.is_empty() || theirs.is_empty() || ours.iter().any(|port| theirs.contains(port))
        };
        let taken = devices.iter().zip(&places).filter(|(earlier, _)| overlaps(earlier));
        places.push(taken.map(|(_, place)| place + 1).max().unwrap_or(0));
    }
    let count = places.iter().max().map_or(1, |last| last + 1);
    devices.iter_mut().zip(places).for_each(|(device, place)| device.subnet.share(place, count));
}

impl Settings {
    /// The settings of the first device that the variables and the file describe.
    pub fn from_env() -> Result<Self> {
        Ok(Config::from_env()?.devices.swap_remove(0))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::settings::{Direct, Transport};
    use crate::table::Setting;

    fn load(text: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let path = Path::new("/etc/sv/job.toml");
        let lookup = |name: &str| Some(variables.iter().find(|(it, _)| *it == name)?.1.into());
        Config::from_text(path, text, lookup)
    }

    fn complaint(text: &str) -> String {
        let error = load(text, &[]).err().expect(text).to_string();
        error.strip_prefix("/etc/sv/job.toml:").expect(&error).into()
    }

    #[test]
    fn a_variable_beats_a_device_which_beats_the_top() {
        let text = "fabric = 'top'\ndirect = false\nudp-port = 0x10\nport = ['lo']\n\
                    limits.max_sge = 4\nlimits.max_qp = 9\n\
                    [[device]]\npatience = 0.5\n\
                    [[device]]\nname = 'iw'\nfabric = 'own'\nudp_port = 7\nport = []\n\
                    transport = 'iwarp'\n[device.limits]\nmax_sge = 2";
        let config = load(text, &[("SOFTVERBS_UDP_PORT", "99")]).unwrap();
        let [first, second] = &config.devices[..] else { panic!("two devices") };
        assert_eq!((&*first.name, &*first.fabric, first.ports.len()), ("sv0", "top", 1));
        assert_eq!((&*second.name, &*second.fabric, second.ports.len()), ("iw", "own", 0));
        assert_eq!((first.udp_port, second.udp_port), (99, 99));
        assert_eq!((first.patience, second.direct), (Duration::from_millis(500), Direct::Off));
        assert_eq!((first.transport, second.transport), (Transport::Roce, Transport::Iwarp));
        assert_eq!((first.limits.max_sge, second.limits.max_sge, second.limits.max_qp), (4, 2, 9));
    }

    #[test]
    fn every_option_has_a_key() {
        for setting in Setting::in_file() {
            let config = load(&format!("{} = ''", setting.key()), &[]).unwrap();
            assert_eq!(config.devices, [Settings::default()], "{}", setting.key());
        }
    }

    #[test]
    fn a_path_is_relative_to_the_file() {
        let config = load("capture = 'a.pcapng'\ncounters = '/tmp/b'", &[]).unwrap();
        assert_eq!(config.devices[0].capture, Some("/etc/sv/a.pcapng".into()));
        assert_eq!(config.devices[0].counters, Some("/tmp/b".into()));
    }

    #[test]
    fn what_pasting_adds_is_ignored() {
        let prompts = [
            "$ cat job.toml",
            "(venv) me@host:~/work$ cat job.toml",
            "[root@node1 ~]# cat job.toml",
            r"PS C:\Users\me> type job.toml",
            "bash-5.2# cat job.toml",
            "```toml",
        ];
        for prompt in prompts {
            let config = load(&format!("\n{prompt}\n\u{a0}fabric\u{a0}=\t'x'\n{prompt}\n"), &[]);
            assert_eq!(config.unwrap().devices[0].fabric, "x", "{prompt}");
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        let many = "[[device]]\n".repeat(33);
        let cases = [
            (
                "$ cat x\ntransprot = 'roce'",
                "2: unknown key `transprot`; the nearest is `transport`",
            ),
            ("[[devices]]", "1: unknown key `devices`; the nearest is `device`"),
            (
                "[limits]\nmax_inline = 1",
                "2: unknown key `max_inline`; the nearest is `max_inline_data`",
            ),
            ("[limits]\nmax_qpwr = 1", "2: unknown key `max_qpwr`; the nearest is `max_qp_wr`"),
            ("[limits]\nfabric = 'a'", "2: `fabric` is not a limit; move it above [limits]"),
            ("[[device]]\nmax_qp = 1", "2: `max_qp` is a limit; move it under [device.limits]"),
            (
                "\ntransport = 'iwrap'",
                "2: bad value for `transport`: \"iwrap\": expected roce, iwarp or infiniband; the nearest is `iwarp`",
            ),
            (
                "[limits]\nmax_sge = 33",
                "2: bad value for `max_sge`: \"33\": expected a number from 1 to 32",
            ),
            ("fabric = ['a']", "1: bad value for `fabric`: expected a string"),
            ("capture = true", "1: bad value for `capture`: expected a file's name"),
            ("name = '../x'", "1: bad value for `name`"),
            ("no_shm = true\nno-shm = true", "2: `no_shm` is set on line 1 too"),
            ("name = 'a'\n[[device]]\n[[device]]", "3: two devices are named a"),
            ("fabric = 'a'\ntransport iwarp # mine", "2: "),
            ("device = 'a'", "1: begin each device with a line [[device]]"),
            (&many, "33: there are 33 devices"),
        ];
        for (text, expected) in cases {
            assert!(complaint(text).starts_with(expected), "{text}: {}", complaint(text));
        }
    }
}
