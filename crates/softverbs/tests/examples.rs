//! Runs the examples, which `cargo test` builds beside this test.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use softverbs::Fabric;

fn example(fabric: &Fabric, name: &str, arguments: &[&str]) -> Command {
    let this = std::env::current_exe().unwrap();
    let program: PathBuf = this.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(program.exists(), "build the examples first: cargo test -p softverbs --no-run");
    let mut command = Command::new("timeout");
    command.arg("60").arg(program).args(arguments).stdout(Stdio::piped());
    command.env("SOFTVERBS_FABRIC", fabric.name()).env("SOFTVERBS_PORT", "127.0.0.1");
    command
}

#[track_caller]
fn output(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// An example that listens, and its address.
struct Server(Child, String);

impl Server {
    fn start(mut command: Command) -> Self {
        let mut server = Self(command.spawn().unwrap(), String::new());
        let line = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next();
        server.1 = line.unwrap().unwrap().strip_prefix("listening on ").unwrap().into();
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // `timeout` passes this on.
            let pid = rustix::process::Pid::from_child(&self.0);
            rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
            self.0.wait().unwrap();
        }
    }
}

#[test]
fn hello() {
    let said = output(example(&Fabric::new().unwrap(), "hello", &[]));
    assert_eq!(said, "sv0 received \"hello, RDMA\"\n");
}

#[test]
fn copy() {
    let (fabric, folder) = (Fabric::new().unwrap(), tempfile::tempdir().unwrap());
    for len in [0, 20_000_001] {
        let [from, to] =
            ["from", "to"].map(|name| format!("{}/{name}{len}", folder.path().display()));
        let mut data = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut data);
        std::fs::write(&from, &data).unwrap();
        let mut server = Server::start(example(&fabric, "copy", &["receive", "127.0.0.1:0", &to]));
        let said = output(example(&fabric, "copy", &["send", &server.1, &from]));
        assert_eq!(said, format!("sent {len} bytes\n"));
        assert!(server.0.wait().unwrap().success());
        assert!(std::fs::read(to).unwrap() == data);
    }
}

#[test]
fn key_value() {
    let fabric = Fabric::new().unwrap();
    let serve = ["serve", "127.0.0.1:0", "apple=red", "lime=green", "a=1", "h=2"];
    let server = Server::start(example(&fabric, "key_value", &serve));
    for _ in 0..2 {
        let said = output(example(&fabric, "key_value", &["get", &server.1, "lime", "plum", "h"]));
        assert_eq!(said, "lime: green\nplum: not found\nh: 2\n");
    }
}

#[test]
fn echo() {
    let fabric = Fabric::new().unwrap();
    let server = Server::start(example(&fabric, "echo", &["serve", "127.0.0.1:0"]));
    std::thread::scope(|scope| {
        for word in ["one", "two", "three"] {
            let client = example(&fabric, "echo", &["say", &server.1, word, "and", word]);
            scope.spawn(move || assert_eq!(output(client), format!("{word}\nand\n{word}\n")));
        }
    });
}

#[test]
fn failover() {
    let said = output(example(&Fabric::new().unwrap(), "failover", &[]));
    assert_eq!(said.matches("the connection moved").count(), 4);
}
