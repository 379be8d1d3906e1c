//! The folder of one port.

use softverbs_engine::limits::GID_TABLE_LEN;
use softverbs_engine::wire::roce::DEFAULT_PKEY;
use softverbs_engine::{PortAttr, PortCounts};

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
    folder.file("link_layer", "Ethernet");
    folder.file("cap_mask", format_args!("{:#010x}", Adapter::PORT_CAPABILITIES));
    folder.file("lid", "0x0");
    folder.file("lid_mask_count", 0);
    folder.file("sm_lid", "0x0");
    folder.file("sm_sl", 0);
    if !is_iwarp {
        folder.file("pkeys/0", format_args!("{DEFAULT_PKEY:#06x}"));
    }
    for index in 0..GID_TABLE_LEN {
        let entry = port.gids.get(index).and_then(Option::as_ref);
        let [kind, interface] = ["types", "ndevs"].map(|name| format!("gid_attrs/{name}/{index}"));
        folder.file(&format!("gids/{index}"), grouped(&entry.map_or([0; 16], |it| it.gid.0)));
        if let Some(entry) = entry {
            folder.file(&kind, if is_iwarp || entry.is_roce_v1 { "IB/RoCE v1" } else { "RoCE v2" });
            folder.file(&interface, &entry.interface);
        } else {
            folder.add(&kind, Node::Failing(libc::EINVAL));
            folder.add(&interface, Node::Failing(libc::EINVAL));
        }
    }
}
