//! A session's RDMA Reads, kept within the read depth.
//!
//! They wait here, because in the send queue they would hold up all that follows them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use softverbs::{Buffer, RemoteAccess, RemoteRegion, SharedRegion, Transport, Work};

use super::registry::SessionEntry;
use crate::link::SessionLink;
use crate::{MAX_TRANSFER, Result, Tag};

#[derive(Default)]
pub struct Reads {
    waiting: VecDeque<(Tag, Buffer, RemoteRegion)>,
    in_flight: u8,
    /// On iWARP a Read's data arrives as a remote write, so it goes to a region that allows those.
    /// Each of these is copied to its task's buffer when it is full.
    staged: VecDeque<(SharedRegion, Buffer)>,
    spare: Vec<SharedRegion>,
}

impl Reads {
    /// Queues a Read that fills the buffer's range.
    pub fn queue(&mut self, tag: Tag, into: Buffer, from: RemoteRegion) {
        self.waiting.push_back((tag, into, from));
    }

    pub fn start(&mut self, link: &mut SessionLink, entry: &SessionEntry) -> Result<()> {
        while self.in_flight < entry.read_depth.load(Relaxed)
            && let Some((tag, buffer, from)) = self.waiting.pop_front()
        {
            let domain = link.queue_pair.domain();
            let read = if domain.device().transport() == Transport::Iwarp {
                let fresh = || domain.create_shared_region(MAX_TRANSFER, RemoteAccess::WRITE);
                let sink = self.spare.pop().map_or_else(fresh, Ok)?;
                let read = Work::read(sink.slice(..buffer.len()), from);
                self.staged.push_back((sink, buffer));
                read
            } else {
                Work::read(buffer, from)
            };
            link.push(read.with_id(tag.0));
            self.in_flight += 1;
            entry.most_reads.fetch_max(self.in_flight, Relaxed);
        }
        Ok(())
    }

    /// Takes the buffer, if any, that the oldest Read's completion had, and returns its task's.
    pub fn end(&mut self, direct: Option<Buffer>) -> Option<Buffer> {
        self.in_flight -= 1;
        direct.or_else(|| {
            let (sink, mut buffer) = self.staged.pop_front()?;
            sink.read_at(0, &mut buffer);
            self.spare.push(sink);
            Some(buffer)
        })
    }
}
