//! The softverbs engine.

mod cm;
mod queues;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use softverbs_engine::verbs::{self, Access, Address, WindowType};
use softverbs_engine::wire::Key;
use softverbs_engine::{self as engine, AsyncEvent, Origin};
use softverbs_os::lock;

pub use self::cm::{Channel, Id};
pub use self::queues::{Queue, QueuePair, SharedQueue};
use super::Notice;
use crate::{
    Capabilities, DeviceInfo, Diagnosis, Error, ErrorKind, Event, PortInfo, Qpn, Result, Transport,
};

#[cold]
pub fn engine_error(error: engine::Error) -> Error {
    let kind = match error {
        engine::Error::Post(verbs::PostError::Full { .. }) => ErrorKind::QueueFull,
        engine::Error::Post(verbs::PostError::NotInIwarp) => ErrorKind::Unsupported,
        engine::Error::NoDevice(_) => ErrorKind::NotFound,
        _ => Error::os(std::io::Error::from_raw_os_error(error.errno())).kind(),
    };
    Error::new(kind, error.to_string())
}

fn port(device: &engine::Device, number: u8) -> Result<PortInfo> {
    let port = device.port(number).map_err(engine_error)?;
    let gids = (0..).zip(&port.gids).filter_map(|(index, it)| Some((it.as_ref()?.gid.ip(), index)));
    let (addresses, gid_indexes) = gids.unzip();
    Ok(PortInfo {
        number,
        active: port.active,
        mtu: port.mtu.bytes(),
        lid: port.infiniband.map_or(0, |own| own.lid.0),
        addresses,
        gid_indexes,
    })
}

fn describe(device: &engine::Device) -> Result<DeviceInfo> {
    Ok(DeviceInfo {
        name: device.name().into(),
        guid: device.guid(),
        transport: match device.settings().transport {
            engine::Transport::Roce => Transport::Roce,
            engine::Transport::Iwarp => Transport::Iwarp,
            engine::Transport::Infiniband => Transport::InfiniBand,
        },
        ports: (1..=device.port_count())
            .map(|number| port(device, number))
            .collect::<Result<_>>()?,
    })
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    engine::devices::all().map_err(engine_error)?.iter().map(|device| describe(device)).collect()
}

pub fn open(name: &str) -> Result<Device> {
    Device::of(&engine::devices::named(name).map_err(engine_error)?)
}

/// The queue pair behind each tag in the engine's events.
type Tags = Arc<Mutex<HashMap<u64, Qpn>>>;

pub struct Device {
    context: Arc<engine::Context>,
    tags: Tags,
}

impl Device {
    pub fn of(device: &Arc<engine::Device>) -> Result<Self> {
        Ok(Self { context: device.open().map_err(engine_error)?, tags: Tags::default() })
    }

    pub fn engine(&self) -> &engine::Device {
        self.context.device()
    }

    pub fn info(&self) -> Result<DeviceInfo> {
        self.engine().check_call(engine::Call::QueryDevice).map_err(engine_error)?;
        describe(self.context.device())
    }

    pub fn port(&self, number: u8) -> Result<PortInfo> {
        self.engine().check_call(engine::Call::QueryPort).map_err(engine_error)?;
        port(self.context.device(), number)
    }

    pub fn capabilities(&self) -> Result<Capabilities> {
        let settings = self.engine().settings();
        let (limits, is_roce) = (&settings.limits, !settings.is_iwarp());
        Ok(Capabilities {
            max_work: limits.max_qp_wr,
            max_segments: limits.max_sge,
            max_completions: limits.max_cqe,
            max_shared_receives: if limits.max_srq > 0 { limits.max_srq_wr } else { 0 },
            max_outgoing_reads: limits.max_qp_init_rd_atom,
            max_incoming_reads: limits.max_qp_rd_atom,
            atomics: limits.atomics && (is_roce || settings.iwarp.options.extensions),
            memory_windows: limits.max_mw > 0,
            multicast: is_roce && limits.max_mcast_grp > 0,
            service_ids: is_roce,
            alternate_paths: is_roce,
        })
    }

    pub fn create_domain(&self) -> Result<Domain> {
        Ok(Domain { pd: self.context.alloc_pd().map_err(engine_error)?, tags: self.tags.clone() })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.context.events().as_fd()
    }

    pub fn next_notice(&self) -> Option<Notice> {
        std::iter::from_fn(|| self.context.events().try_get()).find_map(|it| self.notice(it))
    }

    fn notice(&self, event: AsyncEvent) -> Option<Notice> {
        Some(Notice::Event(match event {
            AsyncEvent::Qp { tag, event } => {
                let number = *lock(&self.tags).get(&tag)?;
                let cause = self.engine().last_error_of(engine::wire::Qpn::new(number.0));
                return super::queue_pair_notice(number, event as u32, cause.map(Diagnosis::new));
            }
            AsyncEvent::CqOverrun { tag } => Event::CompletionQueueFailed(tag),
            AsyncEvent::SrqLimitReached { tag } => Event::ReceivesLow(tag),
            AsyncEvent::PortActive { port } => Event::PortUp(port),
            AsyncEvent::PortError { port } => Event::PortDown(port),
            AsyncEvent::SpeedChange { .. } => Event::SpeedChanged,
            AsyncEvent::DeviceFatal => Event::DeviceFailed,
            AsyncEvent::GidChange { port } | AsyncEvent::LidChange { port } => {
                Event::AddressesChanged(port)
            }
        }))
    }
}

pub struct Domain {
    pd: Arc<engine::Pd>,
    tags: Tags,
}

impl Domain {
    /// # Safety
    ///
    /// The memory must outlive the keys, and not be borrowed while work or a peer may use it.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
        is_ours: bool,
    ) -> Result<Region> {
        let origin = if is_ours { Origin::Library } else { Origin::Program };
        // SAFETY: the caller's promise.
        let mr = unsafe { self.pd.register(origin, (start, len), iova, access) }
            .map_err(engine_error)?;
        Ok(Region { key: mr.key(), mr: Some(mr) })
    }

    pub fn engine(&self) -> &Arc<engine::Pd> {
        &self.pd
    }

    pub fn create_window(&self) -> Result<Window> {
        self.pd.alloc_mw(WindowType::Two).map_err(engine_error)
    }

    pub fn create_address_handle(&self, address: &Address) -> Result<AddressHandle> {
        self.pd.create_ah(address).map_err(engine_error)
    }
}

pub struct Region {
    mr: Option<engine::Mr>,
    key: Key,
}

impl Region {
    pub fn keys(&self) -> [Key; 2] {
        [self.key; 2]
    }

    pub fn deregister(&mut self) -> Result<()> {
        self.mr = None;
        Ok(())
    }
}

pub type Window = engine::Mw;
pub type AddressHandle = engine::Ah;
