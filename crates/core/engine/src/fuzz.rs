//! Entries for a fuzzer. Each takes any bytes, and must return without a panic.

use std::path::Path;

use softverbs_config::{Config, Fault, PortName, devinfo, text};
pub use softverbs_link::shm::fuzz::ring;
use softverbs_port::keeper::message::Message;
pub use softverbs_ring::fuzz::qp_ring;

use crate::control::{Change, Request};

/// A message to the keeper, and a command's request to a running process.
pub fn control(bytes: &[u8]) {
    Message::parse(bytes).map(|message| message.encode());
    let Ok(Request::Change(change)) = serde_json::from_slice(bytes) else { return };
    if let Change::Link { port, .. } = &change {
        let _ = port.parse::<PortName>();
    }
    let mut log = Vec::new();
    change.clone().record(&mut log);
    change.record(&mut log);
}

/// A configuration file.
pub fn config(bytes: &[u8]) {
    let Ok(text) = text::read_text(bytes, 1) else { return };
    let _ = Config::from_text(Path::new("job.toml"), &text, |_| None).map_err(|it| it.to_string());
}

/// Saved output of `ibv_devinfo -v`. What is made of it must be a good configuration.
pub fn devinfo(bytes: &[u8]) {
    let Ok(text) = text::read_text(bytes, 1) else { return };
    let Ok(devinfo::Imported { config, .. }) = devinfo::convert(&text, &[]) else { return };
    if let Err(error) = Config::from_text(Path::new("job.toml"), &config, |_| None) {
        panic!("{error}, in:\n{config}");
    }
}

/// A list of faults. Commands pass each on as its text, which must therefore be good too.
pub fn faults(bytes: &[u8]) {
    let faults = Fault::parse_list(&String::from_utf8_lossy(bytes)).map_err(|it| it.to_string());
    for text in faults.iter().flatten().map(Fault::to_string) {
        assert_eq!(text.parse::<Fault>().ok().map(|again| again.to_string()), Some(text));
    }
}
