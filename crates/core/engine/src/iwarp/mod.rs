//! iWARP's data path: each connected QP has a TCP socket, which whoever polls looks after.
//! Connections are made by `cm::iwarp`.

mod closing;
mod link;
mod tap;
pub(crate) mod tcp;

pub(crate) use closing::Closings;
pub(crate) use link::{Attachment, Connection, StreamState};
