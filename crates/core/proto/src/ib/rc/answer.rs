//! The response to a Read or an atomic, from the request's admission to its last packet.

use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::Psn;
use softverbs_wire::roce::{Aeth, Body, Header, Part, Syndrome};

use super::early::Digests;
use crate::ib::{Context, Link, SendError};
use crate::verbs::{Core, Host, PdId, Remote};

#[derive(Clone, Copy, Debug)]
pub(super) enum Data {
    /// What is left of a Read.
    Read {
        at: Remote,
        len: u32,
        begun: bool,
    },
    Atomic {
        original: u64,
    },
    /// A FLUSH or an ATOMIC WRITE has been carried out.
    Done,
}

/// The answer for the PSNs from `psn` up to `end`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub psn: Psn,
    pub end: Psn,
    pub msn: u32,
    pub data: Data,
    /// The one that its request was admitted under.
    pub pd: PdId,
    pub repeated: bool,
    /// Its request has asked for selective repair.
    pub selective: bool,
}

impl Answer {
    /// Sends the next packet or burst.
    pub fn send_next(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        digests: &mut Option<Box<Digests>>,
    ) -> Result<(), SendError> {
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: self.msn };
        let (blank, mtu) = (cx.header(self.psn, Body::Acknowledge(aeth)), cx.core.attr().path_mtu);
        let header = |body, selective| Header { body, selective, ..blank };
        let (at, len, begun) = match &mut self.data {
            Data::Read { at, len, begun } => (at, len, begun),
            &mut data => {
                let body = match data {
                    Data::Atomic { original } => Body::AtomicAcknowledge { aeth, original },
                    _ => Body::ReadResponse { part: Part::Only, aeth },
                };
                cx.link.send(&header(body, self.selective), 0, |_| Ok(()))?;
                self.psn += 1;
                return Ok(());
            }
        };
        let (shape, psn, repeated) = (cx.link.shape(), self.psn, self.repeated);
        let has_digests = self.selective && (*len).min(shape.burst(mtu)) <= mtu.bytes();
        let offer =
            (*len).min(shape.offer(mtu, if has_digests && repeated { 1 } else { u32::MAX }));
        let body = Body::ReadResponse { part: Part::new(!*begun, offer == *len), aeth };
        let read = |offset: u32, into: VolatileSliceMut<'_>| {
            let at = Remote { addr: at.addr.wrapping_add(offset.into()), ..*at };
            Core::serve_read_in(cx.host, self.pd, at, into)
        };
        let take = if !has_digests {
            cx.link.send_burst(&header(body, false), (offer, mtu), read)?
        } else if repeated {
            let digests = digests.get_or_insert_default();
            digests.payload.resize(offer as usize, 0);
            read(0, digests.payload.as_mut_slice().into()).map_err(SendError::Key)?;
            cx.link.send(&header(body, digests.matches(psn)), offer, |mut into| {
                into.copy_from(&digests.payload);
                Ok(())
            })?;
            offer
        } else {
            let digests = digests.get_or_insert_default();
            cx.link.send_burst(&header(body, true), (offer, mtu), |offset, mut into| {
                digests.payload.resize(into.len(), 0);
                read(offset, digests.payload.as_mut_slice().into())?;
                into.copy_from(&digests.payload);
                digests.record(psn + offset / mtu.bytes(), mtu);
                Ok(())
            })?
        };
        (at.addr, *len, *begun) = (at.addr.wrapping_add(take.into()), *len - take, true);
        self.psn += mtu.packets(take);
        Ok(())
    }
}
