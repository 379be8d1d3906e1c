//! IP over InfiniBand in datagram mode (RFC 4391) and connected mode (RFC 4755), on a TUN device.
//!
//! ```no_run
//! use softverbs_ipoib::{Config, Interface};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut config = Config::new("ib0");
//! config.addresses.push("10.0.0.1/24".parse()?);
//! let mut interface = Interface::new(&softverbs::Device::open_default()?, config)?;
//! // It serves until somebody writes to the pipe, or closes it.
//! let (stop, _stopper) = std::io::pipe()?;
//! interface.run(&stop)?;
//! # Ok(())
//! # }
//! ```
//!
//! Give the softverbs device a port (`SOFTVERBS_PORT`). Its default port takes in every interface,
//! this one included, and has the least of their MTUs.

#![deny(missing_docs, unsafe_code)]

mod announcements;
mod backlog;
mod config;
mod datagrams;
mod error;
mod host;
mod interface;
mod members;
mod memory;
mod neighbours;
mod peers;
mod status;
mod wire;

pub use config::{Config, Mode, OnReject, Prefix};
pub use error::{Error, Result};
pub use interface::Interface;
pub use wire::link::LinkAddress;

/// Gives arbitrary bytes to every parser, and to all that is done with what they accept.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    wire::exercise(bytes);
    host::exercise(bytes);
    members::Introduction::parse(bytes);
    let _ = String::from_utf8_lossy(bytes).parse::<Prefix>();
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_bytes_make_a_parser_panic() {
        let mut random = fastrand::Rng::with_seed(4391);
        for _ in 0..20_000 {
            // Small numbers pass for lengths and types more often.
            let top = if random.bool() { 255 } else { 24 };
            let bytes: Vec<_> = (0..random.usize(..120)).map(|_| random.u8(..=top)).collect();
            super::fuzz(&bytes);
        }
    }
}
