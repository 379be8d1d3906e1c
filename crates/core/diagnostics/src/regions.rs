//! What `--strict` and `--shake` remember of a C program's regions, and of the memory that it has
//! given up under them.
//!
//! A block that stays in the heap is handed out again, and a key that is used for its next owner works
//! on an adapter too. So that a use of the freed block can be told from that, a block with a region in
//! it goes back to the allocator only when the region is deregistered.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use softverbs_memory::Keys;
use softverbs_os::{self as os, PerProcess};
use softverbs_proto::verbs::Place;
use softverbs_report::explain::{self, Frames, Trace};
use softverbs_wire::Key;

/// How many of the latest losses of pages are remembered.
const LOSSES_KEPT: usize = 1024;
/// Beyond this, freed blocks go back to the allocator at once.
const MAX_KEPT_BYTES: usize = 256 << 20;
/// The lock of the losses is only tried, since its holder may be the thread that a signal handler has
/// interrupted.
const LOCK_ATTEMPTS: u32 = 1000;

static REGIONS: PerProcess<RwLock<Regions>> = PerProcess::new();
/// Made with the first region. As a static it would count towards every program's locked memory.
static LOSSES: OnceLock<Mutex<Vec<Loss>>> = OnceLock::new();
static LOSS_COUNT: AtomicU64 = AtomicU64::new(0);
static KEPT_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A device's table of keys, and an L_Key in it.
type RegionId = (usize, Key);

#[derive(Default)]
struct Regions {
    by_id: HashMap<RegionId, Arc<Record>>,
    by_start: BTreeMap<(usize, usize, u32), Arc<Record>>,
}

/// How a program has registered a region.
#[derive(Clone, Debug, Default)]
pub struct Registered {
    pub addresses: Range<usize>,
    pub iova: u64,
    pub has_relaxed_ordering: bool,
}

#[derive(Debug)]
struct Record {
    registered: Registered,
    /// How many losses there had been when the region was registered. Those do not concern it.
    losses_before: u64,
    freed: OnceLock<Arc<FreedBlock>>,
}

/// A call has taken the pages at these addresses from some region.
struct Loss {
    serial: u64,
    range: Range<usize>,
    frames: Frames,
}

/// A block that the program has freed, and the allocator has yet to get.
#[derive(Debug)]
struct FreedBlock {
    range: Range<usize>,
    call: Trace,
}

impl Drop for FreedBlock {
    fn drop(&mut self) {
        KEPT_BYTES.fetch_sub(self.range.len(), Relaxed);
        // SAFETY: the program has passed the block to `free`, and nobody has freed it since.
        unsafe { libc::free(std::ptr::with_exposed_provenance_mut(self.range.start)) };
    }
}

/// Keeps a region on record until it is dropped.
#[derive(Debug)]
pub struct RegionEntry {
    id: RegionId,
    /// It is dropped after the lock has been released, since that may call `free`.
    record: Arc<Record>,
}

fn id_of(keys: &Keys, lkey: Key) -> RegionId {
    (std::ptr::from_ref(keys).addr(), lkey)
}

fn find(keys: &Keys, lkey: Key) -> Option<Arc<Record>> {
    let regions = REGIONS.get().read().unwrap_or_else(PoisonError::into_inner);
    regions.by_id.get(&id_of(keys, lkey)).cloned()
}

impl RegionEntry {
    pub fn new(keys: &Keys, lkey: Key, registered: Registered) -> Self {
        let none = || Loss { serial: 0, range: 0..0, frames: Frames::NONE };
        LOSSES.get_or_init(|| Mutex::new(std::iter::repeat_with(none).take(LOSSES_KEPT).collect()));
        let (losses_before, freed) = (LOSS_COUNT.load(Relaxed), OnceLock::new());
        let record = Arc::new(Record { registered, losses_before, freed });
        let entry = Self { id: id_of(keys, lkey), record };
        let mut regions = REGIONS.get().write().unwrap_or_else(PoisonError::into_inner);
        regions.by_id.insert(entry.id, Arc::clone(&entry.record));
        regions.by_start.insert(entry.position(), Arc::clone(&entry.record));
        drop(regions);
        entry
    }

    fn position(&self) -> (usize, usize, u32) {
        (self.record.registered.addresses.start, self.id.0, self.id.1.0)
    }
}

impl Drop for RegionEntry {
    fn drop(&mut self) {
        let mut regions = REGIONS.get().write().unwrap_or_else(PoisonError::into_inner);
        regions.by_id.remove(&self.id);
        regions.by_start.remove(&self.position());
    }
}

pub fn has_relaxed_ordering(keys: &Keys, lkey: Key) -> bool {
    find(keys, lkey).is_some_and(|record| record.registered.has_relaxed_ordering)
}

fn lock_losses() -> Option<MutexGuard<'static, Vec<Loss>>> {
    let losses = LOSSES.get()?;
    (0..LOCK_ATTEMPTS).find_map(|_| {
        os::try_lock(losses).or_else(|| {
            os::sched::yield_now();
            None
        })
    })
}

/// The current call takes the pages in `range` from a region. This allocates nothing.
pub fn note_loss(range: Range<usize>) {
    if explain::is_strict() {
        let frames = Frames::here();
        if let Some(mut losses) = lock_losses() {
            let serial = LOSS_COUNT.fetch_add(1, Relaxed);
            losses[serial as usize % LOSSES_KEPT] = Loss { serial, range, frames };
        }
    }
}

/// Takes charge of a block that the program is freeing, if a region lies in it. Returns whether so.
///
/// # Safety
///
/// `range` must be a live block of `malloc`, which the caller leaves alone if this returns `true`.
pub unsafe fn keep_freed_block(range: Range<usize>) -> bool {
    // This thread may hold the lock itself, and be freeing a node of one of the maps.
    let Ok(regions) = REGIONS.get().try_read() else { return false };
    let starting = regions.by_start.range((range.start, 0, 0)..(range.end, 0, 0));
    let within = starting.map(|(_, it)| it).filter(|it| it.registered.addresses.end <= range.end);
    if within.clone().any(|record| record.freed.get().is_some()) {
        // It is being freed twice.
        return true;
    }
    if within.clone().next().is_none() || KEPT_BYTES.load(Relaxed) + range.len() > MAX_KEPT_BYTES {
        return false;
    }
    KEPT_BYTES.fetch_add(range.len(), Relaxed);
    let block = Arc::new(FreedBlock { range: range.clone(), call: Trace::here() });
    within.for_each(|record| _ = record.freed.set(Arc::clone(&block)));
    true
}

/// The call by which the program has given up any of the `len` bytes at `place`, whose key is an L_Key.
pub fn given_up(keys: &Keys, place: &Place, len: u64) -> Option<Trace> {
    let record = find(keys, place.key).filter(|_| len > 0)?;
    if let Some(block) = record.freed.get() {
        return Some(block.call.clone());
    }
    let Registered { addresses, iova, .. } = &record.registered;
    let start = addresses.start.checked_add(place.addr.checked_sub(*iova)? as usize)?;
    let end = start.saturating_add(len as usize).min(addresses.end);
    let concerns = |loss: &&Loss| {
        loss.serial >= record.losses_before && loss.range.start < end && start < loss.range.end
    };
    let losses = keys.was_changed(place.key).then(lock_losses)??;
    let frames = losses.iter().filter(concerns).min_by_key(|loss| loss.serial)?.frames;
    drop(losses);
    Some(frames.into())
}
