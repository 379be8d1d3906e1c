//! The TUN device, by which the host's IP stack sends and receives.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::wire::offload::Offload;
use crate::{Error, Result};

const PATH: &str = "/dev/net/tun";

/// A `struct ifreq` whose union holds flags.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C, align(8))]
struct FlagsRequest {
    name: [u8; libc::IFNAMSIZ],
    flags: u16,
    rest: [u8; 22],
}

const _: () = assert!(size_of::<FlagsRequest>() >= size_of::<libc::ifreq>());

/// The interface exists for as long as this does.
pub struct Tun(File);

fn explain_open(error: io::Error) -> Error {
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => "let this user read and write it (chmod 666)",
        _ => "load the kernel's module (modprobe tun)",
    };
    Error::Missing(format!(
        "cannot open {PATH}: {error}; {fix}, or give the container the device (--device {PATH})"
    ))
}

fn explain_creation(name: &str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EPERM) => Error::Missing(format!(
            "cannot create {name} without CAP_NET_ADMIN in its network namespace: run as root, \
             or in a user namespace (unshare -Urn), or give the container --cap-add NET_ADMIN"
        )),
        Some(libc::EBUSY) => Error::Invalid(format!("an interface called {name} exists already")),
        _ => Error::host(format!("create {name} by {PATH}"))(error),
    }
}

impl Tun {
    /// `name` must be shorter than `IFNAMSIZ`.
    pub fn create(name: &str) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(PATH).map_err(explain_open)?;
        let mut request = FlagsRequest::new_zeroed();
        request.name[..name.len()].copy_from_slice(name.as_bytes());
        request.flags =
            (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL) as u16;
        #[expect(unsafe_code)]
        // SAFETY: the call reads and writes one `struct ifreq`, and `request` is as long as that.
        let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
        if status != 0 {
            return Err(explain_creation(name, io::Error::last_os_error()));
        }
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
        #[expect(unsafe_code)]
        // SAFETY: the call takes a number. If it fails, the host does that work itself.
        unsafe {
            libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads)
        };
        Ok(Self(file))
    }

    /// Takes the host's next packet, if there is one, and returns its length.
    pub fn read(&self, into: &mut [u8]) -> io::Result<Option<(Offload, usize)>> {
        let mut offload = Offload::default();
        let parts = &mut [IoSliceMut::new(offload.as_mut_bytes()), IoSliceMut::new(into)];
        match (&self.0).read_vectored(parts) {
            Ok(len) => {
                Ok(Some((offload, len.saturating_sub(size_of::<Offload>()).min(into.len()))))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Gives the host a packet, and returns whether it took it. It does not while the link is down.
    pub fn write(&self, offload: Offload, packet: &[u8]) -> bool {
        (&self.0).write_vectored(&[IoSlice::new(offload.as_bytes()), IoSlice::new(packet)]).is_ok()
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
