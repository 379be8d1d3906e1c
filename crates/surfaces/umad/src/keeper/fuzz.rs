//! The fuzz target: any calls on one open device, whose port gets back all that it sends.

use std::time::Duration;

use rustix::net::{SocketFlags, SocketType};
use softverbs_mad::{Address, Class, Layer, Mad, Method, Output};
use softverbs_os::{self as os, unix};

use super::client::Client;
use super::survey::Query;
use crate::call::Opening;
use crate::user_mad::*;

const REQUESTS: [u32; 4] = [REGISTER_AGENT, REGISTER_AGENT_2, UNREGISTER_AGENT, ENABLE_PKEY];

/// A call's first byte chooses one of the `ioctl` requests, or else `write`.
pub fn run<'a>(calls: impl Iterator<Item = &'a [u8]>) {
    let [socket, _program] =
        unix::pair(SocketType::SEQPACKET, SocketFlags::empty()).expect("a pair");
    let (mut client, mut layer, mut now) = (Client::new(socket), Layer::new(0), os::now());
    for call in calls {
        let _ = (serde_json::from_slice::<Query>(call), serde_json::from_slice::<Opening>(call));
        let [kind, _, bytes @ ..] = call else { continue };
        let _ = match REQUESTS.get(usize::from(*kind)) {
            Some(&request) => client.ioctl(&mut layer, request, &mut bytes.to_vec()),
            None => client.write(&mut layer, bytes),
        };
        now = now + Duration::from_millis(300);
        layer.on_timer(now);
        for _ in 0..10_000 {
            match layer.next_output() {
                Some(Output::Transmit { qpn, to, mad }) => {
                    layer.receive(Address { qpn: qpn.into(), ..to }, &mad, now);
                }
                Some(output) => client.take(&output),
                None => break,
            }
        }
        assert!(layer.next_output().is_none(), "two agents answer each other for ever");
    }
    client.unregister_all(&mut layer);
    assert_eq!(layer.deadline(), None);
}

/// A server of subnet administration with RMPP, and its own requests of one segment and of several.
pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let call = |kind: u8, bytes: &[u8]| [&[kind, 0], bytes].concat();
    let (mut old, mut new) = ([0; 28], [0; 40]);
    put(&mut old, 4, &[0xff; 16]);
    put(&mut old, 20, &[1, Class::ADMINISTRATION.0, 2, 0, 0, 0, 1]);
    put(&mut new, 4, &1_u32.to_ne_bytes());
    put(&mut new, 8, &[Class::ADMINISTRATION.0, 2]);
    put(&mut new, 16, &[0xff; 16]);
    new[36] = 1;
    let write = |header_len: usize, method, len: usize| {
        let mut bytes = vec![0; header_len];
        put(&mut bytes, 8, &500_u32.to_ne_bytes());
        bytes.extend(Mad::request(Class::ADMINISTRATION, method, 0x11, 0).0);
        bytes[header_len + 26] = (len > Mad::LEN).into();
        bytes.resize(header_len + len, 7);
        call(4, &bytes)
    };
    let session = |registration, header_len| {
        let writes = [(Method::GET, 256), (Method::GET_TABLE, 400), (Method::GET_RESPONSE, 256)];
        let writes = writes.map(|(method, len)| write(header_len, method, len));
        [&[registration], &writes[..], &[call(2, &[0; 4])]].concat()
    };
    let query = br#"{"lid":4,"interface":"eth0","detail":"Basic","change":[1,{"Clear":["a"]}]}"#;
    let opening = br#"{"variables":{"SOFTVERBS_LMC":"1"},"port":["sv0",1]}"#;
    vec![
        session(call(0, &old), OLD_HEADER_LEN),
        session(call(1, &new), HEADER_LEN),
        vec![query.into(), opening.into(), call(3, &[])],
    ]
}
