//! Datagrams, groups and unreliable connections.

use std::net::IpAddr;

use softverbs::{
    CompletionQueue, ConnectOptions, ErrorKind, GRH_LEN, Qpn, QueuePairOptions, RemoteAccess, Work,
};

use super::{End, Rig, wait_until};

cases! {
    a_datagram_names_its_sender_and_can_be_answered(Ib),
    only_a_datagram_has_a_destination_and_each_needs_one(Ib),
    a_group_reaches_its_members(Multicast),
    a_member_leaves_once_and_can_be_dropped_without(Multicast),
    an_unreliable_connection_sends_and_writes(Ib),
}

const QKEY: u32 = 0x0b1b;

fn datagram(completions: &CompletionQueue) -> QueuePairOptions {
    QueuePairOptions::datagram(completions, QKEY)
}

fn a_datagram_names_its_sender_and_can_be_answered(rig: &Rig) {
    let [client, server] = rig.ends(datagram);
    let to = client.domain.create_destination(rig.address, server.qp.number(), QKEY).unwrap();
    [&client, &server].iter().for_each(|end| end.post_receive(GRH_LEN + 100));
    client.succeed(Work::send(client.buffer([3; 100])).to(&to));
    let received = server.next();
    let sender = received.sender().unwrap();
    assert_eq!((sender.queue_pair, sender.address), (client.qp.number(), Some(rig.address)));
    assert_eq!(received.received_len(), 100);

    let back = server.domain.create_destination(sender.address.unwrap(), sender.queue_pair, QKEY);
    let reply = Work::send(received.into_buffer().unwrap()).to(&back.unwrap());
    server.succeed(reply);
    assert_eq!(client.message(), [3; 100]);
}

fn only_a_datagram_has_a_destination_and_each_needs_one(rig: &Rig) {
    let (end, [connected, _server]) = (End::new(&rig.client, datagram), rig.pair());
    let to = connected.domain.create_destination(rig.address, Qpn(2), QKEY).unwrap();
    assert_eq!(end.refusal(Work::send_inline(b"lost")), ErrorKind::InvalidInput);
    assert_eq!(end.refusal(Work::send_inline(b"foreign").to(&to)), ErrorKind::InvalidInput);
    assert_eq!(connected.refusal(Work::send_inline(b"odd").to(&to)), ErrorKind::InvalidInput);
}

fn a_group_reaches_its_members(rig: &Rig) {
    let ([client, server], group) = (rig.ends(datagram), IpAddr::from([239, 9, 9, 9]));
    server.qp.join(group).unwrap();
    server.post_receive(GRH_LEN + 8);
    let to = client.domain.create_destination(group, Qpn::MULTICAST, QKEY).unwrap();
    client.succeed(Work::send_inline(b"all").to(&to));
    let received = server.next();
    assert_eq!(received.sender().unwrap().sent_to, Some(group));
    assert_eq!(&received.into_buffer().unwrap()[..], b"all");
}

fn a_member_leaves_once_and_can_be_dropped_without(rig: &Rig) {
    let (end, group) = (End::new(&rig.client, datagram), IpAddr::from([239, 9, 9, 8]));
    end.qp.join(group).unwrap();
    end.qp.leave(group).unwrap();
    assert_eq!(end.qp.leave(group).unwrap_err().kind(), ErrorKind::InvalidInput);
    let pool = end.domain.create_pool(1, 64).unwrap();
    end.qp.post(Work::receive(pool.take().unwrap())).unwrap();
    end.qp.join(group).unwrap();
    drop(end);
    assert_eq!(pool.available(), 1);
}

fn an_unreliable_connection_sends_and_writes(rig: &Rig) {
    let [client, server] = rig.ends(QueuePairOptions::unreliable);
    for (own, other) in [(&client, &server), (&server, &client)] {
        own.qp.connect_manually(&other.qp.endpoint().unwrap(), &ConnectOptions::new()).unwrap();
    }
    let region = server.domain.create_shared_region(4, RemoteAccess::ALL).unwrap();
    server.post_receive(8);
    client.succeed(Work::write_inline(b"data", region.remote()));
    client.succeed(Work::send_inline(b"done"));
    assert_eq!(server.message(), b"done");
    wait_until(|| region.to_vec() == b"data");
    assert_eq!(
        client.refusal(Work::read(client.buffer("x"), region.remote())),
        ErrorKind::InvalidInput
    );
}
