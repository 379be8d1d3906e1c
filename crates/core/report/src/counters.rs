//! What a device has done, and what it has dropped.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustix::fs::{self, Mode, OFlags};
use serde::{Deserialize, Serialize};
use slab::Slab;
use softverbs_os::{self as os, Fd, lock};
use softverbs_proto::verbs::{Discard, Queue};

use crate::{Error, Result};

/// What carried a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// Shared memory.
    Ring,
    /// A copy between two address spaces, in which the target takes no part and counts nothing.
    Direct,
    Roce,
    Iwarp,
}

impl Carrier {
    pub const ALL: [Self; 4] = [Self::Ring, Self::Direct, Self::Roce, Self::Iwarp];

    pub const fn name(self) -> &'static str {
        ["ring", "direct", "roce", "iwarp"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Send requests that succeeded, Reads and atomics among them.
    pub messages_sent: u64,
    pub bytes_sent: u64,
    /// Sends and Writes that were placed.
    pub messages_received: u64,
    pub bytes_received: u64,
}

/// What RoCEv2's congestion control counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Congestion {
    /// A packet has arrived with the mark "congestion experienced".
    Marked,
    CnpSent,
    /// A congestion notification has slowed a QP down.
    CnpHandled,
}

impl Congestion {
    pub const ALL: [Self; 3] = [Self::Marked, Self::CnpSent, Self::CnpHandled];

    /// The name that adapters give the counter in `hw_counters`.
    pub const fn name(self) -> &'static str {
        ["np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled"][self as usize]
    }
}

/// The fields of [`Traffic`], in order.
const FIELDS: [&str; 4] = ["messages_sent", "bytes_sent", "messages_received", "bytes_received"];

type Table<T> = [[T; FIELDS.len()]; Carrier::ALL.len()];

fn traffic_of(table: Table<u64>) -> [Traffic; Carrier::ALL.len()] {
    table.map(|[messages_sent, bytes_sent, messages_received, bytes_received]| Traffic {
        messages_sent,
        bytes_sent,
        messages_received,
        bytes_received,
    })
}

/// One QP's counts. Only the holder of the QP's lock writes them, so counting is a plain load and
/// store; they are atomic so that reading needs no lock.
#[derive(Debug, Default)]
pub struct Meter {
    carrier: AtomicU8,
    counts: Table<AtomicU64>,
    /// Of the requests of [`Carrier::Ring`], those that were sent and carried out in a ring of the QP's own.
    promoted: [AtomicU64; 2],
}

impl Meter {
    /// Says what carries the QP's messages from now on.
    #[inline]
    pub fn switch_to(&self, carrier: Carrier) {
        self.carrier.store(carrier as u8, Relaxed);
    }

    #[inline]
    pub fn count(&self, queue: Queue, messages: u64, bytes: u64) {
        self.add(usize::from(self.carrier.load(Relaxed)), queue, messages, bytes);
    }

    /// The bytes of the requests that have completed, by either route of shared memory.
    #[inline]
    pub fn local_bytes_sent(&self) -> u64 {
        self.counts[Carrier::Ring as usize][1].load(Relaxed)
    }

    /// Notes that a request of the ring, which is counted when it completes, went directly.
    #[inline]
    pub fn count_direct(&self, bytes: u64) {
        self.add(Carrier::Direct as usize, Queue::Send, 1, bytes);
    }

    /// Notes that requests of the ring, in one direction, went by a ring of the QP's own.
    #[inline]
    pub fn count_promoted(&self, queue: Queue, requests: u64) {
        let count = &self.promoted[queue as usize];
        count.store(count.load(Relaxed).wrapping_add(requests), Relaxed);
    }

    #[inline]
    fn add(&self, carrier: usize, queue: Queue, messages: u64, bytes: u64) {
        let row = &self.counts[carrier % Carrier::ALL.len()];
        let pair = if queue == Queue::Send { &row[..2] } else { &row[2..] };
        for (count, more) in pair.iter().zip([messages, bytes]) {
            count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
        }
    }

    pub fn messages_sent(&self) -> u64 {
        self.counts.iter().fold(0, |sum, row| sum.wrapping_add(row[0].load(Relaxed)))
    }

    pub fn carrier(&self) -> Carrier {
        Carrier::ALL[usize::from(self.carrier.load(Relaxed))]
    }

    pub fn traffic(&self) -> [Traffic; Carrier::ALL.len()] {
        let mut sums = Table::default();
        self.add_to(&mut sums);
        traffic_of(sums)
    }

    fn add_to(&self, sums: &mut Table<u64>) {
        let mut counts = self.counts.each_ref().map(|row| row.each_ref().map(|n| n.load(Relaxed)));
        let [ring, direct, ..] = &mut counts;
        ring.iter_mut().zip(direct).for_each(|(ring, direct)| *ring = ring.saturating_sub(*direct));
        sums.as_flattened_mut()
            .iter_mut()
            .zip(counts.as_flattened())
            .for_each(|(sum, n)| *sum += n);
    }
}

#[derive(Debug, Default)]
struct Meters {
    live: Slab<Arc<Meter>>,
    /// The sums of the QPs that are gone.
    retired: Table<u64>,
    retired_promoted: [u64; 2],
}

/// What the counters file has been told so far.
#[derive(Debug, Default)]
struct Reported {
    traffic: Table<u64>,
    promoted: [u64; 2],
    discards: [u64; Discard::ALL.len()],
    congestion: [u64; Congestion::ALL.len()],
}

#[derive(Debug, Default)]
pub struct Counters {
    discards: [AtomicU64; Discard::ALL.len()],
    congestion: [AtomicU64; Congestion::ALL.len()],
    meters: Mutex<Meters>,
    reported: Mutex<Reported>,
}

impl Counters {
    /// The packets dropped for `reason`.
    pub fn discarded(&self, reason: Discard) -> u64 {
        self.discards[reason as usize].load(Relaxed)
    }

    /// The messages of all QPs, past and present, that `carrier` carried.
    pub fn traffic(&self, carrier: Carrier) -> Traffic {
        self.all_traffic()[carrier as usize]
    }

    pub fn all_traffic(&self) -> [Traffic; Carrier::ALL.len()] {
        traffic_of(self.sums())
    }

    fn sums(&self) -> Table<u64> {
        let meters = lock(&self.meters);
        let mut sums = meters.retired;
        meters.live.iter().for_each(|(_, meter)| meter.add_to(&mut sums));
        sums
    }

    /// The requests that were sent, and those that were carried out, in rings of QPs' own.
    pub fn promoted(&self) -> [u64; 2] {
        let meters = lock(&self.meters);
        let live = |at: usize| meters.live.iter().map(move |(_, it)| it.promoted[at].load(Relaxed));
        std::array::from_fn(|at| meters.retired_promoted[at] + live(at).sum::<u64>())
    }

    #[cold]
    pub fn discard(&self, reason: Discard) {
        self.discard_many(reason, 1);
    }

    #[cold]
    pub fn discard_many(&self, reason: Discard, count: u64) {
        self.discards[reason as usize].fetch_add(count, Relaxed);
    }

    pub fn congestion(&self, what: Congestion) -> u64 {
        self.congestion[what as usize].load(Relaxed)
    }

    #[cold]
    pub fn count_congestion(&self, what: Congestion) {
        self.congestion[what as usize].fetch_add(1, Relaxed);
    }

    /// A meter for a new QP, and the number by which to retire it.
    pub fn new_meter(&self) -> (Arc<Meter>, usize) {
        let meter = Arc::<Meter>::default();
        (Arc::clone(&meter), lock(&self.meters).live.insert(meter))
    }

    pub fn retire(&self, number: usize) {
        let Meters { live, retired, retired_promoted } = &mut *lock(&self.meters);
        let meter = live.remove(number);
        meter.add_to(retired);
        retired_promoted
            .iter_mut()
            .zip(&meter.promoted)
            .for_each(|(sum, n)| *sum += n.load(Relaxed));
    }

    /// One line of JSON with what has happened since the last, unless nothing has.
    fn news(&self, reported: &mut Reported) -> Option<String> {
        let Reported { traffic, promoted, discards, congestion } = reported;
        let mut any = false;
        let mut member = |name: &str, now: u64, reported: &mut u64| {
            let more = now.saturating_sub(*reported);
            *reported += more;
            any |= more > 0;
            format!(r#""{name}":{more}"#)
        };
        let mut line = format!(r#"{{"pid":{}"#, std::process::id());
        for ((carrier, now), reported) in Carrier::ALL.iter().zip(self.sums()).zip(traffic) {
            let row: [_; FIELDS.len()] =
                std::array::from_fn(|i| member(FIELDS[i], now[i], &mut reported[i]));
            line += &format!(r#","{}":{{{}}}"#, carrier.name(), row.join(","));
        }
        let [sent, served] = self.promoted();
        let sent = member("requests_sent", sent, &mut promoted[0]);
        let served = member("requests_served", served, &mut promoted[1]);
        line += &format!(r#","promoted":{{{sent},{served}}}"#);
        let congestion = Congestion::ALL
            .map(|what| member(what.name(), self.congestion(what), &mut congestion[what as usize]));
        line += &format!(r#","congestion":{{{}}}"#, congestion.join(","));
        let dropped = Discard::ALL.map(|reason| {
            member(reason.name(), self.discarded(reason), &mut discards[reason as usize])
        });
        any.then(|| format!("{line},\"dropped\":{{{}}}}}\n", dropped.join(",")))
    }

    /// Appends the news to a file, by one write, since many processes may share it. The file is
    /// opened unless it is `open_already`.
    fn report(&self, path: &Path, open_already: Option<&Fd>) {
        // Held until the line is written, or a thread that exits would find no news and cut it off.
        let reported = &mut *lock(&self.reported);
        let Some(line) = self.news(reported) else { return };
        let write = |file: &Fd| Ok(os::append(file, line.as_bytes())?);
        let written: io::Result<_> = open_already.map_or_else(|| write(&open(path)?), write);
        if let Err(error) = written {
            os::warn(format_args!("cannot write the counters to {}: {error}", path.display()));
        }
    }
}

pub(crate) fn open(path: &Path) -> io::Result<Fd> {
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(Fd::open(|| fs::open(path, flags, Mode::from_raw_mode(0o666)))?)
}

/// The file of `--counters`. It is kept open, since a change of user or root may put its path out
/// of reach.
pub struct CountersFile(Box<Path>, Option<Fd>);

impl CountersFile {
    pub fn open(path: &Path) -> Self {
        Self(path.into(), open(path).ok())
    }

    /// Creates the file if need be, so that a bad path is found before the program runs.
    pub fn prepare(path: &Path) -> Result<()> {
        open(path).map(drop).map_err(Error::os("open the counters file"))
    }

    /// Appends what has been counted since the last line.
    pub fn append(&self, counters: &Counters) {
        counters.report(&self.0, self.1.as_ref());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_direct_request_is_counted_once_and_outlives_its_qp() {
        let counters = Counters::default();
        let (meter, number) = counters.new_meter();
        meter.count_direct(100);
        meter.count(Queue::Send, 1, 100);
        meter.count(Queue::Send, 1, 7);
        counters.retire(number);
        let sent = |bytes_sent| Traffic { messages_sent: 1, bytes_sent, ..Traffic::default() };
        assert_eq!(counters.traffic(Carrier::Ring), sent(7));
        assert_eq!(counters.traffic(Carrier::Direct), sent(100));
    }

    #[test]
    fn each_line_holds_only_what_is_new() {
        let counters = Counters::default();
        let (meter, _) = counters.new_meter();
        meter.switch_to(Carrier::Roce);
        for bytes in [5, 3] {
            assert_eq!(counters.news(&mut lock(&counters.reported)), None);
            meter.count(Queue::Receive, 1, bytes);
            let received = format!(r#""messages_received":1,"bytes_received":{bytes}}},"iwarp""#);
            assert!(counters.news(&mut lock(&counters.reported)).unwrap().contains(&received));
        }
    }

    #[test]
    fn a_report_waits_for_one_that_another_thread_has_begun() {
        let file = fs::memfd_create("counters", fs::MemfdFlags::CLOEXEC).unwrap();
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
        let (counters, start) = (Counters::default(), std::sync::Barrier::new(2));
        for _ in 0..500 {
            fs::ftruncate(&file, 0).unwrap();
            counters.discard(Discard::BadIcrc);
            let report = || {
                start.wait();
                counters.report(Path::new(&path), None);
                assert_ne!(fs::fstat(&file).unwrap().st_size, 0);
            };
            std::thread::scope(|scope| {
                scope.spawn(report);
                report();
            });
        }
    }
}
