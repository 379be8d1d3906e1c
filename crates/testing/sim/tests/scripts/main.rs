//! One QP, with the test as its peer: packets in, packets out.

mod arbitrary;
mod migration;
mod requester;
mod responder;
mod script;
mod unreliable;
