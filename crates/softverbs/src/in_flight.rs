//! The in-flight table, which owns the memory of posted work requests while the device has it.
//!
//! A work queue has one slot for each request that it can hold, and the request's `wr_id` is the
//! slot's address. The table has no lock of its own: slots are filled under the lock that the back
//! end takes to post, and emptied under the one that it takes to poll.

use std::cell::UnsafeCell;
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::memory::Binding;
use crate::{Destination, Operation, Payload, Result, backend};

/// The address handle or the window that a request must keep alive, besides its payload.
pub enum Attachment {
    None,
    Destination(Destination),
    Binding(Box<Binding>),
}

impl Attachment {
    #[inline]
    pub fn handles(&self) -> backend::Handles<'_> {
        match self {
            Self::None => backend::Handles::None,
            Self::Destination(destination) => destination.handles(),
            Self::Binding(binding) => binding.handles(),
        }
    }
}

pub struct Entry {
    pub id: u64,
    pub operation: Operation,
    /// The program has asked for no completion unless it fails.
    pub is_quiet: bool,
    pub payload: Payload,
    pub attachment: Attachment,
}

impl Entry {
    /// Moves out all that it holds.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let attachment = mem::replace(&mut self.attachment, Attachment::None);
        Self { payload: mem::take(&mut self.payload), attachment, ..*self }
    }

    #[inline]
    pub fn holds_anything(&self) -> bool {
        !matches!((&self.payload, &self.attachment), (Payload::Empty, Attachment::None))
    }
}

/// A slot's state is 0 while it is free. Otherwise it is the request's serial number, from 1, above
/// this bit, which says that the device will not report the request's success.
const UNSIGNALLED: u64 = 1;

struct Slot {
    state: AtomicU64,
    /// Initialised while the state is not 0.
    entry: UnsafeCell<MaybeUninit<Entry>>,
    /// The address of the slot before it in the ring.
    previous: usize,
    /// The index of the one after it.
    next: u32,
}

impl Slot {
    /// # Safety
    ///
    /// The slot must be full, and no other thread be emptying it.
    #[inline]
    unsafe fn take(&self) -> Entry {
        // SAFETY: the caller's promise.
        let entry = unsafe { (*self.entry.get()).assume_init_read() };
        self.state.store(0, Release);
        entry
    }

    /// Like [`Self::take`]. The entry is moved, to `retire`, only if it holds anything after `visit`.
    ///
    /// # Safety
    ///
    /// As for [`Self::take`].
    #[inline(always)]
    unsafe fn empty(&self, visit: impl FnOnce(&mut Entry), retire: impl Fn(Entry)) {
        // SAFETY: the caller's promise.
        let entry = unsafe { (*self.entry.get()).assume_init_mut() };
        visit(entry);
        if entry.holds_anything() {
            // SAFETY: the caller's promise.
            retire(unsafe { self.take() });
        } else {
            self.state.store(0, Release);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if *self.state.get_mut() != 0 {
            // SAFETY: the state says that it is full.
            unsafe { self.entry.get_mut().assume_init_drop() };
        }
    }
}

/// Dropping it frees what it holds, so by then the device must be done with the queue, and no
/// completion queue may have one of its `wr_id`s.
pub struct InFlightTable {
    // Not a box, which would claim to be the only way to the slots.
    slots: Vec<Slot>,
    // Only the thread that is posting uses these.
    next: AtomicU32,
    serial: AtomicU64,
    /// How many requests in a row, up to now, the device will not report.
    unsignalled: AtomicU64,
}

// SAFETY: a slot's state hands its entry from one thread to another.
unsafe impl Sync for InFlightTable {}

/// A free slot.
pub struct FreeSlot<'a> {
    in_flight: &'a InFlightTable,
    slot: &'a Slot,
}

/// A slot that has been filled, and whose request the device may yet refuse.
pub struct FilledSlot<'a> {
    in_flight: &'a InFlightTable,
    slot: &'a Slot,
    pub is_signalled: bool,
}

impl InFlightTable {
    pub fn new(depth: u32) -> Self {
        let empty = |index| Slot {
            state: 0.into(),
            entry: MaybeUninit::uninit().into(),
            previous: 0,
            next: (index + 1) % depth,
        };
        let mut slots: Vec<Slot> = (0..depth).map(empty).collect();
        let (first, len) = (slots.as_mut_ptr(), slots.len());
        for (index, slot) in slots.iter_mut().enumerate() {
            slot.previous = first.wrapping_add((index + len - 1) % len).expose_provenance();
        }
        Self { slots, next: 0.into(), serial: 0.into(), unsignalled: 0.into() }
    }

    pub fn depth(&self) -> u32 {
        self.slots.len() as u32
    }

    /// The next slot of a queue whose work completes in order, if it is free.
    #[inline]
    pub fn next_in_ring(&self) -> Option<FreeSlot<'_>> {
        self.free_slot(self.next.load(Relaxed) as usize)
    }

    /// Any free slot. The receives of a shared queue complete in any order.
    #[inline]
    pub fn any(&self) -> Option<FreeSlot<'_>> {
        let next = self.next.load(Relaxed) as usize;
        self.free_slot(next)
            .or_else(|| (next..self.slots.len()).chain(0..next).find_map(|at| self.free_slot(at)))
    }

    #[inline]
    fn free_slot(&self, index: usize) -> Option<FreeSlot<'_>> {
        let slot = self.slots.get(index)?;
        (slot.state.load(Acquire) == 0).then_some(FreeSlot { in_flight: self, slot })
    }
}

impl<'a> FreeSlot<'a> {
    /// # Safety
    ///
    /// The caller must have been the table's only poster since it found the slot, and stay so until
    /// it has [committed](FilledSlot::commit) it.
    #[inline(always)]
    pub unsafe fn fill(self, entry: Entry) -> FilledSlot<'a> {
        let Self { in_flight, slot } = self;
        // Only a completion frees slots, so a full queue must always have one coming.
        let run = in_flight.unsignalled.load(Relaxed);
        // Reads and atomics are always signalled, because siw completes a later Send ahead of them.
        let is_signalled =
            !entry.is_quiet || run >= u64::from(in_flight.depth() / 2) || entry.operation.fetches();
        // SAFETY: the slot is free, and nobody else is filling it.
        unsafe { (*slot.entry.get()).write(entry) };
        let serial = in_flight.serial.load(Relaxed) + 1;
        slot.state.store(serial << 1 | u64::from(!is_signalled), Release);
        FilledSlot { in_flight, slot, is_signalled }
    }
}

impl FilledSlot<'_> {
    /// The request's `wr_id`, which is the address of its slot.
    #[inline]
    pub fn wr_id(&self) -> u64 {
        ptr::from_ref(self.slot).expose_provenance() as u64
    }

    /// # Safety
    ///
    /// The reference must not be used once the device has the request.
    #[inline]
    pub unsafe fn entry(&self) -> &Entry {
        // SAFETY: we filled it, and no completion can name it yet.
        unsafe { (*self.slot.entry.get()).assume_init_ref() }
    }

    /// Advances the table past the slot. If the device has refused the request, it frees the slot
    /// instead, and moves the entry back to `origin`.
    ///
    /// # Safety
    ///
    /// `outcome` must be the device's answer.
    #[inline]
    pub unsafe fn commit(self, outcome: Result<()>, origin: &mut Entry) -> Result<()> {
        // SAFETY: the caller's promise.
        if let Some(refused) = unsafe { self.settle(outcome.is_ok()) } {
            *origin = refused;
        }
        outcome
    }

    /// Like [`Self::commit`]. It returns the entry unless the request `is_posted`.
    ///
    /// # Safety
    ///
    /// `is_posted` must be the device's answer.
    #[inline(always)]
    pub unsafe fn settle(self, is_posted: bool) -> Option<Entry> {
        let Self { in_flight, slot, is_signalled } = self;
        if !is_posted {
            // SAFETY: we filled it, and no completion will name it.
            return Some(unsafe { slot.take() });
        }
        in_flight.next.store(slot.next, Relaxed);
        in_flight.serial.store(in_flight.serial.load(Relaxed) + 1, Relaxed);
        let run = if is_signalled { 0 } else { in_flight.unsignalled.load(Relaxed) + 1 };
        in_flight.unsignalled.store(run, Relaxed);
        None
    }
}

/// Empties the slot of a request that has completed, once `report` has taken what it wants of the entry.
/// The unsignalled requests just before it have succeeded, and theirs are emptied too. Entries that still
/// hold anything go to `retire`.
///
/// # Safety
///
/// `wr_id` must come from a completion, and its table be alive. No other thread may be calling this
/// for the same completion queue.
#[inline(always)]
pub unsafe fn complete(wr_id: u64, report: impl FnOnce(&mut Entry), retire: impl Fn(Entry)) {
    // SAFETY: `wr_id`s and links are addresses of slots of that in-flight table.
    let at = |address: usize| unsafe { &*ptr::with_exposed_provenance::<Slot>(address) };
    let slot = at(wr_id as usize);
    let Some(mut serial) = (slot.state.load(Acquire) >> 1).checked_sub(1) else { return };
    let mut earlier = at(slot.previous);
    while earlier.state.load(Acquire) == serial << 1 | UNSIGNALLED {
        // SAFETY: it is full, and its own completion, if any, would come through this queue.
        unsafe { earlier.empty(|_| (), &retire) };
        (serial, earlier) = (serial - 1, at(earlier.previous));
    }
    // SAFETY: it is full, and the device is done with it.
    unsafe { slot.empty(report, &retire) };
}
