//! The `devices` command.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::json;
use softverbs_engine::{Device, PortAttr};

use crate::failure::Failure;
use crate::options::DeviceOptions;
use crate::table::Table;

fn guid(device: &Device) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid() >> shift) as u16)).join(":")
}

pub fn state(port: &PortAttr) -> &'static str {
    if port.active { "active" } else { "down" }
}

/// Each port with its number.
pub fn ports(device: &Device) -> Result<Vec<(u8, PortAttr)>, Failure> {
    (1..=device.port_count()).map(|number| Ok((number, device.port(number)?))).collect()
}

/// A GID's place in `gids` is its index, so an empty entry is `null`.
fn as_json(device: &Device) -> Result<serde_json::Value, Failure> {
    let port = |(number, port): &(u8, PortAttr)| {
        let gids: Vec<_> =
            port.gid_table().iter().map(|entry| Some(entry.as_ref()?.gid.ip())).collect();
        let mut described = json!({ "number": number, "state": state(port), "mtu": port.mtu.bytes(), "gids": gids });
        if let Some(own) = port.infiniband {
            let subnet = &device.settings().subnet;
            (described["lid"], described["lmc"]) = (own.lid.0.into(), subnet.lmc.into());
            described["address"] = own.address.to_string().into();
            described["pkeys"] = subnet.pkeys.clone().into();
        }
        described
    };
    let ports: Vec<_> = ports(device)?.iter().map(port).collect();
    let transport = device.settings().transport.name();
    Ok(
        json!({ "name": device.name(), "guid": guid(device), "transport": transport, "ports": ports }),
    )
}

/// A row for each GID. That of an InfiniBand port has the IP address which it follows from.
fn add_rows(table: &mut Table, device: &Device, has_lids: bool) -> Result<(), Failure> {
    let (name, guid, transport) = (device.name(), guid(device), device.settings().transport.name());
    for (number, port) in ports(device)? {
        let (state, mtu) = (state(&port), port.mtu.bytes());
        let mut add = |index: String, address: String| {
            let lid = port.infiniband.map_or("-".into(), |own| own.lid.to_string());
            let cells: [&dyn Display; _] =
                [&name, &guid, &number, &state, &mtu, &index, &address, &transport, &lid];
            table.add(&cells[..cells.len() - usize::from(!has_lids)]);
        };
        if let Some(own) = port.infiniband.filter(|own| own.lid.is_unicast()) {
            add("0".into(), own.address.to_string());
            continue;
        }
        for (index, entry) in port.gids.iter().enumerate() {
            entry.iter().for_each(|entry| add(index.to_string(), entry.gid.ip().to_string()));
        }
        if port.gids.iter().all(Option::is_none) {
            add("-".into(), "-".into());
        }
    }
    Ok(())
}

pub fn show(options: &DeviceOptions, json: bool) -> Result<(), Failure> {
    let devices = softverbs_engine::devices::create_all(&options.config()?.without_capture())?;
    let mut out = io::stdout().lock();
    softverbs_engine::devices::check_fault_scopes(&devices)?;
    if json {
        let all: Result<serde_json::Value, _> = devices.iter().map(|it| as_json(it)).collect();
        return Ok(writeln!(out, "{:#}", all?)?);
    }
    let has_lids = devices.iter().any(|device| device.settings().is_infiniband());
    let columns =
        ["DEVICE", "GUID", ">PORT", "STATE", ">MTU", ">GID", "ADDRESS", "TRANSPORT", ">LID"];
    let mut table = Table::new(&columns[..columns.len() - usize::from(!has_lids)]);
    devices.iter().try_for_each(|device| add_rows(&mut table, device, has_lids))?;
    Ok(table.lines().try_for_each(|line| writeln!(out, "{line}"))?)
}
