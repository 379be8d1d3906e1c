//! InfiniBand's management datagrams (MADs), with no I/O (IBTA chapters 13 to 16).
//!
//! A [`Layer`] is what Linux runs above QP 0 and QP 1 of a port: registered agents, time-outs and
//! RMPP. The built-in [`agents`] are functions of a request and of a view of the [`Subnet`].
//!
//! ```
//! use softverbs_mad::{Class, EndPort, Mad, Method, Status, agents, attributes::id};
//!
//! let port = EndPort { number: 1, description: "node1 sv0".into(), ..EndPort::default() };
//! let request = Mad::request(Class::SUBNET, Method::GET, id::NODE_DESCRIPTION, 0);
//! let answer = agents::answer_as_adapter(&request, &[port], 1).unwrap();
//! assert_eq!(answer.mad().status(), Status::OK);
//! assert!(answer.mad().data().starts_with(b"node1 sv0"));
//! ```

#![forbid(unsafe_code)]

pub mod agents;
pub mod attributes;
mod field;
#[doc(hidden)]
pub mod fuzz;
mod layer;
mod mad;
mod packet;
mod route;
mod subnet;

pub use field::Field;
pub use layer::{Address, AgentId, GlobalRoute, Layer, Output, Refusal, Registration, Sending};
pub use mad::{Class, Mad, Method, Status};
pub use packet::Packet;
pub use route::{Destination, PERMISSIVE_LID, directed_return, follow_directed_route};
pub use subnet::{Change, Counters, Detail, EndPort, Link, Subnet};
