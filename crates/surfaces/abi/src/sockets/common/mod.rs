//! The parts of a C socket interface that are the same for rsockets, SDP and RDS.

pub(super) mod buffers;
pub(super) mod descriptors;
pub(super) mod interpose;
pub(super) mod options;
pub(super) mod transfer;
pub(super) mod wait;
