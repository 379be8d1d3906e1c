//! The counters of a device's ports, summed over the processes of a host.
//!
//! An adapter's counters outlive the programs that use it. So the sums lie in a small file, to
//! which each process adds what is new: soon after it has counted it, and whenever a reader asks.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use softverbs_config::{Settings, cluster};
use softverbs_os::files::{network_namespace, private_folder, user_folders, with_lock};
use softverbs_os::mapping::max_file_len;
use softverbs_proto::verbs::Counter;
use softverbs_wire::Mtu;

use super::meter::{Carrier, Reading};

const FOLDER: &str = "counters";
/// Nothing tells us when a network namespace ends. Beyond this many, the oldest files are removed.
const MAX_FILES: usize = 1024;

/// One port's counts by name: those below, and those of each `Counter`, `Discard` and CM message.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortCounts(BTreeMap<String, u64>);

impl PortCounts {
    /// Payloads, without headers.
    pub const BYTES_SENT: &str = "bytes_sent";
    pub const BYTES_RECEIVED: &str = "bytes_received";
    pub const LINK_DOWNED: &str = "link_downed";
    /// 1 from when the first process has seen the port go down until one sees it up.
    const IS_DOWN: &str = "is_down";
    const CLEARED: &str = "cleared/";

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// What a management datagram shows of the counter `name`, which has reached `total` in all.
    pub fn since_cleared(&self, name: &str, total: u64) -> u64 {
        total.saturating_sub(self.get(&format!("{}{name}", Self::CLEARED)))
    }

    /// From now on [`Self::since_cleared`] counts from `total`.
    pub fn clear(&mut self, name: &str, total: u64) {
        self.0.insert(format!("{}{name}", Self::CLEARED), total);
    }

    pub fn add(&mut self, name: &str, more: u64) {
        match self.0.get_mut(name) {
            Some(count) => *count = count.wrapping_add(more),
            None if more > 0 => drop(self.0.insert(name.into(), more)),
            None => {}
        }
    }

    /// Adds what one QP has counted while its path had this carrier and MTU.
    pub(super) fn add_reading(&mut self, new: &Reading, carrier: Carrier, mtu: Option<Mtu>) {
        let [ring, direct, roce, iwarp] = new.rows();
        let (read, served) = (new.get(Counter::BytesRead), new.get(Counter::BytesServed));
        // A local message leaves the port and comes back to it, as in an adapter's loopback. The
        // requester answers for both directions if the target takes no part.
        let is_local = carrier == Carrier::Ring;
        let local_arrivals =
            ring.bytes_received + direct.bytes_sent + if is_local { served } else { 0 };
        let (read, served) = if is_local { (0, 0) } else { (read, served) };
        // A Read that is counted as a request just after this reading makes the difference wrap,
        // and the next reading puts that right.
        let sent =
            (ring.bytes_sent + roce.bytes_sent + iwarp.bytes_sent + served).wrapping_sub(read);
        let received = local_arrivals + roce.bytes_received + iwarp.bytes_received + read;
        self.add(Self::BYTES_SENT, sent);
        self.add(Self::BYTES_RECEIVED, received);
        Counter::ALL.iter().for_each(|&counter| self.add(counter.name(), new.get(counter)));

        // Only RoCE's packets are counted as they go. The rest are those that RoCE would have needed.
        let packets = |messages: u64, bytes: u64| {
            let mtu = mtu.map_or(u64::MAX, |mtu| mtu.bytes().into());
            messages.max(1) * bytes.div_ceil(messages.max(1)).div_ceil(mtu).max(messages.min(1))
        };
        let (read, served) = if carrier == Carrier::Iwarp { (read, served) } else { (0, 0) };
        let requested = (ring.bytes_sent + iwarp.bytes_sent).saturating_sub(read);
        let requests = packets(ring.messages_sent + iwarp.messages_sent, requested);
        let messages = ring.messages_received + direct.messages_sent + iwarp.messages_received;
        let arrivals = packets(messages, local_arrivals + iwarp.bytes_received);
        self.add(Counter::PacketsSent.name(), requests + packets(0, served));
        self.add(Counter::PacketsReceived.name(), arrivals + packets(0, read));
    }

    /// Every process of the host sees the port go down, and only the first counts it.
    pub(super) fn note_state(&mut self, is_down: bool) {
        let was_down = self.0.insert(Self::IS_DOWN.into(), is_down.into()) == Some(1);
        self.add(Self::LINK_DOWNED, (is_down && !was_down).into());
    }
}

/// The counts of one device, by port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostCounts(BTreeMap<u8, PortCounts>);

impl HostCounts {
    /// What this user's processes in this network namespace have saved for the device.
    pub fn load(settings: &Settings) -> io::Result<Self> {
        let Some(path) = saved_file(settings) else { return Ok(Self::default()) };
        let file = File::open(path)?;
        with_lock(&file, || Self::read(&file))
    }

    /// The time since they last saved anything for it.
    pub fn age(settings: &Settings) -> Option<Duration> {
        fs::metadata(saved_file(settings)?).ok()?.modified().ok()?.elapsed().ok()
    }

    pub fn port(&self, port: u8) -> PortCounts {
        self.0.get(&port).cloned().unwrap_or_default()
    }

    /// Changes what is saved for one port.
    pub fn update_port(
        settings: &Settings,
        port: u8,
        change: impl FnOnce(&mut PortCounts),
    ) -> io::Result<()> {
        Self::update(&file_name(settings), |counts| change(counts.port_mut(port)))
    }

    pub(super) fn port_mut(&mut self, port: u8) -> &mut PortCounts {
        self.0.entry(port).or_default()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.values().all(|port| port.0.is_empty())
    }

    pub(super) fn add(&mut self, more: &Self) {
        for (&port, counts) in &more.0 {
            counts.0.iter().for_each(|(name, &count)| self.port_mut(port).add(name, count));
        }
    }

    /// Counts begin at zero when the machine starts, and in a file that has been damaged.
    fn read(mut file: &File) -> io::Result<Self> {
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let is_old = file.metadata()?.modified()?.elapsed().is_ok_and(|age| age > uptime);
        let mut json = Vec::new();
        file.read_to_end(&mut json)?;
        Ok(serde_json::from_slice(&json).ok().filter(|_| !is_old).unwrap_or_default())
    }

    /// Changes the file of this `name`.
    pub(super) fn update(name: &str, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        let in_place = |place: PathBuf| private_folder(private_folder(place)?.join(FOLDER));
        let folder = places().find_map(|place| in_place(place).ok());
        let folder = folder.ok_or(io::ErrorKind::PermissionDenied)?;
        let mut options = OpenOptions::new();
        let file =
            options.read(true).write(true).create(true).mode(0o600).open(folder.join(name))?;
        let old_len = with_lock(&file, || {
            let (mut counts, old_len) = (Self::read(&file)?, file.metadata()?.len() as usize);
            change(&mut counts);
            // One write replaces it all, so that a process which is killed leaves nothing half done.
            let json = format!("{:old_len$}", serde_json::to_string(&counts)?);
            if json.len() > max_file_len() {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            file.write_all_at(json.as_bytes(), 0).map(|()| old_len)
        })?;
        if old_len == 0 {
            let _ = remove_oldest(&folder);
        }
        Ok(())
    }
}

/// A cluster's hosts leave nothing in the machine's folders.
fn places() -> impl Iterator<Item = PathBuf> {
    let on_host = Path::new(cluster::FOLDER).exists().then(|| cluster::HOST_STATE.into());
    on_host.into_iter().chain(user_folders())
}

fn saved_file(settings: &Settings) -> Option<PathBuf> {
    let name = Path::new(FOLDER).join(file_name(settings));
    let mut in_use = places().filter(|place| place.join(&name).exists());
    in_use.find_map(|place| private_folder(place).ok()).map(|place| place.join(&name))
}

pub(super) fn file_name(settings: &Settings) -> String {
    format!("{}+{}+{}", network_namespace(), settings.fabric, settings.name)
}

fn remove_oldest(folder: &Path) -> io::Result<()> {
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().collect();
    if files.len() > MAX_FILES {
        files.sort_by_cached_key(|file| {
            file.metadata().and_then(|it| it.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
        });
        files[..MAX_FILES / 4].iter().for_each(|file| _ = fs::remove_file(file.path()));
    }
    Ok(())
}
