//! The counters of one device in one process, and the meters that it lends to its QPs.

use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::ArcSwapOption;
use softverbs_config::Settings;
use softverbs_os::mapping::{Mapping, grow, unshrinkable_file};
use softverbs_os::{Epoch, Fd, lock};
use softverbs_proto::verbs::Discard;
use softverbs_wire::Mtu;

use super::meter::{Carrier, Meter, Reading, Traffic};
use super::ports::{self, HostCounts};
use super::table::{Congestion, EVENTS, Events, Reported, Table, Totals};

#[derive(Debug)]
enum Home {
    Heap(Box<Meter>),
    Table(Arc<Mapping<Table>>),
}

/// A meter that one QP after another uses.
#[derive(Debug)]
struct Slot {
    index: usize,
    home: Home,
    credit: Mutex<Credit>,
}

/// Which port a meter's counts go to, and how much of them has gone.
#[derive(Debug)]
struct Credit {
    so_far: Reading,
    port: u8,
    /// `None` if each message is one packet.
    mtu: Option<Mtu>,
}

impl Slot {
    fn meter(&self) -> &Meter {
        match &self.home {
            Home::Heap(meter) => meter,
            Home::Table(table) => &table.meters[self.index],
        }
    }

    fn credit_to(&self, counts: &mut HostCounts) {
        let (now, mut credit) = (self.meter().read(), lock(&self.credit));
        if now != credit.so_far {
            let new = now - std::mem::replace(&mut credit.so_far, now);
            counts.port_mut(credit.port).add_reading(&new, self.meter().carrier(), credit.mtu);
        }
    }
}

#[derive(Debug)]
struct State {
    slots: Vec<Arc<Slot>>,
    free: Vec<Arc<Slot>>,
    /// The sums of the meters that are no longer among the slots.
    earlier: Reading,
    /// What the host's file has yet to be told.
    unsaved: HostCounts,
    credited_events: [u64; EVENTS],
}

#[derive(Debug)]
pub struct Counters {
    epoch: Epoch,
    pub(super) settings: Arc<Settings>,
    /// The name of the host's file. The process may move to another network namespace later.
    host_file: OnceLock<String>,
    /// Under `--counters`, where the counts lie.
    pub(super) table: ArcSwapOption<Mapping<Table>>,
    events: Events,
    state: Mutex<State>,
    /// Held while the counts are on their way to the host's file.
    saving: Mutex<()>,
    pub(super) reported: Mutex<Reported>,
}

impl Counters {
    pub fn new(settings: &Arc<Settings>) -> Arc<Self> {
        let (slots, free, unsaved) = Default::default();
        let (earlier, credited_events) = (Reading::ZERO, [0; _]);
        Arc::new(Self {
            epoch: Epoch::current(),
            settings: Arc::clone(settings),
            host_file: OnceLock::new(),
            table: ArcSwapOption::empty(),
            events: Events::new(),
            state: Mutex::new(State { slots, free, earlier, unsaved, credited_events }),
            saving: Mutex::default(),
            reported: Mutex::new(Reported::NOTHING),
        })
    }

    /// The packets dropped for `reason`.
    pub fn discarded(&self, reason: Discard) -> u64 {
        self.events.0[reason as usize].load(Relaxed)
    }

    /// The messages of all QPs, past and present, that `carrier` carried.
    pub fn traffic(&self, carrier: Carrier) -> Traffic {
        self.all_traffic()[carrier as usize]
    }

    pub fn all_traffic(&self) -> [Traffic; Carrier::ALL.len()] {
        self.totals().reading.traffic()
    }

    /// The requests that were sent, and those that were carried out, in rings of QPs' own.
    pub fn promoted(&self) -> [u64; 2] {
        self.totals().reading.promoted()
    }

    pub(super) fn totals(&self) -> Totals {
        let state = lock(&self.state);
        let reading = state.slots.iter().fold(state.earlier, |sum, it| sum + it.meter().read());
        Totals { reading, events: self.events.read() }
    }

    #[cold]
    pub fn discard(&self, reason: Discard) {
        self.discard_many(reason, 1);
    }

    #[cold]
    pub fn discard_many(&self, reason: Discard, count: u64) {
        self.count_events(reason as usize, count);
    }

    pub fn congestion(&self, what: Congestion) -> u64 {
        self.events.0[what.index()].load(Relaxed)
    }

    #[cold]
    pub fn count_congestion(&self, what: Congestion) {
        self.count_events(what.index(), 1);
    }

    fn count_events(&self, index: usize, count: u64) {
        self.events.0[index].fetch_add(count, Relaxed);
        self.table.load().iter().for_each(|it| _ = it.events.0[index].fetch_add(count, Relaxed));
    }

    /// Counts one of something that belongs to a port and to no QP.
    pub fn count_on_port(&self, port: u8, name: &str) {
        lock(&self.state).unsaved.port_mut(port).add(name, 1);
    }

    /// A meter for a new QP.
    pub fn lend_meter(self: &Arc<Self>) -> LentMeter {
        let mut state = lock(&self.state);
        let slot = state.free.pop().unwrap_or_else(|| {
            let index = state.slots.len();
            let table = self.table.load_full().filter(|table| index < table.meters.len());
            table.iter().for_each(|table| table.used.store(index + 1, Relaxed));
            let home = table.map_or_else(|| Home::Heap(Box::default()), Home::Table);
            let credit = Mutex::new(Credit { so_far: Reading::ZERO, port: 1, mtu: None });
            state.slots.push(Arc::new(Slot { index, home, credit }));
            Arc::clone(&state.slots[index])
        });
        let meter = slot.meter();
        meter.switch_to(Carrier::Ring);
        let (meter, at_start) = (meter.into(), meter.read().rows());
        LentMeter { meter, loan: Arc::new(Loan { counters: Arc::clone(self), slot, at_start }) }
    }

    /// Moves the counts to a new table in shared memory, whose file it returns. There must be no QP.
    pub(super) fn share(&self) -> io::Result<Fd> {
        let file = unshrinkable_file("softverbs-counters")?;
        grow(&file, size_of::<Table>())?;
        let (table, totals) = (Mapping::<Table>::inheritable(&file)?, self.totals());
        table.base.store(&totals);
        table.reported.store(&lock(&self.reported));
        let mut state = lock(&self.state);
        (state.slots, state.free, state.earlier) = (Vec::new(), Vec::new(), totals.reading);
        self.table.store(Some(Arc::new(table)));
        Ok(file)
    }

    /// Settles which host the counts belong to.
    pub fn join_host(&self) -> &str {
        self.host_file.get_or_init(|| ports::file_name(&self.settings))
    }

    /// Adds what is new to the host's counters, and returns whether there was anything. What cannot
    /// be saved is kept for the next time.
    pub fn save(&self) -> bool {
        let _saving = lock(&self.saving);
        let news = self.take_news();
        if news.is_empty() {
            return false;
        }
        let saved = HostCounts::update(self.join_host(), |counts| counts.add(&news));
        saved.inspect_err(|_| lock(&self.state).unsaved.add(&news)).is_ok()
    }

    fn take_news(&self) -> HostCounts {
        let State { slots, unsaved, credited_events, .. } = &mut *lock(&self.state);
        slots.iter().for_each(|slot| slot.credit_to(unsaved));
        // A packet may be dropped before its port is known, so the first port has them all.
        for ((name, now), credited) in Events::names().zip(self.events.read()).zip(credited_events)
        {
            unsaved.port_mut(1).add(name, now - std::mem::replace(credited, now));
        }
        std::mem::take(unsaved)
    }

    /// How many QPs there have been at once, on which the cost of [`Self::save`] depends.
    pub fn meter_count(&self) -> usize {
        lock(&self.state).slots.len()
    }

    /// This process has seen a port go down or come up.
    pub fn note_port_state(&self, port: u8, is_down: bool) {
        let _ = HostCounts::update(self.join_host(), |it| it.port_mut(port).note_state(is_down));
    }
}

#[derive(Debug)]
struct Loan {
    counters: Arc<Counters>,
    slot: Arc<Slot>,
    at_start: [Traffic; Carrier::ALL.len()],
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.counters.epoch.is_inherited() {
            let State { slots, free, unsaved, .. } = &mut *lock(&self.counters.state);
            self.slot.credit_to(unsaved);
            if slots.get(self.slot.index).is_some_and(|slot| Arc::ptr_eq(slot, &self.slot)) {
                free.push(Arc::clone(&self.slot));
            }
        }
    }
}

/// A QP's meter, which goes back to the device when its last copy is dropped.
#[derive(Clone, Debug)]
pub struct LentMeter {
    /// That of the loan's slot, one load away for the data path.
    meter: NonNull<Meter>,
    loan: Arc<Loan>,
}

// SAFETY: the pointer is a shared reference to atomics, which the loan keeps in place.
unsafe impl Send for LentMeter {}
// SAFETY: as above.
unsafe impl Sync for LentMeter {}

impl Deref for LentMeter {
    type Target = Meter;

    #[inline]
    fn deref(&self) -> &Meter {
        // SAFETY: the loan holds the box or the mapping in which the meter lies.
        unsafe { self.meter.as_ref() }
    }
}

impl LentMeter {
    /// What this QP has sent and received, by carrier.
    pub fn traffic(&self) -> [Traffic; Carrier::ALL.len()] {
        self.read().traffic_since(&self.loan.at_start)
    }

    /// Says which port the QP uses from now on, and at what MTU it cuts its messages.
    pub fn set_path(&self, port: u8, mtu: Option<Mtu>) {
        let Loan { counters, slot, .. } = &*self.loan;
        slot.credit_to(&mut lock(&counters.state).unsaved);
        let mut credit = lock(&slot.credit);
        (credit.port, credit.mtu) = (port.max(1), mtu);
    }

    /// The QP has migrated.
    pub fn move_to_port(&self, port: u8) {
        let mtu = lock(&self.loan.slot.credit).mtu;
        self.set_path(port, mtu);
    }
}

#[cfg(test)]
mod tests {
    use softverbs_proto::verbs::{Counter, Queue};

    use super::*;
    use crate::PortCounts;

    #[test]
    fn a_direct_request_is_counted_once_and_outlives_its_qp() {
        let counters = Counters::new(&Arc::default());
        let meter = counters.lend_meter();
        meter.count_direct(100);
        meter.count(Queue::Send, 1, 100);
        meter.count(Queue::Send, 1, 7);
        drop(meter);
        let sent = |bytes_sent| Traffic { messages_sent: 1, bytes_sent, ..Traffic::default() };
        assert_eq!(counters.traffic(Carrier::Ring), sent(7));
        assert_eq!(counters.traffic(Carrier::Direct), sent(100));
        assert_eq!(counters.lend_meter().traffic(), [Traffic::default(); 4]);
        assert_eq!(counters.meter_count(), 1);
    }

    #[test]
    fn a_read_arrives_at_the_port_that_its_qp_had() {
        let counters = Counters::new(&Arc::default());
        let meter = counters.lend_meter();
        meter.switch_to(Carrier::Iwarp);
        for (port, len) in [(2, 3000), (1, 8)] {
            meter.set_path(port, Some(Mtu::B1024));
            meter.count(Queue::Send, 1, len);
            meter.add(Counter::BytesRead, len);
        }
        let second = counters.take_news().port(2);
        let names = [PortCounts::BYTES_SENT, PortCounts::BYTES_RECEIVED, "sent_pkts", "rcvd_pkts"];
        assert_eq!(names.map(|name| second.get(name)), [0, 3000, 1, 3]);
        assert!(counters.take_news().is_empty());
    }
}
