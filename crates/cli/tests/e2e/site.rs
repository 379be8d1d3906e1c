//! A place to run RDMA programs: a host, a user and a stack.

use std::sync::Arc;

use crate::host::Host;
use crate::process::Process;
use crate::{lab, stage};

pub const NOBODY: u32 = 65534;

/// What a server waits on.
#[derive(Clone, Copy)]
pub enum Listener {
    Tcp(u16),
    RdmaCm(u16),
}

#[derive(Clone)]
pub struct Site {
    pub host: Arc<Host>,
    pub address: &'static str,
    pub address6: &'static str,
    /// The kernel's device in the lab's guest, which then takes the place of softverbs.
    pub guest_device: Option<&'static str>,
    pub user: u32,
    /// The bytes that programs may lock. By default it is what an ordinary container allows.
    pub memlock: u64,
    /// A command that `softverbs` runs under.
    pub wrapper: &'static str,
    /// A library in the stage's folder that programs start with.
    pub preload: Option<&'static str>,
    /// The options of `softverbs run`.
    pub options: String,
}

impl Site {
    pub fn new(host: Arc<Host>, address: &'static str, address6: &'static str) -> Self {
        Site {
            host,
            address,
            address6,
            guest_device: None,
            user: NOBODY,
            memlock: 64 << 10,
            wrapper: "",
            preload: None,
            options: std::env::var("SOFTVERBS_TEST_OPTIONS").unwrap_or_default(),
        }
    }

    pub fn with_options(&self, options: &str) -> Self {
        Site { options: format!("{} {options}", self.options), ..self.clone() }
    }

    pub fn device(&self) -> &'static str {
        self.guest_device.unwrap_or("sv0")
    }

    pub fn is_siw(&self) -> bool {
        self.guest_device == Some("siw0")
    }

    /// The GID index of `address`.
    pub fn gid_index(&self) -> u8 {
        self.guest_device.is_some().into()
    }

    /// Starts a program. `line` is split at spaces.
    pub fn start(&self, line: &str) -> Process {
        if self.guest_device.is_some() {
            return lab::start(line);
        }
        let line = format!("{} softverbs run {} -- {line}", self.wrapper, self.options);
        let words: Vec<_> = line.split_whitespace().collect();
        let mut command = self.host.command(Some(self.user));
        command.env("XDG_CACHE_HOME", stage::folder());
        command.envs(self.preload.map(|name| ("LD_PRELOAD", stage::folder().join(name))));
        command.args(["prlimit", &format!("--memlock={}", self.memlock), "--core=0"]).args(&words);
        Process::start(format!("[{}] {}", self.address, words.join(" ")), &mut command)
    }

    /// Starts a server and waits until it listens.
    #[track_caller]
    pub fn serve(&self, line: &str, listener: Listener) -> Process {
        let mut server = self.start(line);
        server.reaches("listening", |_| self.has(listener));
        if matches!(listener, Listener::RdmaCm(_)) {
            // The name appears on binding, a moment before the server listens and then blocks.
            server.reaches("waiting for a request", Process::is_asleep);
        }
        server
    }

    /// For a server that names its TCP port before it listens there: with no refusal, the client's
    /// SYN is repeated until there is a listener. This takes nft and a namespace.
    pub fn withhold_refusals(&self) {
        self.host.run(
            "nft 'table inet late { chain out { type filter hook output priority 0; \
                  tcp sequence 0 tcp flags rst drop; }; }'",
        );
    }

    pub fn has(&self, listener: Listener) -> bool {
        let in_guest = |line: String| lab::start(&line).ends().success();
        match (listener, self.guest_device) {
            (Listener::Tcp(port), None) => self.host.open_ports("tcp").contains(&port),
            (Listener::RdmaCm(port), None) => {
                self.host.unix_listeners().iter().any(|name| name.ends_with(&format!(":{port}")))
                    || self.has(Listener::Tcp(port))
            }
            (Listener::Tcp(port), Some(_)) => in_guest(format!("ss -ltn | grep -q ':{port} '")),
            (Listener::RdmaCm(port), Some(_)) => {
                in_guest(format!("rdma resource show cm_id | grep -q 'LISTEN.*:{port} '"))
            }
        }
    }
}
