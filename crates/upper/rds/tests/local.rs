//! Sockets of one process, on loopback.

use softverbs_rds::{Buffer, Socket};

fn socket() -> Socket {
    Socket::bind(([127, 0, 0, 1], 0)).unwrap()
}

#[test]
fn senders_share_a_descriptor_for_each_receiver() {
    const SOCKETS: usize = 12;
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let sockets: Vec<_> = (0..SOCKETS).map(|_| socket()).collect();
    let before = descriptors();
    for to in &sockets {
        for from in &sockets {
            from.send_to(b"hello", to.local_address().unwrap()).unwrap();
            assert_eq!(Some(to.receive_message(&mut []).unwrap().from), from.local_address());
        }
    }
    // The other tests open a few meanwhile.
    assert!(descriptors() < before + 4 * SOCKETS);
}

#[test]
fn a_congested_port_gets_no_answer_to_a_ping() {
    let (full, other) = (socket(), socket());
    full.set_buffer_size(Buffer::Receive, 4000).unwrap();
    other.send_to(&[0; 5000], full.local_address().unwrap()).unwrap();
    full.send_to(b"", ([127, 0, 0, 1], 0)).unwrap();
    // The keeper deals with the ping before it answers this.
    full.cancel(([127, 0, 0, 1], 9)).unwrap();
    assert_eq!(full.receive_message(&mut []).unwrap().len, 5000);
    assert!(full.try_receive(&mut []).is_err());
}
