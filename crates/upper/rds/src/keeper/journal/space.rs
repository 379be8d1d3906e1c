//! Which parts of the journal are free. A new keeper works that out from the records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub struct Space {
    /// The end of each free range, by its start. No two touch.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_len: BTreeSet<(usize, usize)>,
}

impl Space {
    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
        }
    }

    /// Takes out the free range that begins at `start`, and returns its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.ends.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
    }

    pub fn longest(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    /// Takes the start of the shortest range that is long enough.
    pub fn allocate(&mut self, len: usize) -> Option<Range<usize>> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        let end = self.remove(start)?;
        self.insert(start + len..end);
        Some(start..start + len)
    }

    pub fn free(&mut self, Range { mut start, end }: Range<usize>) {
        if let Some((&before, &touch)) = self.ends.range(..start).next_back()
            && touch == start
        {
            self.remove(before);
            start = before;
        }
        let end = self.remove(end).unwrap_or(end);
        self.insert(start..end);
    }

    /// Whether `range` is one whole free range.
    pub fn has(&self, range: Range<usize>) -> bool {
        self.ends.get(&range.start) == Some(&range.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_join_again() {
        const LEN: usize = 5000;
        let (mut space, mut taken) = (Space::default(), Vec::<Range<usize>>::new());
        let mut random = fastrand::Rng::with_seed(3);
        space.free(0..LEN);
        for _ in 0..5000 {
            if let Some(new) = space.allocate(random.usize(1..200)) {
                assert!(taken.iter().all(|old| old.end <= new.start || new.end <= old.start));
                taken.push(new);
            } else {
                space.free(taken.swap_remove(random.usize(..taken.len())));
            }
        }
        taken.into_iter().for_each(|range| space.free(range));
        assert!(space.has(0..LEN));
    }
}
