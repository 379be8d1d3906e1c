//! Recovering the state of a keeper that was killed or has stepped down.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{getsockname, sockopt};
use softverbs_os::Fd;

use super::connection::{Connection, Ends};
use super::flow::Flow;
use super::journal::entries::{MessageEntry, NoticeEntry, SocketEntry, StreamEntry};
use super::journal::{Journal, Record};
use super::local_address::at_port;
use super::message::Message;
use super::port::Port;
use super::store::{Contents, FdStore, Scope};
use super::tcp_input::Input;
use super::{Keeper, LINGER, Source, State};
use crate::{Result, Status, Transport};

/// How long to wait for a running program to bring the store, before searching `/proc` for it.
const SEARCH_DELAY: Duration = Duration::from_millis(200);
/// How long new clients wait while only other programs have the store.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// Open and closed sockets, by serial number.
type Ports = HashMap<u64, Rc<Port>>;
/// By the serial number of the message and the index of the operation.
type Notices = HashMap<(u64, u64), Record<NoticeEntry>>;

impl Keeper {
    /// Opens the journal, for the first client that is served. That has `offered` the store if it
    /// was a client of the last keeper.
    pub(super) fn take_over(&mut self, offered: Option<Fd>) -> Result<()> {
        let (store, file, mut sockets) = self.obtain_store(offered)?;
        let ((journal, mut recovered), store) = (Journal::open(file)?, Rc::new(store));
        self.state = Some(State { journal, store: store.clone() });
        let ports: Ports =
            recovered.take().into_iter().filter_map(|it| self.restore_port(it)).collect();
        let mut connections = HashMap::new();
        for record in recovered.take() {
            let flow = Flow::new(record);
            let Some((ends, local)) = flow.ends() else { continue };
            // What cannot be restored now is left for a keeper that has the memory for it.
            let map = self.peer_map(ends.remote).inspect_err(|_| self.step_down())?;
            let (serial, laddr) = (flow.serial(), self.laddr_at(local));
            let connection = Connection::new(ends, flow, (laddr, map), store.clone());
            connections.insert(serial, self.add_connection(connection));
        }
        self.restore_inputs(recovered.take(), &connections, &mut sockets);
        self.restore_messages((recovered.take(), recovered.take()), &ports, &connections);

        let open = self.ports.iter().map(|(_, port)| (port.address, port.transport));
        let busy = self.connections.iter().filter(|it| it.flow.len() > 0);
        let wanted = open.chain(busy.map(|it| (it.laddr.address, it.ends.transport)));
        self.lost_listeners =
            wanted.map(|(address, transport)| (at_port(address, 0), transport)).collect();
        sockets.into_values().for_each(|socket| _ = self.restore_listener(socket));
        let _ = store.prune();
        self.listen_again();
        self.close_all_hung_up();
        Ok(())
    }

    /// Ends this keeper, and leaves the journal as it is.
    pub(super) fn step_down(&mut self) {
        self.state.as_ref().inspect(|state| state.journal.close());
        self.is_done = true;
    }

    /// Finds or creates the store. A new one beside programs that still have sockets would lose
    /// their messages.
    fn obtain_store(&mut self, offered: Option<Fd>) -> Result<Contents> {
        let (scope, waited) = (Scope::of(&self.user_listener)?, self.started.elapsed());
        match offered.map(|socket| FdStore::open(scope, socket)) {
            None | Some(Err(Errno::XDEV)) => {}
            Some(outcome) => return outcome,
        }
        match FdStore::create(scope) {
            Err(Errno::ADDRINUSE) => {}
            outcome => return outcome,
        }
        let searches = waited > SEARCH_DELAY && !std::mem::replace(&mut self.has_searched, true);
        match searches.then(|| FdStore::find(scope)).flatten() {
            Some(socket) => FdStore::open(scope, socket),
            None => Err(if waited < STORE_TIMEOUT { Errno::AGAIN } else { Errno::BUSY }),
        }
    }

    fn restore_port(&mut self, record: Record<SocketEntry>) -> Option<(u64, Rc<Port>)> {
        let port = Rc::new(Port::new(record, self.ports.vacant_key())?);
        if port.is_closed() {
            self.orphans.push_back((Instant::now() + LINGER, Rc::downgrade(&port)));
        } else {
            self.add_port(&port);
        }
        Some((port.serial(), port))
    }

    /// The old links end, and what they have brought is taken before anything newer.
    fn restore_inputs(
        &mut self,
        mut records: Vec<Record<StreamEntry>>,
        connections: &HashMap<u64, usize>,
        sockets: &mut HashMap<u64, Rc<Fd>>,
    ) {
        records.sort_by_key(|record| record.get().order);
        for record in records {
            let StreamEntry { connection, inode, .. } = record.get();
            let Some(&index) = connections.get(&connection) else { continue };
            let mut input = Input::new(record);
            if let Some(socket) = sockets.remove(&inode) {
                input.open(socket).shut_down();
            }
            self.connections[index].inputs.push_back(input);
        }
    }

    fn restore_messages(
        &mut self,
        (records, notices): (Vec<Record<MessageEntry>>, Vec<Record<NoticeEntry>>),
        ports: &Ports,
        connections: &HashMap<u64, usize>,
    ) {
        let report = |notice: Record<NoticeEntry>| {
            if let Some(port) = ports.get(&notice.get().socket) {
                port.notify(notice);
            }
        };
        let (ended, pending): (Vec<_>, Vec<_>) =
            notices.into_iter().partition(|notice| notice.get().message == 0);
        ended.into_iter().for_each(report);
        let mut pending: Notices =
            pending.into_iter().map(|it| ((it.get().message, it.get().index), it)).collect();
        let mut unrouted = Vec::new();
        for record in records {
            let MessageEntry { socket, connection, has_arrived, .. } = record.get();
            let port = ports.get(&socket);
            if has_arrived != 0 {
                if let Some(port) = port.filter(|port| !port.is_closed()) {
                    port.queue_message(record);
                }
            } else if let Some(message) = resume(record, port, &mut pending) {
                match connections.get(&connection) {
                    Some(&index) => self.connections[index].flow.restore(message),
                    None => unrouted.extend(port.cloned().zip(Some(message))),
                }
            }
        }
        let mut dropped: Vec<_> = pending.into_values().collect();
        dropped.sort_by_key(Record::serial);
        for notice in dropped {
            notice.update(|entry| entry.message = 0);
            report(notice);
        }
        for (port, mut message) in unrouted {
            if message.is_local {
                self.pass_on(&port, message)
            } else {
                message.give_up(Status::Dropped)
            }
        }
        self.active.extend(0..self.connections.len());
    }

    fn restore_listener(&mut self, socket: Rc<Fd>) -> Option<()> {
        let address = at_port(SocketAddr::try_from(getsockname(&socket).ok()?).ok()?, 0);
        let is_wanted = self.lost_listeners.contains(&(address, Transport::Tcp));
        if is_wanted && sockopt::socket_acceptconn(&socket).ok()? {
            self.poller.add(&socket, Source::Network, 0).ok()?;
            self.laddrs.get(&address.ip())?.tcp.set(socket).ok()?;
        }
        Some(())
    }

    /// Listens where the last keeper did. That fails until the system has cleaned up after it.
    pub(super) fn listen_again(&mut self) {
        for (address, transport) in std::mem::take(&mut self.lost_listeners) {
            if self.listen_at(address, Some(transport)).is_err() {
                let has_port = self.ports.iter().any(|(_, port)| port.address.ip() == address.ip());
                if has_port || !self.orphans.is_empty() {
                    self.lost_listeners.insert((address, transport));
                }
                continue;
            }
            let is_here = |ends: Ends| (ends.local, ends.transport) == (address.ip(), transport);
            self.change_connections(is_here, Connection::resume);
        }
    }
}

/// The message of a record, unless it is over or an operation has made it unfit to go on.
fn resume(
    record: Record<MessageEntry>,
    port: Option<&Rc<Port>>,
    notices: &mut Notices,
) -> Option<Message> {
    let (serial, MessageEntry { socket, begun, succeeded, .. }) = (record.serial(), record.get());
    if begun != succeeded || socket != 0 && port.is_none() {
        return None;
    }
    let mut message = Message::parse(record, port)?;
    message.tasks.drain(..message.tasks.len().min(begun as usize));
    // The memory that a Read or an atomic names was open only to the last keeper.
    if message.tasks.iter().any(|task| task.fetches())
        || message.is_silent && message.tasks.is_empty()
    {
        return None;
    }
    for (index, task) in (begun..).zip(&mut message.tasks) {
        task.notice = notices.remove(&(serial, index));
    }
    Some(message)
}
