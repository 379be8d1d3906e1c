//! The ways in which two programs can be joined.

use std::net::{TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};

use crate::host::{self, Host};
use crate::plan::{Need, Plan, Test};
use crate::process::wait_until;
use crate::site::{NOBODY, Site};
use crate::{lab, stage};

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    /// Shared memory, with the direct routes.
    Shm,
    /// Shared memory, with `process_vm_readv` and `process_vm_writev` denied.
    Seccomp,
    /// Shared memory between two users.
    TwoUsers,
    /// RoCEv2 within one host.
    NoShm,
    /// RoCEv2 between two hosts.
    Veth,
    /// RoCEv2 to a server on the kernel's rxe.
    ToRxe,
    /// RoCEv2 from a client on the kernel's rxe.
    FromRxe,
    /// iWARP between two hosts.
    Iwarp,
    /// iWARP to a server on the kernel's siw.
    ToSiw,
    /// iWARP from a client on the kernel's siw.
    FromSiw,
    /// InfiniBand on shared memory.
    IbShm,
    /// InfiniBand between two hosts, whose link is too small for its packets.
    IbVeth,
}

pub struct Pair {
    pub server: Site,
    pub client: Site,
}

impl Pair {
    /// Joins the two hosts by an interface with the server's and the client's `addresses`.
    pub fn add_veth(&self, name: &str, addresses: [(&str, &str); 2]) {
        let far = self.client.host.path().unwrap();
        self.server.host.run(&format!("ip link add {name} type veth peer name {name} netns {far}"));
        for (site, (address, address6)) in [&self.server, &self.client].into_iter().zip(addresses) {
            site.host.run(&format!(
                "ip address add {address}/24 dev {name}; ip address add {address6}/64 dev {name} nodad
                 ip link set {name} addrgenmode none up"
            ));
        }
        self.await_carrier(name);
    }

    /// Until the kernel has noticed the carrier, packets are dropped.
    pub fn await_carrier(&self, name: &str) {
        let line = format!("ip link show {name} | grep -q 'state UP'");
        for site in [&self.server, &self.client] {
            wait_until("the carrier", || site.host.start(&line).ends().success());
        }
    }

    pub fn with_options(&self, options: &str) -> Self {
        Pair {
            server: self.server.with_options(options),
            client: self.client.with_options(options),
        }
    }
}

/// A port that no other test uses, in case the test has no namespace of its own.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    loop {
        // Below the ephemeral range, and starting elsewhere in each run.
        let turn = u32::from(NEXT.fetch_add(1, Ordering::Relaxed));
        let port = 20000 + ((std::process::id() % 10 * 1000 + turn) % 10000) as u16;
        let address = ("127.0.0.1", port);
        if host::privileged()
            || TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok()
        {
            return port;
        }
    }
}

/// A host with only loopback, or without root a private fabric on the machine's loopback.
pub fn lone_site() -> Site {
    let site = Site::new(Host::new(), "127.0.0.1", "::1");
    if host::privileged() {
        return site;
    }
    let fabric = format!("tests-{}-{}", std::process::id(), free_port());
    site.with_options(&format!("--port 127.0.0.1 --fabric {fabric}"))
}

/// Two hosts, each with an `eth0` on one veth pair.
fn veth_pair() -> Pair {
    let server = Site::new(Host::new(), "198.51.100.1", "2001:db8::1");
    let client = Site::new(Host::new(), "198.51.100.2", "2001:db8::2");
    let pair = Pair { server, client };
    pair.add_veth("eth0", [&pair.server, &pair.client].map(|site| (site.address, site.address6)));
    pair
}

/// A client on the lab's host, and a server on the guest's rxe or siw.
fn to_guest(iwarp: bool) -> Pair {
    let (device, ours, theirs) = match iwarp {
        false => ("rxe0", "198.51.100.1", "198.51.100.11"),
        true => ("siw0", "203.0.113.1", "203.0.113.11"),
    };
    let guest = Site::new(lab::host(), theirs, "2001:db8:1::11");
    let client = Site::new(lab::host(), ours, "2001:db8:1::1");
    Pair { server: Site { guest_device: Some(device), ..guest }, client }
}

impl Link {
    pub const ALL: [Link; 12] = [
        Link::Shm,
        Link::Seccomp,
        Link::TwoUsers,
        Link::NoShm,
        Link::Veth,
        Link::ToRxe,
        Link::FromRxe,
        Link::Iwarp,
        Link::ToSiw,
        Link::FromSiw,
        Link::IbShm,
        Link::IbVeth,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Link::Shm => "shm",
            Link::Seccomp => "seccomp",
            Link::TwoUsers => "two_users",
            Link::NoShm => "no_shm",
            Link::Veth => "veth",
            Link::ToRxe => "to_rxe",
            Link::FromRxe => "from_rxe",
            Link::Iwarp => "iwarp",
            Link::ToSiw => "to_siw",
            Link::FromSiw => "from_siw",
            Link::IbShm => "ib_shm",
            Link::IbVeth => "ib_veth",
        }
    }

    pub fn has(self, feature: &str) -> bool {
        self.features().contains(&feature)
    }

    pub fn is_shared_memory(self) -> bool {
        matches!(self, Link::Shm | Link::Seccomp | Link::TwoUsers | Link::IbShm)
    }

    pub fn has_kernel_peer(self) -> bool {
        matches!(self, Link::ToRxe | Link::FromRxe | Link::ToSiw | Link::FromSiw)
    }

    pub fn is_iwarp(self) -> bool {
        matches!(self, Link::Iwarp | Link::ToSiw | Link::FromSiw)
    }

    pub fn is_infiniband(self) -> bool {
        matches!(self, Link::IbShm | Link::IbVeth)
    }

    /// What the link offers, in the words of the conformance suite.
    pub fn features(self) -> Vec<&'static str> {
        let (roce, siw) = (!self.is_iwarp(), self.is_iwarp() && self.has_kernel_peer());
        let offers = [
            ("manual uc ud rnr nak ib-cm send-imm", roce),
            ("iwarp", !roce),
            ("roce", roce && !self.is_infiniband()),
            ("infiniband", self.is_infiniband()),
            ("atomic write-imm", !siw),
            ("ipv6", !siw && host::privileged()),
            ("shm", self.is_shared_memory()),
            ("exact", !self.has_kernel_peer()),
            ("solo", matches!(self, Link::Shm | Link::Iwarp | Link::IbShm)),
            ("wire", self == Link::Veth),
        ];
        offers.into_iter().filter(|(_, has)| *has).flat_map(|(names, _)| names.split(' ')).collect()
    }

    fn needs(self) -> &'static [Need] {
        match self {
            Link::Shm | Link::IbShm => &[],
            Link::Seccomp => &[Need::Compiler],
            Link::TwoUsers | Link::NoShm | Link::Veth | Link::Iwarp | Link::IbVeth => &[Need::Root],
            Link::ToRxe | Link::FromRxe | Link::ToSiw | Link::FromSiw => &[Need::Lab],
        }
    }

    fn set_up(self) -> Pair {
        let both = |site: Site| Pair { server: site.clone(), client: site };
        let pair = match self {
            Link::Shm | Link::IbShm => both(lone_site()),
            Link::Seccomp => {
                let wrapper = stage::compile("deny-process-vm", "programs/deny_process_vm.c", "");
                both(Site { wrapper, ..lone_site() })
            }
            Link::TwoUsers => {
                let server = lone_site();
                Pair { client: Site { user: NOBODY - 1, ..server.clone() }, server }
            }
            Link::NoShm => both(lone_site().with_options("--no-shm")),
            Link::Veth | Link::Iwarp | Link::IbVeth => veth_pair(),
            Link::ToRxe | Link::ToSiw => to_guest(self.is_iwarp()),
            Link::FromRxe | Link::FromSiw => {
                let Pair { server, client } = to_guest(self.is_iwarp());
                Pair { server: client, client: server }
            }
        };
        match self {
            _ if self.is_iwarp() => pair.with_options("--transport iwarp"),
            _ if self.is_infiniband() => pair.with_options("--transport infiniband"),
            _ => pair,
        }
    }

    /// Adds the test `LINK::name`, which gets a fresh pair.
    pub fn add<'p>(
        self,
        plan: &'p mut Plan,
        name: &str,
        body: impl FnOnce(&Pair) + Send + 'static,
    ) -> &'p mut Test {
        plan.add(format!("{}::{name}", self.name()), move || body(&self.set_up()))
            .needs(self.needs())
    }
}
