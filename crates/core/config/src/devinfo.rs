//! A configuration file from the saved output of `ibv_devinfo -v`.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::net::IpAddr;

use crate::gid_choice::GidChoice;
use crate::limits::{GID_TABLE_LEN, Limit, MAX_DEVICES, MAX_PORTS};
use crate::settings::parse_device_name;
use crate::text::{excerpt, suggest};

/// The number of the line that is wrong, if it is one line, and what is wrong.
pub type Problem = (Option<usize>, String);

/// The lines `key: value` of a device or of a port, each with its number.
#[derive(Default)]
struct Fields<'a>(BTreeMap<&'a str, (usize, &'a str)>);

#[derive(Default)]
struct Port<'a> {
    fields: Fields<'a>,
    gids: BTreeMap<usize, IpAddr>,
}

struct Adapter<'a> {
    name: &'a str,
    line: usize,
    fields: Fields<'a>,
    ports: Vec<Port<'a>>,
}

impl Fields<'_> {
    fn says(&self, key: &str, word: &str) -> bool {
        self.0.get(key).is_some_and(|(_, value)| value.to_ascii_uppercase().contains(word))
    }

    /// The number that a value such as `0xffff` or `1024 (3)` begins with.
    fn number(&self, key: &str) -> Result<Option<i128>, Problem> {
        let Some(&(line, value)) = self.0.get(key) else { return Ok(None) };
        let word = value.split('(').next().unwrap_or_default().trim();
        let number = match word.strip_prefix("0x") {
            Some(digits) => i128::from_str_radix(digits, 16),
            None => word.parse(),
        };
        let problem =
            || format!("bad value for `{key}`: \"{}\": expected a number", excerpt(value));
        number.map(Some).map_err(|_| (Some(line), problem()))
    }
}

/// Skips lines of unknown shapes: prompts, names of flags, warnings and what newer releases add.
fn parse(text: &str) -> Result<Vec<Adapter<'_>>, Problem> {
    let mut adapters: Vec<Adapter> = Vec::new();
    for (line, content) in (1..).zip(text.lines()) {
        // Mail quotes a line with `>`.
        let content = content.trim_start_matches(|c: char| c.is_whitespace() || c == '>');
        // A prompt or a code fence may lack its line end.
        let start = content.find("hca_id:").unwrap_or(0);
        let Some((key, value)) = content[start..].split_once(':') else { continue };
        let (key, value) = (key.trim(), value.trim());
        if key == "hca_id" {
            let (fields, ports) = Default::default();
            adapters.push(Adapter { name: value, line, fields, ports });
        } else if let Some(adapter) = adapters.last_mut() {
            adapter.take(line, key, value).map_err(|problem| (Some(line), problem))?;
        }
    }
    Ok(adapters)
}

impl<'a> Adapter<'a> {
    fn take(&mut self, line: usize, key: &'a str, value: &'a str) -> Result<(), String> {
        let gid_index = key.strip_prefix("GID[").and_then(|rest| rest.strip_suffix(']'));
        let fields = match (self.ports.last_mut(), gid_index) {
            _ if key == "port" => {
                self.ports.push(Port::default());
                return Ok(());
            }
            (Some(port), Some(index)) => {
                // People blank their addresses out before they share them.
                let ip: Option<IpAddr> =
                    value.split(',').next().and_then(|gid| gid.trim().parse().ok());
                port.gids.extend(index.trim().parse::<usize>().ok().zip(ip));
                return Ok(());
            }
            (Some(port), None) => &mut port.fields,
            (None, _) => &mut self.fields,
        };
        // The first value counts, because the capabilities of tag matching repeat `max_sge`.
        fields.0.entry(key).or_insert((line, value));
        match self.fields.0.get(key) {
            Some(&(first, _)) if key == "max_qp_wr" && first != line => {
                Err(format!("`{key}` is on line {first} too; is a line with `hca_id:` missing?"))
            }
            _ => Ok(()),
        }
    }

    /// Each limit that the output gives. Of the ports' values, the least holds.
    fn write_limits(&self, out: &mut String) -> Result<(), Problem> {
        for (key, range) in Limit::all().filter_map(|it| Some((it.key, it.range.as_ref()?))) {
            let everywhere = self.ports.iter().map(|port| &port.fields).chain([&self.fields]);
            let found: Vec<_> =
                everywhere.map(|fields| fields.number(key)).collect::<Result<_, _>>()?;
            // Drivers leave 0 or -1 where they have nothing to say.
            let (min, max) = range.clone().into_inner();
            match found.into_iter().flatten().filter(|&number| number >= min.into()).min() {
                // TOML's integers are signed, and no region is that large.
                Some(number) if number > i64::MAX.into() => {}
                Some(number) if number > max.into() => {
                    _ = writeln!(out, "{key} = {max} # the adapter's {number} is beyond softverbs");
                }
                Some(number) => _ = writeln!(out, "{key} = {number}"),
                None => {}
            }
        }
        let mtu = |Port { fields, .. }: &Port| {
            let key = if fields.says("state", "ACTIVE") { "active_mtu" } else { "max_mtu" };
            // Some iWARP drivers give no valid one.
            fields.number(key).ok()?.filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu))
        };
        if let Some(mtu) = self.ports.iter().filter_map(mtu).min() {
            let _ = writeln!(out, "max_mtu = {mtu}");
        }
        let _ = writeln!(out, "atomics = {}", !self.fields.says("atomic_cap", "NONE"));
        Ok(())
    }

    /// The kinds of address of the first RoCE port that has an IP address.
    fn gid_order(&self) -> Option<Vec<GidChoice>> {
        let kind =
            |ip: &IpAddr| if ip.is_unspecified() { GidChoice::None } else { GidChoice::like(*ip) };
        let is_routed = |ip| matches!(kind(ip), GidChoice::Ipv4 | GidChoice::Ipv6);
        let mut ports = self.ports.iter().filter(|port| port.fields.says("link_layer", "ETHERNET"));
        let gids = &ports.find(|port| port.gids.values().any(is_routed))?.gids;
        let (&last, _) = gids.range(..GID_TABLE_LEN).rfind(|(_, ip)| !ip.is_unspecified())?;
        Some((0..=last).map(|index| gids.get(&index).map_or(GidChoice::None, kind)).collect())
    }

    /// Returns the device's name, if the output has all that a device needs.
    fn check(&self) -> Result<String, String> {
        let bad =
            |problem| format!("bad value for `hca_id`: \"{}\": {problem}", excerpt(self.name));
        let name = parse_device_name(self.name).map_err(bad)?;
        if !self.fields.0.contains_key("max_qp_wr") {
            Err(format!("{name} has no limits here; save the output of `ibv_devinfo -v`"))
        } else if !self.fields.0.contains_key("max_srq_sge") {
            Err(format!("the output for {name} is cut short: it has no `max_srq_sge`"))
        } else if self.ports.len() > MAX_PORTS {
            Err(format!("{name} has more than {MAX_PORTS} ports"))
        } else {
            Ok(name)
        }
    }

    fn write(&self, out: &mut String) -> Result<(), Problem> {
        let name = self.check().map_err(|problem| (Some(self.line), problem))?;
        let is_iwarp = self.fields.says("transport", "IWARP");
        let transport = if is_iwarp { "iwarp" } else { "roce" };
        let _ = writeln!(out, "\n[[device]]\nname = \"{name}\"\ntransport = \"{transport}\"");
        if self.ports.len() > 1 {
            let ports = array((1..=self.ports.len()).map(|number| format!("127.0.0.{number}")));
            let _ =
                writeln!(out, "port = {ports} # to reach other hosts, name an interface for each");
        }
        if let Some(order) = self.gid_order().filter(|_| !is_iwarp) {
            let _ = writeln!(out, "gids = {}", array(order));
        }
        out.push_str("\n[device.limits]\n");
        self.write_limits(out)
    }
}

fn array(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let quoted: Vec<_> = items.into_iter().map(|item| format!("\"{item}\"")).collect();
    format!("[{}]", quoted.join(", "))
}

/// Writes the file for the `wanted` adapters in `text`, or for all.
pub fn convert(text: &str, wanted: &[String]) -> Result<String, Problem> {
    let mut adapters = parse(text)?;
    if adapters.is_empty() {
        return Err((
            None,
            "no line has `hca_id:`; expected the output of `ibv_devinfo -v`".into(),
        ));
    }
    if let Some(absent) = wanted.iter().find(|name| adapters.iter().all(|it| it.name != *name)) {
        let nearest = suggest(absent, adapters.iter().take(1024).map(|it| excerpt(it.name)));
        return Err((None, format!("there is no device `{absent}`{nearest}")));
    }
    adapters.retain(|adapter| wanted.is_empty() || wanted.iter().any(|name| name == adapter.name));
    if let Some(extra) = adapters.get(MAX_DEVICES) {
        let problem =
            format!("there are more than {MAX_DEVICES} devices; choose some with --device");
        return Err((Some(extra.line), problem));
    }
    let mut out = String::from(
        "# For `softverbs run --config FILE`. ibv_devinfo does not show max_inline_data or memlock:\n\
         # add them to a device's limits if they matter.\n",
    );
    for (index, adapter) in adapters.iter().enumerate() {
        if let Some(first) = adapters[..index].iter().find(|first| first.name == adapter.name) {
            let problem =
                format!("{} is on line {} too; keep one run of one host", first.name, first.line);
            return Err((Some(adapter.line), problem));
        }
        adapter.write(&mut out)?;
    }
    Ok(out)
}
