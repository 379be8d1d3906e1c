//! The fuzz target: any bytes, as each of a cluster's messages and as the name of a cable.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::folder::Description;
use crate::layout::Layout;
use crate::message::{JobSpec, Reply, ToInit, ToSupervisor};

/// What is understood must be understood alike when it is passed on.
fn parse<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let encode = |message: &T| serde_json::to_vec(message).expect("a message can be written");
    let message = serde_json::from_slice(bytes).ok()?;
    let again = serde_json::from_slice(&encode(&message)).expect("a written message can be read");
    assert_eq!(encode(&message), encode(&again));
    Some(message)
}

pub fn run(bytes: &[u8]) {
    let _ = (parse::<ToSupervisor>(bytes), parse::<ToInit>(bytes), parse::<JobSpec>(bytes));
    if let Some(Err(error)) = parse::<Reply>(bytes) {
        let _ = error.to_string();
    }
    let usual = Layout { hosts: 12, rails: 2, mtu: 9000 };
    let described = parse::<Description>(bytes).map(|it| (it.layout, it.name.unwrap_or_default()));
    let (layout, name) = described.unwrap_or((usual, String::from_utf8_lossy(bytes).into()));
    if let Ok((host, rails)) = layout.cables(&name) {
        assert!(layout.hosts().any(|it| it == host));
        assert!(rails.iter().all(|rail| layout.rails().any(|it| it == *rail)));
    }
}

pub const SEEDS: &[&str] = &[
    r#"{"Link":{"host":2,"rails":[1,2],"up":false}}"#,
    r#"{"Kill":3}"#,
    r#""Stop""#,
    r#"{"Signal":15}"#,
    r#"{"Ok":null}"#,
    r#"{"Err":{"System":{"action":"listen","reason":"no room","errno":28}}}"#,
    r#"{"Err":{"Exec":2}}"#,
    r#"{"command":[{"Unix":[108,115]}],"variables":[[{"Unix":[65]},{"Unix":[255]}]],
        "session":{"Own":{"on_hangup":1}},"folder":{"Unix":[47]},"umask":18,"ignored_signals":[13]}"#,
    r#"{"name":"node2/eth1","layout":{"hosts":3,"rails":2,"mtu":9000},"keeps_counters":true,
        "default_variables":[["A","b"]],"replaced_variables":["C"]}"#,
    "node12-eth1/2",
    "198.18.2.12",
];
