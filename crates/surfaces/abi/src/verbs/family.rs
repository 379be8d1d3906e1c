//! The objects of one open device, and what holds each of them back from being destroyed.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use softverbs_engine::explain::{Debt, Holding};

use crate::export::{Errno, Result};
use crate::handle::Handle;
use crate::reason::{invalid, structure};

/// An object's number in its family. It is the `handle` of the C structure, and the tag by which
/// the engine's events name it.
pub(super) type Id = u32;

struct Member {
    pointer: *mut c_void,
    make_defunct: unsafe fn(*mut c_void),
    destroy: unsafe fn(*mut c_void),
    /// The objects that this one uses.
    uses: Vec<Id>,
    users: u32,
    unacknowledged: u64,
    /// The name of its C structure.
    kind: &'static str,
    holding: Holding,
    /// From the first event that is unacknowledged until none is.
    debt: Option<Debt>,
    /// Its destruction has begun, and waits for acknowledgements.
    leaving: bool,
    /// The library has no more use for it, so it goes with its last user.
    is_released: bool,
}

#[derive(Default)]
struct Members {
    by_id: BTreeMap<Id, Member>,
    last_id: Id,
}

#[derive(Default)]
pub(super) struct Family {
    members: Mutex<Members>,
    acknowledged: Condvar,
}

impl Family {
    fn lock(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds the object that `build` makes for a fresh id. Until it is destroyed, none of `uses`
    /// can be.
    pub(super) fn create<C, T>(
        &self,
        uses: impl IntoIterator<Item = Id>,
        build: impl FnOnce(Id) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        let id = self.lock().fresh_id();
        // Outside the lock: the engine may take long, as in checking a large region.
        let (public, state) = build(id)?;
        let pointer = Handle::create(public, state);
        let member = Member {
            pointer: pointer.cast(),
            // SAFETY: only `disband` calls this, once, with the pointer above.
            make_defunct: |pointer| unsafe { Handle::<C, T>::make_defunct(pointer.cast()) },
            // SAFETY: only `remove` calls this, once, with the pointer above.
            destroy: |pointer| unsafe { Handle::<C, T>::destroy(pointer.cast()) },
            uses: uses.into_iter().collect(),
            users: 0,
            unacknowledged: 0,
            kind: structure::<C>(),
            holding: Holding::object(structure::<C>()),
            debt: None,
            leaving: false,
            is_released: false,
        };
        let mut members = self.lock();
        members.count_users(&member.uses, 1);
        members.by_id.insert(id, member);
        Ok(pointer)
    }

    /// Destroys an object once all its events are acknowledged, or fails if another uses it.
    ///
    /// # Safety
    ///
    /// The caller must not use the object after success.
    pub(super) unsafe fn destroy(&self, id: Id) -> Result<()> {
        let mut members = self.lock();
        let member = members
            .by_id
            .get_mut(&id)
            .filter(|member| !member.leaving)
            .ok_or_else(|| invalid("the object is being destroyed already"))?;
        if member.users > 0 {
            return Err(members.busy(id));
        }
        member.leaving = true;
        let waiting = |members: &mut Members| members.by_id[&id].unacknowledged > 0;
        let waited = self.acknowledged.wait_timeout_while(members, Debt::PATIENCE, waiting);
        members = waited.unwrap_or_else(PoisonError::into_inner).0;
        if let Member { unacknowledged, debt: Some(debt), .. } = &members.by_id[&id] {
            debt.overdue(*unacknowledged);
        }
        members =
            self.acknowledged.wait_while(members, waiting).unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise, and no event can name the object any more.
        unsafe { self.remove(members, id) };
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing may use the object afterwards.
    unsafe fn remove(&self, mut members: MutexGuard<'_, Members>, id: Id) {
        let Some(member) = members.by_id.remove(&id) else { return };
        drop(members);
        // SAFETY: the caller's promise.
        unsafe { (member.destroy)(member.pointer) };
        self.lock().count_users(&member.uses, -1);
        member.uses.iter().for_each(|&used| self.remove_if_unwanted(used));
    }

    fn remove_if_unwanted(&self, id: Id) {
        let members = self.lock();
        if members.by_id.get(&id).is_some_and(|member| member.is_released && member.users == 0) {
            // SAFETY: it is the library's own, which has given it up, and no object uses it.
            unsafe { self.remove(members, id) };
        }
    }

    /// For an object of the library's own that has no events.
    pub(super) fn destroy_when_unused(&self, id: Id) {
        self.lock().by_id.entry(id).and_modify(|member| member.is_released = true);
        self.remove_if_unwanted(id);
    }

    /// Undoes [`Self::destroy_when_unused`], and returns whether the object still exists.
    pub(super) fn retain(&self, id: Id) -> bool {
        self.lock().by_id.get_mut(&id).map(|member| member.is_released = false).is_some()
    }

    /// The object is the library's own, and so no leak of the program's.
    pub(super) fn disown(&self, id: Id) {
        if let Some(member) = self.lock().by_id.get_mut(&id) {
            member.holding = Holding::default();
        }
    }

    /// From now on, object `id` uses `used` and no other.
    pub(super) fn repoint(&self, id: Id, used: Id) {
        let mut members = self.lock();
        let Some(member) = members.by_id.get_mut(&id) else { return };
        let before = std::mem::replace(&mut member.uses, vec![used]);
        members.count_users(&before, -1);
        members.count_users(&[used], 1);
    }

    /// The object to which an event belongs, which now awaits the call `acknowledge`. There is none
    /// if the event lost a race with the object's destruction.
    pub(super) fn deliver<C>(&self, id: Id, acknowledge: &'static str) -> Option<*mut C> {
        let mut members = self.lock();
        let member = members.by_id.get_mut(&id).filter(|member| !member.leaving)?;
        member.unacknowledged += 1;
        member.debt.get_or_insert_with(|| Debt::new(acknowledge));
        Some(member.pointer.cast())
    }

    pub(super) fn acknowledge(&self, id: Id, events: u32) {
        if let Some(member) = self.lock().by_id.get_mut(&id) {
            member.unacknowledged = member.unacknowledged.saturating_sub(events.into());
            if member.unacknowledged == 0 {
                member.debt = None;
            }
            if member.leaving {
                self.acknowledged.notify_all();
            }
        }
    }

    /// Releases what a program left behind on closing the device, newest first, as the kernel does.
    ///
    /// # Safety
    ///
    /// No thread may be using any of the objects.
    pub(super) unsafe fn disband(&self) {
        let members = std::mem::take(&mut self.lock().by_id);
        for member in members.into_values().rev() {
            // SAFETY: the caller's promise, and the member has just left the family.
            unsafe { (member.make_defunct)(member.pointer) };
            // The program has still neither destroyed it nor acknowledged its events.
            std::mem::forget((member.holding, member.debt));
        }
    }
}

impl Members {
    #[cold]
    fn busy(&self, id: Id) -> Errno {
        let mut counts = BTreeMap::<_, u32>::new();
        for user in self.by_id.values().filter(|member| member.uses.contains(&id)) {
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
            if let Some(member) = self.by_id.get_mut(id) {
                member.users = member.users.saturating_add_signed(change);
            }
        }
    }
}
