//! How a device is set up, and the `SOFTVERBS_*` variables that say so.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use softverbs_wire::roce::UDP_PORT;

use crate::limits::{Limits, MAX_PORTS};
use crate::text::suggest;
use crate::units::parse_switch;
use crate::{Config, Fault, GidChoice, IwarpSettings, Setting};

/// Leaves room for the rest of a socket's name.
const MAX_FABRIC_LEN: usize = 32;
/// What `struct ibv_device` has room for.
const MAX_NAME_LEN: usize = 63;

/// A variable with a value that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable}={value:?}: {problem}")]
pub struct SettingsError {
    pub variable: &'static str,
    pub value: String,
    pub problem: String,
}

/// Whether to reach into the memory of trusted local peers, and to let them reach into ours.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direct {
    Off,
    /// Wherever the kernel allows it.
    #[default]
    Auto,
    /// Also lifts Yama's restriction on this process.
    Open,
}

impl FromStr for Direct {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "off" => Ok(Self::Off),
            "auto" => Ok(Self::Auto),
            "open" => Ok(Self::Open),
            _ => {
                Err(format!("expected off, auto or open{}", suggest(text, ["off", "auto", "open"])))
            }
        }
    }
}

/// What the device speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// InfiniBand's transports, over shared memory and RoCEv2.
    #[default]
    Roce,
    Iwarp,
}

impl Transport {
    pub const fn name(self) -> &'static str {
        ["roce", "iwarp"][self as usize]
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "roce" => Ok(Self::Roce),
            "iwarp" => Ok(Self::Iwarp),
            _ => Err(format!("expected roce or iwarp{}", suggest(text, ["roce", "iwarp"]))),
        }
    }
}

/// Whether failures are explained, and where. Findings go to the same place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Explain {
    #[default]
    Off,
    Stderr,
    /// Appended to.
    File(PathBuf),
}

impl From<&str> for Explain {
    fn from(text: &str) -> Self {
        match parse_switch(text) {
            Ok(true) => Self::Stderr,
            Ok(false) => Self::Off,
            Err(_) => Self::File(text.into()),
        }
    }
}

/// Which addresses a port has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortSpec {
    Interface(String),
    Address(IpAddr),
}

impl FromStr for PortSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fits_name = !text.is_empty() && text.len() < libc::IFNAMSIZ;
        match text.parse::<IpAddr>() {
            Ok(ip) if ip.is_unspecified() || ip.is_multicast() => {
                Err(format!("{ip} is not the address of one host"))
            }
            Ok(ip) => Ok(Self::Address(ip.to_canonical())),
            Err(_) if fits_name && !text.contains(['/', ' ', '\0']) => {
                Ok(Self::Interface(text.into()))
            }
            Err(_) => Err("expected an interface's name or an IP address".into()),
        }
    }
}

impl fmt::Display for PortSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(name) => name.fmt(f),
            Self::Address(ip) => ip.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub name: String,
    /// What the first indexes of each port's GID table hold.
    pub gids: Vec<GidChoice>,
    pub limits: Limits,
    pub transport: Transport,
    /// If empty, there is one port with every address of the network namespace.
    pub ports: Vec<PortSpec>,
    pub direct: Direct,
    /// Only processes of the same fabric find each other on one host.
    pub fabric: String,
    /// Use the wire even between processes of one host.
    pub no_shm: bool,
    pub udp_port: u16,
    /// Give rdma_cm connections an alternate path without the program's help. iWARP has none.
    pub failover: bool,
    /// The least time for which a silent peer on the wire is tried, whatever the QP's retry count.
    pub patience: Duration,
    /// A pcapng file to append all packets to.
    pub capture: Option<PathBuf>,
    /// A file that gains a line of counters whenever a context is closed, and at exit.
    pub counters: Option<PathBuf>,
    pub explain: Explain,
    /// Behave like the least forgiving adapter, and report what one may punish.
    pub strict: bool,
    pub faults: Vec<Fault>,
    /// Decides what the faults strike. Without one, each device takes one at random.
    pub seed: Option<u64>,
    pub iwarp: IwarpSettings,
    /// The serial numbers of a storage target's disks, as its flag takes them.
    pub serials: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: "sv0".into(),
            gids: Vec::new(),
            limits: Limits::default(),
            transport: Transport::default(),
            ports: Vec::new(),
            direct: Direct::default(),
            fabric: "default".into(),
            no_shm: false,
            failover: false,
            udp_port: UDP_PORT,
            patience: Duration::from_secs(5),
            capture: None,
            serials: None,
            counters: None,
            explain: Explain::Off,
            strict: false,
            faults: Vec::new(),
            seed: None,
            iwarp: IwarpSettings::default(),
        }
    }
}

impl Settings {
    pub const CONFIG: &str = "SOFTVERBS_CONFIG";
    pub const FABRIC: &str = "SOFTVERBS_FABRIC";
    pub const PORT: &str = "SOFTVERBS_PORT";
    pub const FAULT: &str = "SOFTVERBS_FAULT";
    pub const EXPLAIN: &str = "SOFTVERBS_EXPLAIN";
    pub const CAPTURE: &str = "SOFTVERBS_CAPTURE";

    pub fn explains(&self) -> bool {
        self.explain != Explain::Off
    }

    pub fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }

    /// Those of the first device that the variables and the file describe.
    pub fn from_env() -> Result<Self, crate::Error> {
        Ok(Config::from_env()?.devices.swap_remove(0))
    }

    /// Reads each variable through `lookup`, but not the file. An empty value counts as none.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        for &Setting { variable, store, .. } in Setting::all() {
            if let Some(value) = lookup(variable).filter(|value| !value.trim().is_empty()) {
                let stored = store(&mut settings, value.trim());
                stored.map_err(|problem| SettingsError { variable, value, problem })?;
            }
        }
        Ok(settings)
    }
}

pub(crate) fn parse_ports(text: &str) -> Result<Vec<PortSpec>, String> {
    let ports: Vec<PortSpec> =
        text.split(',').map(|port| port.trim().parse()).collect::<Result<_, _>>()?;
    if ports.len() > MAX_PORTS {
        return Err(format!("a device has at most {MAX_PORTS} ports"));
    }
    match ports.iter().enumerate().find(|&(i, port)| ports[..i].contains(port)) {
        Some((_, port)) => Err(format!("{port} is named twice")),
        None => Ok(ports),
    }
}

pub(crate) fn parse_udp_port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port > 0).ok_or("expected a port from 1 to 65535".into())
}

/// A device's name is that of a folder in sysfs, and a word in uDAPL's registry.
pub fn parse_device_name(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if (1..=MAX_NAME_LEN).contains(&text.len())
        && text.chars().all(plain)
        && !text.starts_with(['.', '-'])
    {
        Ok(text.into())
    } else {
        Err(format!(
            "expected a name such as mlx5_0, of up to {MAX_NAME_LEN} letters, digits, '-', '_' and '.'"
        ))
    }
}

pub fn parse_fabric(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if text.len() <= MAX_FABRIC_LEN && text.chars().all(plain) {
        Ok(text.into())
    } else {
        Err(format!("expected up to {MAX_FABRIC_LEN} letters, digits, '-', '_' and '.'"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variable: &str, value: &str) -> Result<Settings, SettingsError> {
        Settings::from_lookup(|name| (name == variable).then(|| value.into()))
    }

    #[test]
    fn ports_are_addresses_or_names() {
        let ports = with(Settings::PORT, "::ffff:127.0.0.2, lo\r").unwrap().ports;
        assert_eq!(
            ports,
            [PortSpec::Address([127, 0, 0, 2].into()), PortSpec::Interface("lo".into())]
        );
    }

    #[test]
    fn an_empty_variable_is_unset() {
        assert_eq!(with("SOFTVERBS_FABRIC", ""), Ok(Settings::default()));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let bad = [
            (Settings::PORT, "lo,lo"),
            (Settings::PORT, "0.0.0.0"),
            (Settings::PORT, "10.0.0.0/8"),
            ("SOFTVERBS_DIRECT", "yes"),
            ("SOFTVERBS_FABRIC", "a/b"),
            ("SOFTVERBS_NO_SHM", "maybe"),
            ("SOFTVERBS_UDP_PORT", "0"),
            ("SOFTVERBS_UDP_PORT", "65536"),
            ("SOFTVERBS_PATIENCE", "-1"),
        ];
        for (variable, value) in bad {
            assert_eq!(with(variable, value).unwrap_err().variable, variable);
        }
    }
}
