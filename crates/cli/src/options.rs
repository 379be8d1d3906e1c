//! The options of every command that opens a device. Each stands for a `SOFTVERBS_*` variable.

use std::net::Ipv4Addr;

use clap::Args;
use softverbs_engine::{Device, IwarpSettings, Settings, prepare_counters_file, restart_capture};

use crate::failure::Failure;

#[derive(Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// What the device speaks [default: roce]
    #[arg(long, value_name = "roce|iwarp", env = Settings::TRANSPORT)]
    transport: Option<String>,
    /// Give the device a port on this interface or address; repeat for more ports
    /// [default: one port with every address]
    #[arg(long, value_name = "IFACE|ADDRESS", env = Settings::PORT)]
    port: Vec<String>,
    /// Whether processes of one user copy straight between each other's memory; `open` also lifts
    /// Yama's restriction [default: auto]
    #[arg(long, value_name = "off|auto|open", env = Settings::DIRECT)]
    direct: Option<String>,
    /// Keep this job apart from others on the host
    #[arg(long, value_name = "NAME", env = Settings::FABRIC)]
    fabric: Option<String>,
    /// Use the wire even between processes of one host
    #[arg(long, env = Settings::NO_SHM, value_name = "on|off", num_args = 0..=1, require_equals = true, default_missing_value = "on")]
    no_shm: Option<String>,
    /// The UDP port for RoCE, which must be the same at both ends [default: 4791]
    #[arg(long, value_name = "N", env = Settings::UDP_PORT)]
    udp_port: Option<String>,
    /// Keep trying a silent peer on the wire for at least this long; 0 keeps to the QP's own
    /// time-out and retry count [default: 5]
    #[arg(long, value_name = "SECONDS", env = Settings::PATIENCE)]
    patience: Option<String>,
    /// Write every packet, local ones too, to a pcapng file
    #[arg(long, value_name = "FILE", env = Settings::CAPTURE)]
    capture: Option<String>,
    /// Have each process append its traffic and its drops to this file, as a line of JSON, when it
    /// closes the device or exits
    #[arg(long, value_name = "FILE", env = Settings::COUNTERS)]
    counters: Option<String>,
    #[command(flatten)]
    iwarp: IwarpOptions,
}

#[derive(Args)]
#[command(next_help_heading = "iWARP options")]
struct IwarpOptions {
    /// The highest MPA revision to speak [default: 2]
    #[arg(long, value_name = "1|2", env = IwarpSettings::REVISION)]
    mpa_revision: Option<String>,
    /// Ask for CRCs, which are used if either side does [default: on]
    #[arg(long, value_name = "on|off", env = IwarpSettings::CRC)]
    mpa_crc: Option<String>,
    /// Ask the peer to send markers [default: off]
    #[arg(long, value_name = "on|off", env = IwarpSettings::MARKERS)]
    mpa_markers: Option<String>,
    /// The ready-to-receive messages that let a server speak first, or `none`
    /// [default: write,read,send]
    #[arg(long, value_name = "TYPES", env = IwarpSettings::RTR)]
    mpa_rtr: Option<String>,
    /// How long a server waits for the first FPDU of a client that sends no ready-to-receive
    /// message, before it speaks all the same [default: forever]
    #[arg(long, value_name = "SECONDS", env = IwarpSettings::HOLD)]
    mpa_hold: Option<String>,
    /// How long a peer may take over each step of connecting [default: 10]
    #[arg(long, value_name = "SECONDS", env = IwarpSettings::TIMEOUT)]
    mpa_timeout: Option<String>,
    /// Offer atomics and Write with immediate data [default: on]
    #[arg(long, value_name = "on|off", env = IwarpSettings::RFC7306)]
    rfc7306: Option<String>,
}

impl DeviceOptions {
    /// The variables that carry these options to the libraries, checked now so that a mistake is
    /// not left for the program to meet as a missing device.
    pub fn variables(&self) -> Result<Vec<(&'static str, String)>, Failure> {
        let all = [
            (Settings::TRANSPORT, self.transport.clone()),
            (Settings::PORT, (!self.port.is_empty()).then(|| self.port.join(","))),
            (Settings::DIRECT, self.direct.clone()),
            (Settings::FABRIC, self.fabric.clone()),
            (Settings::NO_SHM, self.no_shm.clone()),
            (Settings::UDP_PORT, self.udp_port.clone()),
            (Settings::PATIENCE, self.patience.clone()),
            (Settings::CAPTURE, self.capture.as_deref().map(absolute)),
            (Settings::COUNTERS, self.counters.as_deref().map(absolute)),
            (IwarpSettings::REVISION, self.iwarp.mpa_revision.clone()),
            (IwarpSettings::CRC, self.iwarp.mpa_crc.clone()),
            (IwarpSettings::MARKERS, self.iwarp.mpa_markers.clone()),
            (IwarpSettings::RTR, self.iwarp.mpa_rtr.clone()),
            (IwarpSettings::HOLD, self.iwarp.mpa_hold.clone()),
            (IwarpSettings::TIMEOUT, self.iwarp.mpa_timeout.clone()),
            (IwarpSettings::RFC7306, self.iwarp.rfc7306.clone()),
        ];
        let set: Vec<_> =
            all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let lookup = |name: &str| Some(set.iter().find(|(found, _)| *found == name)?.1.clone());
        let device = Device::new(Settings::from_lookup(lookup)?)?;
        // A capture that is already under way, in the job that runs us, goes on.
        if let Some(path) = &device.settings().capture
            && std::env::var_os(Settings::CAPTURE).is_none_or(|running| running != *path)
        {
            restart_capture(path)?;
        }
        device.settings().counters.as_deref().map(prepare_counters_file).transpose()?;
        Ok(set)
    }

    /// Sets the variables for this process and its children. Call it before opening a device.
    pub fn apply(&self) -> Result<(), Failure> {
        for (name, value) in self.variables()? {
            // SAFETY: until a device is in use, the program has one thread.
            unsafe { std::env::set_var(name, value) };
        }
        Ok(())
    }

    pub fn default_to_loopback(&mut self) {
        if self.port.iter().all(String::is_empty) {
            self.port = vec![Ipv4Addr::LOCALHOST.to_string()];
        }
    }
}

/// The program may change its directory before it opens the device.
fn absolute(path: &str) -> String {
    let absolute =
        std::path::absolute(path).ok().and_then(|path| path.into_os_string().into_string().ok());
    absolute.unwrap_or_else(|| path.into())
}
