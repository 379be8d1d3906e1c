//! Where a server and its client run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::system::interrupt::wait_for;
use crate::system::network::{self, Namespace};
use crate::system::workspace::{self, Workspace};
use crate::system::{Line, Process};

/// The port on which every server listens.
pub const PORT: u16 = 18730;
/// The longest that one turn of a program may take.
pub const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// Both sides are on this machine's loopback, in a private fabric.
    OneHost,
    /// The sides are in two namespaces on a veth pair with this MTU.
    Veth(u32),
    /// Both sides are in the server's namespace of that veth pair, and so share memory.
    BesideServer(u32),
    /// Both sides are in the guest, at the address of this device.
    Guest(KernelDevice),
    /// The server is in the guest, and the client on the guest's host.
    HostToGuest(KernelDevice),
}

#[derive(Clone, Copy, Debug)]
pub enum KernelDevice {
    Rxe,
    Siw,
}

/// The processors to which the two sides are pinned.
#[derive(Clone, Copy)]
pub struct Cpus {
    pub server: u32,
    pub client: u32,
}

/// The emulated machine of `scripts/kernel-peer`.
struct Guest {
    script: Line,
}

impl Guest {
    fn boot(name: &str) -> Result<Self> {
        let script = Line::new(format!("env KERNEL_PEER_NAME={name}"));
        let guest = Self { script: script.arg(workspace::root().join("scripts/kernel-peer")) };
        eprint!("{}", Process::start(&guest.script.arg("up"))?.finish(Duration::MAX)?);
        Ok(guest)
    }

    fn address(&self, device: KernelDevice) -> Result<String> {
        let key = match device {
            KernelDevice::Rxe => "GUEST1_RXE=",
            KernelDevice::Siw => "GUEST1_SIW=",
        };
        let addresses = self.script.arg("addresses").run()?;
        let address = addresses.lines().find_map(|line| line.strip_prefix(key));
        Ok(address.context("the guest has no address")?.to_owned())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if let Err(error) = self.script.arg("down").run() {
            eprintln!("{error:#}");
        }
    }
}

/// Makes each place when it is first used.
pub struct Testbed {
    /// The name of the fabric, and the beginning of the names of the namespaces.
    pub name: String,
    pub cpus: Cpus,
    guest: RefCell<Option<Rc<Guest>>>,
    veth_pairs: RefCell<BTreeMap<u32, [Namespace; 2]>>,
    outputs: RefCell<BTreeMap<String, Result<String, String>>>,
    pub workspace: Workspace,
}

impl Testbed {
    pub fn new(workspace: Workspace, cpus: Cpus) -> Self {
        let (guest, veth_pairs, outputs) = Default::default();
        Self { name: network::unique_name("compare"), cpus, guest, veth_pairs, outputs, workspace }
    }

    /// The prefixes that run a command at the two ends of a veth pair.
    fn veth_ends(&self, mtu: u32) -> Result<[Line; 2]> {
        let mut pairs = self.veth_pairs.borrow_mut();
        if let Entry::Vacant(entry) = pairs.entry(mtu) {
            entry.insert(network::veth_pair(&format!("{}-mtu{mtu}", self.name), mtu)?);
        }
        Ok(pairs[&mtu].each_ref().map(Namespace::exec))
    }

    fn guest(&self) -> Result<Rc<Guest>> {
        let guest = self.guest.take().map_or_else(|| Guest::boot(&self.name).map(Rc::new), Ok)?;
        self.guest.replace(Some(guest.clone()));
        Ok(guest)
    }

    /// A guest that is up takes processor time from whatever else is measured.
    pub fn shut_down_guest(&self) {
        self.guest.take();
    }

    pub fn turn(&self, place: Place, round: u32) -> Result<Turn<'_>> {
        let pin = |host: &Line, cpu: u32| host.words(format!("taskset -c {cpu}"));
        let pinned = |server: &Line, client: &Line| {
            (pin(server, self.cpus.server), pin(client, self.cpus.client))
        };
        let mut device = Line::default();
        let ((server, client), address) = match place {
            Place::OneHost => {
                device = Line::new(format!("--port 127.0.0.1 --fabric {}", self.name));
                (pinned(&Line::default(), &Line::default()), "127.0.0.1".to_owned())
            }
            Place::Veth(mtu) => {
                let [server, client] = self.veth_ends(mtu)?;
                (pinned(&server, &client), network::address(1))
            }
            Place::BesideServer(mtu) => {
                let [server, _] = self.veth_ends(mtu)?;
                (pinned(&server, &server), network::address(1))
            }
            Place::Guest(kernel) => {
                let guest = self.guest()?;
                let inside = guest.script.arg("guest");
                ((pin(&inside, 0), pin(&inside, 1)), guest.address(kernel)?)
            }
            Place::HostToGuest(kernel) => {
                let guest = self.guest()?;
                let inside = guest.script.arg("guest");
                ((pin(&inside, 0), guest.script.arg("host")), guest.address(kernel)?)
            }
        };
        Ok(Turn { testbed: self, round, server, client, address, device })
    }

    /// Runs `work` once for each `key`, so that several rows can take figures from one output.
    pub fn once(&self, key: String, work: impl FnOnce() -> Result<String>) -> Result<String> {
        let mut outputs = self.outputs.borrow_mut();
        let output = outputs.entry(key).or_insert_with(|| work().map_err(|it| format!("{it:#}")));
        output.clone().map_err(|error| anyhow!(error))
    }
}

/// One run of a program in a place.
#[derive(Clone)]
pub struct Turn<'a> {
    pub testbed: &'a Testbed,
    pub round: u32,
    /// The prefix that runs a command as the server.
    pub server: Line,
    /// The prefix that runs a command as the client.
    pub client: Line,
    /// The server's address.
    pub address: String,
    /// The options of softverbs that choose the device.
    device: Line,
}

impl Turn<'_> {
    /// A command of softverbs, with this place's device.
    pub fn softverbs(&self, command: &str) -> Line {
        self.testbed.workspace.softverbs.arg(command).then(&self.device)
    }

    /// The prefix that runs a program under softverbs.
    pub fn run(&self, options: &str) -> Line {
        self.softverbs("run").words(options).arg("--")
    }

    pub fn wait_for_listener(&self, server: &Process, port: u16) -> Result<()> {
        wait_for("the server to listen", TIMEOUT, || {
            server.check_running()?;
            let sockets = Process::start(&self.server.words("ss -Hlntux"))?.finish(TIMEOUT)?;
            Ok(lists_port(&sockets, port).then_some(()))
        })
    }

    /// Starts the server, runs the client once the server listens, and returns the client's output.
    pub fn client_output(&self, server: &Line, client: &Line) -> Result<String> {
        let server = Process::start(&self.server.then(server))?;
        self.wait_for_listener(&server, PORT)?;
        let output = Process::start(&self.client.then(client))?.finish(TIMEOUT);
        output.map_err(|error| anyhow!("{error:#}{}", server.log.text()))
    }
}

/// `ss` shows an rdma_cm listener of softverbs as a Unix socket whose name ends in the port.
fn lists_port(sockets: &str, port: u16) -> bool {
    let ending = format!(":{port}");
    sockets.split_whitespace().any(|word| word.ends_with(&ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_must_match_whole() {
        let sockets =
            "tcp LISTEN 0 4096 0.0.0.0:32600 0.0.0.0:*\nu_seq LISTEN 0 9 @x:18730 71 * 0\n";
        assert!(lists_port(sockets, 18730) && lists_port(sockets, 32600));
        assert!(!lists_port(sockets, 3260) && !lists_port(sockets, 71));
    }
}
