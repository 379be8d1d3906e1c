//! The device around one QP: memory under keys, completion queues, events and a clock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;

use softverbs_proto::time::Time;
use softverbs_proto::verbs::{
    Access, Completion, Host, KeyError, Memory, PdId, Place, QpEvent, Queue, Receive, Region, Sge,
};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::Key;
use softverbs_wire::roce::AtomicOp;

/// The protection domain of every QP.
pub const PD: PdId = PdId(1);
pub const ALL_RIGHTS: Access = Access::all();

/// The address of the first byte of memory.
const BASE: u64 = 0x7000_0000_0000;
/// What lies before and after every buffer, under no key.
const GUARD: [u8; 16] = [0xa5; 16];

#[derive(Debug, Default)]
pub struct Machine {
    pub now: Time,
    bytes: RefCell<Vec<u8>>,
    /// Indexed by key.
    regions: Vec<Option<Region>>,
    completions: [RefCell<VecDeque<Completion>>; 2],
    polled: [u64; 2],
    events: RefCell<Vec<QpEvent>>,
    wake: Cell<Option<Time>>,
    stores: RefCell<Vec<Range<u64>>>,
    atomics: Cell<usize>,
}

impl Machine {
    /// Registers a copy of `data`, `skew` bytes past an aligned address, under a key of its own.
    pub fn register(&mut self, data: &[u8], skew: usize, access: Access) -> Sge {
        self.register_in(PD, data, skew, access)
    }

    pub fn register_in(&mut self, pd: PdId, data: &[u8], skew: usize, access: Access) -> Sge {
        let bytes = self.bytes.get_mut();
        bytes.resize(bytes.len().next_multiple_of(8) + GUARD.len() + skew, GUARD[0]);
        let iova = BASE + bytes.len() as u64;
        bytes.extend_from_slice(data);
        bytes.extend_from_slice(&GUARD);
        let lkey = Key(self.regions.len() as u32);
        self.regions.push(Some(Region { pd, access, iova, len: data.len() as u64 }));
        Sge { addr: iova, len: data.len() as u32, lkey }
    }

    pub fn deregister(&mut self, buffer: Sge) {
        self.regions[buffer.lkey.0 as usize] = None;
    }

    /// What the buffers hold now, joined.
    pub fn contents(&self, buffers: &[Sge]) -> Vec<u8> {
        let bytes = self.bytes.borrow();
        let part = |sge: &Sge| &bytes[(sge.addr - BASE) as usize..][..sge.len as usize];
        buffers.iter().map(part).collect::<Vec<_>>().concat()
    }

    pub fn poll(&mut self, queue: Queue) -> Option<Completion> {
        let completion = self.completions[queue as usize].get_mut().pop_front()?;
        self.polled[queue as usize] += 1;
        Some(completion)
    }

    pub fn take_events(&mut self) -> Vec<QpEvent> {
        self.events.take()
    }

    /// The time that the transport has last asked to be woken at, if it has asked again.
    pub fn take_wake(&mut self) -> Option<Time> {
        self.wake.take()
    }

    /// Whether the time that the transport has asked to be woken at has come.
    pub fn take_wake_before(&mut self, now: Time) -> bool {
        self.wake.get_mut().take_if(|wake| *wake <= now).is_some()
    }

    /// The addresses of each store that a peer's Write has made, in order.
    pub fn take_stores(&mut self) -> Vec<Range<u64>> {
        self.stores.take()
    }

    /// How many atomics have been carried out.
    pub fn atomics(&self) -> usize {
        self.atomics.get()
    }

    fn locate(&self, place: &Place, len: u64) -> Result<Range<usize>, KeyError> {
        let region = self.regions.get(place.key.0 as usize).copied().flatten();
        let region = region.ok_or(KeyError::Unknown)?;
        let start = (region.iova - BASE + region.locate(place, len)?) as usize;
        Ok(start..start + len as usize)
    }
}

impl Memory for Machine {
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        self.locate(place, len).map(drop)
    }

    fn read(&self, place: &Place, mut into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        into.copy_from(&self.bytes.borrow()[self.locate(place, into.len() as u64)?]);
        Ok(())
    }

    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        assert!(place.needs.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE));
        let len = data.len() as u64;
        data.copy_to(&mut self.bytes.borrow_mut()[self.locate(place, len)?]);
        if place.needs == Access::REMOTE_WRITE {
            self.stores.borrow_mut().push(place.addr..place.addr + len);
        }
        Ok(())
    }

    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        assert!(place.needs == Access::REMOTE_ATOMIC && place.addr.is_multiple_of(8));
        let word = &mut self.bytes.borrow_mut()[self.locate(place, 8)?];
        let old = u64::from_ne_bytes((&*word).try_into().expect("a word has eight bytes"));
        word.copy_from_slice(&op.apply(old).to_ne_bytes());
        self.atomics.update(|count| count + 1);
        Ok(old)
    }

    /// Regions are private and shared by turns, and the first is private.
    fn is_private(&self, place: &Place, len: u64) -> bool {
        place.key.0.is_multiple_of(2) && self.locate(place, len).is_ok()
    }
}

impl Host for Machine {
    fn complete(&self, queue: Queue, completion: &Completion) -> u64 {
        let mut waiting = self.completions[queue as usize].borrow_mut();
        waiting.push_back(*completion);
        self.polled[queue as usize] + waiting.len() as u64 - 1
    }

    fn polled(&self) -> u64 {
        self.polled[Queue::Send as usize]
    }

    fn take_shared_receive(&self, _into: &mut Receive) -> bool {
        unreachable!("no simulated QP has an SRQ")
    }

    fn raise(&self, event: QpEvent) {
        self.events.borrow_mut().push(event);
    }

    fn now(&self) -> Time {
        self.now
    }

    fn wake_at(&self, deadline: Time) {
        self.wake.set(Some(deadline));
    }
}
