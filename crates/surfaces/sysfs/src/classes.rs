//! The devices' entries under `/sys/class` and `/dev/infiniband`.

use softverbs_engine::{GidEntry, Identity};

use crate::adapter::{Adapter, DeviceNode, grouped};
use crate::parent::add_parent;
use crate::ports::add_port;
use crate::tree::{Folder, Node, Tree};

const NODES: &str = "/dev/infiniband";
const VERBS_ABI: u32 = 6;

pub fn describe(adapters: &[Adapter]) -> Tree {
    let mut tree = Tree::default();
    tree.folder("/sys/class/infiniband");
    tree.folder("/sys/class/infiniband_verbs").file("abi_version", VERBS_ABI);
    tree.folder("/sys/class/infiniband_mad").file("abi_version", DeviceNode::MAD_ABI);
    let registry: Vec<_> = adapters.iter().flat_map(dat_entries).collect();
    tree.folder(NODES).file("dat.conf", registry.join("\n"));
    let cm = DeviceNode::rdma_cm();
    add_node(&mut tree, ("/sys/devices/virtual", "misc"), &cm).file("abi_version", cm.abi);

    for adapter in adapters {
        let parent = add_parent(&mut tree, adapter);
        add_device(&mut tree, &parent, adapter);
        let mut add = |class, node: &DeviceNode, (name, value): (&str, u32)| {
            let mut folder = add_node(&mut tree, (&parent, class), node);
            folder.link("device", &parent);
            folder.file("ibdev", adapter.name());
            folder.file(name, value);
        };
        let uverbs = adapter.uverbs();
        add("infiniband_verbs", &uverbs, ("abi_version", uverbs.abi));
        for (port, _) in adapter.numbered_ports() {
            for node in DeviceNode::management(adapters, adapter, port).iter().flatten() {
                add("infiniband_mad", node, ("port", port.into()));
            }
        }
    }
    tree
}

/// A device lies under its parent, and its class links to it.
fn add_member<'a>(
    tree: &'a mut Tree,
    (parent, class): (&str, &str),
    name: &str,
    uevent: String,
) -> Folder<'a> {
    let (path, class) = (format!("{parent}/{class}/{name}"), format!("/sys/class/{class}"));
    tree.link(&format!("{class}/{name}"), &path);
    let mut folder = tree.folder(path);
    folder.add_common(&class, uevent);
    folder
}

fn add_node<'a>(tree: &'a mut Tree, place: (&str, &str), node: &DeviceNode) -> Folder<'a> {
    let DeviceNode { name, major, minor, .. } = node;
    tree.add(&format!("{NODES}/{name}"), Node::Device);
    let uevent = format!("MAJOR={major}\nMINOR={minor}\nDEVNAME=infiniband/{name}\nDEVMODE=0666");
    let mut folder = add_member(tree, place, name, uevent);
    folder.file("dev", format_args!("{major}:{minor}"));
    folder
}

fn add_device(tree: &mut Tree, parent: &str, adapter: &Adapter) {
    let (name, guid) = (adapter.name(), grouped(&adapter.guid.to_be_bytes()));
    let Identity { fw_ver, board_id, hca_type, hw_ver, .. } = &adapter.settings.identity;
    let mut folder = add_member(tree, (parent, "infiniband"), name, format!("NAME={name}"));
    folder.link("device", parent);
    folder.file("node_type", if adapter.settings.is_iwarp() { "4: RNIC" } else { "1: CA" });
    folder.file("node_guid", &guid);
    folder.file("sys_image_guid", &guid);
    folder.file("node_desc", Adapter::description(&adapter.settings));
    folder.file("fw_ver", fw_ver);
    folder.file("board_id", board_id);
    folder.file("hca_type", hca_type);
    folder.file("hw_rev", format_args!("{hw_ver:x}"));
    // Linux's rxe names its interface here.
    let interface = adapter.ports.iter().find_map(Adapter::first_entry).map(|it| &*it.interface);
    folder.file("parent", interface.unwrap_or_default());
    for (number, port) in adapter.numbered_ports() {
        let folder = tree.folder(format!("{parent}/infiniband/{name}/ports/{number}"));
        add_port(folder, adapter, number, port);
    }
}

/// uDAPL's registry has a line for each port, with the provider that connects by rdma_cm.
fn dat_entries(adapter: &Adapter) -> impl Iterator<Item = String> {
    adapter.numbered_ports().filter_map(|(number, port)| {
        let GidEntry { gid, .. } = Adapter::first_entry(port)?;
        let (device, ip) = (adapter.name(), gid.ip());
        let name = if number == 1 { device.into() } else { format!("{device}-{number}") };
        Some(format!(r#"{name} u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "{ip} 0" """#))
    })
}
