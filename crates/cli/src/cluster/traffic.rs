//! `cluster --expect-traffic`: whether any data has crossed the devices.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use softverbs_cluster::Cluster;
use softverbs_config::cluster::FOLDER;
use softverbs_config::{Config, Settings};
use softverbs_engine::Carrier;

use crate::failure::Failure;

pub struct TrafficCheck {
    /// The files of `--counters`, each with the length that earlier runs have left it with.
    files: BTreeMap<PathBuf, u64>,
    /// The file that the cluster keeps for itself, if the user has named none.
    own: Option<PathBuf>,
}

impl TrafficCheck {
    pub fn new(config: &Config) -> Self {
        let named: Vec<_> = config.devices.iter().filter_map(|it| it.counters.clone()).collect();
        let own = named.is_empty().then(|| Path::new(FOLDER).join("counters"));
        let with_length = |path| (fs::metadata(&path).map_or(0, |file| file.len()), path);
        let files = named.into_iter().chain(own.clone()).map(with_length);
        Self { files: files.map(|(length, path)| (path, length)).collect(), own }
    }

    /// The value that the hosts need for the option with this variable.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.own
            .as_ref()
            .filter(|_| name == Settings::COUNTERS)
            .map(|path| path.display().to_string())
    }

    /// Programs that still run must have [reported](super::counters::report).
    pub fn judge(self, cluster: &Cluster) -> Result<(), Failure> {
        let has_data = |(path, old): (&PathBuf, &u64)| {
            let text = fs::read(cluster.reach(path)).unwrap_or_default();
            let new = text.get(*old as usize..).unwrap_or(&text);
            new.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice).any(shows_data)
        };
        if self.files.iter().any(has_data) {
            return Ok(());
        }
        Err(Failure::new("no data crossed the devices; the program may have fallen back to TCP"))
    }
}

fn shows_data(line: Value) -> bool {
    let counts = Carrier::ALL.map(|carrier| &line[carrier.name()]);
    let mut bytes =
        counts.iter().flat_map(|count| [&count["bytes_sent"], &count["bytes_received"]]);
    bytes.any(|bytes| bytes.as_u64().is_some_and(|bytes| bytes > 0))
}
