//! Faults on an iWARP connection.
//!
//! TCP hides duplicates and reordering, and turns loss into a wait. So all that a fault can do to a
//! stream is to stall it, to damage it or to break it.

use std::time::Duration;

use softverbs_config::fault::{Direction, Occasion};
use softverbs_link::tcp::{self, Tcp};
use softverbs_os as os;
use softverbs_proto::explain::Cause;
use softverbs_proto::iwarp::{Closed, Pipe};
use softverbs_proto::time::Time;

use super::qp::QpFaults;
use crate::explain::Diagnostics;

/// The most bytes that count as one packet.
const CHUNK: usize = 64 << 10;
/// How soon what was lost is tried again.
const RETRANSMIT: Duration = Duration::from_millis(10);
/// The byte before an FPDU's CRC, counted from the end.
const BEFORE_CRC: usize = 5;

#[derive(Default)]
struct Stall {
    /// What is left of the bytes that have been judged.
    allowance: usize,
    damaged: bool,
    /// Since when nothing has got through.
    cut_since: Option<Time>,
    /// The socket is not to be watched: the QP's timer comes instead.
    waits: bool,
}

/// What faults have done to one stream, in each direction.
#[derive(Default)]
pub struct Stalls([Stall; 2]);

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
pub struct FaultyTcp<'a> {
    pub tcp: Tcp<'a>,
    pub faults: &'a QpFaults,
    pub diagnostics: &'a Diagnostics,
    pub stalls: &'a mut Stalls,
}

impl FaultyTcp<'_> {
    /// How many of `len` bytes may pass now.
    fn admit(&mut self, direction: Direction, len: usize) -> Result<usize, Closed> {
        let (faults, now, lane) = (self.faults, os::now(), direction as usize);
        let (stall, mut until) = (&mut self.stalls.0[lane], faults.state().stalled_until[lane]);
        if until.is_none() && stall.allowance == 0 {
            let ends = faults.state().stream_ends;
            let verdict = faults.judge(Occasion::Packet(direction), ends, len.min(CHUNK));
            if !verdict.lost {
                let damaged = verdict.corrupt || verdict.flip.is_some();
                *stall = Stall { allowance: len.min(CHUNK), damaged, ..Stall::default() };
            } else if now - *stall.cut_since.get_or_insert(now)
                > faults.table.env().settings.patience
            {
                self.diagnostics.note_blame(Cause::Injected);
                return Err(Closed::Broken);
            }
            let wait = if verdict.lost { RETRANSMIT } else { verdict.wait() };
            until = (!wait.is_zero()).then_some(now + wait);
            faults.state().stalled_until[lane] = until;
            faults.plan(now);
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
            return if tcp::has_ended(self.tcp.socket) { self.tcp.receive(into) } else { Ok(0) };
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

impl Pipe for FaultyTcp<'_> {
    #[inline]
    fn send(&mut self, bytes: &[u8]) -> Result<usize, Closed> {
        if self.faults.are_engaged() { self.send_amid_faults(bytes) } else { self.tcp.send(bytes) }
    }

    #[inline]
    fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        if self.faults.are_engaged() {
            self.receive_amid_faults(into)
        } else {
            self.tcp.receive(into)
        }
    }
}
