//! Random programs over a faulty network, checked against a model.

mod congestion;
mod connections;
mod reliable;
mod unreliable;
