//! The `status` and `top` commands.

mod format;
mod gather;
pub mod top;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};

use serde_json::{Value, json};
use softverbs_engine::status::{DeviceStatus, QpStatus};

use self::format::{NO_PROCESSES, drops, fill, last_error, peer, qpn, scaled, total};
use self::gather::Process;
pub use self::gather::{Filter, Question};
use crate::failure::Failure;
use crate::table::{Column, Table, or_dash, printable, write_json};

fn qp_table(device: &DeviceStatus) -> Table {
    let columns: &[Column<QpStatus>] = &[
        ("QP", |qp| qpn(qp.number)),
        ("TYPE", |qp| qp.kind.to_string()),
        ("STATE", |qp| qp.state.to_string()),
        (">PORT", |qp| or_dash(qp.port)),
        ("PEER", peer),
        ("ROUTE", |qp| or_dash(qp.route.as_ref())),
        ("PATH", |qp| or_dash(qp.migration.as_ref())),
        (">SQ", |qp| fill(Some(qp.send_queue))),
        (">RQ", |qp| fill(qp.receive_queue)),
        (">RETRIES", |qp| qp.retries.to_string()),
        (">RNR", |qp| qp.rnr_retries.to_string()),
        (">SENT", |qp| scaled(total(&qp.traffic).bytes_sent as f64, "B")),
        (">RECEIVED", |qp| scaled(total(&qp.traffic).bytes_received as f64, "B")),
    ];
    Table::of(&device.qps, columns)
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".into(),
        other => other.to_string(),
    }
}

/// An array of objects is a table, with a column for each key.
fn section_lines(value: &Value) -> Vec<String> {
    match value {
        Value::Array(rows) if !rows.is_empty() && rows.iter().all(Value::is_object) => {
            let keys: BTreeSet<_> =
                rows.iter().filter_map(Value::as_object).flat_map(|row| row.keys()).collect();
            let headings: Vec<_> = keys.iter().map(|key| key.to_uppercase()).collect();
            let mut table = Table::new(&headings.iter().map(String::as_str).collect::<Vec<_>>());
            for row in rows {
                let cells: Vec<_> = keys.iter().map(|key| plain(&row[key.as_str()])).collect();
                table.add(&cells.iter().map(|cell| cell as &dyn Display).collect::<Vec<_>>());
            }
            table.lines().collect()
        }
        Value::Array(items) => items.iter().map(plain).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, it)| format!("{key}: {}", plain(it))).collect()
        }
        other => vec![plain(other)],
    }
}

fn device_lines(device: &DeviceStatus) -> Vec<String> {
    let mut lines: Vec<_> =
        device.listeners.iter().map(|it| format!("listening on {it}")).collect();
    if !device.qps.is_empty() {
        lines.extend(qp_table(device).lines());
    }
    if let unlisted @ 1.. = (device.qp_count as usize).saturating_sub(device.qps.len()) {
        lines.push(format!("and {unlisted} more QPs"));
    }
    lines.extend(device.qps.iter().filter_map(last_error));
    lines.extend(drops(device));
    let faults = device.faults.iter();
    lines.extend(
        faults.map(|it| format!("fault: {} ({}, struck {})", it.fault, it.state, it.struck)),
    );
    for (name, value) in &device.sections {
        lines.push(format!("{name}:"));
        lines.extend(section_lines(value).iter().map(|line| format!("  {line}")));
    }
    lines
}

fn write_process(out: &mut impl Write, process: &Process) -> io::Result<()> {
    let mut line = |indent: usize, text: &str| writeln!(out, "{:indent$}{}", "", printable(text));
    let (pid, why) = (or_dash(process.pid), process.error.as_ref().map(|why| format!(": {why}")));
    let state = process.state.name().to_owned() + &why.unwrap_or_default();
    let host = process.host.as_ref().map(|host| format!("{host}: ")).unwrap_or_default();
    line(0, &format!("{host}pid {pid} ({}), fabric {}, {state}", process.name, process.fabric))?;
    for device in &process.devices {
        let ports: Vec<_> =
            device.ports.iter().map(|it| format!("port {} {}", it.number, it.state)).collect();
        let traffic = total(&device.traffic);
        let [sent, received] =
            [traffic.bytes_sent, traffic.bytes_received].map(|it| scaled(it as f64, "B"));
        let (name, transport, ports) = (&device.name, &device.transport, ports.join(", "));
        line(2, &format!("{name}: {transport}, {ports}, sent {sent}, received {received}"))?;
        device_lines(device).iter().try_for_each(|text| line(4, text))?;
    }
    Ok(())
}

pub fn show(filter: &Filter, json: bool) -> Result<(), Failure> {
    let processes = filter.source()?.gather()?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    if json {
        write_json(&mut out, &json!({ "processes": processes }))?;
    } else if processes.is_empty() {
        writeln!(out, "{NO_PROCESSES}")?;
    } else {
        processes.iter().try_for_each(|process| write_process(&mut out, process))?;
    }
    Ok(out.flush()?)
}
