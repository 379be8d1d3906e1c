//! What the device's files say, in the kernel's formats.

use std::fmt::Display;
use std::sync::Arc;

use softverbs_engine::wire::roce::DEFAULT_PKEY;
use softverbs_engine::{Device, GidChoice, GidEntry, PortAttr};

use crate::errno::Result;

/// "SV" under the locally administered prefix. With a real vendor's id, programs would call that
/// vendor's library.
pub(crate) const VENDOR_ID: u32 = 0x02_5356;
pub(super) const CLASS: &str = "/sys/class/infiniband";
pub(super) const VERBS_CLASS: &str = "/sys/class/infiniband_verbs";
pub(super) const NODES: &str = "/dev/infiniband";

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Node {
    Folder,
    /// A file with this text and a newline.
    Text(String),
    Symlink(String),
}

/// Entries by their absolute paths. Their parents are implied.
pub(super) type Tree = Vec<(String, Node)>;

fn add_file(tree: &mut Tree, folder: &str, name: &str, text: impl Display) {
    tree.push((format!("{folder}/{name}"), Node::Text(text.to_string())));
}

fn add_link(tree: &mut Tree, path: String, target: &str) {
    tree.push((path, Node::Symlink(target.into())));
}

/// Hexadecimal in groups of four digits, as GUIDs and GIDs are written.
fn grouped(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

fn add_port(tree: &mut Tree, folder: &str, port: &PortAttr, gid_type: &str) {
    add_file(tree, folder, "state", if port.active { "4: ACTIVE" } else { "1: DOWN" });
    add_file(tree, folder, "phys_state", if port.active { "5: LinkUp" } else { "3: Disabled" });
    add_file(tree, folder, "link_layer", "Ethernet");
    add_file(tree, folder, "rate", "100 Gb/sec (4X EDR)");
    add_file(tree, folder, "lid", "0x0");
    add_file(tree, folder, "lid_mask_count", 0);
    add_file(tree, folder, "sm_lid", "0x0");
    add_file(tree, folder, "sm_sl", 0);
    add_file(tree, folder, "pkeys/0", format!("{DEFAULT_PKEY:#06x}"));
    for (index, entry) in port.gids.iter().enumerate() {
        let Some(entry) = entry else { continue };
        add_file(tree, folder, &format!("gids/{index}"), grouped(&entry.gid.0));
        add_file(tree, folder, &format!("gid_attrs/types/{index}"), gid_type);
        add_file(tree, folder, &format!("gid_attrs/ndevs/{index}"), &entry.interface);
    }
}

/// uDAPL's registry entry for a port: the provider that connects by rdma_cm.
fn dat_entry(device: &str, port: u8, first: &GidEntry) -> String {
    let name = if port == 1 { device.into() } else { format!("{device}-{port}") };
    let ip = first.gid.ip();
    format!(r#"{name} u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "{ip} 0" """#)
}

/// Returns the device's lines of uDAPL's registry.
fn add_device(tree: &mut Tree, index: usize, device: &Device) -> Result<Vec<String>> {
    let (name, guid) = (device.name(), grouped(&device.guid().to_be_bytes()));
    let folder = format!("{CLASS}/{name}");
    let uverbs = format!("{VERBS_CLASS}/uverbs{index}");
    let iwarp = device.settings().is_iwarp();
    let gid_type = if iwarp { "IB/RoCE v1" } else { "RoCE v2" };
    add_file(tree, &folder, "node_type", if iwarp { "4: RNIC" } else { "1: CA" });
    add_file(tree, &folder, "node_guid", &guid);
    add_file(tree, &folder, "sys_image_guid", &guid);
    add_file(tree, &folder, "node_desc", "softverbs");
    add_file(tree, &folder, "fw_ver", env!("CARGO_PKG_VERSION"));
    add_file(tree, &folder, "device/numa_node", -1);
    add_file(tree, &folder, "device/vendor", format!("{VENDOR_ID:#06x}"));
    add_file(tree, &uverbs, "ibdev", name);

    let mut registry = Vec::new();
    for number in 1..=device.port_count() {
        let port = device.port(number)?;
        add_port(tree, &format!("{folder}/ports/{number}"), &port, gid_type);
        // uDAPL cannot give a link-local address its scope.
        let is_link_local =
            |entry: &&GidEntry| GidChoice::like(entry.gid.ip()) == GidChoice::LinkLocal;
        if let Some(first) = port.gids.iter().flatten().min_by_key(is_link_local) {
            registry.push(dat_entry(name, number, first));
            let link = format!("{folder}/device/net/{}", first.interface);
            if !tree.iter().any(|(path, _)| *path == link) {
                add_link(tree, link, &format!("/sys/class/net/{}", first.interface));
            }
        }
    }
    add_link(tree, format!("{folder}/device/driver"), "../../../../bus/virtual/drivers/softverbs");
    add_link(tree, format!("{uverbs}/device"), &format!("../../infiniband/{name}/device"));
    tree.push(node(&format!("uverbs{index}")));
    Ok(registry)
}

/// Clients check only that it is a character device which they may read and write.
fn node(name: &str) -> (String, Node) {
    (format!("{NODES}/{name}"), Node::Symlink("/dev/null".into()))
}

pub(super) fn describe(devices: &[Arc<Device>]) -> Result<Tree> {
    let mut tree =
        vec![("/sys/bus/virtual/drivers/softverbs".into(), Node::Folder), node("rdma_cm")];
    let mut registry = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        registry.extend(add_device(&mut tree, index, device)?);
    }
    add_file(&mut tree, VERBS_CLASS, "abi_version", 6);
    add_file(&mut tree, NODES, "dat.conf", registry.join("\n"));
    Ok(tree)
}
