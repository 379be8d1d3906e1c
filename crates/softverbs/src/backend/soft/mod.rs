//! The softverbs engine.

mod cm;
mod queues;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use softverbs_engine::guest::lock;
use softverbs_engine::verbs::{self, Access, Address, WindowType};
use softverbs_engine::wire::Key;
use softverbs_engine::{self as engine, AsyncEvent, limits};

pub use self::cm::{Channel, Id, IdKey};
pub use self::queues::{Queue, QueuePair, Receiver, SendBatch, SharedQueue};
use super::Notice;
use crate::{Capabilities, DeviceInfo, Error, ErrorKind, Event, PortInfo, Qpn, Result, Transport};

#[cold]
pub fn engine_error(error: engine::Error) -> Error {
    let kind = match error {
        engine::Error::Post(verbs::PostError::Full { .. }) => ErrorKind::QueueFull,
        engine::Error::Post(verbs::PostError::NotInIwarp) => ErrorKind::Unsupported,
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
        lid: 0,
        addresses,
        gid_indexes,
    })
}

fn describe(device: &engine::Device) -> Result<DeviceInfo> {
    Ok(DeviceInfo {
        name: device.name().into(),
        guid: device.guid(),
        transport: if device.settings().is_iwarp() { Transport::Iwarp } else { Transport::Roce },
        ports: (1..=device.port_count())
            .map(|number| port(device, number))
            .collect::<Result<_>>()?,
    })
}

pub fn list() -> Result<Vec<DeviceInfo>> {
    Ok(vec![describe(&*engine::Device::shared().map_err(engine_error)?)?])
}

/// The queue pair behind each tag in the engine's events.
type Tags = Arc<Mutex<HashMap<u64, Qpn>>>;

pub struct Device {
    context: Arc<engine::Context>,
    tags: Tags,
}

impl Device {
    pub fn open(name: &str) -> Result<Self> {
        let device = engine::Device::shared().map_err(engine_error)?;
        if name != device.name() {
            return Err(Error::new(ErrorKind::NotFound, "there is no such device"));
        }
        Self::of(&device)
    }

    pub fn of(device: &Arc<engine::Device>) -> Result<Self> {
        Ok(Self { context: device.open().map_err(engine_error)?, tags: Tags::default() })
    }

    pub fn info(&self) -> Result<DeviceInfo> {
        describe(self.context.device())
    }

    pub fn port(&self, number: u8) -> Result<PortInfo> {
        port(self.context.device(), number)
    }

    pub fn capabilities(&self) -> Result<Capabilities> {
        let settings = self.context.device().settings();
        let is_roce = !settings.is_iwarp();
        Ok(Capabilities {
            max_work: limits::MAX_QP_WR,
            max_segments: limits::MAX_SGE,
            max_completions: limits::MAX_CQE,
            max_shared_receives: limits::MAX_SRQ_WR,
            max_outgoing_reads: limits::MAX_READ_DEPTH,
            max_incoming_reads: limits::MAX_READ_DEPTH,
            atomics: is_roce || settings.iwarp.options.extensions,
            memory_windows: true,
            multicast: is_roce,
            service_ids: is_roce,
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
                return super::queue_pair_notice(number, event as u32);
            }
            AsyncEvent::CqOverrun { tag } => Event::CompletionQueueFailed(tag),
            AsyncEvent::SrqLimitReached { tag } => Event::ReceivesLow(tag),
            AsyncEvent::PortActive { port } => Event::PortUp(port),
            AsyncEvent::PortError { port } => Event::PortDown(port),
            AsyncEvent::DeviceFatal => Event::DeviceFailed,
            AsyncEvent::GidChange { port } => Event::AddressesChanged(port),
        }))
    }
}

pub struct Domain {
    pd: Arc<engine::Pd>,
    tags: Tags,
}

impl Domain {
    /// `is_mapped` spares the check that the memory is.
    ///
    /// # Safety
    ///
    /// The memory must outlive the keys, and not be borrowed while work or a peer may use it.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        mut access: Access,
        is_mapped: bool,
    ) -> Result<Region> {
        access.set(Access::ON_DEMAND, is_mapped);
        // SAFETY: the caller's promise.
        let mr = unsafe { self.pd.register(start, len, iova, access) }.map_err(engine_error)?;
        Ok(Region { key: mr.key(), mr: Some(mr) })
    }

    pub fn create_window(&self) -> Result<Window> {
        self.pd.alloc_mw(WindowType::Two).map(Window).map_err(engine_error)
    }

    pub fn create_address_handle(&self, address: &Address) -> Result<AddressHandle> {
        Ok(AddressHandle { _ah: self.pd.create_ah(address).map_err(engine_error)? })
    }
}

pub struct Region {
    mr: Option<engine::Mr>,
    key: Key,
}

impl Region {
    pub fn local_key(&self) -> Key {
        self.key
    }

    pub fn remote_key(&self) -> Key {
        self.key
    }

    /// Once this has succeeded, nothing touches the memory through its keys. It may be repeated.
    pub fn deregister(&mut self) -> Result<()> {
        self.mr = None;
        Ok(())
    }
}

pub struct Window(engine::Mw);

impl Window {
    pub fn key(&self) -> Key {
        self.0.key()
    }
}

pub struct AddressHandle {
    _ah: engine::Ah,
}
