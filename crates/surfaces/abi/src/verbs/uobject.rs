//! The table of a context's objects. An object cannot be destroyed while others use it, or while
//! it has events that the program has not acknowledged.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Condvar, Mutex, MutexGuard};

use softverbs_engine::explain::{Tracked, UnackedEvents};
use softverbs_os::lock;
use softverbs_os::wait::Deadline;

use crate::errno::{Errno, Result, c_struct_name, invalid};
use crate::handle::Handle;

/// An object's number in its table. It is the `handle` of the C structure, and the tag by which
/// the engine's events name it.
pub(super) type Id = u32;

struct Entry {
    pointer: *mut c_void,
    make_defunct: unsafe fn(*mut c_void),
    destroy: unsafe fn(*mut c_void),
    /// The objects that this one uses.
    uses: Vec<Id>,
    users: u32,
    unacknowledged: u64,
    /// The name of its C structure.
    kind: &'static str,
    tracked: Tracked,
    /// Present while any event is unacknowledged, for `--strict` to report.
    unacked: Option<UnackedEvents>,
    /// Its destruction has begun, and waits for acknowledgements.
    is_destroying: bool,
    /// The library made it for itself and no longer needs it, so it is destroyed with its last
    /// user.
    is_released: bool,
}

#[derive(Default)]
struct Entries {
    by_id: BTreeMap<Id, Entry>,
    last_id: Id,
}

#[derive(Default)]
pub(super) struct UObjectTable {
    entries: Mutex<Entries>,
    acknowledged: Condvar,
}

impl UObjectTable {
    /// Adds the object that `build` makes for a fresh id. Until it is destroyed, none of `uses`
    /// can be.
    pub(super) fn create<C, T>(
        &self,
        uses: impl IntoIterator<Item = Id>,
        build: impl FnOnce(Id) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        let id = lock(&self.entries).fresh_id();
        // Outside the lock: the engine may take long, as in checking a large region.
        let (public, state) = build(id)?;
        let pointer = Handle::create(public, state);
        let entry = Entry {
            pointer: pointer.cast(),
            // SAFETY: only `release_all` calls this, once, with the pointer above.
            make_defunct: |pointer| unsafe { Handle::<C, T>::make_defunct(pointer.cast()) },
            // SAFETY: only `remove` calls this, once, with the pointer above.
            destroy: |pointer| unsafe { Handle::<C, T>::destroy(pointer.cast()) },
            uses: uses.into_iter().collect(),
            users: 0,
            unacknowledged: 0,
            kind: c_struct_name::<C>(),
            tracked: Tracked::object(c_struct_name::<C>()),
            unacked: None,
            is_destroying: false,
            is_released: false,
        };
        let mut entries = lock(&self.entries);
        entries.count_users(&entry.uses, 1);
        entries.by_id.insert(id, entry);
        Ok(pointer)
    }

    /// Destroys an object once all its events are acknowledged, or fails if another uses it.
    ///
    /// # Safety
    ///
    /// The caller must not use the object after success.
    pub(super) unsafe fn destroy(&self, id: Id) -> Result<()> {
        let mut entries = lock(&self.entries);
        let entry = entries
            .by_id
            .get_mut(&id)
            .filter(|entry| !entry.is_destroying)
            .ok_or_else(|| invalid("the object is being destroyed already"))?;
        if entry.users > 0 {
            return Err(entries.busy(id));
        }
        entry.is_destroying = true;
        let waiting = |entries: &mut Entries| entries.by_id[&id].unacknowledged > 0;
        let report_at = Deadline::after(Some(UnackedEvents::TIMEOUT));
        entries = report_at.wait_while(&self.acknowledged, entries, waiting);
        if let Entry { unacknowledged, unacked: Some(unacked), .. } = &entries.by_id[&id] {
            unacked.overdue(*unacknowledged);
        }
        entries = Deadline(None).wait_while(&self.acknowledged, entries, waiting);
        // SAFETY: the caller's promise, and no event can name the object any more.
        unsafe { self.remove(entries, id) };
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing may use the object afterwards.
    unsafe fn remove(&self, mut entries: MutexGuard<'_, Entries>, id: Id) {
        let Some(entry) = entries.by_id.remove(&id) else { return };
        drop(entries);
        // SAFETY: the caller's promise.
        unsafe { (entry.destroy)(entry.pointer) };
        lock(&self.entries).count_users(&entry.uses, -1);
        entry.uses.iter().for_each(|&used| self.remove_if_released(used));
    }

    fn remove_if_released(&self, id: Id) {
        let entries = lock(&self.entries);
        if entries.by_id.get(&id).is_some_and(|entry| entry.is_released && entry.users == 0) {
            // SAFETY: it is the library's own, which has given it up, and no object uses it.
            unsafe { self.remove(entries, id) };
        }
    }

    /// Destroys an internal object, which must have no events, as soon as no other uses it.
    pub(super) fn destroy_when_unused(&self, id: Id) {
        lock(&self.entries).by_id.entry(id).and_modify(|entry| entry.is_released = true);
        self.remove_if_released(id);
    }

    /// Undoes [`Self::destroy_when_unused`], and returns whether the object still exists.
    pub(super) fn retain(&self, id: Id) -> bool {
        lock(&self.entries).by_id.get_mut(&id).map(|entry| entry.is_released = false).is_some()
    }

    /// Keeps an internal object out of the report of what the program has leaked.
    pub(super) fn exclude_from_leaks(&self, id: Id) {
        if let Some(entry) = lock(&self.entries).by_id.get_mut(&id) {
            entry.tracked = Tracked::default();
        }
    }

    /// From now on, object `id` uses `used` and no other.
    pub(super) fn set_dependency(&self, id: Id, used: Id) {
        let mut entries = lock(&self.entries);
        let Some(entry) = entries.by_id.get_mut(&id) else { return };
        let before = std::mem::replace(&mut entry.uses, vec![used]);
        entries.count_users(&before, -1);
        entries.count_users(&[used], 1);
    }

    /// Counts an event that the program must acknowledge by the call named `acknowledge`, and
    /// returns its object. That is `None` if the object has been destroyed since the event.
    pub(super) fn deliver<C>(&self, id: Id, acknowledge: &'static str) -> Option<*mut C> {
        let mut entries = lock(&self.entries);
        let entry = entries.by_id.get_mut(&id).filter(|entry| !entry.is_destroying)?;
        entry.unacknowledged += 1;
        entry.unacked.get_or_insert_with(|| UnackedEvents::new(acknowledge));
        Some(entry.pointer.cast())
    }

    pub(super) fn acknowledge(&self, id: Id, events: u32) {
        if let Some(entry) = lock(&self.entries).by_id.get_mut(&id) {
            entry.unacknowledged = entry.unacknowledged.saturating_sub(events.into());
            if entry.unacknowledged == 0 {
                entry.unacked = None;
            }
            if entry.is_destroying {
                self.acknowledged.notify_all();
            }
        }
    }

    /// Releases what a program left behind on closing the device, newest first, as the kernel does.
    ///
    /// # Safety
    ///
    /// No thread may be using any of the objects.
    pub(super) unsafe fn release_all(&self) {
        let entries = std::mem::take(&mut lock(&self.entries).by_id);
        for entry in entries.into_values().rev() {
            // SAFETY: the caller's promise, and the member has just left the table.
            unsafe { (entry.make_defunct)(entry.pointer) };
            // The program has still neither destroyed it nor acknowledged its events.
            std::mem::forget((entry.tracked, entry.unacked));
        }
    }
}

impl Entries {
    #[cold]
    fn busy(&self, id: Id) -> Errno {
        let mut counts = BTreeMap::<_, u32>::new();
        for user in self.by_id.values().filter(|entry| entry.uses.contains(&id)) {
            *counts.entry(user.kind).or_default() += 1;
        }
        let users: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let reason = format!("it is still used by {}", users.join(", "));
        Errno(libc::EBUSY)
            .advised(reason, Some("destroy objects in the reverse order of making them"))
    }

    fn fresh_id(&mut self) -> Id {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if !self.by_id.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    fn count_users(&mut self, used: &[Id], change: i32) {
        for id in used {
            if let Some(entry) = self.by_id.get_mut(id) {
                entry.users = entry.users.saturating_add_signed(change);
            }
        }
    }
}
