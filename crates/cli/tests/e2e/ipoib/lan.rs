//! Hosts on a bridge, each with an interface over it.
//!
//! Host N is 198.51.100.N and 2001:db8::N on the fabric, and 10.0.0.N and fd00::N on `ib0`.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::host::Host;
use crate::process::{Process, wait_until, wait_within};

pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Node {
    pub host: Arc<Host>,
    pub number: usize,
    _switch: Arc<Host>,
}

/// `N` hosts, numbered from 1, whose Ethernet has this `mtu`.
pub fn lan<const N: usize>(mtu: u32) -> [Node; N] {
    let switch = Host::new();
    switch.run("ip link add switch up type bridge mcast_snooping 0");
    let nodes: [Node; N] = std::array::from_fn(|index| {
        let (host, number) = (Host::new(), index + 1);
        switch.run(&format!(
            "ip link add port{number} mtu {mtu} master switch up type veth \
             peer name eth0 mtu {mtu} netns {}",
            host.path().unwrap()
        ));
        host.run(&format!(
            "ip address add 198.51.100.{number}/24 dev eth0
             ip address add 2001:db8::{number}/64 dev eth0 nodad
             ip link set eth0 addrgenmode none up"
        ));
        Node { host, number, _switch: switch.clone() }
    });
    wait_until("the bridge", || switch.run("bridge link").matches("state forwarding").count() == N);
    for node in &nodes {
        wait_until("the carrier", || node.host.run("ip link show eth0").contains("state UP"));
    }
    nodes
}

impl Node {
    pub fn gid(&self) -> String {
        format!("198.51.100.{}", self.number)
    }

    pub fn ipv4(&self) -> IpAddr {
        format!("10.0.0.{}", self.number).parse().unwrap()
    }

    pub fn ipv6(&self) -> IpAddr {
        format!("fd00::{}", self.number).parse().unwrap()
    }

    pub fn addresses(&self) -> [IpAddr; 2] {
        [self.ipv4(), self.ipv6()]
    }

    /// Starts `ib0`, and waits until it is up.
    #[must_use]
    pub fn up(&self, options: &str) -> Process {
        let [ipv4, ipv6] = self.addresses();
        let mut daemon = self.host.start(&format!(
            "exec softverbs ipoib --name ib0 --address {ipv4}/24 --address {ipv6}/64 {options}"
        ));
        daemon.prints("ib0 is up");
        daemon
    }

    pub fn sections(&self) -> Value {
        let mut status: Value =
            serde_json::from_str(&self.host.run("softverbs status --json")).unwrap();
        let processes = status["processes"].as_array_mut().unwrap().iter_mut();
        let mut sections = processes.map(|process| process["devices"][0]["sections"].take());
        sections.find(|it| it["ipoib"].is_object()).unwrap_or_default()
    }

    /// Waits for the status to pass `test`, and returns it.
    #[track_caller]
    pub fn shows(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        wait_within(PATIENCE, what, || Some(self.sections()).filter(&test))
    }

    /// Waits until the packets for `address` travel in `mode`, and returns that neighbour's row.
    #[track_caller]
    pub fn reaches(&self, address: IpAddr, mode: &str) -> Value {
        let what = format!("{address} in mode {mode}");
        neighbour(&self.shows(&what, |it| neighbour(it, address)["mode"] == mode), address)
    }

    #[track_caller]
    pub fn counts(&self, counter: &str, least: u64) -> u64 {
        let count = |status: &Value| status["ipoib_counters"][counter].as_u64().unwrap_or(0);
        count(&self.shows(&format!("{counter} to reach {least}"), |it| count(it) >= least))
    }

    /// The one echo request must be answered, with its pattern intact.
    #[track_caller]
    pub fn pings(&self, address: IpAddr, size: usize) {
        let output = self.host.run(&format!("ping -c 1 -W 30 -p c0ffee -s {size} {address}"));
        assert!(output.contains(&format!("{} bytes from", size + 8)) && !output.contains("wrong"));
    }

    pub fn listen(&self) -> TcpListener {
        self.host.inside(|| TcpListener::bind("[::]:7000")).unwrap()
    }

    pub fn connect(&self, address: IpAddr) -> io::Result<TcpStream> {
        self.host.inside(|| TcpStream::connect_timeout(&(address, 7000).into(), PATIENCE))
    }
}

pub fn neighbour(status: &Value, address: IpAddr) -> Value {
    let rows = status["ipoib_neighbours"].as_array().into_iter().flatten();
    rows.into_iter().find(|row| row["address"] == address.to_string()).cloned().unwrap_or_default()
}

/// Connects each client to `address`, and then has all at once send `len` bytes of their own, which
/// the listener's side echoes. Every byte is checked.
pub fn transfer(clients: &[&Node], (listener, address): (&TcpListener, IpAddr), len: usize) {
    let connect = |client: &&Node| [client.connect(address).unwrap(), listener.accept().unwrap().0];
    let pairs: Vec<_> = clients.iter().map(connect).collect();
    for stream in pairs.iter().flatten() {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
    }
    let exchange = |seed: usize, [near, far]: &[TcpStream; 2]| -> io::Result<bool> {
        let (mut sent, mut echoed) = (vec![0; len], Vec::new());
        fastrand::Rng::with_seed(seed as u64).fill(&mut sent);
        std::thread::scope(|scope| {
            scope.spawn(|| (&*near).write_all(&sent).and_then(|()| near.shutdown(Shutdown::Write)));
            scope.spawn(|| io::copy(&mut &*far, &mut &*far).and(far.shutdown(Shutdown::Write)));
            (&*near).read_to_end(&mut echoed)
        })?;
        Ok(echoed == sent)
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let start = |(seed, pair)| scope.spawn(move || exchange(seed, pair));
        let threads: Vec<_> = pairs.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Ok(true))), "intact: {outcomes:?}");
}
