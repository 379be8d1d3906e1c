//! tgt on the device, and our initiator against it.

use std::path::Path;

use super::{Folder, INITIATOR, ISER_PORT, TARGET};
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::{Process, wait_until};
use crate::site::{Listener, Site};

/// Where it also serves plain iSCSI.
const TCP_PORTAL: &str = "127.0.0.1:3261";

/// It serves one file as LUN 1. Its ports are fixed, so it needs a host of its own.
pub struct Tgt {
    daemon: Process,
    site: Site,
    environment: String,
}

impl Tgt {
    pub fn start(site: &Site, disk: &Path) -> Self {
        let environment = format!("env TGT_IPC_SOCKET={}.socket", disk.display());
        let line =
            format!("{environment} tgtd -f --iscsi portal={TCP_PORTAL} --iser pool_sz_mb=128");
        let daemon = site.serve(&line, Listener::RdmaCm(ISER_PORT));
        let tgt = Self { daemon, site: site.clone(), environment };
        wait_until("tgtd to answer", || tgt.admin("iser --op show --mode target"));
        tgt.add(disk);
        tgt
    }

    fn admin(&self, line: &str) -> bool {
        self.site.start(&format!("{} tgtadm --lld {line}", self.environment)).ends().success()
    }

    fn add(&self, disk: &Path) {
        for line in [
            format!("--op new --mode target -T {TARGET}"),
            format!("--op new --mode logicalunit --lun 1 -b {}", disk.display()),
            "--op bind --mode target -I ALL".into(),
            format!("--op bind --mode target -Q {INITIATOR}"),
        ] {
            assert!(self.admin(&format!("iser --tid 1 {line}")));
        }
    }

    pub fn stop(mut self) {
        wait_until("the sessions to end", || self.admin("iser --op delete --mode target --tid 1"));
        assert!(self.admin("iser --op delete --mode system"));
        self.daemon.succeeds();
    }
}

fn copy(pair: &Pair) {
    let folder = Folder::with_disk(4 << 20);
    let _tgt = Tgt::start(&pair.server, &folder.path("disk"));
    let url =
        |lun| format!("--initiator {INITIATOR} iser://{}/{TARGET}/{lun}", pair.server.address);
    let data = folder.round_trip(&pair.client, &url(1), 3_000_000);
    assert!(folder.read("disk").starts_with(&data));
    folder.fails(&pair.client, &format!("softverbs copy {} out", url(0)), "LUN 0 is not a disk");
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        link.add(plan, "storage::copy_with_tgt", copy).needs(&[Need::Root, Need::Program("tgtd")]);
    }
}
