//! Faults on an iWARP connection.
//!
//! TCP hides duplicates and reordering, and turns loss into a wait. So all that a fault can do to a
//! stream is to stall it, to damage it or to break it.

use std::time::Duration;

use softverbs_proto::iwarp::{Closed, Pipe};
use softverbs_proto::time::Time;

use super::{Direction, Fate, Occasion, Site};
use crate::iwarp::tcp::Tcp;
use crate::os;
use crate::qp::QpShared;

/// The most bytes that count as one packet.
const CHUNK: usize = 64 << 10;
/// How soon what was lost is tried again.
const RETRANSMIT: Duration = Duration::from_millis(10);
/// The byte before an FPDU's CRC, counted from the end.
const BEFORE_CRC: usize = 5;

#[derive(Default)]
struct Stall {
    /// What is left of the bytes whose fate is settled.
    allowance: usize,
    damaged: bool,
    /// Since when nothing has got through.
    cut_since: Option<Time>,
    /// The socket is not to be watched: the QP's timer comes instead.
    waits: bool,
}

/// What faults have done to one stream, in each direction.
#[derive(Default)]
pub(crate) struct Stalls([Stall; 2]);

impl Stalls {
    #[inline]
    pub fn waits(&self, direction: Direction) -> bool {
        self.0[direction as usize].waits
    }

    pub fn stop_waiting(&mut self) {
        self.0.iter_mut().for_each(|stall| stall.waits = false);
    }
}

/// A socket behind its QP's faults.
pub(crate) struct Impaired<'a> {
    pub tcp: Tcp<'a>,
    pub qp: &'a QpShared,
    pub stalls: &'a mut Stalls,
}

impl Impaired<'_> {
    fn site(&self) -> Site {
        let ends = self.qp.faults.state().stream_ends;
        self.qp.at(ends.map_or_else(Site::default, |it| Site::between(&self.qp.node, it.0, it.1)))
    }

    /// How many of `len` bytes may pass now.
    fn admit(&mut self, direction: Direction, len: usize) -> Result<usize, Closed> {
        let (qp, site, now, lane) = (self.qp, self.site(), os::now(), direction as usize);
        let (stall, mut until) = (&mut self.stalls.0[lane], qp.faults.state().stalled_until[lane]);
        if until.is_none() && stall.allowance == 0 {
            let fate = Fate::of(&qp.node, Occasion::Packet(direction), &site, len.min(CHUNK));
            if !fate.lost {
                let damaged = fate.corrupt || fate.flip.is_some();
                *stall = Stall { allowance: len.min(CHUNK), damaged, ..Stall::default() };
            } else if now - *stall.cut_since.get_or_insert(now) > qp.node.settings.patience {
                qp.note_blame(crate::explain::Cause::Injected);
                return Err(Closed::Broken);
            }
            let wait = if fate.lost { RETRANSMIT } else { fate.wait() };
            until = (!wait.is_zero()).then_some(now + wait);
            qp.faults.state().stalled_until[lane] = until;
            qp.plan_faults(now);
        }
        stall.waits = until.is_some();
        Ok(if stall.waits { 0 } else { stall.allowance.min(len) })
    }

    #[cold]
    fn send_amid_faults(&mut self, bytes: &[u8]) -> Result<usize, Closed> {
        let mut bytes = match self.admit(Direction::Out, bytes.len())? {
            0 => return Ok(0),
            len => bytes[..len].to_vec(),
        };
        let stall = &mut self.stalls.0[Direction::Out as usize];
        let at = bytes.len().saturating_sub(BEFORE_CRC);
        bytes[at] ^= u8::from(stall.damaged);
        let len = self.tcp.send(&bytes)?;
        (stall.allowance, stall.damaged) = (stall.allowance - len, stall.damaged && len <= at);
        Ok(len)
    }

    #[cold]
    fn receive_amid_faults(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        let waiting = rustix::io::ioctl_fionread(self.tcp.socket).unwrap_or(0) as usize;
        if waiting == 0 {
            return if crate::iwarp::tcp::has_ended(self.tcp.socket) {
                self.tcp.receive(into)
            } else {
                Ok(0)
            };
        }
        let len = self.admit(Direction::In, waiting)?.min(into.len());
        if len == 0 {
            return Ok(0);
        }
        let len = self.tcp.receive(&mut into[..len])?;
        let stall = &mut self.stalls.0[Direction::In as usize];
        stall.allowance -= len;
        into[len.saturating_sub(BEFORE_CRC)] ^= u8::from(std::mem::take(&mut stall.damaged));
        Ok(len)
    }
}

impl Pipe for Impaired<'_> {
    #[inline]
    fn send(&mut self, bytes: &[u8]) -> Result<usize, Closed> {
        if self.qp.faults.are_engaged() {
            self.send_amid_faults(bytes)
        } else {
            self.tcp.send(bytes)
        }
    }

    #[inline]
    fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        if self.qp.faults.are_engaged() {
            self.receive_amid_faults(into)
        } else {
            self.tcp.receive(into)
        }
    }
}
