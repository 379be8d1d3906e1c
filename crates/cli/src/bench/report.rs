//! The results, as a table or as JSON.

use std::io::{self, Write};
use std::net::SocketAddr;

use serde::Serialize;
use serde_json::json;

use super::peak::Peak;
use super::protocol::{DEPTH, LARGE, SMALL};

#[derive(Serialize)]
pub struct Measurement {
    pub operation: &'static str,
    pub median_us: f64,
    pub p99_us: f64,
    pub operations_per_second: f64,
    /// An atomic has only the small size.
    pub bytes_per_second: Option<f64>,
}

pub struct Report {
    pub server: SocketAddr,
    pub results: Vec<Measurement>,
    /// `None` unless both ends take inline data.
    pub peak: Option<Peak>,
}

impl Report {
    pub fn write(&self, out: &mut impl Write, json: bool) -> io::Result<()> {
        let Self { server, results, peak } = self;
        if json {
            let report = json!({
                "server": server,
                "small_bytes": SMALL,
                "large_bytes": LARGE,
                "depth": DEPTH,
                "results": results,
                "peak": peak,
            });
            return writeln!(out, "{report:#}");
        }
        let line = |[name, median, p99, rate, bandwidth]: [&str; 5]| {
            format!("{name:12}  {median:>14}  {p99:>11}  {rate:>10}  {bandwidth:>11}")
        };
        writeln!(out, "Two processes, one reliable connection to {server}, data verified.\n")?;
        let headings = line(["operation", "median latency", "p99 latency", "rate", "bandwidth"]);
        writeln!(out, "{headings}")?;
        for row in results {
            let [median, p99] = [row.median_us, row.p99_us].map(|time| format!("{time:.2} µs"));
            let rate = format!("{:.2} M/s", row.operations_per_second / 1e6);
            let bandwidth =
                row.bytes_per_second.map_or("-".into(), |rate| format!("{:.2} GB/s", rate / 1e9));
            writeln!(out, "{}", line([row.operation, &median, &p99, &rate, &bandwidth]))?;
        }
        let large = LARGE >> 10;
        writeln!(
            out,
            "\nLatency is the round trip of {SMALL} B; for send, that includes a reply.\n\
             Rate is at {SMALL} B and bandwidth at {large} KiB, with {DEPTH} in flight."
        )?;
        let Some(peak) = peak else { return Ok(()) };
        writeln!(
            out,
            "\nAt their peak, with inline data and few completions, as perftest measures:"
        )?;
        let (send, write) = (peak.send_one_way_us, peak.write_one_way_us);
        writeln!(out, "  one way    {send:.2} µs by Send, {write:.2} µs by Write")?;
        let (sends, writes) = (peak.sends_per_second / 1e6, peak.writes_per_second / 1e6);
        writeln!(out, "  rate       {sends:.2} M Sends/s, {writes:.2} M Writes/s")?;
        writeln!(out, "  bandwidth  {:.2} GB/s by Write", peak.write_bytes_per_second / 1e9)
    }
}
