//! A seeded virtual network and clock around the shipped state machines, for tests only.
//!
//! A [`Node`] is one QP on its own [`Machine`], sending real RoCEv2 packets. A [`World`] joins nodes
//! in pairs over a [`Network`] that loses, repeats, reorders and delays. [`Traffic`] is a random
//! program for one direction of an RC connection, and the model that its results must match. An
//! [`Incast`] has many processes send to one, through bounded buffers and under flow control.
//!
//! ```
//! use softverbs_proto::verbs::QpType;
//! use softverbs_sim::{Faults, LOSSY, Traffic, World, attributes, for_each_seed};
//!
//! for_each_seed(10, |rng| {
//!     let faults = Faults { loss: 0.05, ..Faults::default() };
//!     let mut world = World::new(rng, 1, QpType::Rc, LOSSY, faults);
//!     world.nodes.iter_mut().for_each(|node| node.connect(&attributes()));
//!     let mut traffic = Traffic::new(rng, &mut world, 0, attributes().path_mtu);
//!     world.run_until(|world| traffic.drive(world));
//!     traffic.assert_succeeded(&world);
//! });
//! ```
//!
//! A failure prints its seed. `SOFTVERBS_SEED=n` runs that schedule alone and prints its packets;
//! `SOFTVERBS_FULL=1` runs thirty times as many schedules.

#![forbid(unsafe_code)]

mod incast;
mod machine;
mod network;
mod node;
mod packet;
mod seeds;
mod traffic;
mod world;

pub use incast::{CreditUse, Incast};
pub use machine::{ALL_RIGHTS, Machine, PD};
pub use network::{Bottleneck, Cut, Faults, Network};
pub use node::{LOSSY, MAX_INLINE, MAX_SGES, Node, QKEY, SILENCE_TIMEOUT, Wire, attributes};
pub use packet::{Frame, describe};
pub use seeds::{for_each_seed, micros, random_mtu, random_psn};
pub use traffic::Traffic;
pub use world::World;
