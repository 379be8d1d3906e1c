//! The options of `softverbs cluster`, and the configuration file that it gives its hosts.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::file::{Entry, Section, Target};
use crate::limits::MAX_PORTS;
use crate::port::PortSpec;
use crate::settings::{ClusterSettings, Settings, SettingsError};
use crate::table::Setting;

pub use crate::config::CLUSTER_CONFIG as CONFIG;

/// Exists only on the hosts of a cluster.
pub const FOLDER: &str = "/etc/softverbs";
/// Has the hosts' names, one on each line.
pub const HOSTFILE: &str = "/etc/softverbs/hostfile";
/// A folder that all hosts share, and that only the cluster's user can enter.
pub const SOCKETS: &str = "/etc/softverbs/sockets";
/// Where a host's programs can keep files that end with the host.
pub const HOST_STATE: &str = "/etc/softverbs/host/state";

impl Config {
    /// The cluster's options in the file, and over those the variables of `lookup`.
    pub fn cluster(
        &self,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<ClusterSettings, SettingsError> {
        let mut settings = self.devices[0].clone();
        settings.store_all(Setting::CLUSTER, lookup).map(|()| settings.cluster)
    }

    /// The fewest rails that give each device an interface, and the interfaces that it names.
    pub fn rails_needed(&self) -> u8 {
        let ports = self.devices.iter().flat_map(|device| &device.ports);
        let named = ports.filter_map(|port| port.to_string().strip_prefix("eth")?.parse().ok());
        let own_rail = self.devices.iter().rposition(|it| it.ports.is_empty() && !it.failover);
        named.chain(own_rail).max().map_or(1, |last: usize| last.min(MAX_PORTS - 1) as u8 + 1)
    }

    /// The text of a file for hosts that have these `interfaces`. It says all that this configuration
    /// does, with the variables of `lookup`, and gives ports to the devices that have none.
    ///
    /// Such a device takes the interface at its own place in the list, or all of them if it fails over.
    /// If the last device is of the first kind, it is repeated for the interfaces that are left, each
    /// time on the next free PCI bus if it has an address.
    pub fn for_hosts(
        &self,
        interfaces: &[String],
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<String, SettingsError> {
        let mut devices: Vec<_> = self.devices.iter().cloned().zip(&self.sections).collect();
        while let Some((last, section)) = devices.last().cloned()
            && devices.len() < interfaces.len()
            && last.ports.is_empty()
            && !last.failover
        {
            let is_free = |name: &String| devices.iter().all(|(device, _)| device.name != *name);
            let stem = last.name.trim_end_matches(|c: char| c.is_ascii_digit());
            let mut names = (devices.len()..).map(|number| format!("{stem}{number}"));
            let name = names.find(is_free).expect("there is no last name");
            let mut copy = Settings { name, ..last };
            while let Some(address) = &mut copy.identity.pci_address
                && devices.iter().any(|(device, _)| device.identity.pci_address == Some(*address))
            {
                address.bus = address.bus.wrapping_add(1);
            }
            devices.push((copy, section));
        }
        let mut text = String::new();
        for (index, (device, section)) in devices.iter().enumerate() {
            let ports = ports_of(device, interfaces, index)?.join(",");
            let pci = device.identity.pci_address.map(|it| ("pci_address", it.to_string()));
            let own = [("name", device.name.clone()), ("port", ports)].into_iter().chain(pci);
            text += &device_table(section, &lookup, own);
        }
        Ok(text)
    }
}

fn ports_of(
    device: &Settings,
    interfaces: &[String],
    index: usize,
) -> Result<Vec<String>, SettingsError> {
    let refuse = |value: String, problem: &str| {
        let problem = format!("{problem}; the hosts' interfaces are {}", interfaces.join(", "));
        SettingsError { variable: Settings::PORT, value, problem }
    };
    let is_on_hosts = |port: &&PortSpec| match port {
        PortSpec::Interface(name) => name == "lo" || interfaces.contains(name),
        PortSpec::Address(address) => address.is_loopback(),
    };
    if let Some(port) = device.ports.iter().find(|port| !is_on_hosts(port)) {
        Err(refuse(port.to_string(), "a cluster has no such port"))
    } else if !device.ports.is_empty() {
        Ok(device.ports.iter().map(PortSpec::to_string).collect())
    } else if device.failover {
        Ok(interfaces.to_vec())
    } else {
        let own = interfaces.get(index).map(|interface| vec![interface.clone()]);
        own.ok_or_else(|| refuse(String::new(), &format!("no rail is left for {}", device.name)))
    }
}

/// A `[[device]]` with the entries of `section`, and over those the variables and the `own` keys.
fn device_table(
    section: &Section,
    lookup: impl Fn(&str) -> Option<String>,
    own: impl Iterator<Item = (&'static str, String)>,
) -> String {
    let (mut keys, mut limits) = (BTreeMap::new(), BTreeMap::new());
    for (key, Entry { target, text, .. }) in &section.entries {
        let table = if matches!(target, Target::Limit(_)) { &mut limits } else { &mut keys };
        table.insert(key.clone(), text.clone());
    }
    for setting in Setting::all().filter(|setting| setting.variable != Settings::CONFIG) {
        let value = lookup(setting.variable).filter(|value| !value.trim().is_empty());
        keys.extend(value.map(|value| (setting.key(), value)));
    }
    keys.extend(own.map(|(key, value)| (key.into(), value)));
    let lines = |table: BTreeMap<String, String>| -> String {
        table.iter().map(|(key, value)| format!("{key} = \"{}\"\n", escaped(value))).collect()
    };
    format!("[[device]]\n{}[device.limits]\n{}\n", lines(keys), lines(limits))
}

/// For the inside of a TOML string.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_control() || c == '"' || c == '\\' => format!("\\u{:04X}", u32::from(c)),
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a host makes of the file, for this many rails or else as many as are needed.
    fn on_host(text: &str, variables: &[(&str, &str)], rails: Option<u8>) -> Vec<Settings> {
        let lookup = |name: &str| Some(variables.iter().find(|(it, _)| *it == name)?.1.into());
        let config = Config::from_text("/job/a.toml".as_ref(), text, lookup).unwrap();
        let rails = rails.unwrap_or(config.rails_needed());
        let interfaces: Vec<_> = (0..rails).map(|index| format!("eth{index}")).collect();
        let text = config.for_hosts(&interfaces, lookup).unwrap();
        Config::from_text(CONFIG.as_ref(), &text, |_| None).unwrap().devices
    }

    fn ports(devices: &[Settings]) -> String {
        let each = devices.iter().map(|device| {
            let ports: Vec<_> = device.ports.iter().map(PortSpec::to_string).collect();
            format!("{}={}", device.name, ports.join("+"))
        });
        each.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn rails_become_devices_or_ports() {
        let failover = [("SOFTVERBS_FAILOVER", "on")];
        assert_eq!(ports(&on_host("", &[], None)), "sv0=eth0");
        assert_eq!(ports(&on_host("", &[], Some(3))), "sv0=eth0 sv1=eth1 sv2=eth2");
        assert_eq!(ports(&on_host("", &failover, Some(2))), "sv0=eth0+eth1");
        assert_eq!(ports(&on_host("name = 'mlx5_1'", &[], Some(2))), "mlx5_1=eth0 mlx5_2=eth1");
        assert_eq!(ports(&on_host("[[device]]\n[[device]]", &[], None)), "sv0=eth0 sv1=eth1");
        assert_eq!(ports(&on_host("port = ['eth2', 'eth0']", &[], None)), "sv0=eth2+eth0");
    }

    #[test]
    fn each_rail_has_its_own_pci_address() {
        let devices = on_host("pci-address = '3b:00.0'", &[], Some(2));
        let addresses = devices.iter().map(|it| it.identity.pci_address.unwrap().to_string());
        assert_eq!(Vec::from_iter(addresses), ["0000:3b:00.0", "0000:3c:00.0"]);
    }

    #[test]
    fn a_host_gets_every_option_as_it_was_meant() {
        let text = "hosts = 3\ncapture = 'a.pcapng'\nudp_port = 7\nfault = ['loss=1%', 'rnr']\n\
                    limits.memlock = '8 MiB'\ngids = ['none', 'ipv4']";
        let variables = [("SOFTVERBS_UDP_PORT", "9"), ("SOFTVERBS_COUNTERS", "/a \"b\"\\\n#'ü")];
        let lookup = |name: &str| Some(variables.iter().find(|(it, _)| *it == name)?.1.into());
        let mut expected = Config::from_text("/job/a.toml".as_ref(), text, lookup).unwrap().devices;
        expected[0].ports = vec![PortSpec::Interface("eth0".into())];
        assert_eq!(on_host(text, &variables, None), expected);
    }

    #[test]
    fn a_port_that_the_hosts_lack_is_refused() {
        for text in ["port = 'ens1'", "port = '192.0.2.1'", "[[device]]\n[[device]]"] {
            let config = Config::from_text("a.toml".as_ref(), text, |_| None).unwrap();
            let error = config.for_hosts(&["eth0".into()], |_| None).unwrap_err();
            assert!(error.problem.ends_with("the hosts' interfaces are eth0"), "{error}");
        }
    }
}
