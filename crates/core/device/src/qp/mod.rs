//! A QP as its links, timers and faults see it: the verb core and a transport, behind one lock.

mod context;
mod host;
mod ib;
mod iwarp;
mod local;
mod local_datagrams;
mod local_references;
mod local_requester;
mod local_responder;
mod local_ud;
mod packet_faults;
mod paths;
mod promotion;
mod sink;
pub(crate) mod subnet;
mod table;
mod work_faults;

pub(crate) use context::Transport;
pub use context::{PlainReceive, PlainSend, QpContext};
pub(crate) use host::{QpHost, QpResources};
pub(crate) use ib::Cx;
pub use iwarp::{Connection, StreamState};
pub(crate) use packet_faults::{receive, receive_burst, receive_datagram};
pub(crate) use paths::receive_off_path;
pub(crate) use sink::PollBatch;
pub use table::QpTable;
