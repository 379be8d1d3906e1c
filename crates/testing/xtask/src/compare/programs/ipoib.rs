//! `softverbs ipoib`: traffic between two interfaces, and the memory of one with many peers.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::program::{MIB, Program, figure_in, named_figure};
use super::sockets::{Iperf3, Launch, iperf3};
use crate::compare::testbed::{TIMEOUT, Testbed, Turn};
use crate::system::interrupt::wait_for;
use crate::system::network::{self, Namespace};
use crate::system::{Line, Process};

const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of the host to which all the peers connect.
const HUB: usize = 254;

/// The modes differ too much in speed for one amount of data to suit them all.
pub fn timed_stream() -> Iperf3 {
    iperf3(Launch::Plain, "-t 1")
}

fn ping_until_answered(daemon: &Process, ping: &Line) -> Result<()> {
    wait_for(&format!("an answer to {ping}"), SETUP_TIMEOUT, || {
        daemon.check_running()?;
        Ok(Process::start(ping)?.finish(TIMEOUT).ok().map(drop))
    })
}

/// The mean microseconds of ping's round trips, a millisecond apart.
#[derive(Clone, Copy, Debug)]
pub struct Ping;

impl Program for Ping {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let ping = turn.client.words(format!("ping -q -c 200 -i 0.001 {}", turn.address));
        figure_in(&Process::start(&ping)?.finish(TIMEOUT)?, |words| match words {
            ["rtt", _, "=", times, ..] => {
                Some(times.split('/').nth(1)?.parse::<f64>().ok()? * 1000.0)
            }
            _ => None,
        })
    }
}

/// A program's figure between two interfaces that have these options.
#[derive(Clone, Debug)]
pub struct OverIpoib<P>(pub &'static str, pub P);

impl<P: Program> Program for OverIpoib<P> {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let start = |side: &Line, address: &str| {
            let ipoib = turn.softverbs("ipoib").words(format!("--address {address}/24 {}", self.0));
            Process::start(&side.then(&ipoib))
        };
        let (_server, client) =
            (start(&turn.server, "10.0.0.1")?, start(&turn.client, "10.0.0.2")?);
        ping_until_answered(&client, &turn.client.words("ping -c 1 -W 0.2 10.0.0.1"))?;
        let mut over_ipoib = turn.clone();
        over_ipoib.address = "10.0.0.1".into();
        self.1.measure(&over_ipoib)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Memory {
    /// The interface's own figure for its receive buffers.
    Receive,
    /// The kernel's figure for the whole process.
    Resident,
}

/// The MiB that one interface uses once each of its peers has sent enough to fill its ring.
#[derive(Clone, Debug)]
pub struct ManyPeers {
    pub peers: usize,
    pub options: &'static str,
    pub memory: Memory,
}

/// A host on the bridge. The daemon comes first, so that it ends before its namespace.
struct Host {
    daemon: Process,
    namespace: Namespace,
}

/// The receive memory of the interface in `softverbs status --json`, if it has all its connections.
fn receive_bytes(status: &str, peers: usize) -> Option<f64> {
    let status: Value = serde_json::from_str(status).ok()?;
    let devices = status["processes"].as_array()?.iter().filter_map(|it| it["devices"].as_array());
    let mut interfaces = devices.flatten().map(|device| &device["sections"]["ipoib"]);
    interfaces.find(|interface| interface["connections"] == peers)?["receive_bytes"].as_f64()
}

impl ManyPeers {
    fn start_host(&self, testbed: &Testbed, switch: &Namespace, number: usize) -> Result<Host> {
        let namespace = Namespace::new(format!("{}-{number}", testbed.name))?;
        let (port, name) = (format!("port{number}"), &namespace.name);
        switch.ip(format!(
            "link add {port} master switch up type veth peer name eth0 netns {name}"
        ))?;
        // The peers do not hear each other, or each broadcast would wake them all on one machine.
        let isolated = if number == HUB { "off" } else { "on" };
        switch.ip(format!("link set {port} type bridge_slave isolated {isolated}"))?;
        namespace.ip(format!("address add {}/24 dev eth0", network::address(number)))?;
        namespace.ip("link set eth0 addrgenmode none up")?;
        let ipoib = testbed.workspace.softverbs.words(format!(
            "ipoib --port eth0 --address 10.0.0.{number}/24 --idle-timeout 600 {}",
            self.options
        ));
        Ok(Host { daemon: Process::start(&namespace.exec().then(&ipoib))?, namespace })
    }

    /// Returns a line with each kind of memory.
    fn connect_all(&self, testbed: &Testbed) -> Result<String> {
        let switch = Namespace::new(format!("{}-switch", testbed.name))?;
        switch.ip("link add switch up type bridge mcast_snooping 0")?;
        let hub = self.start_host(testbed, &switch, HUB)?;
        // They start and end one by one, since all would queue for the kernel's lock on interfaces.
        let mut peers = Vec::new();
        for number in 1..=self.peers {
            let peer = self.start_host(testbed, &switch, number)?;
            let ping = format!("ping -f -c 40 -s 65000 -w 10 10.0.0.{HUB}");
            ping_until_answered(&peer.daemon, &peer.namespace.exec().words(ping))?;
            peers.push(peer);
        }
        let status = hub.namespace.exec().then(&testbed.workspace.softverbs).words("status --json");
        let receive = wait_for(&format!("{} connections", self.peers), SETUP_TIMEOUT, || {
            Ok(status.run().ok().and_then(|status| receive_bytes(&status, self.peers)))
        })?;
        let resident = hub.daemon.memory_kib("VmRSS")? as f64 / 1024.0;
        Ok(format!("{:?} {}\n{:?} {resident}", Memory::Receive, receive / MIB, Memory::Resident))
    }
}

impl Program for ManyPeers {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let key = format!("ipoib {} {}", self.peers, self.options);
        let figures = turn.testbed.once(key, || self.connect_all(turn.testbed))?;
        named_figure(&figures, &format!("{:?}", self.memory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_counts_only_once_all_have_connected() {
        let status = r#"{"processes": [{"devices": [{"sections": {}},
            {"sections": {"ipoib": {"connections": 3, "receive_bytes": 4096}}}]}]}"#;
        assert_eq!(receive_bytes(status, 3), Some(4096.0));
        assert_eq!(receive_bytes(status, 4), None);
    }
}
