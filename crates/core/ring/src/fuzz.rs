//! Both ends of a ring in one process, for a fuzzer and for the models.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::{Mtu, Psn, Qpn};
use zerocopy::IntoBytes;

use crate::data_area::Lap;
use crate::descriptor::Descriptor;
use crate::end::End;
use crate::layout::{CELL_WORDS, Progress, Rings};
use crate::reader::Reader;
use crate::signal::{Offer, Peer, PeerProcess, RingIndex, Side, Signal};
use crate::writer::Writer;

/// Counts the signals that both ends send.
#[derive(Default)]
pub(crate) struct Signals(pub AtomicU32);

impl PeerProcess for Signals {
    fn signal(&self, _: Qpn, _: Signal) {
        self.0.fetch_add(1, Relaxed);
    }

    fn has_ended(&self, _: bool) -> bool {
        false
    }
}

/// The ends of the first of `rings`, whose PSNs begin at 0.
pub(crate) fn ends(rings: &Rings, signals: &Arc<Signals>) -> (Writer, Reader) {
    let (ring, qpn, psn) = (RingIndex(0), Qpn::default(), Psn::default());
    let peer = || Peer { process: Arc::<Signals>::clone(signals), qpn };
    let offer = Offer {
        ring,
        lap: Lap::Long,
        source: qpn,
        psn,
        mtu: Mtu::B256,
        path: 0,
        pkey: 0,
        service_level: 0,
    };
    let reader = Reader::new(rings, &offer, peer()).expect("an open ring");
    let end = End::new(reader.end().ring.clone(), ring, Side::Writer);
    (Writer::of(end, None, peer(), psn), reader)
}

/// The cells of a hostile writer. Each is also tried as a signal, and as a hostile reader's progress.
pub fn qp_ring<'a>(cells: impl Iterator<Item = &'a [u8]>) {
    thread_local! {
        static RINGS: [Rings; 2] =
            std::array::from_fn(|_| Rings::create().expect("memory for rings").0);
    }
    RINGS.with(|rings| {
        let [theirs, ours] =
            rings.each_ref().map(|rings| rings.open(0, Lap::Long).expect("an open ring"));
        [&theirs, &ours].iter().for_each(|ring| ring.reset(Progress::running(0, Psn::default())));
        let [(_, mut reader), (mut writer, _)] =
            rings.each_ref().map(|it| ends(it, &Arc::default()));
        let ignore = |_: VolatileSliceMut<'_>| Ok::<(), ()>(());
        for (stamp, bytes) in (1..).zip(cells) {
            check_signal(bytes);
            let (mut words, len) = ([0_u64; CELL_WORDS], bytes.len().min(CELL_WORDS * 8));
            words.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
            words[0] = words[0] >> 32 << 32 | u64::from(stamp);
            let places = theirs.cell(stamp - 1).0.iter();
            places.zip(words).for_each(|(place, word)| place.store(word, Relaxed));
            let fragment = reader.fragment(reader.peek().expect("the stamp is right"));

            let payload = reader.payload(&fragment);
            let (data, start) = (theirs.data.bytes(), payload.as_ptr().addr());
            let is_in_data =
                data.addr() <= start && start + payload.len() <= data.addr() + data.len();
            assert!(is_in_data || payload.len() < CELL_WORDS * 8);
            fragment.descriptor.atomic(payload);
            if fragment.is_reference {
                reader.reference(&fragment);
                assert!((1..=Descriptor::MAX_REFERRED).contains(&fragment.len));
            }
            let _ = reader.respond(&fragment, |mut room| -> Result<(), ()> {
                room.fill(0);
                Ok(())
            });
            reader.advance(&fragment, Mtu::B256.packets(fragment.descriptor.len));

            let awaited = writer.write(&fragment.descriptor, fragment.payload_len(), ignore);
            ours.placed.progress.store(words[2], Relaxed);
            writer.refresh();
            assert!(writer.progress().cells <= writer.written());
            awaited
                .into_iter()
                .flatten()
                .for_each(|it| drop(writer.response(&it).map(|data| data.to_vec())));
        }
    });
}

fn check_signal(bytes: &[u8]) {
    if let Some(signal) = bytes.first_chunk().copied().and_then(Signal::parse) {
        assert_eq!(Signal::parse(signal.encode()), Some(signal));
    }
}
