//! Placing the peer's Sends, Writes and immediate data.

use softverbs_wire::iwarp::{Cause, Header, Queue};
use softverbs_wire::roce::Extra;
use softverbs_wire::{Key, Qpn};

use crate::explain::Cause as Why;
use crate::verbs::{
    Access, Core, Delivery, Host, KeyError, Opcode, PlaceError, Remote, WriteCursor,
};

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// The last MSN that each queue has had whole.
    msns: [u32; 4],
    /// How much of the arriving Send is placed.
    placed: u32,
    /// The Write that is arriving.
    cursor: Option<WriteCursor>,
    /// The length of the latest Write, which immediate data that follows it reports.
    written: u32,
}

impl Inbound {
    pub const fn is_between_messages(&self) -> bool {
        self.placed == 0 && self.cursor.is_none()
    }

    /// Checks an untagged segment's place in its queue. TCP keeps the order, so any gap is an
    /// error. Only Sends have more than one segment.
    #[inline]
    pub fn sequence(
        &mut self,
        queue: Queue,
        msn: u32,
        offset: u32,
        last: bool,
    ) -> Result<(), Cause> {
        let latest = &mut self.msns[queue as usize];
        if msn != latest.wrapping_add(1) {
            return Err(Cause::MSN);
        }
        if offset != if queue == Queue::Send { self.placed } else { 0 } {
            return Err(Cause::OFFSET);
        }
        if last {
            *latest = msn;
        } else if queue != Queue::Send {
            return Err(Cause::TOO_LONG);
        }
        Ok(())
    }

    #[inline]
    pub fn on_send(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        (header, invalidate): (&Header, Key),
        payload: &[u8],
    ) -> Result<(), Cause> {
        if !core.claim_receive(host) {
            host.blame(Why::NoReceive);
            return Err(Cause::NO_BUFFER);
        }
        core.fill_receive(host, self.placed, payload.into()).map_err(|error| match error {
            PlaceError::TooLong => Cause::TOO_LONG,
            PlaceError::Key(_) => Cause::DDP_CATASTROPHIC,
        })?;
        self.placed += payload.len() as u32;
        if header.last {
            let mut extra = Extra::None;
            if header.opcode.invalidates() {
                host.invalidate(core.spec().pd, invalidate)
                    .map_err(|_| Cause::CANNOT_INVALIDATE)?;
                extra = Extra::Invalidate(invalidate);
            }
            self.deliver(core, host, header, (Opcode::Receive, self.placed, extra));
        }
        Ok(())
    }

    pub fn on_immediate(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let (Ok(data), true, 0) = (payload.try_into(), header.last, self.placed) else {
            return Err(Cause::STREAM_CATASTROPHIC);
        };
        if !core.claim_receive(host) {
            host.blame(Why::NoReceive);
            return Err(Cause::NO_BUFFER);
        }
        let extra = Extra::Immediate((u64::from_be_bytes(data) >> 32) as u32);
        self.deliver(core, host, header, (Opcode::ReceiveWriteImmediate, self.written, extra));
        Ok(())
    }

    #[inline]
    fn deliver(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        header: &Header,
        (opcode, len, extra): (Opcode, u32, Extra),
    ) {
        let (solicited, src_qp) = (header.opcode.is_solicited(), Qpn::new(0));
        core.deliver(host, &Delivery { opcode, len, extra, solicited, src_qp, network: None });
        (self.placed, self.written) = (0, 0);
    }

    /// Each segment names its own place, and an empty one names none (RFC 5041 5.2).
    #[inline]
    pub fn on_write(
        &mut self,
        core: &Core,
        host: &impl Host,
        (at, last): (Remote, bool),
        payload: &[u8],
    ) -> Result<(), Cause> {
        let len = payload.len() as u32;
        if len > 0 && !core.serves().contains(Access::REMOTE_WRITE) {
            host.blame(Why::NotServed { needs: Access::REMOTE_WRITE });
            return Err(Cause::RIGHTS);
        }
        if at.addr.checked_add(len.saturating_sub(1).into()).is_none() {
            return Err(Cause::TAGGED_WRAP);
        }
        let before = if self.cursor.is_some() { self.written } else { 0 };
        self.written = before.saturating_add(len);
        let mut cursor = self.cursor.take().unwrap_or(WriteCursor::new(at));
        if cursor.next() != at {
            cursor.write(core, host, [][..].into(), true).map_err(refusal)?;
            cursor = WriteCursor::new(at);
        }
        cursor.write(core, host, payload.into(), last).map_err(refusal)?;
        self.cursor = (!last).then_some(cursor);
        Ok(())
    }
}

/// DDP finds the errors of a tagged segment, but rights are RDMAP's matter.
const fn refusal(error: KeyError) -> Cause {
    match error {
        KeyError::Unknown => Cause::TAGGED_STAG,
        KeyError::Domain | KeyError::OtherQp => Cause::TAGGED_DOMAIN,
        KeyError::Rights | KeyError::WindowState => Cause::RIGHTS,
        KeyError::Bounds | KeyError::Unmapped | KeyError::Misaligned => Cause::TAGGED_BOUNDS,
    }
}
