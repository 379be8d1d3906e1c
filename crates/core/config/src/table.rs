//! Every option, declared once. A row gives the variable `SOFTVERBS_UDP_PORT`, the flag
//! `--udp-port` and the configuration file's key `udp_port`.

use crate::settings::{Settings, parse_device_name, parse_fabric, parse_ports, parse_udp_port};
use crate::units::{parse_seconds, parse_switch};
use crate::{GidChoice, iwarp};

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
    pub(crate) const fn value(
        variable: &'static str,
        placeholder: &'static str,
        help: &'static str,
        store: Store,
    ) -> Self {
        Self { variable, form: Form::Value, placeholder, help, store }
    }

    pub(crate) const fn switch(variable: &'static str, help: &'static str, store: Store) -> Self {
        Self { form: Form::Switch, ..Self::value(variable, "on|off", help, store) }
    }

    pub(crate) const fn list(
        variable: &'static str,
        placeholder: &'static str,
        separator: &'static str,
        help: &'static str,
        store: Store,
    ) -> Self {
        Self { form: Form::List(separator), ..Self::value(variable, placeholder, help, store) }
    }

    pub(crate) const fn file(variable: &'static str, help: &'static str, store: Store) -> Self {
        Self { form: Form::File, ..Self::value(variable, "FILE", help, store) }
    }

    pub(crate) const fn switch_or_file(
        variable: &'static str,
        help: &'static str,
        store: Store,
    ) -> Self {
        Self { form: Form::SwitchOrFile, ..Self::value(variable, "FILE", help, store) }
    }

    /// The options under their headings in the help.
    pub const GROUPS: [(&str, &[Self]); 2] =
        [("Device options", DEVICE), ("iWARP options", iwarp::SETTINGS)];

    pub fn all() -> impl Iterator<Item = &'static Self> {
        Self::GROUPS.into_iter().flat_map(|(_, group)| group)
    }

    /// What the configuration file can set, besides the limits.
    pub(crate) fn in_file() -> impl Iterator<Item = &'static Self> {
        Self::all().filter(|setting| setting.variable != Settings::CONFIG).chain(FILE_ONLY)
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

pub(crate) fn put<T>(field: &mut T, parsed: Result<T, String>) -> Result<(), String> {
    parsed.map(|value| *field = value)
}

/// The first two tell devices apart, and a flag or a variable would hold for all of them. The
/// `target` command has the flag and the variable of the third.
const FILE_ONLY: &[Setting] = &[
    Setting::value("name", "", "", |s, text| put(&mut s.name, parse_device_name(text))),
    Setting::list("gids", "", ",", "", |s, text| put(&mut s.gids, GidChoice::parse_list(text))),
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
        "roce|iwarp",
        "What the device speaks [default: roce]",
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
    Setting::value(
        "SOFTVERBS_DIRECT",
        "off|auto|open",
        "Whether processes of one user copy straight between each other's memory; `open` also \
         lifts Yama's restriction [default: auto]",
        |s, text| put(&mut s.direct, text.parse()),
    ),
    Setting::value(
        Settings::FABRIC,
        "NAME",
        "Keep this job apart from others on the host",
        |s, text| put(&mut s.fabric, parse_fabric(text)),
    ),
    Setting::switch(
        "SOFTVERBS_NO_SHM",
        "Use the wire even between processes of one host",
        |s, text| put(&mut s.no_shm, parse_switch(text)),
    ),
    Setting::value(
        "SOFTVERBS_UDP_PORT",
        "N",
        "The UDP port for RoCE, which must be the same at both ends [default: 4791]",
        |s, text| put(&mut s.udp_port, parse_udp_port(text)),
    ),
    Setting::value(
        "SOFTVERBS_PATIENCE",
        "SECONDS",
        "Keep trying a silent peer on the wire for at least this long; 0 keeps to the QP's own \
         time-out and retry count [default: 5]",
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
        "SOFTVERBS_STRICT",
        "Behave like the least forgiving adapter: report what one may punish, and exit with \
         status 66 if there was any",
        |s, text| put(&mut s.strict, parse_switch(text)),
    ),
    Setting::list(
        Settings::FAULT,
        "SPEC",
        ";",
        "Make something go wrong, such as loss=1% or fail=reg_mr:ENOMEM,nth=3; repeat for more",
        |s, text| put(&mut s.faults, crate::Fault::parse_list(text).map_err(|it| it.to_string())),
    ),
    Setting::value(
        "SOFTVERBS_SEED",
        "N",
        "With the same seed, faults make the same decisions [default: random]",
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
        "SOFTVERBS_COUNTERS",
        "Have each process append its traffic and its drops to this file, as a line of JSON, when \
         it closes the device or exits",
        |s, path| put(&mut s.counters, Ok(Some(path.into()))),
    ),
];
