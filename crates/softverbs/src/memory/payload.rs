//! The local memory of a piece of work.

use std::mem::MaybeUninit;

use softverbs_engine::limits::MAX_SGE;
use softverbs_engine::verbs::Sge;

use super::{Buffer, SharedRegion};
use crate::{Error, ProtectionDomain, Result};

/// The local memory of a piece of [`Work`](crate::Work), which its completion gives back.
///
/// A buffer, a region, an array or vector of buffers, and a vector of segments all convert to it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Payload {
    /// No memory: an empty message, or work that needs none.
    #[default]
    Empty,
    /// One buffer.
    Buffer(Buffer),
    /// A region, or a slice of one.
    Region(SharedRegion),
    /// A scatter/gather list. See [`QueuePairOptions::segments`](crate::QueuePairOptions::segments).
    List(Vec<Segment>),
}

/// One entry of a scatter/gather list.
#[derive(Debug)]
#[non_exhaustive]
pub enum Segment {
    /// A buffer.
    Buffer(Buffer),
    /// A region, or a slice of one.
    Region(SharedRegion),
}

/// A key of another domain could name other memory here, so it must never reach the device.
#[cold]
fn foreign() -> Error {
    Error::invalid("the memory belongs to another protection domain")
}

#[inline]
fn buffer_entry(buffer: &Buffer, domain: &ProtectionDomain, whole: bool) -> Result<Sge> {
    if buffer.domain().is(domain) { Ok(buffer.entry(whole)) } else { Err(foreign()) }
}

#[inline]
fn region_entry(region: &SharedRegion, domain: &ProtectionDomain) -> Result<Sge> {
    if !region.registered().domain.is(domain) {
        return Err(foreign());
    }
    region.entry().ok_or_else(|| Error::invalid("the region is longer than a message"))
}

/// Takes the message's next bytes, of which `skip` are to stay out of view.
#[inline(always)]
fn fill(buffer: Option<&mut Buffer>, room: usize, left: &mut usize, skip: &mut usize) {
    let len = room.min(*left);
    let start = len.min(*skip);
    if let Some(buffer) = buffer {
        buffer.set_range(start..len);
    }
    (*left, *skip) = (*left - len, *skip - start);
}

impl Payload {
    /// The buffer, if it is exactly one.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }

    /// Its buffers, in order.
    pub fn into_buffers(self) -> impl Iterator<Item = Buffer> {
        let (one, list) = match self {
            Self::List(list) => (None, list),
            other => (other.into_buffer(), Vec::new()),
        };
        one.into_iter().chain(list.into_iter().filter_map(|segment| match segment {
            Segment::Buffer(buffer) => Some(buffer),
            Segment::Region(_) => None,
        }))
    }

    /// The buffer that it begins with.
    pub(crate) fn first_buffer(&self) -> Option<&Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            Self::List(list) => match list.first()? {
                Segment::Buffer(buffer) => Some(buffer),
                Segment::Region(_) => None,
            },
            _ => None,
        }
    }

    /// Its scatter/gather entries, which are written to `room`. Empty ones are left out, because
    /// adapters take a length of 0 for 2 GiB. With `whole`, buffers offer all their capacity.
    #[inline(always)]
    pub(crate) fn entries<'a>(
        &self,
        domain: &ProtectionDomain,
        whole: bool,
        room: &'a mut SgeSpace,
    ) -> Result<&'a [Sge]> {
        room.one = match self {
            Self::Buffer(buffer) => buffer_entry(buffer, domain, whole)?,
            Self::Empty => return Ok(&[]),
            Self::Region(region) => region_entry(region, domain)?,
            Self::List(list) => return list_entries(list, domain, whole, &mut room.many),
        };
        Ok(if room.one.len == 0 { &[] } else { std::slice::from_ref(&room.one) })
    }

    /// Like [`Self::entries`], if it is not a list, has one entry, and nothing is wrong.
    #[inline(always)]
    pub(crate) fn only_entry(&self, domain: &ProtectionDomain, whole: bool) -> Option<Sge> {
        let sge = match self {
            Self::Buffer(it) if it.domain().is(domain) => it.entry(whole),
            Self::Region(it) if it.registered().domain.is(domain) => it.entry()?,
            _ => return None,
        };
        if sge.len > 0 { Some(sge) } else { None }
    }

    /// Brings into view a received message of `len` bytes, but for its first `skip`.
    #[inline(always)]
    pub(crate) fn set_received(&mut self, mut len: usize, mut skip: usize) {
        if let Self::Buffer(buffer) = self {
            let room = buffer.capacity();
            fill(Some(buffer), room, &mut len, &mut skip);
        } else if let Self::List(list) = self {
            fill_list(list, len, skip);
        }
    }
}

fn fill_list(list: &mut [Segment], mut len: usize, mut skip: usize) {
    for segment in list {
        let (room, buffer) = match segment {
            Segment::Buffer(buffer) => (buffer.capacity(), Some(buffer)),
            Segment::Region(region) => (region.len(), None),
        };
        fill(buffer, room, &mut len, &mut skip);
    }
}

/// Space on the stack for a request's entries.
pub(crate) struct SgeSpace {
    one: Sge,
    many: MaybeUninit<[Sge; MAX_SGE as usize]>,
}

impl SgeSpace {
    #[inline]
    pub fn new() -> Self {
        Self { one: Sge::default(), many: MaybeUninit::uninit() }
    }
}

fn list_entries<'a>(
    list: &[Segment],
    domain: &ProtectionDomain,
    whole: bool,
    room: &'a mut MaybeUninit<[Sge; MAX_SGE as usize]>,
) -> Result<&'a [Sge]> {
    let (room, mut count) = (room.write([Sge::default(); _]), 0);
    if list.len() > room.len() {
        return Err(Error::invalid(format!("a list has at most {MAX_SGE} segments")));
    }
    for segment in list {
        room[count] = match segment {
            Segment::Buffer(buffer) => buffer_entry(buffer, domain, whole),
            Segment::Region(region) => region_entry(region, domain),
        }?;
        count += usize::from(room[count].len > 0);
    }
    Ok(&room[..count])
}

impl From<Buffer> for Segment {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<SharedRegion> for Segment {
    fn from(region: SharedRegion) -> Self {
        Self::Region(region)
    }
}

impl From<Buffer> for Payload {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<SharedRegion> for Payload {
    #[inline]
    fn from(region: SharedRegion) -> Self {
        Self::Region(region)
    }
}

impl From<Vec<Segment>> for Payload {
    fn from(list: Vec<Segment>) -> Self {
        Self::List(list)
    }
}

impl From<Vec<Buffer>> for Payload {
    fn from(list: Vec<Buffer>) -> Self {
        Self::List(list.into_iter().map(Segment::Buffer).collect())
    }
}

impl<const N: usize> From<[Buffer; N]> for Payload {
    fn from(list: [Buffer; N]) -> Self {
        Self::List(list.map(Segment::Buffer).into())
    }
}
