//! Registered memory for safe code.

use std::sync::Arc;

use softverbs_memory::{Keys, Origin};
use softverbs_proto::verbs::{Access, KeyError, Memory, Place, Sge};
use softverbs_report::{Error, Result};

use super::context::Pd;
use super::memory::Mr;

/// Zeroed memory with its region. Peers may write to it at any time, so it is never lent out, only
/// copied to and from.
#[derive(Debug)]
pub struct Buffer {
    // First, so that its key is dead before the memory is freed.
    region: Mr,
    addr: u64,
    _memory: Vec<u64>,
}

impl Pd {
    /// The device may write to the buffer, and peers have `remote` access to it.
    pub fn alloc_buffer(self: &Arc<Self>, len: usize, remote: Access) -> Result<Buffer> {
        let mut memory = vec![0_u64; len.div_ceil(size_of::<u64>())];
        let start = memory.as_mut_ptr();
        let (addr, access) = (start.addr() as u64, remote | Access::LOCAL_WRITE);
        // SAFETY: the vector has `len` bytes, outlives the region, and is not used again.
        let region = unsafe { self.register(Origin::Library, (start.cast(), len), addr, access) }?;
        Ok(Buffer { region, addr, _memory: memory })
    }
}

impl Buffer {
    /// How requests, and peers, name `len` bytes at `offset`.
    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge { addr: self.addr + offset as u64, len: len as u32, lkey: self.region.key() }
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.copy(offset, into.len(), |keys, place| keys.read(place, into.into()))
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.copy(offset, data.len(), |keys, place| keys.write(place, data.into()))
    }

    fn copy(
        &self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(&Keys, &Place) -> Result<(), KeyError>,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (pd, Sge { addr, lkey: key, .. }) = (self.region.pd(), self.sge(offset, len));
        let place = Place { pd: pd.id(), key, addr, needs: Access::LOCAL_WRITE };
        copy(&pd.device().live()?.memory.keys, &place)
            .map_err(|_| Error::NotMapped { addr: addr as usize, len })
    }
}
