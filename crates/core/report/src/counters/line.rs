//! A device's line in the file of `--counters`.

use std::io;
use std::path::Path;

use rustix::fs::{self, OFlags, SeekFrom};
use serde_json::json;
use softverbs_os::{self as os, Fd};
use softverbs_proto::verbs::Discard;

use super::meter::Carrier;
use super::table::{Events, Reported, Totals};

/// The spaces at a line's end, into which its numbers can grow if the device is opened again.
const ROOM: usize = 96;

/// The start of the line, which says whose it is.
pub(super) fn heading(device: &str) -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    let program = Path::new(&program).file_name().unwrap_or_default().to_string_lossy();
    let (system, pid) = (rustix::system::uname(), std::process::id());
    let [host, program, device] =
        [&system.nodename().to_string_lossy(), &program, device].map(|text| json!(text));
    format!(r#"{{"pid":{pid},"host":{host},"program":{program},"device":{device}"#)
}

fn text(heading: &str, Totals { reading, events }: &Totals) -> String {
    let carriers = Carrier::ALL.iter().zip(reading.traffic()).map(|(carrier, traffic)| {
        format!(r#""{}":{}"#, carrier.name(), serde_json::to_string(&traffic).unwrap_or_default())
    });
    let events: Vec<_> =
        Events::names().zip(events).map(|(it, n)| format!(r#""{it}":{n}"#)).collect();
    let (dropped, congestion) = events.split_at(Discard::ALL.len());
    let [carriers, dropped, congestion] =
        [&Vec::from_iter(carriers), dropped, congestion].map(|it| it.join(","));
    let ([sent, served], referred) = (reading.promoted(), reading.referred_bytes());
    let promoted = format!(
        r#""promoted":{{"requests_sent":{sent},"requests_served":{served},"bytes_by_reference":{referred}}}"#
    );
    format!(
        r#"{heading},{carriers},{promoted},"congestion":{{{congestion}}},"dropped":{{{dropped}}}}}"#
    )
}

/// Pads `text` to a line of `len` bytes, if it is shorter.
fn padded(text: String, len: usize) -> Vec<u8> {
    let mut line = text.into_bytes();
    line.resize(line.len().max(len.saturating_sub(1)), b' ');
    line.push(b'\n');
    line
}

impl Reported {
    /// Brings the device's line up to `now`. Where that line is out of reach, as in a pipe or in a
    /// file that has been emptied, a new one has what has been counted since.
    pub fn write(&mut self, file: &Fd, heading: &str, now: Totals) -> io::Result<()> {
        if self.len > 0 && now == self.so_far {
            return Ok(());
        }
        if self.rewrite(file, heading, now) != Some(self.len) {
            let text = text(heading, &(now - self.so_far));
            let len = text.len() + ROOM;
            // It is one write, since many processes may share the file.
            self.len = os::append(file, &padded(text, len))?;
            self.end = fs::seek(file, SeekFrom::Current(0)).unwrap_or(0);
            self.before = self.so_far;
        }
        self.so_far = now;
        Ok(())
    }

    /// Returns how many bytes it has written.
    fn rewrite(&self, file: &Fd, heading: &str, now: Totals) -> Option<usize> {
        let start = self.end.checked_sub(self.len as u64).filter(|_| self.len > 0)?;
        let line = |totals: Totals| padded(text(heading, &(totals - self.before)), self.len);
        let (old, new, mut found) = (line(self.so_far), line(now), vec![0; self.len]);
        rustix::io::pread(file, &mut found[..], start).ok()?;
        if found != old || new.len() != self.len {
            return None;
        }
        // Linux appends whatever the offset, for as long as the flag is set.
        let flags = fs::fcntl_getfl(file).ok()?;
        fs::fcntl_setfl(file, flags - OFlags::APPEND).ok()?;
        let written = rustix::io::pwrite(file, &new, start);
        fs::fcntl_setfl(file, flags).and(written).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::Value;
    use softverbs_proto::verbs::Queue;

    use super::*;
    use crate::Counters;

    #[test]
    fn a_line_is_rewritten_for_as_long_as_it_is_there() {
        let file = Fd::open(|| fs::memfd_create("counters", fs::MemfdFlags::CLOEXEC)).unwrap();
        fs::fcntl_setfl(&file, OFlags::APPEND).unwrap();
        let (counters, mut reported) = (Counters::new(&Arc::default()), Reported::NOTHING);
        let mut bytes_after = |more| {
            counters.lend_meter().count(Queue::Send, 1, more);
            reported.write(&file, &heading("sv\"0"), counters.totals()).unwrap();
            let mut text = vec![0; fs::fstat(&file).unwrap().st_size as usize];
            rustix::io::pread(&file, &mut text[..], 0).unwrap();
            let lines = text.split_inclusive(|&byte| byte == b'\n');
            let lines = lines.map(|line| serde_json::from_slice::<Value>(line).unwrap());
            lines.map(|line| line["ring"]["bytes_sent"].as_u64()).collect::<Vec<_>>()
        };
        assert_eq!(bytes_after(5), [Some(5)]);
        os::append(&file, b"{}\n").unwrap();
        assert_eq!(bytes_after(1_000_000), [Some(1_000_005), None]);
        fs::ftruncate(&file, 0).unwrap();
        assert_eq!(bytes_after(3), [Some(3)]);
        assert_eq!(bytes_after(4), [Some(7)]);
    }
}
