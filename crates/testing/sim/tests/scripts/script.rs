//! The words that scripts are written in. The path MTU is 256, and PSNs start at 0.

use std::time::Duration;

use softverbs_proto::verbs::{
    Completion, Data, Discard, Operation, QpAttr, QpState, QpType, Queue, Remote, SendFlags,
    SendRequest, Sge, Status,
};
use softverbs_sim::{ALL_RIGHTS, Frame, LOSSY, Node, attributes, describe};
use softverbs_wire::Psn;
use softverbs_wire::roce::{
    Aeth, AtomicEth, AtomicOp, Body, Extra, Header, Nak, Part, Reth, Service, Syndrome,
};

pub const NOTHING: [&str; 0] = [];
const AETH: Aeth = Aeth { syndrome: Syndrome::ACK, msn: 0 };

/// A packet's operation and the length of its payload. Each byte of that is its PSN plus one.
pub type Input = (Body, usize);

pub fn send(part: Part, len: usize) -> Input {
    (Body::Send { part, extra: Extra::None }, len)
}

/// `to` is the whole message's place.
pub fn write(part: Part, to: Sge, len: usize) -> Input {
    (Body::Write { part, reth: reth(to), immediate: None }, len)
}

pub fn write_immediate(part: Part, to: Sge, len: usize) -> Input {
    (Body::Write { part, reth: reth(to), immediate: Some(9) }, len)
}

pub fn read(from: Sge) -> Input {
    (Body::ReadRequest(reth(from)), 0)
}

pub fn add(at: Sge, add: u64) -> Input {
    (Body::Atomic(AtomicEth { addr: at.addr, rkey: at.lkey, op: AtomicOp::FetchAdd { add } }), 0)
}

pub fn data(part: Part, len: usize) -> Input {
    (Body::ReadResponse { part, aeth: AETH }, len)
}

pub fn was(original: u64) -> Input {
    (Body::AtomicAcknowledge { aeth: AETH, original }, 0)
}

pub fn ack() -> Input {
    (Body::Acknowledge(AETH), 0)
}

pub fn nak(nak: Nak) -> Input {
    (Body::Acknowledge(Aeth { syndrome: Syndrome::Nak(nak), ..AETH }), 0)
}

pub fn rnr(timer: u8) -> Input {
    (Body::Acknowledge(Aeth { syndrome: Syndrome::Rnr { timer }, ..AETH }), 0)
}

fn reth(place: Sge) -> Reth {
    Reth { addr: place.addr, rkey: place.lkey, len: place.len }
}

pub fn remote(place: Sge) -> Remote {
    Remote { addr: place.addr, rkey: place.lkey }
}

pub struct Script {
    pub node: Node,
    /// 1024 bytes, zero at first, with all rights.
    pub region: Sge,
    /// Why the newest packet was dropped, if it was.
    pub dropped: Option<Discard>,
    /// What the QP sent in the newest step.
    pub output: Vec<Frame>,
    next_wr_id: [u64; 2],
}

impl Script {
    pub fn rc() -> Self {
        Self::new(QpType::Rc, &attributes())
    }

    pub fn new(kind: QpType, attr: &QpAttr) -> Self {
        let mut script = Self::unconnected(kind);
        script.node.connect(attr);
        script
    }

    pub fn unconnected(kind: QpType) -> Self {
        let mut node = Node::new(0, kind, LOSSY);
        let region = node.machine.register(&[0; 1024], 0, ALL_RIGHTS);
        Self { node, region, dropped: None, output: Vec::new(), next_wr_id: [0; 2] }
    }

    /// Part of the region.
    pub fn at(&self, offset: u64, len: u32) -> Sge {
        Sge { addr: self.region.addr + offset, len, ..self.region }
    }

    pub fn bytes(&self, offset: u64, len: u32) -> Vec<u8> {
        self.node.machine.contents(&[self.at(offset, len)])
    }

    /// A well-formed header for this QP, which asks for an ACK.
    pub fn header(&self, psn: u32, body: Body) -> Header {
        let service = match self.node.core.spec().kind {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            QpType::Ud => Service::Ud,
            QpType::XrcSend | QpType::XrcRecv => Service::Xrc,
        };
        Header { ack_req: true, ..Header::new(service, self.node.qpn(), Psn::new(psn), body) }
    }

    /// Hands the QP one packet. This and the other steps return what it sends.
    pub fn feed(&mut self, psn: u32, (body, len): Input) -> Vec<String> {
        let payload = vec![(psn as u8).wrapping_add(1); len];
        self.feed_frame(&Frame::new(&self.header(psn, body), &payload))
    }

    pub fn feed_frame(&mut self, frame: &Frame) -> Vec<String> {
        self.dropped = self.node.receive(frame).err();
        self.node.acknowledge();
        self.sent()
    }

    /// Posts a signaled request. They are numbered from 0.
    pub fn post(&mut self, operation: Operation, local: Sge) -> Vec<String> {
        self.post_with(SendFlags::SIGNALED, operation, local)
    }

    pub fn post_with(&mut self, flags: SendFlags, operation: Operation, local: Sge) -> Vec<String> {
        let (wr_id, data) = (self.wr_id(Queue::Send), Data::Registered(&[local]));
        self.node.post_send(&SendRequest { wr_id, operation, flags, data }).unwrap();
        self.sent()
    }

    pub fn post_send(&mut self, len: u32) -> Vec<String> {
        self.post(Operation::Send { immediate: None }, self.at(0, len))
    }

    pub fn post_read(&mut self, len: u32) -> Vec<String> {
        self.post(Operation::Read { from: remote(self.region) }, self.at(0, len))
    }

    pub fn post_recv(&mut self, buffer: Sge) {
        let wr_id = self.wr_id(Queue::Receive);
        self.node.post_recv(wr_id, &[buffer]);
    }

    /// Lets time pass, with every timer running when it is due.
    pub fn wait(&mut self, millis: u64) -> Vec<String> {
        for _ in 0..millis {
            self.node.machine.now = self.node.machine.now + Duration::from_millis(1);
            self.node.on_timer();
        }
        self.sent()
    }

    pub fn sent(&mut self) -> Vec<String> {
        self.output = std::mem::take(&mut self.node.wire.sent);
        self.output.iter().map(describe).collect()
    }

    pub fn completions(&mut self, queue: Queue) -> Vec<Completion> {
        std::iter::from_fn(|| self.node.machine.poll(queue)).collect()
    }

    pub fn statuses(&mut self, queue: Queue) -> Vec<Status> {
        self.completions(queue).iter().map(|completion| completion.status).collect()
    }

    /// The ids and lengths of the receives that have completed, all successfully.
    pub fn received(&mut self) -> Vec<(u64, u32)> {
        let completions = self.completions(Queue::Receive);
        assert!(completions.iter().all(|completion| completion.status == Status::Success));
        completions.iter().map(|completion| (completion.wr_id, completion.byte_len)).collect()
    }

    pub fn state(&self) -> QpState {
        self.node.core.state()
    }

    fn wr_id(&mut self, queue: Queue) -> u64 {
        self.next_wr_id[queue as usize] += 1;
        self.next_wr_id[queue as usize] - 1
    }
}
