//! Finding devices, on either back end.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use softverbs_os::source_towards;

use crate::backend::{Either, soft, system};
use crate::types::During;
use crate::{Device, DeviceInfo, Error, ErrorKind, Result};

/// Where devices come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The softverbs device, inside this process. Its name is `softverbs`.
    #[default]
    Softverbs,
    /// The adapters that the system's `libibverbs` and `librdmacm` drive. The libraries, of
    /// rdma-core 32 or later, are loaded on first use. Its name is `system`.
    System,
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

impl Backend {
    /// The variable that chooses the back end of [`Device::open`] and its like.
    pub const VARIABLE: &str = "SOFTVERBS_BACKEND";
    /// The variable that names the device of [`Self::open_default`] and [`Self::open_for`].
    pub const DEVICE_VARIABLE: &str = "SOFTVERBS_DEVICE";

    /// The one that [`Self::VARIABLE`] names, or else softverbs.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if it names none.
    pub fn from_env() -> Result<Self> {
        let backend = variable(Self::VARIABLE).map_or(Ok(Self::default()), |name| name.parse());
        backend.during(format_args!("use {}", Self::VARIABLE))
    }

    /// Describes its devices.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if a `SOFTVERBS_*` variable is wrong, or
    /// [`ErrorKind::Unsupported`] if the system's libraries are missing.
    pub fn list(self) -> Result<Vec<DeviceInfo>> {
        match self {
            Self::Softverbs => soft::list(),
            Self::System => system::list(),
        }
        .during("list the devices")
    }

    /// Opens the device called `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if there is none, and those of [`Self::list`].
    pub fn open(self, name: &str) -> Result<Device> {
        let raw = match self {
            Self::Softverbs => soft::open(name).map(Either::Soft),
            Self::System => system::open(name).map(Either::System),
        };
        raw.and_then(Device::new).during(format_args!("open {name:?}"))
    }

    /// Opens the device that [`Self::DEVICE_VARIABLE`] names, or else the first that has an active
    /// port, or else the first.
    ///
    /// # Errors
    ///
    /// Those of [`Self::open`].
    pub fn open_default(self) -> Result<Device> {
        self.open(&variable(Self::DEVICE_VARIABLE).map_or_else(|| self.first(), Ok)?)
    }

    /// Opens the device that has `address`, or that the way to it leads through. If there is none,
    /// or [`Self::DEVICE_VARIABLE`] is set, this is [`Self::open_default`].
    ///
    /// # Errors
    ///
    /// Those of [`Self::open`].
    pub fn open_for(self, address: IpAddr) -> Result<Device> {
        let routed = source_towards((address, 0).into()).ok();
        let is_open = !address.is_unspecified() && variable(Self::DEVICE_VARIABLE).is_none();
        let mut own = [Some(address), routed].into_iter().flatten().filter(|_| is_open);
        own.find_map(|ip| self.owner(ip)).map_or_else(|| self.open_default(), |it| self.open(&it))
    }

    fn first(self) -> Result<String> {
        let is_down = |device: &DeviceInfo| !device.ports.iter().any(|port| port.active);
        let first = self.list()?.into_iter().min_by_key(is_down).map(|device| device.name);
        first.ok_or_else(|| Error::new(ErrorKind::NotFound, "the system has no RDMA device"))
    }

    fn owner(self, address: IpAddr) -> Option<String> {
        if self == Self::System {
            return system::name_for((address, 0).into()).ok();
        }
        let has = |device: &DeviceInfo| {
            device.ports.iter().any(|port| port.addresses.contains(&address.to_canonical()))
        };
        Some(self.list().ok()?.into_iter().find(has)?.name)
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = [Self::Softverbs, Self::System].into_iter();
        all.find(|backend| backend.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::invalid(format!("expected softverbs or system, not {name:?}")))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::System { "system" } else { "softverbs" })
    }
}

/// These use the back end that [`Backend::from_env`] gives, so that one build runs on both.
impl Device {
    /// See [`Backend::list`].
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        Backend::from_env()?.list()
    }

    /// See [`Backend::open`].
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn open(name: &str) -> Result<Self> {
        Backend::from_env()?.open(name)
    }

    /// See [`Backend::open_default`].
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn open_default() -> Result<Self> {
        Backend::from_env()?.open_default()
    }

    /// See [`Backend::open_for`].
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn open_for(address: IpAddr) -> Result<Self> {
        Backend::from_env()?.open_for(address)
    }
}
