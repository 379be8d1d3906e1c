//! Every option, declared once. A row gives the variable `SOFTVERBS_UDP_PORT`, the flag
//! `--udp-port` and the configuration file's key `udp_port`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use softverbs_wire::iwarp::Rtr;

use crate::fault::Fault;
use crate::gid_choice::GidSlot;
use crate::identity::{parse_id, parse_label, parse_numa_node};
use crate::limits::MAX_PORTS;
use crate::port::{parse_port_numbers, parse_ports};
use crate::rate::LinkRate;
use crate::settings::{Settings, SettingsError, parse_device_name, parse_fabric};
use crate::subnet::{MAX_LMC, parse_lids, parse_pkeys, parse_prefix};
use crate::units::{parse_seconds, parse_switch};

const PREFIX: &str = "SOFTVERBS_";

/// Stores a value, which is neither empty nor padded, or says what was expected.
type Store = fn(&mut Settings, &str) -> Result<(), String>;

/// How an option's value is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Value,
    /// The flag alone means `on`.
    Switch,
    /// The flag is repeated, and the key holds an array. The variable joins the items with this.
    List(&'static str),
    /// A path, which is made absolute because the program may change its directory.
    File,
    /// A [`Form::Switch`] whose other values are paths.
    SwitchOrFile,
}

#[derive(Debug)]
pub struct Setting {
    pub variable: &'static str,
    pub form: Form,
    /// What stands for the value in the help.
    pub placeholder: &'static str,
    pub help: &'static str,
    pub(crate) store: Store,
}

impl Setting {
    const fn value(
        variable: &'static str,
        placeholder: &'static str,
        help: &'static str,
        store: Store,
    ) -> Self {
        Self { variable, form: Form::Value, placeholder, help, store }
    }

    const fn switch(variable: &'static str, help: &'static str, store: Store) -> Self {
        Self { form: Form::Switch, ..Self::value(variable, "on|off", help, store) }
    }

    const fn list(
        variable: &'static str,
        placeholder: &'static str,
        separator: &'static str,
        help: &'static str,
        store: Store,
    ) -> Self {
        Self { form: Form::List(separator), ..Self::value(variable, placeholder, help, store) }
    }

    const fn file(variable: &'static str, help: &'static str, store: Store) -> Self {
        Self { form: Form::File, ..Self::value(variable, "FILE", help, store) }
    }

    const fn switch_or_file(variable: &'static str, help: &'static str, store: Store) -> Self {
        Self { form: Form::SwitchOrFile, ..Self::value(variable, "FILE", help, store) }
    }

    /// The options under their headings in the help.
    pub const GROUPS: [(&str, &[Self]); 3] =
        [("Device options", DEVICE), ("iWARP options", IWARP), ("InfiniBand options", INFINIBAND)];

    /// The options of `softverbs cluster`, which are not among [`Self::all`].
    pub const CLUSTER: &[Self] = CLUSTER;

    pub fn all() -> impl Iterator<Item = &'static Self> {
        Self::GROUPS.into_iter().flat_map(|(_, group)| group)
    }

    /// What the configuration file can set, besides the limits.
    pub(crate) fn in_file() -> impl Iterator<Item = &'static Self> {
        let options = Self::all().filter(|setting| setting.variable != Settings::CONFIG);
        options.chain(FILE_ONLY).chain(CLUSTER)
    }

    pub(crate) fn has_variable(&self) -> bool {
        self.variable.starts_with(PREFIX)
    }

    /// Its name in the configuration file.
    pub fn key(&self) -> String {
        self.variable.trim_start_matches(PREFIX).to_ascii_lowercase()
    }

    /// Its name on the command line, without the dashes.
    pub fn flag(&self) -> String {
        self.key().replace('_', "-")
    }

    /// Whether `value` names a file.
    pub fn is_path(&self, value: &str) -> bool {
        match self.form {
            _ if value.trim().is_empty() => false,
            Form::File => true,
            Form::SwitchOrFile => parse_switch(value.trim()).is_err(),
            Form::Value | Form::Switch | Form::List(_) => false,
        }
    }
}

impl Settings {
    /// Reads each variable through `lookup`, but not the file. An empty value counts as none.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        settings.store_all(Setting::all(), lookup).map(|()| settings)
    }

    pub(crate) fn store_all(
        &mut self,
        options: impl IntoIterator<Item = &'static Setting>,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<(), SettingsError> {
        for &Setting { variable, store, .. } in options {
            if let Some(value) = lookup(variable).filter(|value| !value.trim().is_empty()) {
                let stored = store(self, value.trim());
                stored.map_err(|problem| SettingsError { variable, value, problem })?;
            }
        }
        Ok(())
    }
}

fn put<T>(field: &mut T, parsed: Result<T, String>) -> Result<(), String> {
    parsed.map(|value| *field = value)
}

/// These have no flag or variable here. Most differ between devices, whereas a flag applies to all
/// of them. The `target` command declares the flag and the variable for `serial`.
const FILE_ONLY: &[Setting] = &[
    Setting::value("name", "", "", |s, text| put(&mut s.name, parse_device_name(text))),
    Setting::list("gids", "", ",", "", |s, text| put(&mut s.gids, GidSlot::parse_list(text))),
    Setting::list(Settings::DOWN, "", ",", "", |s, text| {
        put(&mut s.down, parse_port_numbers(text))
    }),
    Setting::value("vendor_id", "", "", |s, text| {
        put(&mut s.identity.vendor_id, parse_id(text, 0xff_ffff))
    }),
    Setting::value("vendor_part_id", "", "", |s, text| {
        put(&mut s.identity.vendor_part_id, parse_id(text, u32::MAX))
    }),
    Setting::value("hw_ver", "", "", |s, text| {
        put(&mut s.identity.hw_ver, parse_id(text, u32::MAX))
    }),
    Setting::value("fw_ver", "", "", |s, text| put(&mut s.identity.fw_ver, parse_label(text))),
    Setting::value("board_id", "", "", |s, text| put(&mut s.identity.board_id, parse_label(text))),
    Setting::value("hca_type", "", "", |s, text| put(&mut s.identity.hca_type, parse_label(text))),
    Setting::value("pci_address", "", "", |s, text| {
        put(&mut s.identity.pci_address, text.parse().map(Some))
    }),
    Setting::value("numa_node", "", "", |s, text| {
        put(&mut s.identity.numa_node, parse_numa_node(text))
    }),
    Setting::list("serial", "", ",", "", |s, text| put(&mut s.serials, Ok(Some(text.into())))),
];

const DEVICE: &[Setting] = &[
    // `Config` reads the file.
    Setting::file(
        Settings::CONFIG,
        "Take options, several devices, their names, GID order and limits from this TOML file; a \
         flag beats a variable, which beats the file",
        |_, _| Ok(()),
    ),
    Setting::value(
        "SOFTVERBS_TRANSPORT",
        "roce|iwarp|infiniband",
        "The protocol that the device uses [default: roce]",
        |s, text| put(&mut s.transport, text.parse()),
    ),
    Setting::list(
        Settings::PORT,
        "IFACE|ADDRESS",
        ",",
        "Give the device a port on this interface or address; repeat for more ports [default: one \
         port with every address]",
        |s, text| put(&mut s.ports, parse_ports(text)),
    ),
    Setting::list(
        "SOFTVERBS_SPEED",
        "RATE",
        ",",
        "The rate that the ports report, such as 25Gbit or '4X HDR'; repeat to give each port its \
         own [default: 100Gbit]",
        |s, text| put(&mut s.rates, LinkRate::parse_list(text)),
    ),
    Setting::value(
        "SOFTVERBS_DIRECT",
        "off|auto|open",
        "Whether processes of one user copy straight between each other's memory; `open` also \
         lifts Yama's restriction [default: auto]",
        |s, text| put(&mut s.direct, text.parse()),
    ),
    Setting::value(
        "SOFTVERBS_PROMOTE",
        "never|busy|always|random",
        "When an RC or UD QP with a peer on this host gets its own ring buffer, which is faster \
         [default: busy]",
        |s, text| put(&mut s.promote, text.parse()),
    ),
    Setting::value(
        Settings::FABRIC,
        "NAME",
        "Keep this job apart from others: local processes find each other only if they have the \
         same name",
        |s, text| put(&mut s.fabric, parse_fabric(text)),
    ),
    Setting::switch(
        "SOFTVERBS_NO_SHM",
        "Use the network instead of shared memory between processes of one host; both ends need it",
        |s, text| put(&mut s.no_shm, parse_switch(text)),
    ),
    Setting::value(
        "SOFTVERBS_UDP_PORT",
        "N",
        "The UDP port for RoCE and InfiniBand, which must be the same at both ends [default: 4791]",
        |s, text| put(&mut s.udp_port, parse_udp_port(text)),
    ),
    Setting::value(
        "SOFTVERBS_PATIENCE",
        "SECONDS",
        "Keep trying a silent peer on another host for at least this long; with 0, only the QP's \
         own time-out and retry count apply [default: 5]",
        |s, text| put(&mut s.patience, parse_seconds(text)),
    ),
    Setting::switch(
        "SOFTVERBS_FAILOVER",
        "Move rdma_cm connections to another port when their path fails; both ends need it, and \
         it does nothing on iWARP",
        |s, text| put(&mut s.failover, parse_switch(text)),
    ),
    Setting::switch_or_file(
        Settings::EXPLAIN,
        "Say why each call, request or connection fails, on standard error or at the end of FILE",
        |s, text| put(&mut s.explain, Ok(text.into())),
    ),
    Setting::switch(
        Settings::STRICT,
        "Behave like the least forgiving adapter: report each mistake that an adapter may punish, \
         and exit with status 66 if there was one",
        |s, text| put(&mut s.strict, parse_switch(text)),
    ),
    Setting::switch(
        Settings::SHAKE,
        "Be as awkward as the specification allows: work and completions come late and in bursts, \
         bytes land out of order, and numbers are unusual",
        |s, text| put(&mut s.shake, parse_switch(text)),
    ),
    Setting::list(
        Settings::FAULT,
        "SPEC",
        ";",
        "Make something go wrong, such as loss=1% or fail=reg_mr:ENOMEM,nth=3; repeat for more",
        |s, text| put(&mut s.faults, Fault::parse_list(text).map_err(|it| it.to_string())),
    ),
    Setting::value(
        Settings::SEED,
        "N",
        "With the same seed, faults and --shake make the same decisions [default: random]",
        |s, text| {
            put(&mut s.seed, text.parse().map(Some).or(Err("expected a whole number".into())))
        },
    ),
    Setting::file(
        Settings::CAPTURE,
        "Write every packet, local ones too, to a pcapng file",
        |s, path| put(&mut s.capture, Ok(Some(path.into()))),
    ),
    Setting::file(
        Settings::COUNTERS,
        "Have each process add a line of JSON to this file for each device, with its traffic and \
         its drops, when it closes the device or ends",
        |s, path| put(&mut s.counters, Ok(Some(path.into()))),
    ),
];

const IWARP: &[Setting] = &[
    Setting::value(
        "SOFTVERBS_MPA_REVISION",
        "1|2",
        "The highest MPA revision to speak [default: 2]",
        |s, text| put(&mut s.iwarp.options.revision, parse_revision(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_CRC",
        "on|off",
        "Ask for CRCs, which are used if either side does [default: on]",
        |s, text| put(&mut s.iwarp.options.crc, parse_switch(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_MARKERS",
        "on|off",
        "Ask the peer to send markers [default: off]",
        |s, text| put(&mut s.iwarp.options.markers, parse_switch(text)),
    ),
    Setting::list(
        "SOFTVERBS_MPA_RTR",
        "TYPES",
        ",",
        "The ready-to-receive messages that let a server speak first, or `none` [default: \
         write,read,send]",
        |s, text| put(&mut s.iwarp.options.rtr, parse_rtr(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_HOLD",
        "SECONDS",
        "How long a server waits for the first FPDU of a client that sends no ready-to-receive \
         message, before it speaks all the same, or forever [default: 1]",
        |s, text| put(&mut s.iwarp.hold, parse_hold(text)),
    ),
    Setting::value(
        "SOFTVERBS_MPA_TIMEOUT",
        "SECONDS",
        "How long a peer may take over each step of connecting [default: 10]",
        |s, text| put(&mut s.iwarp.timeout, parse_timeout(text)),
    ),
    Setting::value(
        "SOFTVERBS_RFC7306",
        "on|off",
        "Offer atomics and Write with immediate data [default: on]",
        |s, text| put(&mut s.iwarp.options.extensions, parse_switch(text)),
    ),
];

const INFINIBAND: &[Setting] = &[
    Setting::list(
        "SOFTVERBS_PKEY",
        "P_KEY",
        ",",
        "The next entry of the ports' P_Key table, such as 0x8001 for a full member of partition 1 \
         or 0x0001 for a limited one; rdma_cm connects in the first [default: 0xffff]",
        |s, text| put(&mut s.subnet.pkeys, parse_pkeys(text)),
    ),
    Setting::value(
        Settings::LMC,
        "N",
        "Give each port 2^N LIDs, which must be the same on all hosts [default: 0]",
        |s, text| put(&mut s.subnet.lmc, parse_within(text, 0..=MAX_LMC)),
    ),
    Setting::list(
        Settings::LID,
        "ADDRESS=LID",
        ",",
        "The LID of the port at this IP address, for hosts that are not in one IP subnet; repeat \
         for each [default: the LID follows from the address]",
        |s, text| put(&mut s.subnet.lids, parse_lids(text)),
    ),
    Setting::value(
        "SOFTVERBS_SUBNET_PREFIX",
        "PREFIX",
        "The first half of the ports' GIDs [default: fe80::]",
        |s, text| put(&mut s.subnet.prefix, parse_prefix(text)),
    ),
];

const CLUSTER: &[Setting] = &[
    Setting::value("SOFTVERBS_HOSTS", "N", "How many hosts to make [default: 2]", |s, text| {
        put(&mut s.cluster.hosts, parse_within(text, 1..=254))
    }),
    Setting::value(
        "SOFTVERBS_RAILS",
        "N",
        "How many switches there are. Each host has a device on each, or with --failover a port \
         [default: 1]",
        |s, text| put(&mut s.cluster.rails, parse_within(text, 1..=MAX_PORTS as u8).map(Some)),
    ),
    Setting::value("SOFTVERBS_MTU", "N", "The MTU of the interfaces [default: 9000]", |s, text| {
        put(&mut s.cluster.mtu, parse_within(text, 576..=u16::MAX))
    }),
    Setting::switch(
        "SOFTVERBS_EACH",
        "Run the command on every host, with the host before each line of output",
        |s, text| put(&mut s.cluster.each, parse_switch(text)),
    ),
    Setting::switch(
        "SOFTVERBS_EXPECT_TRAFFIC",
        "Fail if no data has crossed the devices, as when middleware falls back to TCP",
        |s, text| put(&mut s.cluster.expect_traffic, parse_switch(text)),
    ),
];

fn parse_within<T: FromStr + PartialOrd + Display>(
    text: &str,
    range: RangeInclusive<T>,
) -> Result<T, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
}

fn parse_udp_port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port > 0).ok_or("expected a port from 1 to 65535".into())
}

fn parse_revision(text: &str) -> Result<u8, String> {
    let revision = text.parse().ok().filter(|revision| (1..=2).contains(revision));
    revision.ok_or("expected 1 or 2".into())
}

fn parse_hold(text: &str) -> Result<Option<Duration>, String> {
    match text {
        "forever" => Ok(None),
        _ => parse_timeout(text).map(Some).map_err(|problem| problem + ", or forever"),
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_seconds(text).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or("expected a positive number of seconds".into())
}

fn parse_rtr(text: &str) -> Result<Rtr, String> {
    let types = text.split(',').map(|name| match name.trim() {
        "send" => Ok(Rtr::SEND),
        "write" => Ok(Rtr::WRITE),
        "read" => Ok(Rtr::READ),
        _ => Err("expected none, or a list of send, write and read".into()),
    });
    if text == "none" { Ok(Rtr::empty()) } else { types.collect() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::PortSpec;
    use crate::settings::IwarpSettings;

    fn with(variable: &str, value: &str) -> Result<Settings, SettingsError> {
        Settings::from_lookup(|name| (name == variable).then(|| value.into()))
    }

    fn iwarp_with(variable: &str, value: &str) -> Result<IwarpSettings, SettingsError> {
        Ok(with(variable, value)?.iwarp)
    }

    #[test]
    fn mpa_values_are_understood() {
        assert_eq!(iwarp_with("SOFTVERBS_MPA_RTR", "read, send").unwrap().options.rtr, !Rtr::WRITE);
        assert_eq!(iwarp_with("SOFTVERBS_MPA_RTR", "none").unwrap().options.rtr, Rtr::empty());
        assert_eq!(
            iwarp_with("SOFTVERBS_MPA_HOLD", "0.5").unwrap().hold,
            Some(Duration::from_millis(500))
        );
        assert_eq!(iwarp_with("SOFTVERBS_MPA_HOLD", "forever").unwrap().hold, None);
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
            ("SOFTVERBS_MPA_REVISION", "3"),
            ("SOFTVERBS_MPA_CRC", "maybe"),
            ("SOFTVERBS_MPA_RTR", "none,send"),
            ("SOFTVERBS_MPA_TIMEOUT", "0"),
            ("SOFTVERBS_MPA_HOLD", "-1"),
            ("SOFTVERBS_LMC", "8"),
            ("SOFTVERBS_PKEY", "0x10000"),
            ("SOFTVERBS_PKEY", "0,0x8000"),
            ("SOFTVERBS_LID", "5"),
            ("SOFTVERBS_LID", "192.0.2.1=0xc000"),
            ("SOFTVERBS_LID", "192.0.2.1=5,192.0.2.2=5"),
            ("SOFTVERBS_LID", "192.0.2.1=5,192.0.2.1=6"),
            ("SOFTVERBS_SUBNET_PREFIX", "fe80::1"),
        ];
        for (variable, value) in bad {
            assert_eq!(with(variable, value).unwrap_err().variable, variable);
        }
    }
}
