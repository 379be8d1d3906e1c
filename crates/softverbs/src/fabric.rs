//! A private network for tests.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time::Duration;

use softverbs_engine::{self as engine, Form, Setting, Settings};

use crate::backend::{Either, engine_error, soft};
use crate::types::During;
use crate::{
    CompletionQueue, ConnectOptions, Device, Error, ProtectionDomain, QueuePair, QueuePairOptions,
    Result,
};

/// A network of softverbs devices for one test. No other test or process sees it, it reads no
/// variable, and nothing of it is left once its devices have been dropped.
///
/// ```
/// use softverbs::{Fabric, Status, Work};
///
/// # fn main() -> softverbs::Result<()> {
/// let [client, server] = Fabric::new()?.connect()?;
/// server.queue_pair.post(Work::receive(server.domain.create_buffer(64)?))?;
/// client.queue_pair.post(Work::send_inline(b"ping"))?;
/// assert_eq!(&server.completions.wait(None)?.into_buffer()?[..], b"ping");
///
/// // Break the network, and see how the code copes.
/// client.completions.wait(None)?.check()?;
/// client.device.add_fault("status=RETRY_EXC_ERR")?;
/// client.queue_pair.post(Work::send_inline(b"lost"))?;
/// assert_eq!(client.completions.wait(None)?.status(), Status::RetryExceeded);
/// # Ok(())
/// # }
/// ```
pub struct Fabric {
    settings: Settings,
}

/// One end of the connection that [`Fabric::connect`] makes.
#[derive(Debug)]
#[non_exhaustive]
pub struct Host {
    /// Its queue pair, which holds 64 receives and 64 other pieces of work.
    pub queue_pair: QueuePair,
    /// Where all of those complete.
    pub completions: CompletionQueue,
    /// The queue pair's domain.
    pub domain: ProtectionDomain,
    /// A device of its own.
    pub device: Device,
}

impl Fabric {
    /// The address of its devices, unless the option `port` gives others.
    pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

    /// A fabric with the default options.
    ///
    /// # Errors
    ///
    /// If the machine has no loopback interface.
    pub fn new() -> Result<Self> {
        Self::with_options(&[])
    }

    /// A fabric with options of the `softverbs` program, each a flag without its dashes and a value,
    /// such as `("transport", "iwarp")`, `("fault", "loss=1%")` or `("strict", "on")`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an unknown option or a bad value.
    pub fn with_options(options: &[(&str, &str)]) -> Result<Self> {
        let mut variables = HashMap::<_, String>::new();
        for &(flag, value) in options {
            let setting = Setting::all().find(|it| it.flag() == flag && flag != "config");
            let setting =
                setting.ok_or_else(|| Error::invalid(format!("no option is {flag:?}")))?;
            let value = match (variables.get(setting.variable), setting.form) {
                (Some(earlier), Form::List(between)) => format!("{earlier}{between}{value}"),
                _ => value.to_owned(),
            };
            variables.insert(setting.variable, value);
        }
        // Datagram queue pairs open the wire, and one fabric at a time can have a UDP port.
        let probe = UdpSocket::bind((Self::ADDRESS, 0)).and_then(|socket| socket.local_addr());
        let defaults = [
            ("SOFTVERBS_UDP_PORT", probe.map_err(Error::os)?.port().to_string()),
            ("SOFTVERBS_FABRIC", format!("test-{:016x}", softverbs_os::random())),
            (Settings::PORT, Self::ADDRESS.to_string()),
        ];
        for (variable, value) in defaults {
            variables.entry(variable).or_insert(value);
        }
        let settings = Settings::from_lookup(|name| variables.get(name).cloned());
        Ok(Self { settings: settings.map_err(|error| engine_error(error.into()))? })
    }

    /// Its name, for the `--fabric` of another process that is to join it.
    pub fn name(&self) -> &str {
        self.settings.fabric.as_str()
    }

    /// Adds a device, as another process would have. It has faults and port states of its own.
    ///
    /// # Errors
    ///
    /// If the process has run out of descriptors or memory.
    pub fn device(&self) -> Result<Device> {
        let device = engine::devices::create(self.settings.clone()).map_err(engine_error);
        let raw = device.and_then(|device| soft::Device::of(&device));
        raw.map(Either::Soft).and_then(Device::new).during("add a device to the fabric")
    }

    /// Adds two devices, and connects the first to the second through the connection manager.
    ///
    /// # Errors
    ///
    /// Those of [`Self::device`] and [`QueuePair::connect`].
    pub fn connect(&self) -> Result<[Host; 2]> {
        self.connect_with(&ConnectOptions::new())
    }

    /// Like [`Self::connect`], with options for both sides.
    ///
    /// # Errors
    ///
    /// Those of [`Self::connect`].
    pub fn connect_with(&self, options: &ConnectOptions) -> Result<[Host; 2]> {
        let [client, server] = [self.host()?, self.host()?];
        let address = server.queue_pair.endpoint()?.address;
        let listener = server.device.listen((address, 0))?;
        client.queue_pair.start_connect(listener.local_address(), options)?;
        let request = listener.wait(options.timeout.max(Duration::from_secs(1)))?;
        server.queue_pair.accept(request, options)?;
        client.queue_pair.wait_connected()?;
        Ok([client, server])
    }

    fn host(&self) -> Result<Host> {
        let device = self.device()?;
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(128)?);
        let options = QueuePairOptions::reliable(&completions).sends(64).receives(64).segments(4);
        Ok(Host { queue_pair: domain.create_queue_pair(&options)?, completions, domain, device })
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fabric").field(&self.name()).finish()
    }
}
