//! A peer whose frames are written out by hand: as Linux would send them, and broken.

use std::net::IpAddr;

use softverbs::{
    Buffer, CompletionQueue, ConnectOptions, Destination, Fabric, Operation, Path,
    ProtectionDomain, Qpn, QueuePair, QueuePairOptions, RejectReason, Result, Target, Work,
};
use softverbs_wire::roce::internet_checksum;

use super::add;
use super::lan::{Node, PATIENCE, lan, neighbour};
use crate::plan::Plan;
use crate::process::Process;

const QKEY: u32 = 0x0b1b;
const SERVICE_PREFIX: u64 = 0x1000_0000_0000_0000;
const ARP: [u8; 10] = [8, 6, 0, 0, 0, 32, 8, 0, 20, 4];
const INTERFACE: [u8; 4] = [198, 51, 100, 1];
const SCRIPT: [u8; 4] = [198, 51, 100, 2];

/// Host 2, with a device of this process. Its threads and sockets must begin on that host.
struct Script {
    datagrams: QueuePair,
    completions: CompletionQueue,
    domain: ProtectionDomain,
    /// The interface of host 1.
    interface: Destination,
}

fn link_address(flags: u8, qpn: Qpn, gid: [u8; 4]) -> Vec<u8> {
    [&[flags][..], &qpn.0.to_be_bytes()[1..], &[0; 10], &[0xff; 2], &gid].concat()
}

fn private_data(qpn: Qpn, receive_size: u32) -> Vec<u8> {
    [qpn.0.to_be_bytes(), receive_size.to_be_bytes()].concat()
}

/// The frame of an echo request from 10.0.0.2 to 10.0.0.1, of `len` bytes as a packet.
fn echo_request(len: u16) -> Vec<u8> {
    let [high, low] = len.to_be_bytes();
    let mut packet = vec![0x45, 0, high, low, 0, 1, 0, 0, 64, 1, 0, 0, 10, 0, 0, 2, 10, 0, 0, 1, 8];
    packet.resize(len.into(), 0);
    for (range, at) in [(0..20, 10), (20..packet.len(), 22)] {
        let sum = internet_checksum(&packet[range]);
        packet[at..at + 2].copy_from_slice(&sum.to_be_bytes());
    }
    [&[8, 0, 0, 0][..], &packet].concat()
}

impl Script {
    /// Finds the interface by a broadcast, and is known to it as 10.0.0.2 from then on.
    fn join(flags: u8) -> Result<Self> {
        let options = [("port", "198.51.100.2"), ("udp-port", "4791")];
        let device = Fabric::with_options(&options)?.device()?;
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(1)?);
        let options = QueuePairOptions::datagram(&completions, QKEY);
        let datagrams = domain.create_queue_pair(&options)?;
        let group = Path::to([239, 192, 11, 27].into());
        let interface = domain.create_destination(group, Qpn::MULTICAST, QKEY)?;
        let mut this = Self { datagrams, completions, domain, interface };
        let reply = this.ask(flags, [10, 0, 0, 2])?;
        let qpn = Qpn(u32::from_be_bytes([0, reply[13], reply[14], reply[15]]));
        let own = link_address(flags, this.datagrams.number(), SCRIPT);
        let theirs = link_address(0x80, qpn, INTERFACE);
        let expected = [&ARP[..], &[0, 2], &theirs, &[10, 0, 0, 1], &own, &[10, 0, 0, 2]];
        assert_eq!(reply[..], expected.concat());
        this.interface = this.domain.create_destination(IpAddr::from(INTERFACE), qpn, QKEY)?;
        Ok(this)
    }

    fn arp_request(&self, flags: u8, sender: [u8; 4]) -> Vec<u8> {
        let own = link_address(flags, self.datagrams.number(), SCRIPT);
        [&ARP[..], &[0, 1], &own, &sender, &[0; 20], &[10, 0, 0, 1]].concat()
    }

    fn ask(&self, flags: u8, sender: [u8; 4]) -> Result<Buffer> {
        self.datagrams.post(Work::receive(self.domain.create_buffer(2048)?))?;
        self.send(&self.arp_request(flags, sender))?;
        self.receive()
    }

    fn send(&self, frame: &[u8]) -> Result<()> {
        let work = Work::send(self.domain.create_buffer_from(frame)?).to(&self.interface);
        self.datagrams.post(work)?;
        self.completions.wait(PATIENCE)?.check()
    }

    fn receive(&self) -> Result<Buffer> {
        loop {
            let completion = self.completions.wait(PATIENCE)?;
            if completion.operation() == Operation::Receive {
                return completion.into_buffer();
            }
        }
    }

    fn connect(&self, private_data: &[u8]) -> Result<QueuePair> {
        let qp = self.domain.create_queue_pair(&QueuePairOptions::reliable(&self.completions))?;
        let id = SERVICE_PREFIX + u64::from(self.interface.queue_pair().0);
        let options = ConnectOptions::new().private_data(private_data);
        qp.connect(Target::Service { address: INTERFACE.into(), id }, &options).map(|_| qp)
    }

    fn send_on(&self, qp: &QueuePair, frame: &[u8]) -> Result<()> {
        qp.post(Work::send(self.domain.create_buffer_from(frame)?))?;
        self.completions.wait(PATIENCE)?.check()
    }

    /// Each breaks one rule.
    fn malformed_frames(&self) -> Vec<Vec<u8>> {
        let (arp, echo) = (self.arp_request(0, [10, 0, 0, 2]), echo_request(100));
        let with = |frame: &[u8], at: usize, bytes: &[u8]| {
            [&frame[..at], bytes, &frame[at + bytes.len()..]].concat()
        };
        let mut solicitation = vec![0x86, 0xdd, 0, 0, 0x60, 0, 0, 0, 0, 24, 58, 255];
        solicitation.extend([0xfd; 32].iter().chain(&[135]).chain(&[0; 7]).chain(&[0xfd; 16]));
        vec![
            vec![],
            vec![8, 0, 0],
            vec![8, 0, 0, 0],
            echo[..60].to_vec(),
            with(&echo, 0, &[0x86, 0xdd]),
            with(&echo, 4, &[0x41]),
            with(&echo, 12, &[63]),
            arp[..arp.len() - 1].to_vec(),
            with(&arp, 4, &[0, 1]),
            with(&arp, 8, &[6]),
            with(&arp, 10, &[0, 9]),
            with(&arp, 13, &[0xff; 3]),
            with(&arp, 31, &[3]),
            with(&arp, 32, &[224]),
            solicitation,
        ]
    }
}

/// Runs `script` on host 2 against an interface on host 1, which goes on serving host 3.
fn against(options: &str, script: impl FnOnce() -> Result<()> + Send) -> ([Node; 3], [Process; 2]) {
    let nodes: [Node; 3] = lan(1500);
    let daemons = [nodes[0].up(options), nodes[2].up("")];
    let caught = || std::panic::catch_unwind(std::panic::AssertUnwindSafe(script));
    let outcome = nodes[1].host.inside(caught);
    outcome.unwrap_or_else(|panic| panic!("{:?}", panic.downcast_ref::<String>())).unwrap();
    nodes[2].pings(nodes[0].ipv4(), 65_000);
    (nodes, daemons)
}

fn malformed_frames_are_counted_and_dropped(options: &str) {
    let mut count = 0;
    let ([node, ..], _daemons) = against(options, || {
        let script = Script::join(0)?;
        let own = script.datagrams.number();
        let qp = script.connect(&private_data(own, 65_524))?;
        for frame in script.malformed_frames() {
            script.send(&frame).and_then(|()| script.send_on(&qp, &frame))?;
            count += 2;
        }
        script.send(&[0x88, 0xcc, 0, 0, 1])?;
        // The connection outlives all that, but not a message that is longer than it allows.
        script.send_on(&qp, &echo_request(100))?;
        assert!(script.send_on(&qp, &echo_request(65_535)).is_err());
        for private_data in [private_data(Qpn(0), 65_524), private_data(own, 4)] {
            assert!(script.connect(&private_data).unwrap_err().rejection().is_some());
        }
        count += 3;
        Ok(())
    });
    assert_eq!(node.counts("dropped_malformed", count), count);
    assert_eq!(node.counts("dropped_unsupported", 1), 1);
}

fn requests_do_not_grow_the_table() {
    let ([node, _, third], _daemons) = against("--max-neighbours 16", || {
        let script = Script::join(0)?;
        (0..500_u16).try_for_each(|number| {
            let [high, low] = number.to_be_bytes();
            script.ask(0, [10, 7, high, low]).map(drop)
        })
    });
    node.reaches(third.ipv4(), "connected");
    let status = node.sections();
    assert!(status["ipoib_neighbours"].as_array().unwrap().len() <= 16);
    assert_eq!(neighbour(&status, [10, 7, 1, 243].into())["state"], "resolved");
    node.counts("neighbours_evicted", 480);
}

/// Like Linux, the script sends only on the connection that it opens. Its receives are short.
fn connections_are_those_of_linux() {
    against("--max-connections 1", || {
        let script = Script::join(0x80)?;
        let (own, theirs) = (script.datagrams.number(), script.interface.queue_pair());
        let service =
            Target::Service { address: SCRIPT.into(), id: SERVICE_PREFIX + u64::from(own.0) };
        let listener = script.domain.device().listen(service)?;
        let outbound = script.connect(&private_data(own, 2052))?;
        assert_eq!(outbound.peer().unwrap().private_data[..8], private_data(theirs, 65_524));
        script.send_on(&outbound, &echo_request(3000))?;

        let request = listener.wait(PATIENCE)?;
        assert_eq!(request.peer().private_data[..8], private_data(theirs, 65_524));
        let options = QueuePairOptions::reliable(&script.completions);
        let inbound = script.domain.create_queue_pair(&options)?;
        (0..2).try_for_each(|_| -> Result<()> {
            Ok(inbound.post(Work::receive(script.domain.create_buffer(2052)?))?)
        })?;
        inbound.accept(request, &ConnectOptions::new().private_data(&private_data(own, 2052)))?;
        let [first, second] = [script.receive()?, script.receive()?];
        assert_eq!((&first[..5], first[24]), (&[8, 0, 0, 0, 0x45][..], 0), "an echo reply");
        assert_eq!(first.len() + second.len(), 3000 + 20 + 2 * 4);

        let refusal = script.connect(&private_data(Qpn(own.0 ^ 0x100), 65_524)).unwrap_err();
        let rejection = refusal.rejection().unwrap();
        assert_eq!(rejection.reason, RejectReason::NO_QUEUE_PAIR);
        assert_eq!(rejection.private_data[..8], private_data(theirs, 65_524));
        Ok(())
    });
}

pub fn add_tests(plan: &mut Plan) {
    for (name, options) in [("srq", ""), ("no_srq", "--no-srq")] {
        add(plan, &format!("malformed_frames_are_counted_and_dropped::{name}"), move || {
            malformed_frames_are_counted_and_dropped(options)
        });
    }
    add(plan, "requests_do_not_grow_the_table", requests_do_not_grow_the_table);
    add(plan, "connections_are_those_of_linux", connections_are_those_of_linux);
}
