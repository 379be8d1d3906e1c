//! Letting trusted peers into our memory.

use std::ffi::c_void;
use std::io;
use std::os::fd::AsFd;
use std::ptr;

use rustix::fs::{SealFlags, fcntl_add_seals};
use rustix::mm::{self, Advice, MapFlags};
use rustix::process::{PTracer, set_ptracer};
use softverbs_proto::verbs::Core;
use softverbs_wire::{Psn, Qpn};

use super::gates::{Gates, Terms};
use crate::memory::{Keys, Lease};
use crate::os::fork::{Epoch, Fd};
use crate::os::mapping::{Mapping, READ_WRITE, distant_address};
use crate::os::unix;

/// A page at a random address, which every direct access touches first.
///
/// A pid is not an address space: after `exec`, or once the pid is reused, it names another
/// program. That program lacks this page, so the call fails with nothing written.
struct Canary {
    address: usize,
    epoch: Epoch,
}

impl Canary {
    fn new() -> io::Result<Self> {
        let page = rustix::param::page_size();
        // SAFETY: without `MAP_FIXED` the address is only a hint, so nothing is replaced; and the
        // advice concerns only the new page.
        let mapped = unsafe {
            let mapped =
                mm::mmap_anonymous(distant_address(), page, READ_WRITE, MapFlags::PRIVATE)?;
            mm::madvise(mapped, page, Advice::LinuxDontFork)?;
            mapped
        };
        Ok(Self { address: mapped.expose_provenance(), epoch: Epoch::current() })
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            let page = ptr::with_exposed_provenance_mut::<c_void>(self.address);
            // SAFETY: the page is ours, and nothing of ours points into it.
            let _ = unsafe { mm::munmap(page, rustix::param::page_size()) };
        }
    }
}

pub struct Owner {
    gates: Mapping<Gates>,
    gates_fd: Fd,
    canary: Canary,
}

impl Owner {
    /// `lift_yama` lets any process of our user attach to this one.
    pub fn new(lift_yama: bool) -> io::Result<Self> {
        let (gates, gates_fd) = Mapping::shared("softverbs-gates")?;
        // One peer must not be able to open a gate to another.
        fcntl_add_seals(&gates_fd, SealFlags::FUTURE_WRITE)?;
        Lease::prepare();
        if lift_yama {
            // It fails where there is no Yama, and so nothing to lift.
            let _ = set_ptracer(PTracer::Any);
        }
        Ok(Self { gates, gates_fd, canary: Canary::new()? })
    }

    /// Sends the message from which the peer makes a [`super::Grant`].
    pub fn grant(&self, keys: &Keys, peer: impl AsFd) {
        if let Some(keys) = keys.published_file() {
            let files = [keys.as_fd(), self.gates_fd.as_fd()];
            let _ = unix::send(peer, &self.canary.address.to_ne_bytes(), &files);
        }
    }

    #[inline]
    pub fn open_gate(&self, core: &Core, expected: Psn) {
        let terms =
            Terms::new(core.attr().dest_qp, core.attr().path_mtu, core.serves(), core.spec().pd);
        self.gates.of(core.spec().qpn).open(terms, expected);
    }

    /// Returns whether it was open.
    pub fn close_gate(&self, qpn: Qpn) -> bool {
        self.gates.of(qpn).close()
    }
}
