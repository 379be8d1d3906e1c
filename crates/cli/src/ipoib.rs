//! The `ipoib` command.

use std::io::{self, Write};
use std::net::{IpAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use signal_hook::consts::{SIGINT, SIGTERM};
use softverbs::Backend;
use softverbs_config::units::{parse_bytes, parse_integer};
use softverbs_ipoib::{Config, Interface, Mode, OnReject, Prefix};
use softverbs_os::source_towards;

use crate::failure::Failure;
use crate::options::DeviceOptions;

/// Where `ip netns add` keeps its namespaces.
const NAMED_NAMESPACES: &str = "/run/netns";

fn defaults() -> Config {
    Config::new("ib0")
}

#[derive(Args)]
pub struct Options {
    /// The name of the interface
    #[arg(long, default_value_t = defaults().name)]
    name: String,
    /// An address of the interface, such as 10.0.0.1/24 or fd00::1/64. Repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    address: Vec<Prefix>,
    /// Send broadcasts to this host, in place of a multicast group. Repeatable
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = peer)]
    peer: Vec<IpAddr>,
    /// The multicast group that carries broadcasts [default: 239.192.11.27, or on an IPv6 port
    /// ff12:401b:ffff::ffff:ffff]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "peer")]
    group: Option<IpAddr>,
    /// The Q_Key, which keeps one link apart from another
    #[arg(long, value_name = "N", default_value_t = defaults().qkey, value_parser = qkey)]
    qkey: u32,
    /// How unicast packets travel
    #[arg(long, default_value_t = defaults().mode)]
    #[arg(value_parser = PossibleValuesParser::new(["connected", "datagram"])
        .map(|word| if word == "connected" { Mode::Connected } else { Mode::Datagram }))]
    mode: Mode,
    /// The MTU of the interface [default: 65520, or in datagram mode the port's less 4, but at
    /// least 1280]
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u32>,
    /// Give each connection a ring of its own, as on a device without shared receive queues
    #[arg(long)]
    no_srq: bool,
    /// The budget for all receive buffers, such as 64M or 1G
    #[arg(long, value_name = "SIZE", default_value = "128M", value_parser = size)]
    memory: usize,
    /// The most peers that are connected at once. Others are rejected
    #[arg(long, value_name = "N", default_value_t = defaults().max_connections)]
    max_connections: usize,
    /// When a connection is rejected, go on with datagrams, or give programs an ICMP error
    #[arg(long, value_name = "POLICY", default_value_t = defaults().on_reject)]
    #[arg(value_parser = PossibleValuesParser::new(["datagram", "error"])
        .map(|word| if word == "datagram" { OnReject::Datagram } else { OnReject::Error }))]
    on_reject: OnReject,
    /// Close the connections with a peer once they have carried nothing for this long
    #[arg(long, value_name = "SECONDS", default_value_t = defaults().idle_timeout.as_secs_f64())]
    idle_timeout: f64,
    /// The most addresses in the neighbour table
    #[arg(long, value_name = "N", default_value_t = defaults().max_neighbours)]
    max_neighbours: usize,
    /// Make the interface in this network namespace, while the fabric stays in the present one
    #[arg(long, value_name = "NAME|FILE")]
    netns: Option<PathBuf>,
}

fn peer(text: &str) -> io::Result<IpAddr> {
    let found = (text, 0).to_socket_addrs()?.map(|it| it.ip().to_canonical());
    found.min_by_key(IpAddr::is_ipv6).ok_or_else(|| io::Error::other("the name has no address"))
}

fn qkey(text: &str) -> Result<u32, &'static str> {
    let qkey = parse_integer(text).and_then(|number| number.try_into().ok());
    qkey.ok_or("expected a number of 32 bits, such as 0xb1b")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_bytes(text).and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or("expected a whole number of bytes, or of K, M or G, such as 128M")
}

impl Options {
    fn into_config(self) -> Config {
        let mut config = Config::new(&self.name);
        let is_name = |path: &PathBuf| path.parent().is_some_and(|it| it.as_os_str().is_empty());
        config.namespace = self
            .netns
            .map(|it| if is_name(&it) { PathBuf::from(NAMED_NAMESPACES).join(it) } else { it });
        (config.addresses, config.mtu, config.mode) = (self.address, self.mtu, self.mode);
        (config.peers, config.group, config.qkey) = (self.peer, self.group, self.qkey);
        (config.use_srq, config.memory) = (!self.no_srq, self.memory);
        (config.max_connections, config.on_reject) = (self.max_connections, self.on_reject);
        // A negative number or NaN becomes 0, which the check of the range then refuses.
        config.idle_timeout = Duration::try_from_secs_f64(self.idle_timeout).unwrap_or_default();
        config.max_neighbours = self.max_neighbours;
        config
    }
}

/// The address of the fabric that leads to the peers, or else the first that suits.
fn choose_gid(config: &Config, device: &DeviceOptions) -> Result<IpAddr, Failure> {
    let mut addresses = Vec::new();
    for device in softverbs_engine::devices::create_all(&device.config()?)? {
        for (_, port) in crate::devices::ports(&device)? {
            addresses.extend(port.gids.iter().flatten().map(|it| (port.active, it.gid.ip())));
        }
    }
    let routed = config.peers.iter().find_map(|&peer| source_towards((peer, 0).into()).ok());
    addresses.sort_by_key(|&(is_active, ip)| (Some(ip) != routed, !is_active));
    Ok(config.choose_gid(addresses.into_iter().map(|(_, ip)| ip))?)
}

pub fn run(options: Options, mut device: DeviceOptions) -> Result<(), Failure> {
    let mut config = options.into_config();
    let gid = *config.gid.insert(choose_gid(&config, &device)?);
    // The default port would take in the new interface, and shrink to its MTU.
    device.default_to(gid);
    device.apply()?;
    let (stop, stopper) = io::pipe()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, stopper.try_clone()?)?;
    }
    let (name, mode) = (config.name.clone(), config.mode);
    let mut interface = Interface::new(&Backend::Softverbs.open_for(gid)?, config)?;
    let (mtu, link) = (interface.mtu(), interface.link_address());
    writeln!(io::stdout(), "{name} is up at {gid}: {mode} mode, MTU {mtu}, link address {link}")?;
    Ok(interface.run(stop)?)
}
