//! Random programs over a faulty network, checked against a model.

mod congestion;
mod connections;
mod end;
mod failover;
mod flow_control;
mod migration;
mod reliable;
mod unreliable;
