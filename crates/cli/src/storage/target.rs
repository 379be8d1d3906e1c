//! The `target` command.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use clap::{ArgGroup, Args};
use indicatif::BinaryBytes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use signal_hook::iterator::Signals;
use softverbs::Device;
use softverbs_os::lock;
use softverbs_storage::{
    Disk, DiskOptions, Name, Network, PortId, Protocol, Target, TargetOptions, Url,
};

use super::serials;
use crate::failure::Failure;
use crate::options::{BackendOptions, DeviceOptions};
use crate::table::printable;

#[derive(Args)]
#[command(group = ArgGroup::new("protocol").args(["iser", "srp"]).required(true).multiple(true))]
pub struct Options {
    /// Serve iSER at this address of this host; may be repeated [default port: 3260]
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = |it: &str| Protocol::Iser.address(it))]
    iser: Vec<SocketAddr>,
    /// Serve SRP at this address of this host; may be repeated [default port: 5555]
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = |it: &str| Protocol::Srp.address(it))]
    srp: Vec<SocketAddr>,
    /// The target's name
    #[arg(long, value_name = "IQN", default_value = "iqn.2026-01.invalid.softverbs:target")]
    name: Name,
    /// Write-protect all disks, or those with these numbers
    #[arg(long, value_name = "LUN", num_args = 0.., require_equals = true, value_delimiter = ',')]
    read_only: Option<Vec<usize>>,
    /// The size of a logical block [default: 512, or a block device's own]
    #[arg(long, value_name = "BYTES")]
    block_size: Option<u32>,
    /// The serial number of this LUN, or of the next from 0; may be repeated [default: the disk's own]
    #[arg(long, value_name = "[LUN=]SERIAL", env = "SOFTVERBS_SERIAL")]
    serial: Vec<String>,
    /// Serve only this iSCSI name or SRP port identifier; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_initiator: Vec<Name>,
    /// Serve only this address or network; may be repeated
    #[arg(long, value_name = "ADDRESS[/LENGTH]", value_delimiter = ',')]
    allow_address: Vec<Network>,
    /// Refuse connections beyond this many
    #[arg(long, value_name = "N", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    max_sessions: u16,
    /// Files or block devices, which become LUNs from 0
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

fn open_disks(options: &Options) -> Result<Vec<Disk>, Failure> {
    let protected = options.read_only.as_ref();
    if let Some(lun) = protected.into_iter().flatten().find(|&&lun| lun >= options.files.len()) {
        return Err(Failure::new(format!("--read-only names LUN {lun}, which has no file")));
    }
    let base =
        options.block_size.map_or(DiskOptions::new(), |it| DiskOptions::new().block_size(it));
    let given = Some(options.serial.join(",")).filter(|list| !list.trim().is_empty());
    let in_file = options.device.config()?.devices.into_iter().find_map(|device| device.serials);
    let serials = serials::by_lun(&given.or(in_file).unwrap_or_default(), options.files.len())?;
    let open = |(lun, (path, serial))| {
        let is_protected = protected.is_some_and(|luns| luns.is_empty() || luns.contains(&lun));
        let disk = Disk::open(path, &base.read_only(is_protected))?;
        Ok(if let Some(serial) = serial { disk.with_serial(serial) } else { disk })
    };
    options.files.iter().zip(serials).enumerate().map(open).collect()
}

/// For a wildcard, an address at which others can reach the device.
fn reachable(device: &Device, address: SocketAddr) -> SocketAddr {
    let ports = device.info().map(|info| info.ports).unwrap_or_default();
    let suits = |ip: &IpAddr| match ip {
        IpAddr::V4(_) => address.is_ipv4(),
        IpAddr::V6(ip) => address.is_ipv6() && !ip.is_unicast_link_local(),
    };
    let own = ports.into_iter().flat_map(|port| port.addresses).find(suits);
    own.filter(|_| address.ip().is_unspecified()).map_or(address, |ip| (ip, address.port()).into())
}

fn describe(target: &Target, urls: &[Url], out: &mut impl Write) -> io::Result<()> {
    for (lun, disk) in target.disks().enumerate() {
        let (path, block) = (printable(&disk.path().to_string_lossy()), disk.block_size());
        let size = BinaryBytes(disk.blocks() * u64::from(block));
        write!(out, "LUN {lun}: {path}, {size} in blocks of {block} B")?;
        if disk.leftover() > 0 {
            write!(out, " (the last {} B make no block, and are not served)", disk.leftover())?;
        }
        writeln!(out, "{}", if disk.is_read_only() { ", read-only" } else { "" })?;
        write!(out, "  serial number {}", disk.serial())?;
        if !disk.has_lasting_serial() {
            write!(out, " (it may change when the disk is attached again; --serial sets one)")?;
        }
        writeln!(out)?;
        if let Some(writer) = disk.other_writer() {
            writeln!(out, "  it may change under its readers, because {writer} writes to it")?;
        }
    }
    for url @ Url { protocol, address, target: name, .. } in urls {
        writeln!(out, "\n{protocol}: {url}\n  softverbs copy {url} FILE")?;
        if *protocol == Protocol::Iser {
            writeln!(out, "  softverbs run -- iscsi-inq {url}")?;
            writeln!(out, "  iscsiadm -m discovery -t sendtargets -I iser -p {address} --login")?;
        } else {
            let (extension, guid) = (name.port_id().extension(), name.port_id().guid());
            let path = PortId::extension_for(*address);
            let line = format!(
                "id_ext={extension:016x},ioc_guid={guid:016x},initiator_ext={path:016x},dest={address}"
            );
            writeln!(out, "  echo '{line}' >/sys/class/infiniband_srp/srp-DEVICE-1/add_target")?;
        }
    }
    writeln!(out, "\nready")
}

fn sessions(target: &Target) -> Value {
    let rows = target.sessions().into_iter().map(|it| {
        json!({
            "protocol": it.protocol.to_string(),
            "initiator": it.initiator,
            "address": it.address,
            "read_depth": it.read_depth,
            "most_reads": it.most_reads,
            "commands": it.commands,
        })
    });
    json!({ "sessions": rows.collect::<Vec<_>>() })
}

pub fn run(options: &Options) -> Result<(), Failure> {
    options.device.apply()?;
    options.backend.apply()?;
    super::survive_failed_writes()?;
    // A session takes about six descriptors, so the usual 1,024 are too few for 256 of them.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let mut signals = Signals::new([libc::SIGTERM, libc::SIGINT])?;
    let target_options = TargetOptions::new(options.name.clone())
        .allow_initiators(options.allow_initiator.clone())
        .allow_addresses(options.allow_address.clone())
        .max_sessions(options.max_sessions.into())
        .log(|line| drop(writeln!(io::stderr(), "{}", printable(line))));
    let mut target = Target::new(open_disks(options)?, target_options)?;

    let (mut urls, mut devices) = (Vec::new(), Vec::new());
    for (protocol, addresses) in [(Protocol::Iser, &options.iser), (Protocol::Srp, &options.srp)] {
        for &address in addresses {
            let device = options.backend.open(Some(address.ip()))?;
            let url = target.listen(&device, protocol, address)?;
            urls.push(Url { address: reachable(&device, url.address), ..url });
            devices.push(device);
        }
    }
    let mut description = Vec::new();
    describe(&target, &urls, &mut description)?;

    let running = Arc::new(Mutex::new(Some(target)));
    let watched = running.clone();
    // An adapter has no status to add to.
    let _section = devices[0].add_status_section("storage", move || {
        lock(&watched).as_ref().map_or(json!({}), sessions).to_string()
    });
    // The disks are served even if nobody reads this.
    let _ = io::stdout().write_all(&description);
    signals.forever().next();
    let target = lock(&running).take();
    Ok(target.map_or(Ok(()), Target::stop)?)
}
