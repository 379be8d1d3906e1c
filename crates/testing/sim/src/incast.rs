//! Many processes that send to one, under flow control, with sockets whose buffers have a bound.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use softverbs_proto::ib::SendError;
use softverbs_proto::ib::flow::{self, Credit, Grants, Inquiry, Position, standing_window};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{QpAttr, QpType};
use softverbs_wire::cm::{Grant, Presence, Probe};
use softverbs_wire::roce::Header;
use softverbs_wire::{Mtu, Qpn};

use crate::{Frame, LOSSY, Node};

const MAD_PACKET_LEN: usize = 280;

/// One QP's use of its process's credit.
#[derive(Debug)]
pub struct CreditUse {
    flow: Rc<RefCell<Flow>>,
    qpn: Qpn,
    mtu: Mtu,
    position: Position,
}

#[derive(Debug, Default)]
struct Flow {
    credit: Credit,
    /// To be sent behind the packets that the process's QPs have ready.
    inquiries: Vec<Inquiry>,
}

impl CreditUse {
    /// Pays for a request. Returns whether the QP may have to wait after it.
    pub(crate) fn spend(&mut self, header: &Header, len: u32) -> Result<bool, SendError> {
        let Flow { credit, inquiries } = &mut *self.flow.borrow_mut();
        let mut allowance = credit.reserve(self.qpn, header.service).ok_or(SendError::Full)?;
        allowance.spend(flow::cost(header, len, self.mtu));
        let is_last = allowance.may_be_last();
        let (position, inquiry) = credit.settle(allowance);
        self.position = position;
        inquiries.extend(inquiry);
        Ok(is_last)
    }

    pub(crate) fn read_limit(&self) -> u32 {
        flow::read_limit(self.flow.borrow().credit.window(), self.mtu)
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.flow.borrow().credit.is_in_doubt()
    }

    pub(crate) fn may_be_unread(&self) -> bool {
        let Flow { credit, inquiries } = &mut *self.flow.borrow_mut();
        inquiries.extend(credit.inquire());
        credit.may_be_unread(self.qpn, self.position)
    }

    pub(crate) fn is_unread(&mut self) -> bool {
        let Flow { credit, inquiries } = &mut *self.flow.borrow_mut();
        inquiries.extend(credit.inquire());
        credit.is_unread(self.qpn, &mut self.position)
    }
}

#[derive(Debug)]
enum Datagram {
    /// For the node with this index.
    Packet(usize, Frame),
    /// From the sender with this index.
    Probe(usize, Probe),
    Grant(Grant),
    Presence(Presence),
}

impl Datagram {
    /// What Linux charges a socket for it: its bookkeeping, and its data in a block of a power of two.
    fn true_size(&self) -> u32 {
        let len =
            if let Self::Packet(_, frame) = self { frame.bytes.len() } else { MAD_PACKET_LEN };
        let block = if len + 384 <= 576 { 576 } else { (len + 384).next_power_of_two() };
        256 + block as u32
    }
}

#[derive(Debug, Default)]
struct Socket {
    queue: VecDeque<Datagram>,
    held: u32,
    grants: Grants<usize>,
}

/// The even nodes belong to the senders, in blocks, and the odd ones to the receiver. A packet takes
/// no time, so only the pace at which each process reads fills the buffers.
#[derive(Debug)]
pub struct Incast {
    pub nodes: Vec<Node>,
    /// Datagrams that found a buffer full.
    pub overflowed: u64,
    /// Whether the receiver's host gets anything.
    pub is_reachable: bool,
    qps_each: usize,
    buffer: u32,
    flows: Vec<Rc<RefCell<Flow>>>,
    /// The senders', and then the receiver's.
    sockets: Vec<Socket>,
    now: Time,
}

impl Incast {
    pub fn new(
        (senders, qps_each): (usize, usize),
        buffer: u32,
        kind: QpType,
        attr: &QpAttr,
    ) -> Self {
        let flows: Vec<Rc<RefCell<Flow>>> = (0..senders).map(|_| Rc::default()).collect();
        let node = |index| {
            let mut node = Node::new(index, kind, LOSSY);
            node.wire.credit = (index % 2 == 0).then(|| CreditUse {
                flow: Rc::clone(&flows[index / 2 / qps_each]),
                qpn: node.qpn(),
                mtu: attr.path_mtu,
                position: Position::default(),
            });
            node.connect(attr);
            node
        };
        Self {
            nodes: (0..2 * senders * qps_each).map(node).collect(),
            overflowed: 0,
            is_reachable: true,
            qps_each,
            buffer,
            sockets: (0..=senders).map(|_| Socket::default()).collect(),
            flows,
            now: Time::default(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.now - Time::default()
    }

    /// The number of the receiving process. The senders have those below it.
    pub fn receiver(&self) -> usize {
        self.flows.len()
    }

    /// Calls a node, and carries what it sends.
    pub fn with_node<R>(&mut self, index: usize, call: impl FnOnce(&mut Node) -> R) -> R {
        self.nodes[index].machine.now = self.now;
        let (result, sender) = (call(&mut self.nodes[index]), index / 2 / self.qps_each);
        let to = if index.is_multiple_of(2) { self.receiver() } else { sender };
        for frame in std::mem::take(&mut self.nodes[index].wire.sent) {
            self.deliver(to, Datagram::Packet(index ^ 1, frame));
        }
        self.send_inquiries(sender);
        result
    }

    /// Has a process read up to `count` datagrams.
    pub fn read(&mut self, process: usize, count: usize) {
        for _ in 0..count {
            let (socket, now, buffer) = (&mut self.sockets[process], self.now, self.buffer);
            let Some(datagram) = socket.queue.pop_front() else { return socket.grants.expire(now) };
            socket.held -= datagram.true_size();
            match datagram {
                Datagram::Packet(index, frame) => self.with_node(index, |node| {
                    let _ = node.receive(&frame);
                    node.acknowledge();
                }),
                Datagram::Probe(sender, probe) => {
                    let (mut due, from) = (Vec::new(), (sender as u64, probe, sender));
                    socket.grants.on_probe((now, buffer), from, |_, to, it| due.push((to, it)));
                    due.into_iter().for_each(|(to, it)| self.deliver(to, Datagram::Grant(it)));
                }
                Datagram::Grant(theirs) => {
                    let grant = socket.grants.limit_to_responses((now, buffer), 0, theirs);
                    self.update(process, |credit| credit.on_grant(grant));
                }
                Datagram::Presence(it) => self.update(process, |credit| credit.on_presence(it)),
            }
        }
    }

    /// Lets time pass, and runs the senders' timers.
    pub fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
        for sender in 0..self.flows.len() {
            let tick = self.flows[sender].borrow_mut().credit.on_timer(self.now);
            self.update(sender, |_| tick.inquiries);
            tick.resumed.into_iter().for_each(|qpn| self.resume(qpn));
        }
        for index in (0..self.nodes.len()).step_by(2) {
            if self.nodes[index].machine.take_wake_before(self.now) {
                self.with_node(index, Node::on_timer);
            }
        }
    }

    fn update<I>(&mut self, sender: usize, change: impl FnOnce(&mut Credit) -> I)
    where
        I: IntoIterator<Item = Inquiry>,
    {
        let flow = Rc::clone(&self.flows[sender]);
        let inquiries = change(&mut flow.borrow_mut().credit);
        flow.borrow_mut().inquiries.extend(inquiries);
        self.send_inquiries(sender);
        std::iter::from_fn(|| flow.borrow_mut().credit.next_turn())
            .for_each(|qpn| self.resume(qpn));
    }

    fn resume(&mut self, qpn: Qpn) {
        self.with_node((qpn.get() - self.nodes[0].qpn().get()) as usize, Node::transmit);
    }

    fn send_inquiries(&mut self, sender: usize) {
        let flow = Rc::clone(&self.flows[sender]);
        let (Flow { credit, inquiries }, receiver) = (&mut *flow.borrow_mut(), self.receiver());
        credit.start_timer(|| self.now);
        for inquiry in inquiries.drain(..) {
            match inquiry {
                Inquiry::Probe(probe) => self.deliver(receiver, Datagram::Probe(sender, probe)),
                // The keeper answers whether or not the receiver runs.
                Inquiry::Query if self.is_reachable => {
                    let has_unread = !self.sockets[receiver].queue.is_empty();
                    let standing = standing_window(self.buffer);
                    self.deliver(sender, Datagram::Presence(Presence { has_unread, standing }));
                }
                Inquiry::Query => {}
            }
        }
    }

    fn deliver(&mut self, process: usize, datagram: Datagram) {
        if process == self.receiver() && !self.is_reachable {
            return;
        }
        let socket = &mut self.sockets[process];
        if socket.held + datagram.true_size() > self.buffer {
            self.overflowed += 1;
        } else {
            socket.held += datagram.true_size();
            socket.queue.push_back(datagram);
        }
    }
}
