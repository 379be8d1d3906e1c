//! Loom's checks of a QP's ring, of its doorbells and of the change back to packets.
//!
//! Loom cannot see plain bytes, so a relaxed atomic stands in for the response.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use softverbs_model::{check, spawn};
use softverbs_os::lock;
use softverbs_proto::verbs::Remote;
use softverbs_wire::Key;
use softverbs_wire::roce::Extra;

use crate::atomic::AtomicBool;
use crate::descriptor::{Descriptor, Request};
use crate::end::Doorbell;
use crate::fuzz::{Signals, ends};
use crate::layout::{Rings, Watch};
use crate::reader::Reader;
use crate::share::{Outcome, Share};
use crate::signal::Side;
use crate::writer::{Awaited, Writer};

const END: &str = "end.rs";
const READER: &str = "reader.rs";
const SHARE: &str = "share.rs";
const WRITER: &str = "writer.rs";

const LEN: u32 = 8;

/// Each end is for one thread at a time.
struct Model {
    writer: Mutex<Writer>,
    reader: Mutex<Option<Reader>>,
    signals: Arc<Signals>,
    response: AtomicBool,
}

impl Model {
    /// Both ends are watched.
    fn new() -> Arc<Self> {
        let signals = Arc::default();
        let (writer, reader) = ends(&Rings::create().unwrap().0, &signals);
        for side in [Side::Reader, Side::Writer] {
            writer.end().ring.watch(side).store(Watch::Yes as u32, Relaxed);
        }
        Arc::new(Self {
            writer: writer.into(),
            reader: Some(reader).into(),
            signals,
            response: AtomicBool::default(),
        })
    }

    fn write(&self) -> Awaited {
        let remote = Remote { addr: 0, rkey: Key(0) };
        let descriptor = Descriptor::new(Request::Read, LEN, remote, Extra::None);
        lock(&self.writer).write(&descriptor, LEN, |_| Ok::<(), ()>(())).unwrap().unwrap()
    }

    /// Answers the next request, if there is one, and returns whether it was whole.
    fn answer(&self) -> Option<bool> {
        let mut reader = lock(&self.reader);
        let reader = reader.as_mut()?;
        let fragment = reader.fragment(reader.peek()?);
        self.response.store(true, Relaxed);
        reader.advance(&fragment, 1);
        Some(fragment.len == LEN)
    }

    fn answer_and_publish(&self) {
        self.answer();
        lock(&self.reader).iter_mut().for_each(Reader::publish);
    }

    /// Whether the response is whole, if the writer sees that it has come.
    fn look(&self, awaited: &Awaited) -> Option<bool> {
        let mut writer = lock(&self.writer);
        writer.refresh();
        writer.response(awaited).map(|_| self.response.load(Relaxed))
    }

    /// Whether `side` is sure to learn of the news that `make` makes, as it stops watching.
    fn misses_no_news(self: &Arc<Self>, side: Side, make: fn(&Self)) -> bool {
        let end = match side {
            Side::Reader => Arc::clone(lock(&self.reader).as_ref().unwrap().end()),
            Side::Writer => Arc::clone(lock(&self.writer).end()),
        };
        let other = spawn(self, make);
        let sleeps = end.ask_for_doorbell();
        other.join().unwrap();
        !sleeps || self.signals.0.load(Relaxed) == 1
    }
}

#[test]
fn a_cell_is_whole_when_it_is_seen() {
    check(&[(WRITER, "write"), (READER, "peek")], || {
        let model = Model::new();
        let reader = spawn(&model, Model::answer);
        model.write();
        reader.join().unwrap() != Some(false)
    });
}

#[test]
fn a_response_is_whole_when_the_progress_covers_it() {
    check(&[(READER, "report"), (WRITER, "refresh")], || {
        let model = Model::new();
        let awaited = model.write();
        let reader = spawn(&model, Model::answer_and_publish);
        let is_whole = model.look(&awaited);
        reader.join().unwrap();
        is_whole != Some(false)
    });
}

#[test]
fn a_reader_never_sleeps_through_a_cell() {
    check(&[(END, "ask_for_doorbells")], || {
        Model::new().misses_no_news(Side::Reader, |model| {
            model.write();
            lock(&model.writer).notify();
        })
    });
}

#[test]
fn a_reader_never_sleeps_through_a_cell_that_had_no_fence() {
    check(&[(END, "must_ring"), (END, "ask_for_doorbells")], || {
        let model = Model::new();
        lock(&model.writer).doorbell = Doorbell::with_barriers(true);
        lock(&model.reader).iter().for_each(|reader| reader.end().promise_barrier());
        model.misses_no_news(Side::Reader, |model| {
            model.write();
            lock(&model.writer).notify();
        })
    });
}

#[test]
fn a_writer_never_sleeps_through_progress() {
    check(&[(END, "ask_for_doorbells")], || {
        let model = Model::new();
        model.write();
        model.misses_no_news(Side::Writer, Model::answer_and_publish)
    });
}

#[test]
fn a_request_is_either_answered_in_the_ring_or_left_for_packets() {
    check(&[(READER, "report"), (WRITER, "refresh")], || {
        let model = Model::new();
        let reader = spawn(&model, |model| {
            let has_answered = model.answer().is_some();
            lock(&model.reader).take().into_iter().for_each(Reader::stop);
            has_answered
        });
        let awaited = model.write();
        let response = model.look(&awaited);
        let progress = lock(&model.writer).progress();
        let has_answered = reader.join().unwrap();
        let fate = (response, progress.psn.get());
        !progress.has_stopped || fate == if has_answered { (Some(true), 1) } else { (None, 0) }
    });
}

const SHARED: Share = Share { offset: 1, len: 2, remote: Remote { addr: 3, rkey: Key(4) } };

#[test]
fn a_share_is_taken_whole_or_else_taken_back() {
    check(&[(SHARE, "offer"), (SHARE, "peek")], || {
        let model = Model::new();
        let reader = spawn(&model, |model| {
            let mut reader = lock(&model.reader).take().unwrap();
            assert!(reader.offer(SHARED));
            reader.shared_copy().reclaim()
        });
        let writer = lock(&model.writer);
        let taken = writer.offered_share().filter(|&(_, ticket)| writer.shared_copy().take(ticket));
        let expected = (reader.join().unwrap() == Outcome::Taken).then_some(SHARED);
        taken.map(|(share, _)| share) == expected
    });
}

#[test]
fn a_share_is_whole_when_it_is_done() {
    check(&[(SHARE, "finish"), (SHARE, "reclaim")], || {
        let model = Model::new();
        let mut reader = lock(&model.reader).take().unwrap();
        assert!(reader.offer(SHARED));
        let writer = lock(&model.writer);
        let (_, ticket) = writer.offered_share().unwrap();
        assert!(writer.shared_copy().take(ticket));
        let reader = spawn(&model, move |model| {
            reader.shared_copy().reclaim() != Outcome::Done || model.response.load(Relaxed)
        });
        model.response.store(true, Relaxed);
        writer.shared_copy().finish(ticket, true);
        reader.join().unwrap()
    });
}
