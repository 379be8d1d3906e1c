//! The keeper's own loop.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketAddrUnix};
use softverbs_os::{self as os, Fd, unix};

use super::client::Client;
use super::host::Host;
use super::network::Network;
use super::port::Port;
use super::survey;
use super::switching::Switching;
use super::workers::{AdapterJob, Workers};
use crate::call::{self, Message, Opening, tag};
use crate::failure::{Failure, Result};
use crate::user_mad::word;

/// How often a keeper that stays only for its records looks whether they are still in use.
const LINGER_INTERVAL: Duration = Duration::from_millis(250);
const BACKLOG: i32 = 1024;

struct Keeper {
    /// This comes first, so that our UDP ports are free when our name is.
    switching: Switching,
    clients: Vec<Client>,
    listener: Fd,
    /// For the keepers of a cluster's other hosts.
    cluster_listener: Option<Fd>,
}

pub fn run(fabric: &str, listener: Fd) {
    let (host, is_in_cluster) = (Arc::new(Host::new(fabric)), !survey::cluster_hosts().is_empty());
    let Ok(workers) = Workers::start(&host) else { return };
    unix::renew_credentials(&listener);
    let switching = Switching::new(host, Network::default(), workers);
    let cluster_listener = is_in_cluster.then(|| listen_in_cluster(fabric).ok()).flatten();
    Keeper { switching, clients: Vec::new(), listener, cluster_listener }.serve();
}

fn listen_in_cluster(fabric: &str) -> io::Result<Fd> {
    let (socket, path) =
        (survey::unix_socket()?, survey::cluster_socket(&survey::own_name(), fabric));
    // We hold the keeper's name, so any socket there is a dead keeper's.
    let _ = std::fs::remove_file(&path);
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

impl Keeper {
    fn serve(mut self) {
        loop {
            self.accept();
            self.hear_clients();
            for (guid, output) in self.switching.advance() {
                let on_port =
                    self.clients.iter_mut().filter(|it| it.port.is_some_and(|it| it.0 == guid));
                on_port.for_each(|client| client.take(&output));
            }
            self.clients.iter_mut().for_each(Client::flush);
            if self.clients.is_empty() && !self.switching.host.has_records_in_use() {
                return;
            }
            self.wait();
        }
    }

    fn wait(&self) {
        let clients = self.clients.iter().map(|client| {
            let room = if client.has_unread() { PollFlags::OUT } else { PollFlags::empty() };
            PollFd::new(&client.socket, PollFlags::IN | room)
        });
        let listeners = self.cluster_listener.iter().chain([&self.listener]);
        let mut fds: Vec<_> =
            clients.chain(listeners.map(|it| PollFd::new(it, PollFlags::IN))).collect();
        fds.extend(
            self.switching.network.fds().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        fds.push(PollFd::new(&*self.switching.workers.wake, PollFlags::IN));
        let timers = self.switching.deadline().map(|deadline| deadline - os::now());
        let timeout =
            timers.into_iter().chain(self.clients.is_empty().then_some(LINGER_INTERVAL)).min();
        let _ = os::sched::idle(timeout, |timeout| poll(&mut fds, timeout));
    }

    fn accept(&mut self) {
        let callers = |listener| std::iter::from_fn(move || unix::accept(listener).ok());
        self.clients
            .extend(callers(&self.listener).filter(|it| unix::is_own_user(it)).map(Client::new));
        for socket in self.cluster_listener.iter().flat_map(callers) {
            let _ = self.switching.workers.adapters.try_send(AdapterJob::ClusterQuery(socket));
        }
    }

    fn hear_clients(&mut self) {
        let receive = |client: &Client| call::receive(&client.socket, RecvFlags::empty());
        let calls: Vec<_> = self.clients.iter().map(|client| receive(client).ok()).collect();
        // A program may close one descriptor and then register the same methods on another. So the
        // calls are read first, and are carried out only after closed descriptors have lost their agents.
        let (old_count, mut heard) = (self.clients.len(), Vec::new());
        for (client, call) in std::mem::take(&mut self.clients).into_iter().zip(calls) {
            if !unix::has_hung_up(&client.socket) {
                heard.extend(call.map(|call| (self.clients.len(), call)));
                self.clients.push(client);
            } else if let Some((guid, _)) = client.port {
                client.unregister_all(self.switching.layer(guid));
            }
        }
        if (1..old_count).contains(&self.clients.len()) {
            self.share_devices();
            self.switching.refresh_ports();
        }
        for (index, Message { tag, mut bytes, reply_to }) in heard {
            let failure = self.carry_out(index, tag, &mut bytes).err();
            let (errno, reason) =
                failure.as_ref().map_or((0, ""), |it| (it.errno.raw_os_error(), &it.reason));
            let reply =
                [if tag == tag::IOCTL { &bytes[..] } else { &[] }, reason.as_bytes()].concat();
            let _ = reply_to.map(|socket| call::send(socket, errno as u8, &reply, None));
        }
    }

    fn carry_out(&mut self, index: usize, tag: u8, bytes: &mut [u8]) -> Result<()> {
        if tag == tag::OPEN {
            return self.open(index, &serde_json::from_slice(bytes).or(Err(Errno::INVAL))?);
        }
        let client = &mut self.clients[index];
        let layer = self.switching.layer(client.port.ok_or(Errno::NODEV)?.0);
        match tag {
            tag::WRITE => client.write(layer, bytes),
            tag::IOCTL => {
                let (request, argument) =
                    bytes.split_at_mut_checked(size_of::<u32>()).ok_or(Errno::INVAL)?;
                client.ioctl(layer, word(request, 0), argument)
            }
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// Programs may differ in their options, and a port then has those of the latest to open it.
    fn share_devices(&self) {
        let devices = self.clients.iter().rev().flat_map(|client| client.devices.clone());
        self.switching.host.set_devices(devices.collect());
    }

    fn open(&mut self, index: usize, opening: &Opening) -> Result<()> {
        self.clients[index].devices = self.switching.host.devices_for(&opening.variables);
        self.share_devices();
        self.switching.note_opening();
        let Some((name, number)) = &opening.port else { return Ok(()) };
        let client = &mut self.clients[index];
        let absent = Failure::new(Errno::NODEV, "the configuration no longer has this device");
        let device = client.devices.iter().find(|device| device.name == *name).ok_or(absent)?;
        let guid = Port::guid_of(device, *number).ok_or(Errno::NODEV)?;
        client.port = Some((guid, *number));
        Ok(())
    }
}
