//! `--shake`: when a QP starts its requests, and in which order it places a message's bytes.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use softverbs_link::progress::Timer;
use softverbs_memory::Keys;
use softverbs_os::{self as os, lock};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Core, KeyError, Memory, Place, QpState};
use softverbs_queues::Dice;
use softverbs_volatile::VolatileSlice;

use crate::regions;

const WORD: usize = 8;
const MOST_CUTS: usize = 3;
/// The longest pause between two pieces of a message. The QP and its link stay locked meanwhile, and
/// a thread that polls on memory needs no more to see the message half placed.
const LONGEST_PAUSE: Duration = Duration::from_micros(300);

pub struct QpShake {
    /// The dice for requests, and the time until which those that have been posted wait.
    requests: Mutex<(Dice, Option<Time>)>,
    /// Leads to [`Self::releases_requests`].
    timer: Timer,
    /// The dice for the order in which bytes are placed.
    placing: Mutex<Dice>,
}

impl QpShake {
    pub fn new(mut dice: Dice, timer: Timer) -> Box<Self> {
        let placing = Mutex::new(Dice::new(dice.roll()));
        Box::new(Self { requests: Mutex::new((dice, None)), timer, placing })
    }

    /// Requests have been posted. Returns whether they are to stay in the send queue, their buffers
    /// unread, until the timer expires or an answer comes.
    pub fn holds_requests(&self, core: &Core) -> bool {
        let (dice, until) = &mut *lock(&self.requests);
        if until.is_none() {
            *until = dice.delay().map(|delay| os::now() + delay);
            until.inspect(|&until| self.timer.restart(until));
        }
        until.is_some() && core.state() == QpState::Rts
    }

    /// Whether the time has come to transmit.
    pub fn releases_requests(&self) -> bool {
        lock(&self.requests).1.take_if(|until| *until <= os::now()).is_some()
    }

    /// Writes `data` at `place` in pieces, out of order and with a pause in between. `target` is the
    /// same place under its region's L_Key.
    pub fn write(
        &self,
        (memory, keys): (&impl Memory, &Keys),
        (place, target): (&Place, &Place),
        data: VolatileSlice<'_>,
    ) -> Result<(), KeyError> {
        let mut dice = lock(&self.placing);
        let pause = if data.len() > WORD { dice.delay() } else { None };
        let Some((pause, address)) = pause.zip(keys.address_of(target).ok()) else {
            return memory.write(place, data);
        };
        let is_relaxed = regions::has_relaxed_ordering(keys, target.key);
        let pieces = shuffled_pieces(&mut dice, (address as usize, data.len()), is_relaxed);
        let pauses_before = 1 + dice.roll() as usize % (pieces.len() - 1).max(1);
        for (index, piece) in pieces.into_iter().enumerate() {
            if index == pauses_before {
                os::sleep(pause.min(LONGEST_PAUSE));
            }
            let addr = place.addr.wrapping_add(piece.start as u64);
            memory.write(&Place { addr, ..*place }, data.slice(piece))?;
        }
        Ok(())
    }
}

/// Cuts `len` bytes at `address` between aligned words. The last whole word and what follows it come
/// last, unless the ordering `is_relaxed`.
fn shuffled_pieces(
    dice: &mut Dice,
    (address, len): (usize, usize),
    is_relaxed: bool,
) -> Vec<Range<usize>> {
    let head = (address.wrapping_neg() % WORD).min(len);
    let words = (len - head) / WORD;
    let last_word = if words == 0 { 0 } else { head + (words - 1) * WORD };
    // Programs keep their flags at either end of a message.
    let near_ends = [head + WORD, last_word.saturating_sub(WORD)].into_iter();
    let anywhere = (0..MOST_CUTS).map(|_| head + dice.roll() as usize % words.max(1) * WORD);
    let within = near_ends.chain(anywhere).filter(|cut| (head..last_word).contains(cut));
    let mut cuts: Vec<_> = within.chain([0, last_word, len]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    let mut pieces: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
    let shuffled = pieces.len() - usize::from(!is_relaxed);
    pieces[..shuffled].sort_by_cached_key(|_| dice.roll());
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_the_message_split_no_word_and_end_with_the_last() {
        let mut dice = Dice::new(1);
        for (address, len) in (0..WORD).flat_map(|address| (9..80).map(move |len| (address, len))) {
            let mut pieces = shuffled_pieces(&mut dice, (address, len), false);
            let last = pieces.last().unwrap();
            assert!(last.end == len && (last.len() >= WORD || last.start == 0));
            pieces.sort_by_key(|piece| piece.start);
            assert!(pieces.iter().cloned().flatten().eq(0..len));
            assert!(pieces[1..].iter().all(|piece| (address + piece.start).is_multiple_of(WORD)));
        }
        let ends_early = |_| shuffled_pieces(&mut dice, (0, 64), true).last().unwrap().end < 64;
        assert!((0..10).any(ends_early));
    }
}
