//! Putting the packets of a Send or Write together, for RC and UC alike.

use softverbs_wire::roce::{Body, Extra, Part, Reth, Service};

use super::Packet;
use crate::explain::Cause;
use crate::verbs::{
    Access, Core, Delivery, Host, KeyError, MAX_MESSAGE, Opcode, PlaceError, Remote, WriteCursor,
};

/// Why a packet in sequence was not carried out. The service decides what follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// Nothing has changed, so the same packet may come again.
    NoReceive,
    /// The opcode is out of order or unsupported, or the QP does not serve it.
    Operation,
    /// The payload disagrees with the path MTU or the RETH.
    Length,
    TooManyReads,
    Receive(PlaceError),
    Key(KeyError),
}

impl Refusal {
    /// Names the cause, unless the verb core has.
    #[cold]
    pub fn blame(self, core: &Core, host: &impl Host, packet: &Packet<'_>) {
        let (attr, header) = (core.attr(), &packet.header);
        let (needs, ends) = match header.body {
            Body::Send { part, .. } => (Access::empty(), part.ends()),
            Body::Write { part, .. } => (Access::REMOTE_WRITE, part.ends()),
            Body::AtomicWrite { .. } => (Access::REMOTE_WRITE, true),
            Body::ReadRequest(_) => (Access::REMOTE_READ, true),
            Body::Atomic(_) => (Access::REMOTE_ATOMIC, true),
            Body::Flush { feth, .. } => (Access::to_flush(feth), true),
            _ => (Access::empty(), true),
        };
        host.blame(match self {
            Self::Receive(_) | Self::Key(_) => return,
            Self::NoReceive => Cause::NoReceive,
            Self::TooManyReads => Cause::TooManyReads { depth: attr.max_dest_rd_atomic },
            Self::Length if !packet.fits(attr.path_mtu, ends) => packet.misfit(attr.path_mtu),
            Self::Operation if !attr.access.contains(needs) => Cause::NotServed { needs },
            Self::Operation
                if header.service == Service::Xrc && host.select_srq(header.srq).is_none() =>
            {
                Cause::NoSuchSrq
            }
            Self::Length | Self::Operation => Cause::InvalidRequest,
        });
    }
}

/// The message that is arriving.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Assembly {
    #[default]
    Between,
    Send {
        placed: u32,
    },
    Write {
        cursor: WriteCursor,
        len: u32,
        remaining: u32,
    },
}

impl Assembly {
    /// Takes a packet of a Send or Write. Returns whether it ended its message. If it does, `commit`
    /// is called at the moment for [`Link::record_response`](super::Link::record_response).
    #[inline(always)]
    pub fn accept(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        packet: &Packet<'_>,
        commit: impl FnOnce(),
    ) -> Result<bool, Refusal> {
        let (Body::Send { part, .. } | Body::Write { part, .. }) = packet.header.body else {
            return Err(Refusal::Operation);
        };
        if !packet.fits(core.attr().path_mtu, part.ends())
            || (part == Part::Last && packet.payload.is_empty())
        {
            return Err(Refusal::Length);
        }
        *self = match (packet.header.body, *self, part.starts()) {
            (Body::Send { extra, .. }, Self::Between, true) => {
                send(core, host, packet, 0, part.ends().then_some(extra), commit)
            }
            (Body::Send { extra, .. }, Self::Send { placed }, false) => {
                send(core, host, packet, placed, part.ends().then_some(extra), commit)
            }
            (Body::Write { reth, immediate, .. }, Self::Between, true) => {
                let cursor = begin_write(core, host, &reth, part)?;
                write(core, host, packet, (cursor, reth.len, reth.len), part, immediate, commit)
            }
            (Body::Write { immediate, .. }, Self::Write { cursor, len, remaining }, false) => {
                write(core, host, packet, (cursor, len, remaining), part, immediate, commit)
            }
            _ => Err(Refusal::Operation),
        }?;
        Ok(part.ends())
    }
}

/// `ending` is present on the last packet.
#[inline(always)]
fn send(
    core: &mut Core,
    host: &impl Host,
    packet: &Packet<'_>,
    placed: u32,
    ending: Option<Extra>,
    commit: impl FnOnce(),
) -> Result<Assembly, Refusal> {
    if !core.claim_receive(host) {
        return Err(Refusal::NoReceive);
    }
    core.fill_receive(host, placed, packet.payload).map_err(Refusal::Receive)?;
    let placed = placed + packet.payload.len() as u32;
    let Some(extra) = ending else { return Ok(Assembly::Send { placed }) };
    // IBTA 9.9.3 would let the Send succeed all the same, but adapters answer with a NAK.
    if let Extra::Invalidate(key) = extra {
        host.invalidate(core.spec().pd, key).map_err(Refusal::Key)?;
    }
    commit();
    Ok(deliver(core, host, packet, Opcode::Receive, placed, extra))
}

#[inline]
fn begin_write(
    core: &Core,
    host: &impl Host,
    reth: &Reth,
    part: Part,
) -> Result<WriteCursor, Refusal> {
    if !core.serves().contains(Access::REMOTE_WRITE) {
        return Err(Refusal::Operation);
    }
    if reth.len > MAX_MESSAGE {
        return Err(Refusal::Length);
    }
    let at = Remote { addr: reth.addr, rkey: reth.rkey };
    // A single packet is checked as it is placed.
    if !part.ends() {
        core.check_remote(host, at, reth.len, Access::REMOTE_WRITE).map_err(Refusal::Key)?;
    }
    Ok(WriteCursor::new(at))
}

#[inline(always)]
fn write(
    core: &mut Core,
    host: &impl Host,
    packet: &Packet<'_>,
    (mut cursor, len, remaining): (WriteCursor, u32, u32),
    part: Part,
    immediate: Option<u32>,
    commit: impl FnOnce(),
) -> Result<Assembly, Refusal> {
    let remaining = remaining.checked_sub(packet.payload.len() as u32);
    let remaining = remaining.filter(|&left| (left == 0) == part.ends()).ok_or(Refusal::Length)?;
    if immediate.is_some() && !core.claim_receive(host) {
        return Err(Refusal::NoReceive);
    }
    let (mut commit, size) = (part.ends().then_some(commit), packet.payload.len() as u32);
    if let Some(commit) =
        commit.take_if(|_| core.is_private(host, cursor.next(), size, Access::REMOTE_WRITE))
    {
        commit();
    }
    cursor.write(core, host, packet.payload, part.ends()).map_err(Refusal::Key)?;
    if let Some(commit) = commit {
        commit();
    }
    Ok(match immediate.map(Extra::Immediate) {
        Some(extra) => deliver(core, host, packet, Opcode::ReceiveWriteImmediate, len, extra),
        None if part.ends() => Assembly::Between,
        None => Assembly::Write { cursor, len, remaining },
    })
}

#[inline]
fn deliver(
    core: &mut Core,
    host: &impl Host,
    packet: &Packet<'_>,
    opcode: Opcode,
    len: u32,
    extra: Extra,
) -> Assembly {
    let (solicited, src_qp) = (packet.header.solicited, core.attr().dest_qp);
    core.deliver(host, &Delivery { opcode, len, extra, solicited, src_qp, network: None });
    Assembly::Between
}
