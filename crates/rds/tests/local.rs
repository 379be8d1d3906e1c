//! Sockets of one process, on loopback.

use softverbs_rds::Socket;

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
