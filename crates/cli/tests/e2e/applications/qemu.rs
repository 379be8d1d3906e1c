//! Migrating a QEMU machine whose memory is full.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::{add, noise};
use crate::link::{Link, Pair, free_port};
use crate::plan::Plan;
use crate::process::{Process, wait_until};
use crate::site::{Listener, Site};
use crate::stage;

const QEMU: &str = "qemu-system-x86_64";
/// All of a 32 MiB machine above the first MiB, which has holes.
const START: usize = 1 << 20;
const SIZE: usize = 31 << 20;

/// A paused machine and its monitor.
struct Machine {
    process: Process,
    monitor: BufReader<UnixStream>,
}

impl Machine {
    fn start(site: &Site, socket: &Path, options: &str) -> Self {
        let mut process = site.start(&format!(
            "{QEMU} -accel tcg -m 32 -nodefaults -nic none -display none -S \
             -qmp unix:{},server=on,wait=off {options}",
            socket.display()
        ));
        let mut stream = None;
        process.reaches("opening its monitor", |_| {
            stream = UnixStream::connect(socket).ok();
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        let mut machine = Machine { process, monitor: BufReader::new(stream) };
        machine.execute("qmp_capabilities", json!({}));
        machine
    }

    fn send(&mut self, command: &str, arguments: Value) {
        let line = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        self.monitor.get_mut().write_all(line.as_bytes()).unwrap();
    }

    fn execute(&mut self, command: &str, arguments: Value) -> Value {
        self.send(command, arguments);
        for line in (&mut self.monitor).lines() {
            let mut message: Value = serde_json::from_str(&line.unwrap()).unwrap();
            assert!(message.get("error").is_none(), "{command}: {message}");
            if let Some(result) = message.get_mut("return") {
                return result.take();
            }
        }
        panic!("QEMU ended during {command}");
    }

    fn finish_migration(&mut self) {
        wait_until("the migration", || {
            let state = self.execute("query-migrate", json!({}));
            assert_ne!(state["status"], "failed", "{state}");
            state["status"] == "completed"
        });
    }

    fn quit(mut self) {
        self.send("quit", json!({}));
        self.process.succeeds();
    }
}

fn migration(pair: &Pair) {
    let scratch = stage::scratch();
    let [before, after, from, to] =
        ["before", "after", "from", "to"].map(|name| scratch.path().join(name));
    let memory = noise(SIZE, 1);
    fs::write(&before, &memory).unwrap();
    let port = free_port();
    let uri = format!("rdma:{}:{port}", pair.server.address);

    let mut target = Machine::start(&pair.server, &to, &format!("-incoming {uri}"));
    target.process.reaches("listening", |_| pair.server.has(Listener::RdmaCm(port)));
    let fill = format!("-device loader,file={},addr={START},force-raw=on", before.display());
    let mut source = Machine::start(&pair.client, &from, &fill);
    source.execute("migrate", json!({ "uri": uri }));
    source.finish_migration();
    target.finish_migration();
    target.execute("pmemsave", json!({ "val": START, "size": SIZE, "filename": after }));
    assert!(fs::read(after).unwrap() == memory, "the memory differs");
    source.quit();
    target.quit();
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        add(plan, link, ("qemu_migration", QEMU), (31, SIZE as u64), migration);
    }
}
