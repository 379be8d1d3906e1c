//! The section of the configuration file for one adapter.

use std::fmt::{Display, Write as _};
use std::net::{IpAddr, Ipv6Addr};

use super::Problem;
use super::adapter::{Adapter, Port};
use crate::gid_choice::{GidChoice, GidSlot};
use crate::identity::parse_label;
use crate::limits::{GID_TABLE_LEN, Limit, MAX_PORTS};
use crate::rate::LinkRate;
use crate::settings::{Transport, parse_device_name};
use crate::subnet::{MAX_LMC, parse_prefix};
use crate::text::excerpt;

/// The vendors whose adapters programs drive through a library of that vendor's.
const OWN_LIBRARIES: [(i128, &str); 6] = [
    (0x02c9, "libmlx5"),
    (0x15b3, "libmlx5"),
    (0x1d0f, "libefa"),
    (0x19e5, "libhns"),
    (0x1414, "libmana"),
    (0x1dd8, "libionic"),
];
const COMMENT_WIDTH: usize = 100;

struct Section<'a> {
    adapter: &'a Adapter,
    out: &'a mut String,
    warnings: &'a mut Vec<Problem>,
}

pub(super) fn device(
    adapter: &Adapter,
    out: &mut String,
    warnings: &mut Vec<Problem>,
) -> Result<(), Problem> {
    let name = check(adapter).map_err(|problem| (Some(adapter.line), problem))?;
    let mut section = Section { adapter, out, warnings };
    section.line(format_args!("\n[[device]]\nname = \"{name}\""));
    let is_iwarp = section.choose("transport", &["IWARP", "INFINIBAND"]) == Some(0);
    let infiniband = adapter.ports.iter().find(|port| port.is_infiniband());
    let transport = match infiniband {
        _ if is_iwarp => Transport::Iwarp,
        Some(_) => Transport::Infiniband,
        None => Transport::Roce,
    };
    section.line(format_args!("transport = \"{}\"", transport.name()));
    section.identity();
    section.ports()?;
    match infiniband {
        _ if is_iwarp => {}
        Some(port) => section.subnet(port),
        None => section.gids(),
    }
    section.names("No setting corresponds to", &adapter.unused);
    section.line("\n[device.limits]");
    section.limits()
}

/// Returns the device's name, if the output has all that a device needs.
fn check(Adapter { name, fields, ports, .. }: &Adapter) -> Result<String, String> {
    let bad = |problem| format!("bad value for `hca_id`: \"{}\": {problem}", excerpt(name));
    let name = parse_device_name(name).map_err(bad)?;
    // The sizes of SRQs are not shown for a device that has none.
    let last = if fields.number("max_srq") == Ok(Some(0)) { "max_srq" } else { "max_srq_sge" };
    if Limit::all().all(|limit| fields.get(limit.key).is_none()) {
        Err(format!("{name} has no limits here; save the output of `ibv_devinfo -v`"))
    } else if fields.get(last).is_none() {
        Err(format!("the output for {name} is cut short: it has no `{last}`"))
    } else if ports.len() > MAX_PORTS {
        Err(format!("{name} has more than {MAX_PORTS} ports"))
    } else {
        Ok(name)
    }
}

fn array(items: impl IntoIterator<Item = impl Display>) -> String {
    let quoted: Vec<_> = items.into_iter().map(|item| format!("\"{item}\"")).collect();
    format!("[{}]", quoted.join(", "))
}

/// The kind of address in the value of a GID. People blank parts out before they share it.
fn kind_of_gid(value: &str) -> Option<GidChoice> {
    let address = value.split([',', ' ']).next()?.to_ascii_lowercase();
    let begins = |starts: &[&str]| starts.iter().any(|start| address.starts_with(start));
    match address.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => Some(GidChoice::None),
        Ok(ip) => Some(GidChoice::like(ip)),
        Err(_) if begins(&["fe80:"]) => Some(GidChoice::LinkLocal),
        Err(_) => begins(&["::ffff:", "0000:0000:0000:0000:0000:ffff:"]).then_some(GidChoice::Ipv4),
    }
}

impl Port {
    fn is_infiniband(&self) -> bool {
        self.fields.says("link_layer", "INFINIBAND")
    }
}

impl Section<'_> {
    fn line(&mut self, text: impl Display) {
        let _ = writeln!(self.out, "{text}");
    }

    /// A comment that lists `names`, if there are any.
    fn names(&mut self, start: &str, names: &[&str]) {
        let mut line = format!("# {start}");
        for (index, name) in names.iter().enumerate() {
            if line.len() + name.len() + 2 > COMMENT_WIDTH {
                self.line(std::mem::replace(&mut line, "#".into()));
            }
            let _ = write!(line, " {name}{}", if index + 1 == names.len() { ".\n" } else { "," });
        }
        self.out.extend(names.first().map(|_| line));
    }

    /// Which of the `words` the device's field has.
    fn choose(&mut self, key: &str, words: &[&str]) -> Option<usize> {
        let fields = &self.adapter.fields;
        let found =
            fields.get(key).map(|_| words.iter().position(|word| fields.says(key, word)))?;
        self.warnings.extend(found.is_none().then(|| fields.bad(key, "the default stands in")));
        found
    }

    fn identity(&mut self) {
        let fields = &self.adapter.fields;
        let vendor = fields.number("vendor_id").ok().flatten();
        let library = OWN_LIBRARIES.iter().find(|(id, _)| Some(*id) == vendor).map(|it| it.1);
        if let Some(library) = library {
            self.line(format_args!("# With these two ids, programs would try to use {library}."));
        }
        for (key, max) in
            [("vendor_id", 0xff_ffff), ("vendor_part_id", u32::MAX), ("hw_ver", u32::MAX)]
        {
            let mark = if library.is_some() && key != "hw_ver" { "# " } else { "" };
            match fields.number(key) {
                Ok(None) => {}
                Ok(Some(id @ 0..)) if id <= max.into() && key == "vendor_part_id" => {
                    self.line(format_args!("{mark}{key} = {id}"));
                }
                Ok(Some(id @ 0..)) if id <= max.into() => {
                    self.line(format_args!("{mark}{key} = {id:#x}"))
                }
                _ => self.warnings.push(fields.bad(key, "the default stands in")),
            }
        }
        for key in ["fw_ver", "board_id"] {
            match fields.get(key).map(|(_, text)| parse_label(text)) {
                Some(Ok(text)) => self.line(format_args!("{key} = {text:?}")),
                Some(Err(problem)) => self.warnings.push(fields.bad(key, &problem)),
                None => {}
            }
        }
    }

    fn ports(&mut self) -> Result<(), Problem> {
        let Adapter { name, line, fields, ports, .. } = self.adapter;
        let count = fields.number("phys_port_cnt")?.unwrap_or(ports.len().max(1) as i128);
        if count != ports.len() as i128 {
            let warning =
                format!("the output shows {} of the {count} ports of {name}", ports.len());
            self.warnings.push((Some(*line), warning));
        }
        if ports.len() > 1 {
            let ports = array((1..=ports.len()).map(|number| format!("127.0.0.{number}")));
            self.line(format_args!(
                "port = {ports} # to reach other hosts, name an interface for each"
            ));
        }
        let mut down = Vec::new();
        for (number, Port { fields, .. }) in (1..).zip(ports) {
            if ["DOWN", "INIT", "ARMED", "NOP"].iter().any(|state| fields.says("state", state)) {
                down.push(number);
            } else if fields.get("state").is_some() && !fields.says("state", "ACTIVE") {
                return Err(fields.bad("state", "expected a state such as PORT_ACTIVE"));
            }
        }
        if !down.is_empty() {
            self.line(format_args!("down = {down:?}"));
        }
        let rates: Vec<_> = ports.iter().map(|port| self.rate(port)).collect();
        if rates.iter().any(Option::is_some) {
            let rates = array(rates.into_iter().map(Option::unwrap_or_default));
            self.line(format_args!("speed = {rates}"));
        }
        Ok(())
    }

    /// The ports of a device share one subnet, which is that of the first InfiniBand port.
    fn subnet(&mut self, Port { fields, gids }: &Port) {
        if !self.adapter.ports.iter().all(Port::is_infiniband) {
            self.line(
                "# A device has one link layer, so the Ethernet ports become InfiniBand too.",
            );
        }
        match fields.number("port_lmc") {
            Ok(None | Some(0)) => {}
            Ok(Some(lmc @ 1..)) if lmc <= MAX_LMC.into() => self.line(format_args!("lmc = {lmc}")),
            _ => self.warnings.push(fields.bad("port_lmc", "the default stands in")),
        }
        let gid = gids.get(&0).and_then(|(_, value)| value.split([',', ' ']).next()?.parse().ok());
        let prefix = gid.map(|gid: Ipv6Addr| Ipv6Addr::from_bits(gid.to_bits() >> 64 << 64));
        if let Some(prefix) = prefix.filter(|it| parse_prefix(&it.to_string()).is_ok()) {
            self.line(format_args!("subnet_prefix = \"{prefix}\""));
        }
        self.line("# LIDs and GUIDs follow from IP addresses, and the output has no P_Keys.");
    }

    fn rate(&mut self, Port { fields, .. }: &Port) -> Option<LinkRate> {
        const KEYS: [&str; 2] = ["active_width", "active_speed"];
        let [width, speed] = KEYS.map(|key| fields.code(key));
        let rate =
            width.zip(speed).and_then(|it| LinkRate::from_codes(it.0.try_into().ok()?, it.1));
        let line = KEYS.iter().find_map(|key| fields.get(key))?.0;
        let warning = "the port's `active_width` and `active_speed` make no known rate; the default stands in";
        self.warnings.extend(rate.is_none().then(|| (Some(line), warning.into())));
        rate
    }

    /// The ports of a device share one order, which is that of the first with an IP address.
    fn gids(&mut self) {
        let orders: Vec<_> = self.adapter.ports.iter().map(|port| self.gid_order(port)).collect();
        let is_routed = |slot: &GidSlot| matches!(slot.choice, GidChoice::Ipv4 | GidChoice::Ipv6);
        let chosen = orders.iter().find(|order| order.iter().any(is_routed));
        if let Some(order) = chosen {
            self.line(format_args!("gids = {}", array(order)));
        }
        for order in orders.iter().filter(|&order| Some(order) != chosen && !order.is_empty()) {
            self.line(format_args!("# A port whose order is not taken over has {}.", array(order)));
        }
    }

    fn gid_order(&mut self, port: &Port) -> Vec<GidSlot> {
        const EMPTY: GidSlot = GidSlot { choice: GidChoice::None, is_roce_v1: false };
        let mut order = Vec::new();
        for (&index, (line, value)) in &port.gids {
            let problem = match kind_of_gid(value) {
                Some(GidChoice::None) => continue,
                None => "it is not an address",
                Some(_) if index >= GID_TABLE_LEN => "the table is not that long",
                Some(choice) => {
                    order.resize(index, EMPTY);
                    order.push(GidSlot { choice, is_roce_v1: value.contains("v1") });
                    continue;
                }
            };
            self.warnings.push((
                Some(*line),
                format!("skipped GID {index}, \"{}\": {problem}", excerpt(value)),
            ));
        }
        order
    }

    /// Of the ports' values, the least holds.
    fn limits(&mut self) -> Result<(), Problem> {
        let Adapter { fields, ports, .. } = self.adapter;
        let mut absent = Vec::new();
        for (key, range) in Limit::all().filter_map(|it| Some((it.key, it.range.as_ref()?))) {
            let everywhere = ports.iter().map(|port| &port.fields).chain([fields]);
            let found: Vec<_> = everywhere.map(|it| it.number(key)).collect::<Result<_, _>>()?;
            let (min, max) = range.clone().into_inner();
            match found.iter().flatten().min_by_key(|&&number| (number < min.into(), number)) {
                // Drivers leave 0 or -1 where they have nothing to say.
                Some(&number) if number < min.into() => {
                    self.line(format_args!("# The adapter's {key} of {number} states no limit."));
                }
                // TOML's integers are signed, and no region is that large.
                Some(&number) if number > i64::MAX.into() => {
                    self.line(format_args!("# The adapter's {key} of {number:#x} is no limit."));
                }
                Some(&number) if number > max.into() => {
                    self.line(format_args!(
                        "{key} = {max} # the adapter's {number} is beyond softverbs"
                    ));
                }
                Some(number) => self.line(format_args!("{key} = {number}")),
                None if key == "max_inline_data" => {}
                None => absent.push(key),
            }
        }
        let mtus: Vec<_> = ports.iter().filter_map(|port| self.mtu(port)).collect();
        if let Some(mtu) = mtus.iter().min() {
            self.line(format_args!("max_mtu = {mtu}"));
        }
        let atomics = self.choose("atomic_cap", &["NONE", "HCA", "GLOB"]) != Some(0);
        self.line(format_args!("atomics = {atomics}"));
        self.names("The output does not give", &absent);
        Ok(())
    }

    fn mtu(&mut self, Port { fields, .. }: &Port) -> Option<i128> {
        let key = if fields.says("state", "ACTIVE") { "active_mtu" } else { "max_mtu" };
        fields.get(key)?;
        // Some iWARP drivers give no valid one.
        let mtu = fields
            .number(key)
            .ok()
            .flatten()
            .filter(|it| [256, 512, 1024, 2048, 4096].contains(it));
        self.warnings.extend(mtu.is_none().then(|| fields.bad(key, "the default stands in")));
        mtu
    }
}
