//! Ids over MPA: a port is a TCP port, and a connection a TCP connection.
//!
//! The start-up runs here, under the CM's lock. Once it has succeeded the socket goes to the QP.

mod active;
mod handshake;
mod passive;
mod state;
mod transport;

pub(crate) use self::state::IwarpCm;
