//! A stream outlives a port, and is reset by the loss of an adapter or a process.

use rustix::process::Signal;

use super::{Script, add, moved};
use crate::clients::assert_mentions;
use crate::counters::crossing;
use crate::link::{Link, Pair};
use crate::migration::{Cut, and_discover, with_two_ports};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed};

/// Waits for more blocks than the buffers on the way can have held.
fn advances(receiver: &mut Process) {
    let blocks = |receiver: &Process| receiver.output().lines().count();
    let mark = blocks(receiver) + 16;
    receiver.reaches("more blocks", |receiver| blocks(receiver) > mark);
}

/// `cut` takes a port away, by its number, for as long as the function that it is given runs.
fn survives(link: Link, pair: &Pair, cut: impl Fn(&Pair, usize, &mut dyn FnMut())) {
    let pair = moved(&with_two_ports(link, pair)).with_options("--failover");
    let [received, sent] = crossing(link, &pair, 100, 10 << 20, |pair| {
        let script = Script::new("sdp_stream.py");
        let [mut receiver, sender] = and_discover(pair, || script.stream(pair, 0));
        advances(&mut receiver);
        for port in [1, 2, 1, 2] {
            cut(pair, port, &mut || advances(&mut receiver));
        }
        sender.signal(Signal::TERM);
        all_succeed([receiver, sender])
    });
    assert_eq!(received.lines().last(), sent.lines().last());
}

fn is_reset(mut receiver: Process) {
    assert!(!receiver.ends().success());
    assert_mentions(&receiver.output(), &["block 0", "ConnectionResetError"]);
}

pub fn add_tests(plan: &mut Plan) {
    add(plan, Link::Shm, "a_stream_survives_its_port", |pair| {
        survives(Link::Shm, pair, |pair, port, meanwhile| {
            pair.server.start(&format!("softverbs link down {port}")).succeeds();
            meanwhile();
            pair.server.start(&format!("softverbs link up {port}")).succeeds();
        });
    });
    for (name, cut) in [("its_cable", Cut::Link), ("a_black_hole", Cut::BlackHole)] {
        add(plan, Link::Veth, &format!("a_stream_survives_{name}"), move |pair| {
            survives(Link::Veth, pair, |pair, port, meanwhile| {
                let interface = format!("eth{}", port - 1);
                cut.make(&pair.client, &interface);
                meanwhile();
                cut.mend(pair, &pair.client, &interface);
            });
        })
        .needs(&[Need::Program("nft")]);
    }
    for link in [Link::Shm, Link::Veth] {
        let faults = [
            ("the_receivers_adapter", ["--fault fatal=device,nth=20", ""]),
            ("an_adapter_that_has_acknowledged", ["--fault ack-and-die,nth=20", ""]),
            ("the_senders_adapter", ["", "--fault fatal=device,nth=20"]),
        ];
        for (name, faults) in faults {
            add(plan, link, &format!("losing_{name}_resets"), move |pair| {
                let Pair { server, client } = moved(pair);
                let (server, client) =
                    (server.with_options(faults[0]), client.with_options(faults[1]));
                let script = Script::new("sdp_stream.py");
                let [receiver, mut sender] = script.stream(&Pair { server, client }, 0);
                is_reset(receiver);
                assert!(!sender.ends().success());
                assert_mentions(&sender.output(), &["ConnectionResetError"]);
            });
        }
        add(plan, link, "killing_the_sender_resets", |pair| {
            let script = Script::new("sdp_stream.py");
            let [mut receiver, sender] = script.stream(&moved(pair), 0);
            advances(&mut receiver);
            sender.signal(Signal::KILL);
            is_reset(receiver);
        });
    }
}
