//! The parts of a C socket interface that are the same for rsockets, SDP and RDS.

mod buffers;
mod descriptors;
mod interpose;
mod options;
mod spin;
mod transfer;
mod wait;

pub(super) use {
    buffers::*, descriptors::*, interpose::*, options::*, spin::*, transfer::*, wait::*,
};
