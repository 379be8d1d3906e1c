//! The device that an RDMA device belongs to: a PCI function, or one on a bus of our own.

use std::collections::BTreeSet;

use softverbs_engine::{Identity, PciAddress};

use crate::adapter::Adapter;
use crate::resolve::real_folder;
use crate::tree::{Folder, Node, Tree, really_exists};

/// The class of an Ethernet controller.
const PCI_CLASS: u32 = 0x02_0000;
/// Mellanox reports its IEEE id through the verbs, where most vendors report their PCI id.
const MELLANOX: (u32, u32) = (0x02c9, 0x15b3);

/// Returns its path.
pub(crate) fn add_parent(tree: &mut Tree, adapter: &Adapter) -> String {
    let identity = &adapter.settings.identity;
    let (bus, name, path) = match identity.pci_address {
        Some(address @ PciAddress { domain, bus, .. }) => (
            "pci",
            address.to_string(),
            format!("/sys/devices/pci{domain:04x}:{bus:02x}/{address}"),
        ),
        // NCCL takes devices whose paths differ only in the last character for ports of one adapter.
        None => {
            let name = format!("{}.adapter", adapter.name());
            ("softverbs", name.clone(), format!("/sys/devices/virtual/softverbs/{name}"))
        }
    };
    let (bus, driver) = (format!("/sys/bus/{bus}"), format!("/sys/bus/{bus}/drivers/softverbs"));
    tree.link(&format!("{bus}/devices/{name}"), &path);
    tree.folder(&driver).link(&name, &path);

    let mut folder = tree.folder(&path);
    folder.link("driver", &driver);
    folder.file("numa_node", identity.numa_node.map_or(-1, i64::from));
    let processors = processors_of(identity.numa_node);
    folder.file("local_cpus", as_mask(&processors));
    folder.file("local_cpulist", processors);
    match identity.pci_address {
        Some(address) => add_pci_function(&mut folder, identity, address),
        None => {
            folder.add_common(&bus, "DRIVER=softverbs");
            folder.file("vendor", format_args!("{:#06x}", identity.vendor_id));
            folder.file("device", format_args!("{:#06x}", identity.vendor_part_id));
        }
    }
    let entries = adapter.ports.iter().filter_map(Adapter::first_entry);
    for interface in entries.map(|entry| &entry.interface).collect::<BTreeSet<_>>() {
        link_interface(tree, interface, &path, adapter);
    }
    path
}

fn add_pci_function(folder: &mut Folder<'_>, identity: &Identity, address: PciAddress) {
    let vendor = if identity.vendor_id == MELLANOX.0 { MELLANOX.1 } else { identity.vendor_id };
    let (vendor, device, revision) =
        (vendor as u16, identity.vendor_part_id as u16, identity.hw_ver as u8);
    let id = format!("{vendor:04X}:{device:04X}");
    let alias = format!("pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd{device:08X}bc02sc00i00");
    let uevent = format!(
        "DRIVER=softverbs\nPCI_CLASS={PCI_CLASS:X}\nPCI_ID={id}\nPCI_SUBSYS_ID={id}\n\
         PCI_SLOT_NAME={address}\nMODALIAS={alias}"
    );
    folder.add_common("/sys/bus/pci", uevent);
    folder.file("modalias", alias);
    for prefix in ["", "subsystem_"] {
        folder.file(&format!("{prefix}vendor"), format_args!("{vendor:#06x}"));
        folder.file(&format!("{prefix}device"), format_args!("{device:#06x}"));
    }
    folder.file("class", format_args!("{PCI_CLASS:#08x}"));
    folder.file("revision", format_args!("{revision:#04x}"));
    folder.file("enable", 1);
    folder.file("irq", 0);
    // Programs take the lesser of this and the port's rate, so the slot is the fastest in use.
    for which in ["current", "max"] {
        folder.file(&format!("{which}_link_speed"), "32.0 GT/s PCIe");
        folder.file(&format!("{which}_link_width"), 16);
    }
    let no_region = format!("{0:#018x} {0:#018x} {0:#018x}", 0);
    folder.file("resource", vec![no_region; 7].join("\n"));
    // The header of its configuration space, which is all that an ordinary user may read.
    let ids = [vendor.to_le_bytes(), device.to_le_bytes()].concat();
    let mut config = vec![0; 64];
    config[..4].copy_from_slice(&ids);
    config[8..12].copy_from_slice(&(PCI_CLASS << 8 | u32::from(revision)).to_le_bytes());
    config[0x2c..0x30].copy_from_slice(&ids);
    folder.add("config", Node::File(config));
}

/// An adapter's interface and its RDMA device have one parent, through which each finds the other.
fn link_interface(tree: &mut Tree, interface: &str, parent: &str, adapter: &Adapter) {
    let folder = real_folder(&format!("/sys/class/net/{interface}"));
    tree.add(&format!("{parent}/net/{interface}"), Node::Symlink(folder.clone()));
    let link = format!("{folder}/device");
    let other = match tree.get(&link) {
        None if !really_exists(&link) => return tree.link(&link, parent),
        // The interface keeps the parent that it has, which gains the device.
        _ => match crate::resolve(tree, &format!("{link}/")) {
            crate::Resolved::Real { path, .. } | crate::Resolved::Ours { path, .. } => path,
        },
    };
    // A cluster's host really has the link.
    if other == parent {
        return tree.link(&link, parent);
    }
    for (class, name) in
        [("infiniband", adapter.name()), ("infiniband_verbs", &adapter.uverbs().name)]
    {
        tree.folder(format!("{other}/{class}")).link(name, &format!("{parent}/{class}/{name}"));
    }
}

/// A list such as `0-3,8`. A node that the machine lacks has all processors.
fn processors_of(node: Option<u32>) -> String {
    let of_node = node.map(|node| format!("/sys/devices/system/node/node{node}/cpulist"));
    let files = of_node.into_iter().chain(["/sys/devices/system/cpu/online".into()]);
    let list = files.filter_map(|file| std::fs::read_to_string(file).ok()).next();
    list.map_or("0".into(), |list| list.trim().into())
}

/// The list as words of 32 bits, the highest first.
fn as_mask(list: &str) -> String {
    let mut words = vec![0_u32];
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (Ok(first), Ok(last)) = (first.parse::<u16>(), last.parse()) else { continue };
        for processor in (first..=last).map(usize::from) {
            words.resize(words.len().max(processor / 32 + 1), 0);
            words[processor / 32] |= 1 << (processor % 32);
        }
    }
    words.iter().rev().map(|word| format!("{word:08x}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_processors_becomes_a_mask() {
        assert_eq!(super::as_mask("0-3,8,33"), "00000002,0000010f");
    }
}
