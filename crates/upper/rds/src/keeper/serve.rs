//! The keeper's clients, and what they ask of it.

use std::io::{ErrorKind, Seek, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use softverbs::keeper::Channel;
use softverbs::{ProxyRegion, RemoteAccess, RemoteRegion};
use softverbs_os::{Fd, unix};

use super::connection::{Connection, Ends};
use super::port::{Attached, Port};
use super::{Keeper, Source, has_hung_up, settings_hash};
use crate::program_memory::{MemoryImport, MemoryView};
use crate::rdma::PAGE;
use crate::shared::requests::{self, Answer, Reply, Request, SocketRequest, exactly};
use crate::{Report, Result, SocketReport, errno};

/// With this many waiters, those that have hung up are removed.
const MAX_CONGESTION_WAITERS: usize = 256;

/// A process that is connected to the keeper.
pub struct Client {
    channel: Rc<Channel>,
    /// It has connected by the keeper's id, so it may be another user's and must present the store.
    is_unverified: bool,
    /// `None` until it has said hello.
    import: Option<Arc<MemoryImport>>,
}

/// Memory that a socket has registered.
pub struct Region {
    /// The socket's inode, and the process.
    pub owner: (u64, usize),
    is_single_use: bool,
    range: Range<u64>,
    view: MemoryView,
    _key: ProxyRegion,
}

impl Region {
    pub fn view_for(&self, address: u64, len: usize) -> Option<&MemoryView> {
        let end = address.checked_add(len as u64)?;
        (address >= self.range.start && end <= self.range.end).then_some(&self.view)
    }

    pub fn is_used_up_at(&self, port: &Port) -> bool {
        self.is_single_use && self.owner.0 == port.inode
    }
}

/// Sends the one answer to a request.
struct Replier {
    id: usize,
    channel: Rc<Channel>,
}

impl Replier {
    fn send(&self, answer: &Answer, with: &[BorrowedFd<'_>]) -> Result<()> {
        self.channel.send(&requests::encode(answer), with).map_err(errno)
    }

    fn reply(&self, reply: Reply, with: &[BorrowedFd<'_>]) -> Result<()> {
        self.send(&Ok(reply), with)
    }
}

impl Keeper {
    pub(super) fn admit_clients(&mut self) {
        let by_name = || unix::accept(&self.listener).ok().map(Channel::from);
        let users = std::iter::from_fn(|| self.user_listener.accept()).map(|it| (it, false));
        let strangers = std::iter::from_fn(by_name).map(|it| (it, true));
        for (channel, is_unverified) in users.chain(strangers) {
            self.last_client += 1;
            if self.poller.add(&channel, Source::Client, self.last_client).is_ok() {
                let client = Client { channel: Rc::new(channel), is_unverified, import: None };
                self.clients.insert(self.last_client, client);
            }
        }
        self.step_down_if_awaited();
    }

    /// Keys and operations would not survive, so a keeper that has done RDMA for its clients stays.
    fn step_down_if_awaited(&mut self) {
        let channels = self.clients.values().map(|it| &*it.channel);
        if self.private.get().is_none() && self.user_listener.is_last_child_of_client(channels) {
            self.step_down();
        }
    }

    pub(super) fn on_client(&mut self, id: usize) {
        let Some(client) = self.clients.get(&id) else { return };
        let (replier, mut bytes) =
            (Replier { id, channel: client.channel.clone() }, [0; requests::MAX_LEN]);
        match replier.channel.receive(&mut bytes, Duration::ZERO) {
            Ok((len, descriptors)) => {
                let request = serde_json::from_slice(&bytes[..len]).or(Err(Errno::PROTO));
                if let Err(error) = request.and_then(|it| self.serve(&replier, it, descriptors)) {
                    let _ = replier.send(&Err(error.raw_os_error()), &[]);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.remove_client(id),
        }
    }

    fn remove_client(&mut self, id: usize) {
        self.clients.remove(&id);
        self.regions.retain(|_, region| region.owner.1 != id);
        self.withdraw(|_, claim| claim.fetcher == Some(id));
        self.step_down_if_awaited();
    }

    /// A client's memory from `base` on.
    pub(super) fn view(&self, client: usize, base: u64) -> Result<MemoryView> {
        let import =
            self.clients.get(&client).and_then(|it| it.import.clone()).ok_or(Errno::PROTO)?;
        Ok(MemoryView { import, domain: self.private_domain()?, base, region: None })
    }

    fn serve(&mut self, replier: &Replier, request: Request, descriptors: Vec<Fd>) -> Result<()> {
        let client = self.clients.get_mut(&replier.id).ok_or(Errno::PROTO)?;
        if let (Some(state), Some(shown)) = (&self.state, descriptors.get(1)) {
            client.is_unverified &= !state.store.is(shown);
        }
        if client.is_unverified {
            self.clients.remove(&replier.id);
            return Err(Errno::ACCESS);
        }
        match request {
            Request::Hello { settings } => self.on_hello(replier, settings, descriptors),
            Request::Attach { address, transport, inode } => {
                let slot = self.attach((address, transport), inode, exactly(descriptors)?)?;
                replier.reply(Reply::Slot(slot), &[])
            }
            Request::AwaitRelief => {
                if self.congestion_waiters.len() >= MAX_CONGESTION_WAITERS {
                    self.congestion_waiters.retain(|sleeper| !has_hung_up(sleeper));
                }
                self.congestion_waiters.extend(descriptors);
                replier.reply(Reply::Done, &[])
            }
            Request::Report => {
                let mut file = std::fs::File::from(memfd_create("report", MemfdFlags::CLOEXEC)?);
                let report = requests::encode(&self.report());
                file.write_all(&report).and_then(|()| file.rewind()).map_err(errno)?;
                replier.reply(Reply::Done, &[file.as_fd()])
            }
            Request::Socket(slot, request) => {
                let port = self.ports.get(slot).cloned().ok_or(Errno::BADF)?;
                self.serve_socket(replier, &port, request)
            }
        }
    }

    fn on_hello(&mut self, replier: &Replier, settings: u64, descriptors: Vec<Fd>) -> Result<()> {
        let mut descriptors = descriptors.into_iter();
        let channel = descriptors.next().ok_or(Errno::MFILE)?;
        if self.state.is_none() {
            self.take_over(descriptors.next())?;
        }
        let store = self.state()?.store.clone();
        // If nothing uses this keeper, it ends in favour of one that has the new client's settings.
        if settings != settings_hash() {
            self.close_all_hung_up();
            let is_present = |it: &Client| it.import.is_some() && !has_hung_up(&it.channel);
            let is_sending =
                !self.starved.is_empty() || self.connections.iter().any(|it| it.flow.has_unsent());
            if self.ports.is_empty() && !is_sending && !self.clients.values().any(is_present) {
                replier.reply(Reply::MakingWay, &[store.as_fd()])?;
                self.step_down();
                return Ok(());
            }
        }
        let client = self.clients.get_mut(&replier.id).ok_or(Errno::PROTO)?;
        client.import = Some(Arc::new(MemoryImport::new(channel.into())));
        let welcome = Reply::Welcome { session: replier.id as u64, keeper: self.id };
        replier.reply(welcome, &[self.pending.1.as_fd(), self.doorbell.as_fd(), store.as_fd()])
    }

    fn serve_socket(
        &mut self,
        replier: &Replier,
        port: &Rc<Port>,
        request: SocketRequest,
    ) -> Result<()> {
        // What the socket has sent comes before what it asks.
        self.collect_all(port);
        let local = port.address.ip();
        let owns = |this: &Self, key| {
            this.regions.get(&(local, key)).filter(|it| it.owner.0 == port.inode).map(drop)
        };
        match request {
            SocketRequest::Route(to) => return self.route(replier, port, to),
            SocketRequest::Register { address, len, private_key, is_single_use } => {
                let memory = RemoteRegion::new(address, len, private_key);
                let key = self.register(replier.id, port, memory, is_single_use)?;
                return replier.reply(Reply::Key(key), &[]);
            }
            SocketRequest::Check(key) => owns(self, key).ok_or(Errno::INVAL)?,
            SocketRequest::Survey(keys) => {
                return replier.reply(Reply::Alive(keys.map(|key| owns(self, key).is_some())), &[]);
            }
            SocketRequest::Sync(key) => {
                for other in self.ports.iter().map(|(_, it)| it.clone()).collect::<Vec<_>>() {
                    self.collect_all(&other);
                }
                owns(self, key).ok_or(Errno::INVAL)?;
            }
            SocketRequest::Free(key) => {
                owns(self, key).ok_or(Errno::INVAL)?;
                self.regions.remove(&(local, key));
                self.catch_up(replier.id);
            }
            SocketRequest::Cancel(peer) => {
                self.withdraw(|to, claim| to == peer && Rc::ptr_eq(&claim.port, port))
            }
            SocketRequest::Reset(remote) => {
                let is_picked = |ends: Ends| (ends.local, ends.remote) == (local, remote);
                self.change_connections(is_picked, Connection::interrupt);
            }
            SocketRequest::Release => {
                self.regions.retain(|_, region| region.owner != (port.inode, replier.id));
                self.withdraw(|_, claim| {
                    claim.fetcher == Some(replier.id) && Rc::ptr_eq(&claim.port, port)
                });
                self.catch_up(replier.id);
            }
        }
        replier.reply(Reply::Done, &[])
    }

    /// Waits for an access that was begun while the client was stopped.
    fn catch_up(&self, client: usize) {
        if let Ok(view) = self.view(client, 0) {
            view.import.prepare(&view.domain);
        }
    }

    fn route(&mut self, replier: &Replier, port: &Port, to: SocketAddr) -> Result<()> {
        let ends = port.ends_towards(to.ip());
        let laddr = self.laddrs.get(&to.ip()).cloned();
        // A connection may be older than the first socket at its far end, and must not be overtaken.
        let is_local = ends.local.is_loopback()
            || ends.remote.is_loopback()
            || laddr.is_some() && !self.by_ends.contains_key(&ends);
        if !is_local {
            let index = self.connection(ends)?;
            return replier.reply(Reply::Remote, &[self.connections[index].peer_map.1.as_fd()]);
        }
        let Some(target) = laddr.and_then(|laddr| laddr.port(to.port())) else {
            return replier.reply(Reply::Vacant, &[]);
        };
        match target.attached() {
            Some(Attached { sock, file, far }) => {
                let lane = sock.lend_lane(port.inode, file);
                replier
                    .reply(Reply::Local { inode: target.inode, lane }, &[file.as_fd(), far.as_fd()])
            }
            None if target.is_congested() => Err(Errno::NOBUFS),
            None => replier.reply(Reply::Vacant, &[]),
        }
    }

    fn register(
        &mut self,
        client: usize,
        port: &Port,
        memory: RemoteRegion,
        is_single_use: bool,
    ) -> Result<u32> {
        let (address, len) = (memory.address(), memory.len());
        let (local, offset) = (port.address.ip(), address % PAGE);
        let view = MemoryView { region: Some(memory), ..self.view(client, address - offset)? };
        if !view.import.prepare(&view.domain) {
            return Err(Errno::NODEV);
        }
        // Loopback has no device, and only needs a number.
        let adapter = self.laddrs.get(&local).and_then(|laddr| laddr.rdma.get());
        let domain = adapter.map_or(&view.domain, |(adapter, _)| &adapter.domain);
        let _key = domain
            .register_proxy((offset, len), RemoteAccess::ALL, Arc::new(view.clone()))
            .map_err(errno)?;
        let (key, range) = (_key.remote().key(), offset..offset + len);
        let region = Region { owner: (port.inode, client), is_single_use, range, view, _key };
        self.regions.insert((local, key), region);
        Ok(key)
    }

    fn report(&mut self) -> Report {
        self.close_all_hung_up();
        let sockets = self.ports.iter().map(|(_, port)| SocketReport {
            address: port.address,
            peer: port.sock().and_then(|it| it.options.peer.get()),
            send_limit: port.sock().map_or(0, |it| it.options.send_limit()),
            receive_limit: port.receive_limit() as u32,
            inode: port.inode,
        });
        let connections = self.connections.iter().map(|it| it.report()).collect();
        Report { sockets: sockets.collect(), connections, counters: self.counters }
    }
}
