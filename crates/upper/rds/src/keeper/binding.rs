//! Binding, attaching and closing sockets in the keeper.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::SocketType;
use softverbs_os::{Fd, unix};

use super::journal::entries::NoticeEntry;
use super::local_address::at_port;
use super::port::{Attached, Port};
use super::{Keeper, LINGER, Source};
use crate::shared::MAX_SOCKETS;
use crate::shared::records::Notice;
use crate::{Result, Transport};

/// The name that the keeper with this id holds while it lives.
pub fn keeper_name(id: u64) -> String {
    format!("softverbs/rds-keeper/{id:016x}")
}

/// Whether nobody holds the name of a keeper or a socket, which means that it has ended.
pub fn is_free(name: &str) -> bool {
    unix::bind(name, SocketType::SEQPACKET).is_ok()
}

impl Keeper {
    /// Binds a socket or finds it bound, and returns its slot.
    pub(super) fn attach(
        &mut self,
        (address, transport): (SocketAddr, Option<Transport>),
        inode: u64,
        descriptors: [Fd; 2],
    ) -> Result<usize> {
        let laddr = self.laddrs.get(&address.ip());
        let known = laddr.and_then(|laddr| laddr.port_of(inode, address.port()));
        if let Some(port) = known.as_ref().filter(|port| port.attached().is_some()) {
            return Ok(port.slot);
        }
        let (attached, is_inherited) = (Attached::open(descriptors)?, known.is_some());
        let port = known.map_or_else(|| self.bind((address, transport), inode, &attached), Ok)?;
        self.poller.add(&attached.far, Source::Port, port.slot)?;
        attached.sock.reclaim_lanes(|owner| !self.ports.iter().any(|(_, it)| it.inode == owner));
        // Senders may have been refused while it was away.
        attached.sock.congestion.is_known.store(is_inherited, SeqCst);
        port.attach(attached, self.id);
        self.detached_ports -= 1;
        // Nothing is known of what it waited for under an earlier keeper.
        port.relieve(u64::MAX);
        self.pending.0.mark_pending(port.slot);
        Ok(port.slot)
    }

    fn bind(
        &mut self,
        (address, transport): (SocketAddr, Option<Transport>),
        inode: u64,
        Attached { sock, .. }: &Attached,
    ) -> Result<Rc<Port>> {
        // It has been bound before if its keeper has died since its process changed its user.
        let earlier_keeper = sock.options.keeper.load(SeqCst);
        if earlier_keeper != 0 && !is_free(&keeper_name(earlier_keeper)) {
            return Err(Errno::ACCESS);
        }
        let (laddr, transport) = self.listen_at(address, transport)?;
        // The port's holder may have been closed a moment ago.
        if let Some(holder) = laddr.port(address.port()) {
            self.close_if_hung_up(holder.slot);
        }
        let number = match address.port() {
            0 => laddr.free_port(),
            number => laddr.port(number).is_none().then_some(number),
        };
        let (number, slot) = (number.ok_or(Errno::ADDRINUSE)?, self.ports.vacant_key());
        if slot >= MAX_SOCKETS {
            return Err(Errno::NOMEM);
        }
        let journal = &self.state()?.journal;
        let (record, loss) = journal.atomically(|| {
            let identity = (at_port(address, number), transport, inode);
            let record = Port::new_record(journal, identity, sock)?;
            let notice = Notice { token: 0, status: Notice::STATE_LOST };
            let entry = NoticeEntry { socket: record.serial(), message: 0, index: 0, notice };
            let loss = (earlier_keeper != 0).then(|| journal.add(entry, 0)).transpose()?;
            Result::<_>::Ok((record, loss))
        })?;
        let port = Rc::new(Port::new(record, slot).ok_or(Errno::INVAL)?);
        loss.into_iter().for_each(|notice| port.notify(notice));
        self.add_port(&port);
        Ok(port)
    }

    /// Adds one that is not yet attached, and whose slot is the next.
    pub(super) fn add_port(&mut self, port: &Rc<Port>) {
        self.laddr_at(port.address).ports.borrow_mut().insert(port.address.port(), port.clone());
        self.ports.insert(port.clone());
        self.detached_ports += 1;
    }

    pub(super) fn close_all_hung_up(&mut self) {
        self.close_hung_up_among(|_| true);
    }

    pub(super) fn close_hung_up_among(&mut self, picks: impl Fn(&Port) -> bool) {
        let picked = self.ports.iter().filter(|(_, port)| picks(port));
        for slot in picked.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.close_if_hung_up(slot);
        }
    }

    pub(super) fn close_if_hung_up(&mut self, slot: usize) {
        let Some(port) = self.ports.get(slot).filter(|port| port.has_hung_up()).cloned() else {
            return;
        };
        self.collect_all(&port);
        match port.attached() {
            Some(attached) => self.poller.remove(&attached.far),
            None => self.detached_ports -= 1,
        }
        self.ports.remove(slot);
        self.laddr_at(port.address).ports.borrow_mut().remove(&port.address.port());
        port.close();
        self.review_congestion(&port);
        self.regions.retain(|_, region| region.owner.0 != port.inode);
        self.withdraw(|_, claim| claim.fetcher.is_some() && Rc::ptr_eq(&claim.port, &port));
        for sock in self.ports.iter().filter_map(|(_, other)| other.sock()) {
            sock.reclaim_lanes(|owner| owner == port.inode);
        }
        self.orphans.push_back((Instant::now() + LINGER, Rc::downgrade(&port)));
    }
}
