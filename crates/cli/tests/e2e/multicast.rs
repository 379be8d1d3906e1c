//! mckey, judged by its receiver: the sender reports success whatever becomes of its datagrams.

use crate::clients::assert_mentions;
use crate::counters::crossing;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::Site;

fn mckey(site: &Site, role: &str) -> String {
    format!("stdbuf -oL mckey -m 239.1.1.1 -b {} -C 10 -S 100 {role}", site.address)
}

fn one_sender_one_receiver(link: Link, pair: &Pair) {
    let mgid = if link.is_infiniband() { "ff12:401b:ffff:1::f01:101" } else { "::ffff:239.1.1.1" };
    let mut receiver = pair.server.start(&mckey(&pair.server, "-c 2"));
    receiver.prints(&format!("joined dgid: {mgid}"));
    let [received, _] = all_succeed([receiver, pair.client.start(&mckey(&pair.client, "-s"))]);
    assert_mentions(&received, &["data transfers complete", "return status 0"]);
}

pub fn add_tests(plan: &mut Plan) {
    for link in [
        Link::Shm,
        Link::TwoUsers,
        Link::NoShm,
        Link::Veth,
        Link::ToRxe,
        Link::FromRxe,
        Link::IbShm,
        Link::IbVeth,
    ] {
        let sent = if link == Link::FromRxe { 0 } else { 10 };
        let body = move |pair: &Pair| {
            crossing(link, pair, sent, sent * 100, |it| one_sender_one_receiver(link, it))
        };
        link.add(plan, "multicast::mckey", body).needs(&[Need::Program("mckey")]);
    }
}
