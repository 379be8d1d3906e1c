//! Runs the shipped protocols under loom, in every order that the memory model allows.
//!
//! Outside [`check`] these atomics are the standard ones. They have the same layout, since most lie
//! in mapped pages, and inside it each stands for one of loom's, which is found by its address.
//! So a model must not move an atomic once it has used it.
//!
//! Loom takes `SeqCst` accesses for mere acquires and releases, so a `SeqCst` load gets a fence
//! here if its thread has made a `SeqCst` store since the last one.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{self as real};

use loom::sync::atomic::AtomicU64 as Word;
use loom::thread::{JoinHandle, ThreadId};

/// The most atomics that a model may touch.
const WORDS: usize = 48;
const STACK_WORDS: usize = 1 << 15;

/// A function, by the end of its file's path and its name.
pub type Function = (&'static str, &'static str);

/// Asserts that `model` returns `true` in every execution. To show that it has teeth, also asserts
/// that it does not if the fences and orderings of any one of `guards` are made a step weaker.
pub fn check(guards: &[Function], model: fn() -> bool) {
    assert!(always_holds(None, model), "an execution breaks the model");
    for &guard in guards {
        assert!(!always_holds(Some(guard), model), "the model holds even with {guard:?} weakened");
    }
}

/// Starts a thread of the model.
pub fn spawn<S: Send + Sync + 'static, T: Send + 'static>(
    shared: &Arc<S>,
    body: impl FnOnce(&S) -> T + Send + 'static,
) -> JoinHandle<T> {
    let shared = Arc::clone(shared);
    loom::thread::Builder::new().stack_size(STACK_WORDS).spawn(move || body(&shared)).unwrap()
}

fn always_holds(weakened: Option<Function>, model: fn() -> bool) -> bool {
    let holds = Arc::new(real::AtomicBool::new(true));
    let (verdict, weakened) = (Arc::clone(&holds), weakened.map(Lines::of));
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(3);
    explorer.check(move || {
        // Made before any other thread, for loom would take their making for a race.
        let spare = (0..WORDS).map(|_| Rc::new(Word::new(0))).collect();
        let (words, stored) = Default::default();
        EXECUTION.set(Some(Execution { spare, words, stored, weakened: weakened.clone() }));
        // Loom's first thread has too small a stack.
        spawn(&verdict, move |verdict| verdict.fetch_and(model(), Relaxed)).join().unwrap();
        EXECUTION.set(None);
    });
    holds.load(Relaxed)
}

/// Where a function is in the source.
#[derive(Clone)]
struct Lines {
    file: &'static str,
    numbers: std::ops::Range<usize>,
}

impl Lines {
    fn of((file, name): Function) -> Self {
        // Cargo runs a test in the folder of its package.
        let source = std::fs::read_to_string(format!("src/{file}")).unwrap();
        let heads = [format!("fn {name}("), format!("fn {name}<")];
        let mut lines = source.lines().enumerate();
        let (start, head) = lines
            .find(|(_, line)| heads.iter().any(|head| line.contains(head)))
            .unwrap_or_else(|| panic!("{file} has no function {name}"));
        let last = format!("{}}}", &head[..head.len() - head.trim_start().len()]);
        let (end, _) = lines.find(|&(_, line)| line == last).unwrap();
        Self { file, numbers: start + 1..end + 1 }
    }

    fn contain(&self, place: &Location<'_>) -> bool {
        place.file().ends_with(self.file) && self.numbers.contains(&(place.line() as usize))
    }
}

struct Execution {
    spare: Vec<Rc<Word>>,
    words: HashMap<usize, Rc<Word>>,
    /// Threads that have made a `SeqCst` store since their last fence.
    stored: HashSet<ThreadId>,
    weakened: Option<Lines>,
}

thread_local! {
    /// Loom's threads are coroutines of one real thread, so they share this.
    static EXECUTION: RefCell<Option<Execution>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Load,
    Store,
    Update,
}

impl Execution {
    #[track_caller]
    fn weakens_caller() -> bool {
        let caller = Location::caller();
        EXECUTION.with_borrow(|execution| {
            execution.iter().flat_map(|it| &it.weakened).any(|lines| lines.contain(caller))
        })
    }

    /// Loom's word for the atomic at `address` and the ordering to use, if a model is running.
    #[track_caller]
    fn access(address: usize, kind: Kind, order: Ordering) -> Option<(Rc<Word>, Ordering)> {
        let word = EXECUTION.with_borrow_mut(|execution| {
            let Self { words, spare, .. } = execution.as_mut()?;
            let adopt = || spare.pop().expect("the model touches too many atomics");
            Some(Rc::clone(words.entry(address).or_insert_with(adopt)))
        })?;
        let order = match (Self::weakens_caller(), order, kind) {
            (false, ..) => order,
            (true, SeqCst, Kind::Load) => Acquire,
            (true, SeqCst, Kind::Store) => Release,
            (true, SeqCst, Kind::Update) => AcqRel,
            (true, ..) => Relaxed,
        };
        if order == SeqCst {
            let thread = loom::thread::current().id();
            let follows_store = EXECUTION.with_borrow_mut(|execution| {
                let stored = &mut execution.as_mut().unwrap().stored;
                let follows_store = kind != Kind::Store && stored.remove(&thread);
                stored.extend((kind != Kind::Load).then_some(thread));
                follows_store
            });
            if follows_store {
                loom::sync::atomic::fence(SeqCst);
            }
        }
        Some((word, order))
    }
}

#[track_caller]
pub fn fence(order: Ordering) {
    if EXECUTION.with_borrow(Option::is_none) {
        real::fence(order);
    } else if !Execution::weakens_caller() {
        loom::sync::atomic::fence(order);
    }
}

/// A light barrier and a heavy one order accesses as two fences would.
#[track_caller]
pub fn light_barrier() {
    fence(SeqCst);
}

#[track_caller]
pub fn heavy_barrier<Scope>(_: Scope) {
    fence(SeqCst);
}

pub fn back_off(turn: u32) {
    match EXECUTION.with_borrow(Option::is_some) {
        true => loom::thread::yield_now(),
        false => softverbs_os::sched::back_off(turn),
    }
}

/// Declares an atomic that starts as zero. `$narrow` makes its value from loom's 64 bits.
macro_rules! atomic {
    ($name:ident, $value:ty, $narrow:expr, [$($update:ident),*]) => {
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name(real::$name);

        #[allow(dead_code, reason = "not every width needs every method")]
        impl $name {
            /// In a model it is zero all the same.
            pub const fn new(value: $value) -> Self {
                Self(real::$name::new(value))
            }

            #[track_caller]
            fn modelled(&self, kind: Kind, order: Ordering) -> Option<(Rc<Word>, Ordering)> {
                Execution::access(std::ptr::from_ref(self).addr(), kind, order)
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                match self.modelled(Kind::Load, order) {
                    Some((word, order)) => $narrow(word.load(order)),
                    None => self.0.load(order),
                }
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                match self.modelled(Kind::Store, order) {
                    Some((word, order)) => word.store(value.into(), order),
                    None => self.0.store(value, order),
                }
            }

            #[track_caller]
            pub fn compare_exchange(
                &self,
                old: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                self.fetch_update(success, failure, |seen| (seen == old).then_some(new))
            }

            #[track_caller]
            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                match self.modelled(Kind::Update, success) {
                    Some((word, success)) => word
                        .fetch_update(success, failure, |seen| change($narrow(seen)).map(u64::from))
                        .map($narrow)
                        .map_err($narrow),
                    None => self.0.fetch_update(success, failure, change),
                }
            }

            $(
                #[track_caller]
                pub fn $update(&self, value: $value, order: Ordering) -> $value {
                    match self.modelled(Kind::Update, order) {
                        Some((word, order)) => $narrow(word.$update(value.into(), order)),
                        None => self.0.$update(value, order),
                    }
                }
            )*
        }
    };
}

atomic!(AtomicBool, bool, |word| word != 0, [swap]);
atomic!(AtomicU32, u32, |word| word as u32, [swap, fetch_add, fetch_sub]);
atomic!(AtomicU64, u64, std::convert::identity, [swap, fetch_and]);
