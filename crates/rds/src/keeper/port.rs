//! A bound socket, as the keeper has it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use softverbs::keeper::Fd;

use super::connection::Ends;
use crate::shared::records::{Notice, OVERHEAD, Postmark};
use crate::shared::{Inbox, Mailbox, Shared};
use crate::{Status, Transport};

/// How far peers may overrun a congested port.
const MAX_SPILLED: u64 = 256 << 20;

/// What the mailbox has no room for.
#[derive(Default)]
struct Spill {
    messages: VecDeque<(Postmark, Vec<u8>)>,
    notices: VecDeque<Notice>,
}

pub struct Port {
    pub address: SocketAddr,
    pub transport: Transport,
    pub inode: u64,
    pub slot: usize,
    pub mailbox: Shared<Mailbox>,
    pub file: Fd,
    pub far: Fd,
    /// Whether other hosts are told that it is congested.
    pub is_marked: Cell<bool>,
    spill: RefCell<Spill>,
}

pub fn has_hung_up(descriptor: impl AsFd) -> bool {
    let mut watched = [PollFd::new(&descriptor, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().contains(PollFlags::HUP)
}

/// What those of `count` messages, of `bytes` in all, take up for which a buffer has no room.
fn overrun(bytes: u64, count: usize, limit: u32) -> u64 {
    let excess = bytes.saturating_sub(limit.into());
    excess.saturating_add(OVERHEAD * (excess.saturating_mul(count as u64) / bytes.max(1)))
}

impl Port {
    pub fn new(
        (address, transport): (SocketAddr, Transport),
        (inode, slot): (u64, usize),
        mailbox: Shared<Mailbox>,
        [file, far]: [Fd; 2],
    ) -> Self {
        mailbox.start_afresh();
        mailbox.unplug(far.as_fd());
        mailbox.options.set_transport(transport);
        mailbox.options.address.set(address);
        let (is_marked, spill) = Default::default();
        Self { address, transport, inode, slot, mailbox, file, far, is_marked, spill }
    }

    pub fn ends_towards(&self, remote: IpAddr) -> Ends {
        let service_type = self.mailbox.options.service_type.load(SeqCst);
        Ends { local: self.address.ip(), remote, transport: self.transport, service_type }
    }

    /// Whether it is so far beyond congestion that the sender must be ignoring the map.
    pub fn is_flooded(&self) -> bool {
        let (spilled, count) =
            (&self.mailbox.congestion.spilled, self.spill.borrow().messages.len());
        count > 0
            && overrun(spilled.load(SeqCst), count, self.mailbox.options.receive_limit())
                > MAX_SPILLED
    }

    /// Answers its ping of a local address. Like Linux, it spares a congested port.
    pub fn pong(&self, from: SocketAddr) {
        if !self.mailbox.congestion.is_congested.load(SeqCst) {
            self.deliver(from, 0, Vec::new());
        }
    }

    pub fn deliver(&self, from: SocketAddr, cookie: u64, data: Vec<u8>) {
        let postmark = self.mailbox.postmark(from, cookie);
        if self.spill.borrow().messages.is_empty()
            && self.mailbox.deliver(Inbox::Keeper, &postmark, &[IoSlice::new(&data)], true)
        {
            return self.mailbox.ring(self.far.as_fd());
        }
        self.mailbox.congestion.spilled.fetch_add(data.len().max(1) as u64, SeqCst);
        self.mailbox.admit(data.len());
        self.spill.borrow_mut().messages.push_back((postmark, data));
        self.refill();
    }

    pub fn notify(&self, token: u64, status: Status) {
        if !self.mailbox.options.is_closed.load(SeqCst) {
            self.spill.borrow_mut().notices.push_back(Notice { token, status: status as u64 });
            self.refill();
        }
    }

    /// Moves what has been spilled to the mailbox, as far as there is room.
    pub fn refill(&self) {
        let (mut spill, mailbox) = (self.spill.borrow_mut(), &*self.mailbox);
        if spill.messages.is_empty() && spill.notices.is_empty() {
            return;
        }
        // First, so that whoever makes room after our look tells us.
        mailbox.congestion.overflows.store(true, SeqCst);
        while let Some(notice) = spill.notices.front()
            && let Some(mut writer) = mailbox.notices().reserve(size_of::<Notice>())
        {
            writer.put(notice);
            writer.commit();
            spill.notices.pop_front();
        }
        while let Some((postmark, data)) = spill.messages.front()
            && mailbox.deliver(Inbox::Keeper, postmark, &[IoSlice::new(data)], false)
        {
            mailbox.congestion.spilled.fetch_sub(data.len().max(1) as u64, SeqCst);
            spill.messages.pop_front();
        }
        let is_left = !spill.messages.is_empty() || !spill.notices.is_empty();
        mailbox.congestion.overflows.store(is_left, SeqCst);
        mailbox.ring(self.far.as_fd());
    }

    /// Tells it that the ports with these bits are no longer congested, if it waits for one.
    pub fn relieve(&self, ports: u64) {
        if self.mailbox.awaited.load(SeqCst) & ports != 0 {
            let awaited = self.mailbox.awaited.fetch_and(!ports, SeqCst);
            self.mailbox.relieved.fetch_or(awaited & ports, SeqCst);
            self.mailbox.ring(self.far.as_fd());
        }
    }

    pub fn close(&self) {
        self.mailbox.options.is_closed.store(true, SeqCst);
        self.spill.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_messages_that_fit_the_buffer_are_no_flood() {
        const LIMIT: u32 = 4 << 20;
        assert_eq!(overrun(LIMIT.into(), LIMIT as usize, LIMIT), 0);
        assert!(overrun(2 * u64::from(LIMIT), 2 * LIMIT as usize, LIMIT) > MAX_SPILLED);
        assert!(overrun(300 << 20, 300, LIMIT) > MAX_SPILLED);
    }
}
