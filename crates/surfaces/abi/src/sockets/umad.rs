//! An open `/dev/infiniband/umad*`, whose descriptor is a connection to the management keeper.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use softverbs_engine::{Context, devices};
use softverbs_os::Fd;
use softverbs_umad::{Descriptor, Failure, argument_len};

use super::common::{Identity, OptionKey, OptionOutput, offered};
use super::family::{Incoming, Outgoing, Socket, table};
use crate::address::SockAddr;
use crate::errno::{Errno, FAULT, Result};
use crate::export::{bytes, bytes_mut};
use crate::paths::last_served_port;

const NO_SOCKET: Errno = Errno(libc::ENOTSOCK);
const NO_DEVICE: Errno = Errno(libc::ENODEV);

impl From<Failure> for Errno {
    fn from(Failure { errno, reason }: Failure) -> Self {
        if reason.is_empty() { errno.into() } else { Self::from(errno).because(reason) }
    }
}

struct Umad {
    descriptor: Descriptor,
    /// With the device open, commands such as `softverbs link` find the process.
    _context: Option<Arc<Context>>,
}

/// Opens the device that this thread's last path stood for. `flags` are those of `open`.
pub(super) extern "C" fn open_served_device(flags: c_int) -> isize {
    offered(|| {
        let (index, port) = last_served_port().ok_or(NO_DEVICE)?;
        let device = devices::all()?.into_iter().nth(index as usize).ok_or(NO_DEVICE)?;
        let _context = device.open().ok();
        let descriptor = Descriptor::open(device.settings(), port)?;
        let shown = descriptor.as_fd().try_clone_to_owned()?;
        // `O_NONBLOCK` and `O_CLOEXEC` have the values of the flags of `socket`.
        Ok(table::install((shown, Arc::new(Umad { descriptor, _context })), flags)?.0 as isize)
    })
}

impl Socket for Umad {
    fn identity(&self) -> Identity {
        Identity { domain: libc::AF_UNIX, kind: libc::SOCK_SEQPACKET, protocol: 0 }
    }

    fn bind(&self, _: &[u8]) -> Result<()> {
        Err(NO_SOCKET)
    }

    fn connect(&self, _: &[u8]) -> Result<()> {
        Err(NO_SOCKET)
    }

    fn local_address(&self) -> Result<SockAddr> {
        Err(NO_SOCKET)
    }

    fn peer_address(&self) -> Result<SockAddr> {
        Err(NO_SOCKET)
    }

    fn send(&self, message: &Outgoing<'_>) -> Result<usize> {
        let bytes: Vec<u8> = message.data.iter().flat_map(|part| part.iter().copied()).collect();
        Ok(self.descriptor.write(&bytes).map(|()| bytes.len())?)
    }

    fn receive(&self, message: &mut Incoming<'_, '_>) -> Result<usize> {
        Ok(self.descriptor.read(message.data)?)
    }

    fn set_option(&self, _: OptionKey, _: &[u8]) -> Result<()> {
        Err(NO_SOCKET)
    }

    fn option(&self, _: OptionKey, _: &mut OptionOutput<'_>) -> Result<c_int> {
        Err(NO_SOCKET)
    }

    unsafe fn ioctl(&self, request: c_ulong, argument: *mut c_void) -> Result<c_int> {
        let len = argument_len(request as u32).ok_or(Errno(libc::ENOTTY))?;
        // SAFETY: the caller passes null or the request's structure.
        let given = unsafe { bytes(argument, len) }.or(Err(FAULT))?;
        let mut copy = given.to_vec();
        let outcome = self.descriptor.ioctl(request as u32, &mut copy);
        // What a request only reads may lie in memory that cannot be written.
        if copy != given {
            // SAFETY: as above.
            unsafe { bytes_mut(argument, len) }?.copy_from_slice(&copy);
        }
        Ok(outcome.map(|()| 0)?)
    }

    fn can_be_passed(&self) -> bool {
        false
    }

    /// The agents are the keeper's, so the child shares them with its parent.
    fn inherit(&self, descriptor: BorrowedFd<'_>) -> Result<Arc<dyn Socket>> {
        let descriptor = Fd::open(|| rustix::io::fcntl_dupfd_cloexec(descriptor, 3))?.into();
        Ok(Arc::new(Self { descriptor, _context: None }))
    }
}
