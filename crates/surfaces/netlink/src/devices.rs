//! Devices, their ports and their character devices, and the subsystem as a whole.

use softverbs_engine::Transport;
use softverbs_engine::wire::Lid;
use softverbs_sys::{IBV_NODE_CA, IBV_NODE_RNIC, IBV_PORT_ACTIVE, IBV_PORT_DOWN};
use softverbs_sysfs::{Adapter, DeviceNode};

use crate::attributes::{Attr, Attributes};
use crate::request::{Refusal, Reply, Request, about};

/// No provider of libibverbs takes a device with this id for its own.
const UNKNOWN_DRIVER: u32 = 0;

pub(crate) fn devices(request: &Request<'_>) -> Reply {
    let describe = |adapter: &Adapter| {
        let settings = &adapter.settings;
        let (kind, protocol) = match settings.transport {
            Transport::Roce => (IBV_NODE_CA, "roce"),
            Transport::Iwarp => (IBV_NODE_RNIC, "iw"),
            Transport::Infiniband => (IBV_NODE_CA, "ib"),
        };
        about(adapter)
            .with(Attr::PortIndex, adapter.ports.len() as u32)
            .with(Attr::CapFlags, u64::from(Adapter::capabilities(settings)))
            .with_some(
                Attr::FwVersion,
                Some(&*settings.identity.fw_ver).filter(|it| !it.is_empty()),
            )
            .with(Attr::NodeGuid, adapter.guid)
            .with(Attr::SysImageGuid, adapter.guid)
            .with(Attr::DevNodeType, kind as u8)
            .with(Attr::DevDim, 0_u8)
            .with(Attr::NameAssignType, 0_u8)
            .with(Attr::DevProtocol, protocol)
    };
    Ok(request.adapters()?.iter().map(describe).collect())
}

pub(crate) fn ports(request: &Request<'_>) -> Reply {
    let adapter = request.adapter()?;
    let only = if request.is_dump { None } else { Some(request.port()?) };
    let ports = adapter.numbered_ports().filter(|(number, _)| only.is_none_or(|it| it == *number));
    let described = ports.map(|(number, port)| {
        let (settings, own) = (&adapter.settings, port.infiniband);
        let state = if port.active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN };
        let entry = Adapter::first_entry(port).filter(|_| own.is_none());
        about(adapter)
            .with(Attr::PortIndex, u32::from(number))
            .with_some(Attr::CapFlags, own.map(|_| u64::from(Adapter::port_capabilities(settings))))
            .with_some(Attr::SubnetPrefix, own.map(|_| settings.subnet.prefix))
            .with_some(Attr::Lid, own.map(|own| u32::from(own.lid.0)))
            .with_some(Attr::SmLid, own.map(|_| u32::from(Lid::SM.0)))
            .with_some(Attr::Lmc, own.map(|_| settings.subnet.lmc))
            .with(Attr::PortState, state as u8)
            .with(Attr::PortPhysState, Adapter::physical_state(port).0)
            .with_some(Attr::NdevIndex, entry.map(|it| it.ifindex))
            .with_some(Attr::NdevName, entry.map(|it| &*it.interface))
    });
    Ok(described.collect())
}

/// Each network namespace sees the devices, and a fork does not part a region from its pages.
pub(crate) fn system() -> Reply {
    let modes = Attributes::default()
        .with(Attr::SysNetnsMode, 1_u8)
        .with(Attr::SysPrivilegedQkeyMode, 0_u8)
        .with(Attr::SysMonitorMode, 0_u8)
        .with(Attr::SysCopyOnFork, 1_u8);
    Ok(vec![modes])
}

pub(crate) fn character_device(request: &Request<'_>) -> Reply {
    const ABSENT: Refusal = Refusal(libc::ENOENT, "there is no such character device");
    let kind = request.bytes(Attr::ChardevType).ok_or(Refusal(libc::EINVAL, "no type is given"))?;
    let of_port = || {
        let nodes = DeviceNode::management(request.adapters, request.adapter()?, request.port()?);
        nodes.ok_or(ABSENT)
    };
    let (DeviceNode { name, major, minor, abi }, driver) = match kind.split(|&it| it == 0).next() {
        Some(b"uverbs") => (request.adapter()?.uverbs(), Some(UNKNOWN_DRIVER)),
        Some(b"rdma_cm") => (DeviceNode::rdma_cm(), None),
        Some(b"umad") => (of_port()?[0].clone(), None),
        Some(b"issm") => (of_port()?[1].clone(), None),
        _ => return Err(ABSENT),
    };
    let described = Attributes::default()
        .with_some(Attr::UverbsDriverId, driver)
        .with(Attr::Chardev, libc::makedev(major, minor))
        .with(Attr::ChardevAbi, u64::from(abi))
        .with(Attr::ChardevName, &*name);
    Ok(vec![described])
}
