//! Runs of short silent Writes to a local program, which go from the outbox with one system call.
//!
//! They need no record in the journal. Their success is told to nobody, and a successor that finds
//! them in the outbox again finds their key dead.

use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use softverbs_os::wait::Spin;

use super::Keeper;
use super::port::Port;
use crate::rdma::Verb;
use crate::shared::records::{Charge, OpHeader, SendHeader};
use crate::shared::{Reader, Ring};

/// As many as one call takes, if they are aligned.
const MAX_WRITES: usize = 62;
const MAX_LEN: usize = 8 << 10;
/// A keeper that has caught up with so long a run rests, or it would take the outbox's cache lines
/// from the sender after every few Writes.
const STREAM: usize = 4;
const REST: Spin = Spin::yielding(15);

/// Reads a record's headers. If it is such a Write, returns the name of its region and its address.
fn silent_write(record: &mut Reader<'_>) -> Option<((IpAddr, u32), u64)> {
    let header = record.take::<SendHeader>().filter(|it| it.ops == 1 && it.is_local != 0)?;
    let OpHeader { verb, address, key, len, flags, .. } = record.take()?;
    let is_one = verb.get()? == Verb::Write
        && flags & (OpHeader::SILENT | OpHeader::REPORT_SUCCESS) == OpHeader::SILENT
        && len as usize == record.left()
        && (1..=MAX_LEN).contains(&record.left());
    is_one.then_some(((header.to.get()?.ip(), key), address))
}

impl Keeper {
    /// Carries out such Writes at the front of an outbox. Returns how many, which is 0 if the target
    /// cannot be reached in this way, or `None` if the first record is something else.
    pub(super) fn write_silently(&self, port: &Port, outbox: Ring<'_>) -> Option<usize> {
        let (name, _) = silent_write(&mut outbox.front()?)?;
        let region = self.regions.get(&name)?;
        let (mut writes, mut ends, mut data, mut view) = (Vec::new(), Vec::new(), Vec::new(), None);
        for mut record in outbox.records().take(MAX_WRITES) {
            let Some((_, address)) = silent_write(&mut record).filter(|it| it.0 == name) else {
                break;
            };
            let len = record.left();
            let Some(found) = region.view_for(address, len) else { break };
            record.runs(len).into_iter().for_each(|run| run.append_to(&mut data));
            writes.push((address, len));
            ends.push(record.end());
            view = Some(found);
        }
        let has_caught_up = ends.last() == Some(&outbox.positions.written.load(SeqCst));
        let done = view?.scatter(&writes, &data);
        if let Some(&end) = ends[..done].last() {
            port.note_collected(end);
            outbox.positions.read.store(end, SeqCst);
            let charges = writes[..done].iter().map(|&(_, len)| {
                Charge::of_message(0, true).plus(Charge::of_operation(Verb::Write, len as u64))
            });
            port.give_back(charges.fold(Charge::default(), Charge::plus));
        }
        if has_caught_up && done >= STREAM {
            let start = Instant::now();
            while REST.again(start.elapsed()) {}
        }
        Some(done)
    }
}
