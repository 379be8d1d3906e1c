//! Cutting a Send or Write into packets, for RC and UC alike.

use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Extra, Header, Part, Reth};

use super::{Context, Link, SendError};
use crate::verbs::{Access, Host, Operation, SendFlags};

/// The next piece of a request.
pub(super) struct Segment {
    pub number: u64,
    pub offset: u32,
    pub len: u32,
    pub psn: Psn,
    pub ack_req: bool,
    pub selective: bool,
}

impl Segment {
    /// As much of request `number`, from `offset` on, as the link is offered at once. On a lossy link
    /// that is no more than `packets`.
    #[inline]
    pub fn at(
        cx: &Context<'_, impl Host, impl Link>,
        (number, offset): (u64, u32),
        psn: Psn,
        packets: u32,
    ) -> Self {
        let offer = cx.link.shape().offer(cx.core.attr().path_mtu, packets);
        let len = (cx.core.sq.wqe(number).len - offset).min(offer);
        Self { number, offset, len, psn, ack_req: false, selective: false }
    }

    /// Returns how many of its bytes the link has taken.
    #[inline]
    pub fn send(&self, cx: &mut Context<'_, impl Host, impl Link>) -> Result<u32, SendError> {
        let (wqe, mtu) = (cx.core.sq.wqe(self.number), cx.core.attr().path_mtu);
        let buffers = cx.core.sq.buffers(self.number);
        let part = Part::new(self.offset == 0, self.offset + self.len == wqe.len);
        if part.starts() && wqe.len > cx.link.shape().burst(mtu) {
            buffers.check(cx.host, Access::empty()).map_err(SendError::Key)?;
        }
        let (body, consumes_receive) = match wqe.operation {
            Operation::Write { to, immediate } => {
                let reth = Reth { addr: to.addr, rkey: to.rkey, len: wqe.len };
                let immediate = immediate.filter(|_| part.ends());
                (Body::Write { part, reth, immediate }, immediate.is_some())
            }
            Operation::Send { immediate } => {
                let extra = immediate.filter(|_| part.ends()).map_or(Extra::None, Extra::Immediate);
                (Body::Send { part, extra }, part.ends())
            }
            Operation::SendInvalidate { rkey } => {
                let extra = if part.ends() { Extra::Invalidate(rkey) } else { Extra::None };
                (Body::Send { part, extra }, part.ends())
            }
            _ => unreachable!("only Sends and Writes have segments"),
        };
        let header = Header {
            solicited: consumes_receive && wqe.flags.contains(SendFlags::SOLICITED),
            ack_req: self.ack_req,
            selective: self.selective,
            srq: wqe.srq,
            ..cx.header(self.psn, body)
        };
        // Streams of small messages notice the few instructions that a burst costs.
        if self.len <= mtu.bytes() {
            let fill = |into: VolatileSliceMut<'_>| buffers.gather(cx.host, self.offset, into);
            return cx.link.send(&header, self.len, fill).map(|()| self.len);
        }
        cx.link.send_burst(&header, (self.len, mtu), |offset, into| {
            buffers.gather(cx.host, self.offset + offset, into)
        })
    }
}
