//! The target and the initiators in one process, on private fabrics.

mod commands;
mod disks;
mod iser;
mod parsers;
mod script;
mod sessions;
mod srp;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use softverbs::{Device, Fabric};
use softverbs_storage::*;
use tempfile::NamedTempFile;

const NAME: &str = "iqn.2026-01.org.example:disk";
const SIZE: usize = 4 << 20;
const PROTOCOLS: [Protocol; 2] = [Protocol::Iser, Protocol::Srp];
/// The options of shared memory, RoCE and iWARP.
const LINKS: [&[(&str, &str)]; 3] = [&[], &[("no-shm", "on")], &[("transport", "iwarp")]];
const TIME_LIMIT: Duration = Duration::from_secs(60);

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIME_LIMIT, "waited in vain");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A CDB of 16 bytes that names blocks.
fn cdb(opcode: u8, flags: u8, block: u64, count: u32) -> [u8; 16] {
    let bytes = [&[opcode, flags][..], &block.to_be_bytes(), &count.to_be_bytes(), &[0, 0]];
    bytes.concat().try_into().unwrap()
}

fn read(block: u64, count: u32) -> [u8; 16] {
    cdb(0x88, 0, block, count)
}

fn write(block: u64, count: u32) -> [u8; 16] {
    cdb(0x8a, 0, block, count)
}

/// A target whose LUN n holds `noise(SIZE, n)`, and a device for its initiators.
struct Rig {
    target: Target,
    files: Vec<NamedTempFile>,
    urls: [Url; 2],
    client: Device,
    log: Arc<Mutex<String>>,
}

impl Rig {
    fn new() -> Self {
        Self::on(&[])
    }

    fn on(link: &[(&str, &str)]) -> Self {
        Self::with(link, &[DiskOptions::new()], |options| options)
    }

    fn with(
        link: &[(&str, &str)],
        disks: &[DiskOptions],
        adjust: impl FnOnce(TargetOptions) -> TargetOptions,
    ) -> Self {
        let open = |(lun, options)| {
            let file = NamedTempFile::new().unwrap();
            std::fs::write(&file, noise(SIZE, lun)).unwrap();
            (Disk::open(&file, options).unwrap(), file)
        };
        let (disks, files) = (0..).zip(disks).map(open).unzip();
        let log = Arc::<Mutex<String>>::default();
        let lines = log.clone();
        let options = TargetOptions::new(NAME.parse().unwrap())
            .log(move |line| lines.lock().unwrap().extend([line, "\n"]));
        let mut target = Target::new(disks, adjust(options)).unwrap();
        let fabric = Fabric::with_options(link).unwrap();
        let (server, client) = (fabric.device().unwrap(), fabric.device().unwrap());
        let anywhere = (Fabric::ADDRESS, 0).into();
        let urls = PROTOCOLS.map(|protocol| target.listen(&server, protocol, anywhere).unwrap());
        Self { target, files, urls, client, log }
    }

    fn url(&self, protocol: Protocol) -> &Url {
        &self.urls[usize::from(protocol == Protocol::Srp)]
    }

    fn open(&self, protocol: Protocol, options: &InitiatorOptions) -> Result<RemoteDisk> {
        RemoteDisk::open(&self.client, self.url(protocol), options)
    }

    /// A session that has had its power-on unit attentions.
    fn session(&self, protocol: Protocol) -> Session {
        self.session_with(protocol, &InitiatorOptions::new())
    }

    fn session_with(&self, protocol: Protocol, options: &InitiatorOptions) -> Session {
        let mut session = Session::connect(&self.client, self.url(protocol), options).unwrap();
        for lun in 0..self.files.len() as u8 {
            let reply = session.execute(lun.into(), &[0], Data::None).unwrap();
            assert_eq!(reply.sense, Some(Sense::POWER_ON));
        }
        session
    }

    fn contents(&self, lun: usize) -> Vec<u8> {
        std::fs::read(&self.files[lun]).unwrap()
    }

    #[track_caller]
    fn assert_untouched(&self) {
        for lun in 0..self.files.len() {
            assert!(self.contents(lun) == noise(SIZE, lun as u64), "LUN {lun} has changed");
        }
    }

    #[track_caller]
    fn logs(&self, words: &str) {
        wait_until(|| self.log.lock().unwrap().contains(words));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The target's log:\n{}", self.log.lock().unwrap());
        }
    }
}
