//! Handing out ranges of a space by best fit.

use std::collections::{BTreeMap, BTreeSet};

/// The unused ranges of a space, with neighbours joined.
#[derive(Debug, Default)]
pub struct Gaps {
    len_at: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl Gaps {
    pub fn of(len: usize) -> Self {
        let mut gaps = Self::default();
        gaps.give(0, len);
        gaps
    }

    /// Returns the offset of `len` bytes from the smallest gap that has them.
    pub fn take(&mut self, len: usize) -> Option<usize> {
        let &(gap, offset) = self.by_len.range((len, 0)..).next()?;
        self.remove(offset);
        if gap > len {
            self.give(offset + len, gap - len);
        }
        Some(offset)
    }

    pub fn give(&mut self, mut offset: usize, mut len: usize) {
        len += self.remove(offset + len);
        if let Some((&before, &gap)) = self.len_at.range(..offset).next_back()
            && before + gap == offset
        {
            (offset, len) = (before, len + self.remove(before));
        }
        self.len_at.insert(offset, len);
        self.by_len.insert((len, offset));
    }

    /// Returns the length of the gap that began at `offset`, or 0.
    fn remove(&mut self, offset: usize) -> usize {
        let Some(len) = self.len_at.remove(&offset) else { return 0 };
        self.by_len.remove(&(len, offset));
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_never_overlap_and_join_again() {
        let (mut gaps, mut held) = (Gaps::of(1000), BTreeMap::new());
        for turn in 1..2000_usize {
            let len = turn * 7919 % 37 + 1;
            match gaps.take(len) {
                Some(offset) => assert!(held.insert(offset, len).is_none()),
                None => held
                    .extract_if(.., |offset, _| (offset + turn) % 3 == 0)
                    .for_each(|(offset, len)| gaps.give(offset, len)),
            }
            assert!(
                held.iter().zip(held.keys().skip(1)).all(|((at, len), next)| at + len <= *next)
            );
        }
        held.into_iter().for_each(|(offset, len)| gaps.give(offset, len));
        assert_eq!(gaps.take(1000), Some(0));
    }
}
