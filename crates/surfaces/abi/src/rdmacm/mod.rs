//! librdmacm, translated onto the engine's ids and channels.

pub(crate) mod address;
mod addrinfo;
mod channel;
mod connect;
mod devices;
mod endpoint;
mod event;
mod id;
mod lookup;
mod multicast;
mod queues;

use softverbs_engine::cm::Error;
use softverbs_os::lock;

pub(crate) use self::addrinfo::{rdma_freeaddrinfo, rdma_getaddrinfo};
pub(crate) use self::channel::{
    rdma_create_event_channel, rdma_destroy_event_channel, rdma_migrate_id,
};
pub(crate) use self::connect::*;
pub(crate) use self::devices::{rdma_free_devices, rdma_get_devices};
pub(crate) use self::endpoint::*;
pub(crate) use self::event::{rdma_ack_cm_event, rdma_event_str, rdma_get_cm_event};
pub(crate) use self::id::*;
pub(crate) use self::lookup::*;
pub(crate) use self::multicast::*;
pub(crate) use self::queues::*;
use crate::export::{Errno, Result};

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        let errno = Self(match &error {
            Error::AddressInUse(_) => libc::EADDRINUSE,
            Error::WildcardInUse(_) | Error::NoPort | Error::ForeignAddress(_) => {
                libc::EADDRNOTAVAIL
            }
            Error::NoDevice(_) => libc::ENODEV,
            Error::AlreadyEstablished => libc::EISCONN,
            Error::PortSpace(_) => libc::EOPNOTSUPP,
            Error::Device(error) => error.errno(),
            Error::System(error) => error.raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EINVAL,
        });
        errno.advised(&error, error.fix())
    }
}

/// Takes the result of a libibverbs function that returns null and sets `errno`.
fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        Err(Errno::from(std::io::Error::last_os_error()).because("a verb that it calls has failed"))
    } else {
        Ok(object)
    }
}
