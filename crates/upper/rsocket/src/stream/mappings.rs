//! iomap: memory of one program that its peer writes to directly, by offset.

use std::collections::{BTreeMap, VecDeque};

use rustix::io::Errno;
use softverbs_engine::Mr;
use softverbs_engine::verbs::Remote;

use crate::error::Result;
use crate::wire::{IomapEntry, RemoteBuffer};

/// A region of [`Stream::pd`](crate::Stream::pd), whose addresses begin at `addr`.
#[derive(Debug)]
pub struct Mapping {
    pub region: Mr,
    pub addr: u64,
    pub len: u32,
    /// Where the peer sees it, if it does. The region must then allow remote writes.
    pub offset: Option<u64>,
}

#[derive(Default)]
pub struct Mappings {
    /// The size of the peer's table.
    capacity: u32,
    /// By their entry in that table.
    offered: BTreeMap<u32, Mapping>,
    private: Vec<Mapping>,
    unannounced: VecDeque<u32>,
    /// The peer's, oldest first. Nothing tells us when one is unmapped, so a newer one wins.
    theirs: Vec<(u32, IomapEntry)>,
}

impl Mappings {
    pub fn new(capacity: u32) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn add(&mut self, mapping: Mapping) -> Result<()> {
        if mapping.offset.is_none() {
            self.private.push(mapping);
            return Ok(());
        }
        let free = (0..self.capacity).find(|index| !self.offered.contains_key(index));
        let index = free.ok_or(Errno::NOMEM)?;
        self.offered.insert(index, mapping);
        self.unannounced.push_back(index);
        Ok(())
    }

    pub fn remove(&mut self, addr: u64, len: usize) -> Result<Mapping> {
        let matches = |mapping: &Mapping| (mapping.addr, mapping.len as usize) == (addr, len);
        if let Some((index, mapping)) = self.offered.extract_if(.., |_, it| matches(it)).next() {
            self.unannounced.retain(|&waiting| waiting != index);
            return Ok(mapping);
        }
        let position = self.private.iter().position(matches).ok_or(Errno::INVAL)?;
        Ok(self.private.swap_remove(position))
    }

    pub fn next_to_announce(&mut self) -> Option<(u32, IomapEntry)> {
        let index = self.unannounced.pop_front()?;
        let &Mapping { ref region, addr, len, offset } = self.offered.get(&index)?;
        let span = RemoteBuffer { addr, key: region.key(), len };
        Some((index, IomapEntry { offset: offset?, span }))
    }

    pub fn learn(&mut self, index: u32, iomap_entry: IomapEntry) {
        self.theirs.retain(|&(known, _)| known != index);
        self.theirs.push((index, iomap_entry));
    }

    /// Where `offset` is in the peer's memory, and how many bytes are mapped from there.
    pub fn find(&self, offset: u64) -> Option<(Remote, usize)> {
        self.theirs.iter().rev().find_map(|(_, IomapEntry { offset: start, span })| {
            let within = offset.checked_sub(*start).filter(|&within| within < span.len.into())?;
            Some((span.at(within), span.len as usize - within as usize))
        })
    }
}
