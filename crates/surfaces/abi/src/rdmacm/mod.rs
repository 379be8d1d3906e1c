//! librdmacm, translated onto the engine's ids and channels.

mod ack;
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
mod route;
mod state;

pub(crate) use {
    addrinfo::*, channel::*, connect::*, devices::*, endpoint::*, event::*, id::*, lookup::*,
    multicast::*, queues::*,
};
