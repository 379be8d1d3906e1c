//! The targets for what programs ask about devices: by RDMA netlink, and by paths in sysfs.

use softverbs_engine::{Settings, devices};
use softverbs_netlink::Session;
use softverbs_sysfs::{Adapter, Resolved, Tree};

fn adapters() -> Vec<Adapter> {
    let fabric = format!("fuzz-{:x}", softverbs_os::random());
    let ports = vec!["127.0.0.1".parse().expect("an address")];
    let device = devices::create(Settings { fabric, ports, ..Settings::default() });
    Adapter::all(&[device.expect("a device on loopback")]).expect("its description")
}

thread_local! {
    static ADAPTERS: Vec<Adapter> = adapters();
    static TREE: Tree = ADAPTERS.with(|adapters| softverbs_sysfs::describe(adapters));
}

/// A datagram of requests. Each reply must be one whole message.
pub fn netlink(bytes: &[u8]) {
    let (explains_errors, caps_errors) = (bytes.len() & 4 != 0, bytes.len() & 8 != 0);
    let session = Session { port_id: 1, explains_errors, caps_errors };
    for reply in ADAPTERS.with(|adapters| softverbs_netlink::answer(bytes, &session, adapters)) {
        assert_eq!(reply[..4], (reply.len() as u32).to_ne_bytes());
    }
}

/// Each command, as a request and as a dump, for port 1 of device 0.
pub fn requests() -> Vec<Vec<u8>> {
    let pair = |first: u16, second: u16| [first, second].map(u16::to_ne_bytes).concat();
    let number = |kind, value: u32| [pair(8, kind), value.to_ne_bytes().into()].concat();
    let request = |command: u16, flags| {
        let header = [32_u32.to_ne_bytes().into(), pair(5 << 10 | command, flags), vec![0; 8]];
        [header.concat(), number(1, 0), number(3, 1)].concat()
    };
    (1..28).flat_map(|command| [0x5, 0x301].map(|flags| request(command, flags))).collect()
}

/// A path. What is found in the tree must be what the tree has there.
pub fn path(bytes: &[u8]) {
    TREE.with(|tree| {
        let path = format!("/sys/{}", String::from_utf8_lossy(bytes));
        if let Resolved::Ours { path, node: Some(node) } = softverbs_sysfs::resolve(tree, &path) {
            assert_eq!(tree.get(&path), Some(node));
        }
    });
}

pub fn paths() -> Vec<Vec<u8>> {
    let paths = [
        "class/infiniband/sv0/ports/1/../1/gids/0",
        "class/infiniband_verbs/uverbs0/device/infiniband/./sv0//node_guid",
        "../dev/infiniband/rdma_cm",
    ];
    paths.map(Vec::from).into()
}
