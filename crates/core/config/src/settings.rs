//! The settings of one device, with their defaults.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use softverbs_proto::iwarp::Options;
use softverbs_proto::verbs::{ModifyError, QpAttr, QpMask};
use softverbs_wire::roce::{DEFAULT_PKEY, UDP_PORT};

use crate::fault::Fault;
use crate::gid_choice::{GidChoice, GidSlot};
use crate::identity::Identity;
use crate::limits::{GID_TABLE_LEN, Limits, MAX_READ_DEPTH};
use crate::port::PortSpec;
use crate::rate::LinkRate;
use crate::subnet::Subnet;
use crate::text::suggest;
use crate::units::parse_switch;

/// The fabric's name is part of the names of Unix sockets, which have at most 108 bytes.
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

/// Whether trusted local processes copy directly to and from each other's memory.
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

/// When a QP whose peer is on this host gets a ring of its own, in place of sending packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Promote {
    Never,
    #[default]
    Busy,
    Always,
    /// Like `Always`, and the QP also goes back to packets at random.
    Random,
}

impl FromStr for Promote {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = ["never", "busy", "always", "random"];
        let found = names.iter().position(|&name| name == text);
        found.map(|at| [Self::Never, Self::Busy, Self::Always, Self::Random][at]).ok_or_else(|| {
            format!("expected never, busy, always or random{}", suggest(text, names))
        })
    }
}

/// The RDMA transport of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// InfiniBand's transports, over shared memory and RoCEv2.
    #[default]
    Roce,
    Iwarp,
    /// The same transports as RoCE's, with InfiniBand's own addresses and partitions.
    Infiniband,
}

impl Transport {
    const NAMES: [&str; 3] = ["roce", "iwarp", "infiniband"];

    pub const fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "roce" => Ok(Self::Roce),
            "iwarp" => Ok(Self::Iwarp),
            "infiniband" | "ib" => Ok(Self::Infiniband),
            _ => Err(format!("expected roce, iwarp or infiniband{}", suggest(text, Self::NAMES))),
        }
    }
}

/// Whether failures are explained, and where. The reports of `--strict` go there too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Explain {
    #[default]
    Off,
    Stderr,
    /// The explanations are appended to this file.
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

/// The settings that apply when the transport is iWARP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IwarpSettings {
    pub options: Options,
    /// How long a peer may take over each step of the start-up.
    pub timeout: Duration,
    /// How long the accepting side waits for the first FPDU of a peer that sends no
    /// ready-to-receive message. `None` is for ever, as MPA says.
    pub hold: Option<Duration>,
}

impl Default for IwarpSettings {
    fn default() -> Self {
        let options = Options { max_read_depth: MAX_READ_DEPTH, ..Options::default() };
        Self { options, timeout: Duration::from_secs(10), hold: Some(Duration::from_secs(1)) }
    }
}

/// What only `softverbs cluster` reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterSettings {
    pub hosts: u8,
    /// By default, as many as the devices need.
    pub rails: Option<u8>,
    pub mtu: u16,
    pub each: bool,
    pub expect_traffic: bool,
}

impl Default for ClusterSettings {
    fn default() -> Self {
        Self { hosts: 2, rails: None, mtu: 9000, each: false, expect_traffic: false }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub name: String,
    /// What the first indexes of each port's GID table hold.
    pub gids: Vec<GidSlot>,
    pub identity: Identity,
    /// What each port claims at first. The last holds for any further ports.
    pub rates: Vec<LinkRate>,
    /// The ports that start switched off.
    pub down: Vec<u8>,
    pub limits: Limits,
    pub transport: Transport,
    /// If empty, there is one port with every address of the network namespace.
    pub ports: Vec<PortSpec>,
    pub direct: Direct,
    pub promote: Promote,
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
    /// A file that gets a line of counters for the device.
    pub counters: Option<PathBuf>,
    pub explain: Explain,
    /// Behave like the least forgiving adapter, and report what one may punish.
    pub strict: bool,
    /// Be as awkward in timing, order and numbering as the specification allows.
    pub shake: bool,
    pub faults: Vec<Fault>,
    /// Seeds the decisions of faults and of `shake`. Without it, each device picks a seed at random.
    pub seed: Option<u64>,
    pub iwarp: IwarpSettings,
    pub subnet: Subnet,
    pub cluster: ClusterSettings,
    /// The serial numbers of a storage target's disks, as its flag takes them.
    pub serials: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: "sv0".into(),
            gids: Vec::new(),
            identity: Identity::default(),
            rates: Vec::new(),
            down: Vec::new(),
            limits: Limits::default(),
            transport: Transport::default(),
            ports: Vec::new(),
            direct: Direct::default(),
            promote: Promote::default(),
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
            shake: false,
            faults: Vec::new(),
            seed: None,
            iwarp: IwarpSettings::default(),
            subnet: Subnet::default(),
            cluster: ClusterSettings::default(),
        }
    }
}

impl Settings {
    pub const CONFIG: &str = "SOFTVERBS_CONFIG";
    pub const FABRIC: &str = "SOFTVERBS_FABRIC";
    pub const PORT: &str = "SOFTVERBS_PORT";
    pub const DOWN: &str = "down";
    pub const LMC: &str = "SOFTVERBS_LMC";
    pub const LID: &str = "SOFTVERBS_LID";
    pub const FAULT: &str = "SOFTVERBS_FAULT";
    pub const EXPLAIN: &str = "SOFTVERBS_EXPLAIN";
    pub const STRICT: &str = "SOFTVERBS_STRICT";
    pub const SHAKE: &str = "SOFTVERBS_SHAKE";
    pub const SEED: &str = "SOFTVERBS_SEED";
    pub const CAPTURE: &str = "SOFTVERBS_CAPTURE";
    pub const COUNTERS: &str = "SOFTVERBS_COUNTERS";

    pub fn explains(&self) -> bool {
        self.explain != Explain::Off
    }

    /// Whether the device must see every request and every access to memory.
    pub fn watches_program(&self) -> bool {
        self.strict || self.shake
    }

    /// What the first indexes of each port's GID table hold. Unless the user has chosen, `shake` leaves
    /// only a RoCE v1 entry at index 0, and a gap before the others. All processes agree on the gap.
    pub fn gid_slots(&self) -> Vec<GidSlot> {
        if !(self.shake && self.gids.is_empty() && self.transport == Transport::Roce) {
            return self.gids.clone();
        }
        let gap = 2 + self.seed.unwrap_or_default() as usize % (GID_TABLE_LEN / 2);
        let mut slots = vec![GidSlot { choice: GidChoice::None, is_roce_v1: false }; 1 + gap];
        slots[0] = GidSlot { choice: GidChoice::Ipv4, is_roce_v1: true };
        slots
    }

    pub fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }

    #[inline]
    pub fn is_infiniband(&self) -> bool {
        self.transport == Transport::Infiniband
    }

    /// The P_Key table of each port. Only InfiniBand has other partitions than the default one.
    pub fn pkeys(&self) -> &[u16] {
        if self.is_infiniband() { &self.subnet.pkeys } else { &[DEFAULT_PKEY] }
    }

    /// Refuses InfiniBand's settings if they are wrong only together.
    pub fn check_subnet(&self) -> Result<(), SettingsError> {
        let (subnet, max) = (&self.subnet, self.subnet.max_lmc());
        if subnet.lmc > max {
            let problem = format!("with so many devices on one address, it can be {max} at most");
            return Err(SettingsError {
                variable: Self::LMC,
                value: subnet.lmc.to_string(),
                problem,
            });
        }
        let count = subnet.lids_per_address();
        subnet.lids.iter().find(|(_, lid)| lid.0 % count != 0).map_or(Ok(()), |(ip, lid)| {
            let problem = format!("each address has {count} LIDs, so expected a multiple of that");
            Err(SettingsError { variable: Self::LID, value: format!("{ip}={lid}"), problem })
        })
    }

    /// Refuses the attributes that are beyond the device's limits or its P_Key table.
    pub fn check_modify(&self, attr: &QpAttr, mask: QpMask) -> Result<(), ModifyError> {
        let max = self.pkeys().len() as u16 - 1;
        let indexes =
            [(QpMask::PKEY_INDEX, attr.pkey_index), (QpMask::ALT_PATH, attr.alternate.pkey_index)];
        match indexes.into_iter().find(|&(bit, value)| mask.contains(bit) && value > max) {
            Some((attribute, value)) if !self.is_iwarp() => {
                Err(ModifyError::Range { attribute, value, max })
            }
            _ => self.limits.check_modify(attr, mask),
        }
    }

    /// MPA's options, within the device's limits.
    pub fn mpa_options(&self) -> Options {
        Options { max_read_depth: self.limits.max_qp_rd_atom, ..self.iwarp.options }
    }
}

fn is_plain(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// A device's name is that of a folder in sysfs, and a word in uDAPL's registry.
pub fn parse_device_name(text: &str) -> Result<String, String> {
    if (1..=MAX_NAME_LEN).contains(&text.len()) && is_plain(text) && !text.starts_with(['.', '-']) {
        Ok(text.into())
    } else {
        Err(format!(
            "expected a name such as mlx5_0, of up to {MAX_NAME_LEN} letters, digits, '-', '_' and '.'"
        ))
    }
}

pub fn parse_fabric(text: &str) -> Result<String, String> {
    if text.len() <= MAX_FABRIC_LEN && is_plain(text) {
        Ok(text.into())
    } else {
        Err(format!("expected up to {MAX_FABRIC_LEN} letters, digits, '-', '_' and '.'"))
    }
}
