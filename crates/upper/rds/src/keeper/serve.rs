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

use super::port::{Attached, Port};
use super::{Keeper, Source, has_hung_up, settings_hash};
use crate::rdma::PAGE;
use crate::reach::{Reach, Window};
use crate::session::exactly;
use crate::shared::requests::{self, Answer, Reply, Request, SocketRequest};
use crate::{Report, Result, SocketReport, errno};

/// With this many, those that have given up are looked for.
const MAX_SLEEPERS: usize = 256;

/// A process.
pub struct Client {
    channel: Rc<Channel>,
    /// It may be another user's, and must show the anchor.
    is_stranger: bool,
    /// `None` until it has said hello.
    reach: Option<Arc<Reach>>,
}

/// Memory that a socket has registered.
pub struct Region {
    /// The socket's inode, and the process.
    pub owner: (u64, usize),
    is_single_use: bool,
    range: Range<u64>,
    window: Window,
    _key: ProxyRegion,
}

impl Region {
    pub fn window_for(&self, address: u64, len: usize) -> Option<&Window> {
        let end = address.checked_add(len as u64)?;
        (address >= self.range.start && end <= self.range.end).then_some(&self.window)
    }

    pub fn is_used_up_at(&self, port: &Port) -> bool {
        self.is_single_use && self.owner.0 == port.inode
    }
}

/// Sends the one answer to a request.
struct Asker {
    id: usize,
    channel: Rc<Channel>,
}

impl Asker {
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
        let users =
            std::iter::from_fn(|| self.user_listener.accept()).map(|channel| (channel, false));
        for (channel, is_stranger) in users.chain(std::iter::from_fn(by_name).map(|it| (it, true)))
        {
            self.last_client += 1;
            if self.poller.add(&channel, Source::Client, self.last_client).is_ok() {
                let client = Client { channel: Rc::new(channel), is_stranger, reach: None };
                self.clients.insert(self.last_client, client);
            }
        }
        self.resign_if_awaited();
    }

    /// Keys and operations would not survive, so a keeper that has done RDMA for its clients stays.
    fn resign_if_awaited(&mut self) {
        if self.private.get().is_none()
            && self
                .user_listener
                .is_last_child_of_client(self.clients.values().map(|it| &*it.channel))
        {
            self.resign();
        }
    }

    pub(super) fn hear_client(&mut self, id: usize) {
        let Some(client) = self.clients.get(&id) else { return };
        let (asker, mut bytes) =
            (Asker { id, channel: client.channel.clone() }, [0; requests::MAX_LEN]);
        match asker.channel.receive(&mut bytes, Duration::ZERO) {
            Ok((len, descriptors)) => {
                let request = serde_json::from_slice(&bytes[..len]).or(Err(Errno::PROTO));
                if let Err(error) = request.and_then(|it| self.serve(&asker, it, descriptors)) {
                    let _ = asker.send(&Err(error.raw_os_error()), &[]);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.dismiss(id),
        }
    }

    fn dismiss(&mut self, id: usize) {
        self.clients.remove(&id);
        self.regions.retain(|_, region| region.owner.1 != id);
        self.withdraw(|_, claim| claim.fetcher == Some(id));
        self.resign_if_awaited();
    }

    /// A client's memory from `base` on.
    pub(super) fn window(&self, client: usize, base: u64) -> Result<Window> {
        let reach =
            self.clients.get(&client).and_then(|it| it.reach.clone()).ok_or(Errno::PROTO)?;
        Ok(Window { reach, domain: self.private_domain()?, base, region: None })
    }

    fn serve(&mut self, asker: &Asker, request: Request, descriptors: Vec<Fd>) -> Result<()> {
        let client = self.clients.get_mut(&asker.id).ok_or(Errno::PROTO)?;
        if let (Some(state), Some(shown)) = (&self.state, descriptors.get(1)) {
            client.is_stranger &= !state.anchor.is(shown);
        }
        if client.is_stranger {
            self.clients.remove(&asker.id);
            return Err(Errno::ACCESS);
        }
        match request {
            Request::Hello { settings } => self.greet(asker, settings, descriptors),
            Request::Attach { address, transport, inode } => {
                let slot = self.attach((address, transport), inode, exactly(descriptors)?)?;
                asker.reply(Reply::Slot(slot), &[])
            }
            Request::AwaitRelief => {
                if self.sleepers.len() >= MAX_SLEEPERS {
                    self.sleepers.retain(|sleeper| !has_hung_up(sleeper));
                }
                self.sleepers.extend(descriptors);
                asker.reply(Reply::Done, &[])
            }
            Request::Report => {
                let mut file = std::fs::File::from(memfd_create("report", MemfdFlags::CLOEXEC)?);
                let report = requests::encode(&self.report());
                file.write_all(&report).and_then(|()| file.rewind()).map_err(errno)?;
                asker.reply(Reply::Done, &[file.as_fd()])
            }
            Request::Socket(slot, request) => {
                let port = self.ports.get(slot).cloned().ok_or(Errno::BADF)?;
                self.serve_socket(asker, &port, request)
            }
        }
    }

    fn greet(&mut self, asker: &Asker, settings: u64, descriptors: Vec<Fd>) -> Result<()> {
        let mut descriptors = descriptors.into_iter();
        let channel = descriptors.next().ok_or(Errno::MFILE)?;
        if self.state.is_none() {
            self.take_over(descriptors.next())?;
        }
        let anchor = self.state()?.anchor.clone();
        // With nobody left, it makes way for a keeper that has the newcomer's settings.
        if settings != settings_hash() {
            self.close_all_hung_up();
            let is_present = |it: &Client| it.reach.is_some() && !has_hung_up(&it.channel);
            let is_sending =
                !self.starved.is_empty() || self.connections.iter().any(|it| it.flow.has_unsent());
            if self.ports.is_empty() && !is_sending && !self.clients.values().any(is_present) {
                asker.reply(Reply::MakingWay, &[anchor.as_fd()])?;
                self.resign();
                return Ok(());
            }
        }
        let client = self.clients.get_mut(&asker.id).ok_or(Errno::PROTO)?;
        client.reach = Some(Arc::new(Reach::new(channel.into())));
        let welcome = Reply::Welcome { session: asker.id as u64, keeper: self.id };
        asker.reply(welcome, &[self.board.1.as_fd(), self.doorbell.as_fd(), anchor.as_fd()])
    }

    fn serve_socket(
        &mut self,
        asker: &Asker,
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
            SocketRequest::Route(to) => return self.route(asker, port, to),
            SocketRequest::Register { address, len, private_key, is_single_use } => {
                let memory = RemoteRegion::new(address, len, private_key);
                let key = self.register(asker.id, port, memory, is_single_use)?;
                return asker.reply(Reply::Key(key), &[]);
            }
            SocketRequest::Check(key) => owns(self, key).ok_or(Errno::INVAL)?,
            SocketRequest::Survey(keys) => {
                return asker.reply(Reply::Alive(keys.map(|key| owns(self, key).is_some())), &[]);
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
                self.catch_up(asker.id);
            }
            SocketRequest::Cancel(peer) => {
                self.withdraw(|to, claim| to == peer && Rc::ptr_eq(&claim.port, port))
            }
            SocketRequest::Reset(remote) => {
                for (index, connection) in self.connections.iter_mut().enumerate() {
                    if (connection.ends.local, connection.ends.remote) == (local, remote) {
                        connection.interrupt();
                        self.active.insert(index);
                    }
                }
            }
            SocketRequest::Release => {
                self.regions.retain(|_, region| region.owner != (port.inode, asker.id));
                self.withdraw(|_, claim| {
                    claim.fetcher == Some(asker.id) && Rc::ptr_eq(&claim.port, port)
                });
                self.catch_up(asker.id);
            }
        }
        asker.reply(Reply::Done, &[])
    }

    /// Waits for an access that was begun while the client was stopped.
    fn catch_up(&self, client: usize) {
        if let Ok(window) = self.window(client, 0) {
            window.reach.prepare(&window.domain);
        }
    }

    fn route(&mut self, asker: &Asker, port: &Port, to: SocketAddr) -> Result<()> {
        let ends = port.ends_towards(to.ip());
        let home = self.homes.get(&to.ip()).cloned();
        // A connection may be older than the first socket at its far end, and must not be overtaken.
        let is_local = ends.local.is_loopback()
            || ends.remote.is_loopback()
            || home.is_some() && !self.by_ends.contains_key(&ends);
        if !is_local {
            let index = self.connection(ends)?;
            return asker.reply(Reply::Remote, &[self.connections[index].peer_map.1.as_fd()]);
        }
        let Some(target) = home.and_then(|home| home.port(to.port())) else {
            return asker.reply(Reply::Vacant, &[]);
        };
        match target.attached() {
            Some(Attached { mailbox, file, far }) => {
                let lane = mailbox.lend_lane(port.inode, file);
                asker
                    .reply(Reply::Local { inode: target.inode, lane }, &[file.as_fd(), far.as_fd()])
            }
            None if target.is_congested() => Err(Errno::NOBUFS),
            None => asker.reply(Reply::Vacant, &[]),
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
        let window = Window { region: Some(memory), ..self.window(client, address - offset)? };
        if !window.reach.prepare(&window.domain) {
            return Err(Errno::NODEV);
        }
        // Loopback has no device, and only needs a number.
        let adapter = self.homes.get(&local).and_then(|home| home.rdma.get());
        let domain = adapter.map_or(&window.domain, |(adapter, _)| &adapter.domain);
        let _key = domain
            .register_proxy((offset, len), RemoteAccess::ALL, Arc::new(window.clone()))
            .map_err(errno)?;
        let (key, range) = (_key.remote().key(), offset..offset + len);
        self.regions.insert(
            (local, key),
            Region { owner: (port.inode, client), is_single_use, range, window, _key },
        );
        Ok(key)
    }

    fn report(&mut self) -> Report {
        self.close_all_hung_up();
        let sockets = self.ports.iter().map(|(_, port)| SocketReport {
            address: port.address,
            peer: port.mailbox().and_then(|it| it.options.peer.get()),
            send_limit: port.mailbox().map_or(0, |it| it.options.send_limit()),
            receive_limit: port.receive_limit() as u32,
            inode: port.inode,
        });
        let connections = self.connections.iter().map(|it| it.report()).collect();
        Report { sockets: sockets.collect(), connections, counters: self.counters }
    }
}
