//! What the hosts of a cluster get: softverbs, its options, and defaults for MPI.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use softverbs_cluster::{Description, Driver, Layout, Plan};
use softverbs_config::{ClusterSettings, Config, Setting, Settings};
use softverbs_engine::{HostCounts, devices};
use softverbs_umad::Attendance;

use crate::failure::Failure;
use crate::unpack::{self, FACADES};

/// How long a device's files are kept fresh after it has last counted anything.
const BUSY_FOR: Duration = Duration::from_secs(5);

/// What an administrator would set on a cluster like this. The user's own values come first.
const SITE_DEFAULTS: &[(&str, &str)] = &[
    // Open MPI takes UCX only on the adapters that it knows, and Debian turns it off altogether.
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    ("OMPI_MCA_pml", "^v"),
    ("OMPI_MCA_osc", "^pt2pt"),
    // The hosts share their processors, so the first rank of each must not be bound to the first one.
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    // UCX would send a share of each large message by TCP.
    ("UCX_TLS", "^tcp"),
    // Each message costs a trip through the kernel, so UCX should send few and large ones.
    ("UCX_RNDV_THRESH", "128k"),
    ("UCX_RC_VERBS_SEG_SIZE", "36k"),
    // It would otherwise set aside thousands of buffers of that size.
    ("UCX_RC_VERBS_RX_QUEUE_LEN", "256"),
    ("UCX_RC_VERBS_RX_BUFS_GROW", "512"),
    ("UCX_RC_VERBS_TX_BUFS_GROW", "512"),
    // The strong fence of current UCX reads with a key that only its own driver for mlx5 makes.
    ("UCX_FENCE_MODE", "weak"),
    // Older ones lack that variable.
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    // An Open MPI that is linked with UCX does not see the heap shrink, so this cache would go stale.
    ("FI_MR_CACHE_MAX_COUNT", "0"),
];

/// `lookup` gives the variables and flags that `config` was made with.
pub fn make(
    config: &Config,
    ClusterSettings { hosts, rails, mtu, .. }: ClusterSettings,
    lookup: impl Fn(&str) -> Option<String>,
    name: Option<String>,
) -> Result<Plan, Failure> {
    let layout = Layout { hosts, rails: rails.unwrap_or(config.rails_needed()), mtu };
    let interfaces: Vec<_> = layout.rails().map(|rail| rail.interface()).collect();
    let given =
        Setting::all().map(|setting| setting.variable).filter(|name| lookup(name).is_some());
    let defaults = SITE_DEFAULTS.iter().map(|&(name, value)| (name.into(), value.into()));
    let description = Description {
        name,
        layout,
        keeps_counters: lookup(Settings::COUNTERS).is_some()
            || config.devices.iter().any(|device| device.counters.is_some()),
        default_variables: defaults.collect(),
        replaced_variables: given.map(Into::into).collect(),
    };
    let driver = Driver {
        configuration: config.for_hosts(&interfaces, &lookup)?,
        program: std::env::current_exe()?,
        libraries: unpack::into_cache()?,
        // The names without a number are for the linker, and lead to the same files.
        preloaded: FACADES
            .iter()
            .map(|(name, _)| name.to_string())
            .filter(|name| name.ends_with(".1"))
            .collect(),
        write_device_files,
        are_devices_busy,
        keep_services: keep_management_agents,
    };
    Ok(Plan { description, driver })
}

/// On a host, the configuration that no variable names is the cluster's.
pub fn installed() -> io::Result<Config> {
    Ok(Config::from_lookup(|_| None).map_err(io::Error::other)?.without_capture())
}

fn write_device_files(folder: &Path) -> io::Result<()> {
    let devices = devices::create_all(&installed()?).map_err(io::Error::other)?;
    devices::check_fault_scopes(&devices).map_err(io::Error::other)?;
    // Asking the programs for their latest counts would keep the host waiting for one that is stopped.
    let saved = |device: &_| HostCounts::load(device).unwrap_or_default();
    softverbs_sysfs::export_with(&devices, folder, saved)
}

/// An adapter answers management datagrams whether or not its host runs any program.
fn keep_management_agents(has_news: bool) {
    static KEEPERS: Mutex<BTreeMap<String, Attendance>> = Mutex::new(BTreeMap::new());
    let mut keepers = softverbs_os::lock(&KEEPERS);
    let count = keepers.len();
    keepers.retain(|_, keeper| !keeper.has_ended());
    if !has_news && keepers.len() == count {
        return;
    }
    keepers.values().for_each(Attendance::refresh);
    let devices = installed().into_iter().flat_map(|config| config.devices);
    for Settings { fabric, .. } in devices.filter(Settings::is_infiniband) {
        if !keepers.contains_key(&fabric) {
            keepers.extend(Attendance::begin(&fabric).map(|keeper| (fabric, keeper)));
        }
    }
}

fn are_devices_busy() -> bool {
    let is_busy = |device: &_| HostCounts::age(device).is_some_and(|age| age < BUSY_FOR);
    installed().is_ok_and(|config| config.devices.iter().any(is_busy))
}
