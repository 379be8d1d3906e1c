//! The `devices` command.

use std::io::{self, Write};

use serde_json::json;
use softverbs::{Device, DeviceInfo, PortInfo};

use crate::failure::Failure;

fn guid(device: &DeviceInfo) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid >> shift) as u16)).join(":")
}

fn state(port: &PortInfo) -> &'static str {
    if port.active { "active" } else { "down" }
}

fn as_json(device: &DeviceInfo) -> serde_json::Value {
    let port = |port: &PortInfo| json!({ "number": port.number, "state": state(port), "mtu": port.mtu, "gids": port.addresses });
    let ports: Vec<_> = device.ports.iter().map(port).collect();
    json!({ "name": device.name, "guid": guid(device), "ports": ports })
}

/// A row for each GID.
fn write_table(out: &mut impl Write, devices: &[DeviceInfo]) -> io::Result<()> {
    writeln!(out, "DEVICE  GUID                 PORT  STATE    MTU  GID  ADDRESS")?;
    for device in devices {
        for port in &device.ports {
            let (name, guid, state) = (&device.name, guid(device), state(port));
            let start = format!("{name:6}  {guid}  {:4}  {state:6}  {:4}", port.number, port.mtu);
            if port.addresses.is_empty() {
                writeln!(out, "{start}")?;
            }
            for (index, address) in port.addresses.iter().enumerate() {
                writeln!(out, "{start}  {index:3}  {address}")?;
            }
        }
    }
    Ok(())
}

pub fn show(json: bool) -> Result<(), Failure> {
    let devices = Device::list()?;
    let mut out = io::stdout().lock();
    if json {
        writeln!(out, "{:#}", serde_json::Value::from_iter(devices.iter().map(as_json)))?;
    } else {
        write_table(&mut out, &devices)?;
    }
    Ok(())
}
