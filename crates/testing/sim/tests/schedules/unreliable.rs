//! UC and UD: messages may be lost, but what arrives is whole.

use fastrand::Rng;
use softverbs_proto::ib::Shape;
use softverbs_proto::verbs::{
    Address, Data, Destination, Opcode, Operation, QpAttr, QpType, Queue, Remote, SendFlags,
    SendRequest, Sge, Status,
};
use softverbs_sim::{
    ALL_RIGHTS, Faults, LOSSY, QKEY, World, attributes, for_each_seed, random_mtu, random_psn,
};
use softverbs_wire::roce::{Extra, GRH_LEN};

const MESSAGES: u32 = 12;

/// Posts message `number`, which carries that number. Returns its bytes and a Write's target.
fn post(rng: &mut Rng, world: &mut World, number: u32, longest: usize) -> (Vec<u8>, Sge) {
    let mut data = vec![0; if rng.u8(..8) == 0 { 0 } else { rng.usize(..=longest) }];
    rng.fill(&mut data);
    let target = world.nodes[1].machine.register(&vec![0; data.len()], rng.usize(..8), ALL_RIGHTS);
    let (sender, immediate) = (&mut world.nodes[0], Some(number));
    let operation = match sender.core.spec().kind {
        QpType::Ud => {
            let to =
                Destination { address: Address::default(), qpn: sender.peer_qpn(), qkey: QKEY };
            Operation::Datagram { to, immediate }
        }
        _ if rng.bool() => Operation::Send { immediate },
        _ => Operation::Write { to: Remote { addr: target.addr, rkey: target.lkey }, immediate },
    };
    let source = [sender.machine.register(&data, rng.usize(..8), ALL_RIGHTS)];
    let (wr_id, flags) = (number.into(), SendFlags::SIGNALED);
    sender
        .post_send(&SendRequest { wr_id, operation, flags, data: Data::Registered(&source) })
        .unwrap();
    (data, target)
}

/// Sends messages, checks those that arrive, and returns their numbers.
fn arrivals(rng: &mut Rng, kind: QpType, shape: Shape, faults: Faults) -> Vec<u32> {
    let mut world = World::new(rng, 1, kind, shape, faults);
    let (path_mtu, psn) = (random_mtu(rng), random_psn(rng));
    for node in &mut world.nodes {
        node.connect(&QpAttr { path_mtu, sq_psn: psn, rq_psn: psn, ..attributes() });
    }
    let mtu = path_mtu.bytes() as usize;
    let (skip, longest) = if kind == QpType::Ud { (GRH_LEN, mtu) } else { (0, 3 * mtu) };
    let receiver = &mut world.nodes[1];
    let receive = |wr_id| {
        let buffer = receiver.machine.register(&vec![0; skip + longest], 0, ALL_RIGHTS);
        receiver.post_recv(u64::from(wr_id), &[buffer]);
        buffer
    };
    let receives: Vec<_> = (0..MESSAGES).map(receive).collect();
    let sent: Vec<_> = (0..MESSAGES).map(|number| post(rng, &mut world, number, longest)).collect();
    world.settle();
    for number in 0..MESSAGES {
        let completion = world.nodes[0].machine.poll(Queue::Send).unwrap();
        assert_eq!((completion.wr_id, completion.status), (number.into(), Status::Success));
    }
    let (machine, mut numbers) = (&mut world.nodes[1].machine, Vec::new());
    while let Some(completion) = machine.poll(Queue::Receive) {
        assert_eq!((completion.wr_id, completion.status), (numbers.len() as u64, Status::Success));
        let Extra::Immediate(number) = completion.extra else { panic!("no immediate data") };
        let (data, target) = &sent[number as usize];
        assert_eq!(completion.byte_len as usize, skip + data.len());
        let place =
            if completion.opcode == Opcode::Receive { receives[numbers.len()] } else { *target };
        assert!(
            machine.contents(&[place])[skip..].starts_with(data),
            "message {number} is damaged"
        );
        numbers.push(number);
    }
    numbers
}

fn random_kind(rng: &mut Rng) -> QpType {
    if rng.bool() { QpType::Uc } else { QpType::Ud }
}

#[test]
fn whatever_arrives_is_whole() {
    let mut arrived = 0;
    for_each_seed(800, |rng| {
        let (kind, faults) = (random_kind(rng), Faults::random(rng));
        arrived += arrivals(rng, kind, LOSSY, faults).len();
    });
    assert!(arrived > 0);
}

/// UC takes a new message at any PSN, so its order is only as good as the network's.
#[test]
fn losses_leave_uc_in_order() {
    for_each_seed(400, |rng| {
        let faults = Faults { duplication: 0.0, reordering: 0.0, ..Faults::random(rng) };
        assert!(arrivals(rng, QpType::Uc, LOSSY, faults).is_sorted_by(|a, b| a < b));
    });
}

#[test]
fn a_slow_link_loses_nothing() {
    for_each_seed(400, |rng| {
        let (kind, faults) = (random_kind(rng), Faults::slow(rng));
        let shape = if rng.bool() { LOSSY } else { Shape::Lossless { burst: 8192 } };
        assert!(arrivals(rng, kind, shape, faults).into_iter().eq(0..MESSAGES));
    });
}
