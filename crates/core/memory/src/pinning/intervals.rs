//! Ranges of addresses, which may overlap, each with a value.
//!
//! It is a treap in which each node knows the highest end below it. It never calls `malloc`, as the
//! standard collections would, since it is used from inside allocators.

use std::ops::{Index, IndexMut, Range};

use softverbs_os::mapped_vec::MappedVec;

/// Names an interval for as long as it is in the tree.
pub type Id = u32;

/// Intervals are ordered by their starts, and then by their ids.
pub type Position = (usize, Id);

#[derive(Clone, Copy)]
struct TreapNode<T> {
    start: usize,
    end: usize,
    highest_end: usize,
    left: Option<Id>,
    /// In a free node, the next free one.
    right: Option<Id>,
    value: T,
}

pub struct Intervals<T: Copy> {
    nodes: MappedVec<TreapNode<T>>,
    root: Option<Id>,
    free: Option<Id>,
}

/// A parent's is higher than its children's. It is the finaliser of MurmurHash3, so it follows no
/// pattern that the addresses could.
fn priority(id: Id) -> u32 {
    let id = (id ^ id >> 16).wrapping_mul(0x85eb_ca6b);
    let id = (id ^ id >> 13).wrapping_mul(0xc2b2_ae35);
    id ^ id >> 16
}

impl<T: Copy> Intervals<T> {
    pub const fn new() -> Self {
        Self { nodes: MappedVec::new(), root: None, free: None }
    }

    pub fn is_empty(&self) -> bool {
        self.root.is_none()
    }

    pub fn range(&self, id: Id) -> Range<usize> {
        self.node(id).start..self.node(id).end
    }

    pub fn insert(&mut self, range: Range<usize>, value: T) -> Id {
        let node = TreapNode { start: 0, end: 0, highest_end: 0, left: None, right: None, value };
        let id = match self.free {
            Some(id) => {
                self.free = std::mem::replace(self.node_mut(id), node).right;
                id
            }
            None => {
                self.nodes.push(node);
                self.nodes.len() as Id - 1
            }
        };
        self.link(id, range);
        id
    }

    pub fn remove(&mut self, id: Id) {
        self.unlink(id);
        self.node_mut(id).right = self.free.replace(id);
    }

    pub fn set_range(&mut self, id: Id, range: Range<usize>) {
        self.unlink(id);
        self.link(id, range);
    }

    /// The first interval after `cursor` that overlaps `range`. The cursor moves on to it, and the
    /// tree may be changed between calls.
    pub fn next_overlap(&self, range: &Range<usize>, cursor: &mut Option<Position>) -> Option<Id> {
        let found = self.search(self.root.filter(|_| !range.is_empty()), range, *cursor)?;
        *cursor = Some(self.position(found));
        Some(found)
    }

    fn search(
        &self,
        tree: Option<Id>,
        range: &Range<usize>,
        after: Option<Position>,
    ) -> Option<Id> {
        let id = tree.filter(|&id| self.node(id).highest_end > range.start)?;
        let node = self.node(id);
        if Some(self.position(id)) > after {
            let here = || (node.start < range.end && node.end > range.start).then_some(id);
            if let Some(found) = self.search(node.left, range, after).or_else(here) {
                return Some(found);
            }
        }
        self.search(node.right.filter(|_| node.start < range.end), range, after)
    }

    fn link(&mut self, id: Id, Range { start, end }: Range<usize>) {
        let node = self.node_mut(id);
        *node =
            TreapNode { start, end, highest_end: end, left: None, right: None, value: node.value };
        let (before, after) = self.split(self.root, (start, id));
        let before = self.join(before, Some(id));
        self.root = self.join(before, after);
    }

    fn unlink(&mut self, id: Id) {
        let start = self.node(id).start;
        let (before, rest) = self.split(self.root, (start, id));
        let (_, after) = self.split(rest, (start, id + 1));
        self.root = self.join(before, after);
    }

    /// The trees of the nodes before `at`, and of the others.
    fn split(&mut self, tree: Option<Id>, at: Position) -> (Option<Id>, Option<Id>) {
        let Some(id) = tree else { return (None, None) };
        let TreapNode { left, right, .. } = *self.node(id);
        if self.position(id) < at {
            let (before, after) = self.split(right, at);
            (self.set_children(id, left, before), after)
        } else {
            let (before, after) = self.split(left, at);
            (before, self.set_children(id, after, right))
        }
    }

    /// All nodes of `before` must come before those of `after`.
    fn join(&mut self, before: Option<Id>, after: Option<Id>) -> Option<Id> {
        let (Some(first), Some(second)) = (before, after) else { return before.or(after) };
        if priority(first) > priority(second) {
            let right = self.join(self.node(first).right, after);
            self.set_children(first, self.node(first).left, right)
        } else {
            let left = self.join(before, self.node(second).left);
            self.set_children(second, left, self.node(second).right)
        }
    }

    fn set_children(&mut self, id: Id, left: Option<Id>, right: Option<Id>) -> Option<Id> {
        let below = [left, right].into_iter().flatten().map(|child| self.node(child).highest_end);
        let highest_end = below.fold(self.node(id).end, usize::max);
        let node = self.node_mut(id);
        (node.left, node.right, node.highest_end) = (left, right, highest_end);
        Some(id)
    }

    fn position(&self, id: Id) -> Position {
        (self.node(id).start, id)
    }

    fn node(&self, id: Id) -> &TreapNode<T> {
        &self.nodes[id as usize]
    }

    fn node_mut(&mut self, id: Id) -> &mut TreapNode<T> {
        &mut self.nodes[id as usize]
    }
}

impl<T: Copy> Index<Id> for Intervals<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        &self.node(id).value
    }
}

impl<T: Copy> IndexMut<Id> for Intervals<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.node_mut(id).value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_search_of_every_interval_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut tree, mut all) = (Intervals::new(), Vec::<(Range<usize>, Id)>::new());
        for _ in 0..3000 {
            let (start, longest) = (rng.usize(..1000), 1 << rng.usize(1..9));
            let range = start..start + rng.usize(1..longest);
            match rng.u8(..5) {
                0 if !all.is_empty() => tree.remove(all.swap_remove(rng.usize(..all.len())).1),
                1 if !all.is_empty() => {
                    let (_, id) = all.swap_remove(rng.usize(..all.len()));
                    tree.set_range(id, range.clone());
                    all.push((range, id));
                }
                2 | 3 => all.push((range.clone(), tree.insert(range, ()))),
                _ => {
                    all.sort_by_key(|(it, id)| (it.start, *id));
                    let overlap = |it: &Range<usize>| it.start < range.end && it.end > range.start;
                    let expected = all.iter().filter(|(it, _)| overlap(it)).map(|&(_, id)| id);
                    let mut cursor = None;
                    assert!(
                        std::iter::from_fn(|| tree.next_overlap(&range, &mut cursor)).eq(expected)
                    );
                }
            }
        }
        all.drain(..).for_each(|(_, id)| tree.remove(id));
        assert!(tree.is_empty());
    }
}
