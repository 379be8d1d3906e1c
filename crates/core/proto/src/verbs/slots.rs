//! The storage of a work queue.

use std::collections::TryReserveError;
use std::ops::{Index, IndexMut};

/// Work request `number` lies in the slot with that number, modulo a power of two. The slots are only
/// reserved, and are written as they come into use, so an idle queue costs no pages.
#[derive(Debug)]
pub(super) struct Slots<T> {
    items: Vec<T>,
    mask: u64,
}

impl<T: Clone + Default> Slots<T> {
    pub fn new(depth: u32) -> Result<Self, TryReserveError> {
        let count = depth.next_power_of_two();
        Ok(Self { items: reserved(count as usize)?, mask: u64::from(count) - 1 })
    }

    pub fn count(&self) -> usize {
        self.mask as usize + 1
    }

    #[inline(always)]
    pub fn position(&self, number: u64) -> usize {
        (number & self.mask) as usize
    }

    /// The slot for a new request.
    #[inline(always)]
    pub fn take_into_use(&mut self, number: u64) -> &mut T {
        let position = self.position(number);
        if position >= self.items.len() {
            return &mut lengthen(&mut self.items, position + 1)[position];
        }
        &mut self.items[position]
    }
}

impl<T: Clone + Default> Index<u64> for Slots<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, number: u64) -> &T {
        &self.items[self.position(number)]
    }
}

impl<T: Clone + Default> IndexMut<u64> for Slots<T> {
    #[inline(always)]
    fn index_mut(&mut self, number: u64) -> &mut T {
        let position = self.position(number);
        &mut self.items[position]
    }
}

/// A row of items for each of some [`Slots`], which is written as late.
#[derive(Debug)]
pub(super) struct Rows<T> {
    items: Vec<T>,
    width: usize,
}

impl<T: Clone + Default> Rows<T> {
    pub fn new(count: usize, width: u32) -> Result<Self, TryReserveError> {
        Ok(Self { items: reserved(count * width as usize)?, width: width as usize })
    }

    /// The first `len` items of the row at a slot's `position`.
    #[inline(always)]
    pub fn get(&self, position: usize, len: usize) -> &[T] {
        &self.items[position * self.width..][..len]
    }

    /// Like [`Self::get`], for a new request.
    #[inline(always)]
    pub fn take_into_use(&mut self, position: usize, len: usize) -> &mut [T] {
        let start = position * self.width;
        if start + len > self.items.len() {
            return &mut lengthen(&mut self.items, start + self.width)[start..][..len];
        }
        &mut self.items[start..start + len]
    }
}

fn reserved<T>(len: usize) -> Result<Vec<T>, TryReserveError> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map(|()| items)
}

#[cold]
fn lengthen<T: Clone + Default>(items: &mut Vec<T>, len: usize) -> &mut [T] {
    items.resize(len, T::default());
    items
}
