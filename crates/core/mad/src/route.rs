//! Directed routes through a subnet's one switch (IBTA 14.2.2).

use crate::attributes::directed::{DLID, HOP_COUNT, HOP_POINTER, IS_RETURNING, SLID};
use crate::mad::Mad;
use crate::subnet::Subnet;

/// The LID of whichever port gets the packet.
pub const PERMISSIVE_LID: u16 = 0xffff;
const MAX_HOPS: usize = 63;
/// Where the two lists of ports lie. Each has hop 1 at its second byte.
const INITIAL_PATH: usize = 128;
const RETURN_PATH: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Switch,
    /// The port that has this LID.
    Lid(u16),
}

impl Mad {
    fn hop_count(&self) -> usize {
        HOP_COUNT.get(&self.0) as usize
    }

    fn is_returning(&self) -> bool {
        IS_RETURNING.get(&self.0) != 0
    }

    /// Whether a directed-route SMP leaves its sender by LID, for the start of its path.
    fn begins_by_lid(&self) -> bool {
        let first = if self.is_returning() { DLID } else { SLID };
        first.get(&self.0) != PERMISSIVE_LID.into()
    }

    /// Whether the LID of a directed-route SMP's sender is known at its end, and not permissive.
    pub fn arrives_by_lid(&self) -> bool {
        let last = if self.is_returning() { SLID } else { DLID };
        last.get(&self.0) != PERMISSIVE_LID.into()
    }

    /// Whether port `number` of an adapter may send this directed-route SMP.
    pub fn may_leave_by(&self, number: u8) -> bool {
        let (count, pointer) = (self.hop_count(), HOP_POINTER.get(&self.0) as usize);
        match (count, self.is_returning()) {
            _ if self.begins_by_lid() => true,
            (0, false) => pointer <= 1 && DLID.get(&self.0) == PERMISSIVE_LID.into(),
            (0, true) => pointer <= 1,
            (1..=MAX_HOPS, false) => pointer == 0 && self.0[INITIAL_PATH + 1] == number,
            (1..=MAX_HOPS, true) => pointer == count + 1 && self.0[RETURN_PATH + count] == number,
            _ => false,
        }
    }

    /// Whether a directed-route SMP is for its sender's own port, and so needs no link.
    pub fn stays_at_sender(&self) -> bool {
        self.hop_count() == 0 && !self.begins_by_lid()
    }
}

/// Finds where an SMP ends that the adapter at the switch's port `from` sends to `dlid`, and fills
/// in what the nodes on its way would. Returns `None` if one of them would drop it.
pub fn follow_directed_route(
    smp: &mut Mad,
    subnet: &Subnet,
    from: u8,
    dlid: u16,
) -> Option<Destination> {
    let (count, is_returning) = (smp.hop_count(), smp.is_returning());
    let port_with = |lid| subnet.end_ports().find(|it| it.1.has_lid(lid)).map(|it| it.0);
    let is_up = |number| subnet.cabled_to(number).is_some_and(|port| port.is_active);
    if count > MAX_HOPS || !is_up(from) {
        return None;
    }
    // A node is named by its port on the switch, and the switch by 0.
    let mut at = if smp.begins_by_lid() { port_with(dlid)? } else { from };
    for step in 1..=count {
        let hop = if is_returning { count + 1 - step } else { step };
        let exit = smp.0[if is_returning { RETURN_PATH } else { INITIAL_PATH } + hop];
        let entry;
        (at, entry) = match at {
            0 => (exit, subnet.cabled_to(exit).filter(|port| port.is_active)?.number),
            // An adapter forwards nothing.
            _ if step > 1 || smp.begins_by_lid() => return None,
            _ => (0, from),
        };
        if !is_returning {
            smp.0[RETURN_PATH + hop] = entry;
        }
    }
    HOP_POINTER.set(&mut smp.0, if is_returning { 0 } else { count as u8 + 1 });
    let last = if is_returning { SLID } else { DLID }.get(&smp.0) as u16;
    if last != PERMISSIVE_LID && (at == 0 || count > 0) {
        at = port_with(last).filter(|_| at == 0)?;
    }
    Some(match at {
        0 => Destination::Switch,
        _ => Destination::Lid(subnet.cabled_to(at)?.lid),
    })
}

/// Makes a built-in agent's response what it would be after the way back.
pub fn directed_return(response: &mut Mad) {
    HOP_POINTER.set(&mut response.0, 0_u8);
}
