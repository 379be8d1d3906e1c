//! The folder of one port.

use softverbs_engine::wire::Lid;
use softverbs_engine::{PortAttr, PortCounts, Subnet};

use crate::adapter::{Adapter, grouped};
use crate::counters;
use crate::live::{Live, STATES};
use crate::tree::{Folder, Node};

pub(crate) fn add_port(mut folder: Folder<'_>, adapter: &Adapter, number: u8, port: &PortAttr) {
    let is_iwarp = adapter.settings.is_iwarp();
    let counters = counters::files(&PortCounts::default(), !is_iwarp).into_iter().map(|it| it.0);
    for name in counters.chain(STATES.map(String::from)) {
        folder.add(&name.clone(), Node::Live(Live { adapter: adapter.index, port: number, name }));
    }
    // The milliseconds for which Linux keeps a reading. We keep none.
    folder.file("hw_counters/lifespan", 0);
    let (settings, own) = (&adapter.settings, port.infiniband);
    folder.file("link_layer", own.map_or("Ethernet", |_| "InfiniBand"));
    folder.file("cap_mask", format_args!("{:#010x}", Adapter::port_capabilities(settings)));
    folder.file("lid", format_args!("{:#x}", own.map_or(0, |own| own.lid.0)));
    folder.file("lid_mask_count", own.map_or(0, |_| settings.subnet.lmc));
    folder.file("sm_lid", format_args!("{:#x}", own.map_or(0, |_| Lid::SM.0)));
    folder.file("sm_sl", Subnet::SM_SL);
    if own.is_some() {
        folder.file("has_smi", 1);
    }
    for (index, pkey) in settings.pkeys().iter().enumerate().filter(|_| !is_iwarp) {
        folder.file(&format!("pkeys/{index}"), format_args!("{pkey:#06x}"));
    }
    let gids = port.gid_table();
    for index in 0..port.gid_table_len() {
        let entry = gids.get(index).and_then(Option::as_ref);
        let [kind, interface] = ["types", "ndevs"].map(|name| format!("gid_attrs/{name}/{index}"));
        folder.file(&format!("gids/{index}"), grouped(&entry.map_or([0; 16], |it| it.gid.0)));
        match entry.map(|entry| is_iwarp || own.is_some() || entry.is_roce_v1) {
            Some(is_v1) => folder.file(&kind, if is_v1 { "IB/RoCE v1" } else { "RoCE v2" }),
            None => folder.add(&kind, Node::Failing(libc::EINVAL)),
        }
        match entry.filter(|_| own.is_none()) {
            Some(entry) => folder.file(&interface, &entry.interface),
            None => folder.add(&interface, Node::Failing(libc::EINVAL)),
        }
    }
}
