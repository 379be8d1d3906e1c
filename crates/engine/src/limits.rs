//! What the device allows. A request beyond a limit is refused.

pub const MAX_QP: u32 = 60_000;
pub const MAX_QP_WR: u32 = 1 << 16;
pub const MAX_SGE: u32 = 32;
pub const MAX_INLINE_DATA: u32 = 1024;
pub const MAX_CQ: u32 = 1 << 20;
pub const MAX_CQE: u32 = (1 << 22) - 1;
/// Regions and windows together.
pub const MAX_MR: u32 = 1 << 20;
pub const MAX_PD: u32 = 1 << 20;
pub const MAX_AH: u32 = 1 << 24;
pub const MAX_SRQ: u32 = 1 << 16;
pub const MAX_SRQ_WR: u32 = 1 << 18;
/// The bytes of one allocation of device memory.
pub const MAX_DM_SIZE: usize = 1 << 20;
/// Reads and atomics at once, in each direction. librdmacm takes 255 to mean "the most".
pub const MAX_READ_DEPTH: u8 = 128;
/// The multicast groups of one process. Each takes two descriptors.
pub const MAX_MCAST_GROUPS: u32 = 256;
/// The QPs of one process in one group.
pub const MAX_MCAST_QP_ATTACH: u32 = 1024;
pub const MAX_PORTS: usize = 8;
pub const GID_TABLE_LEN: usize = 128;
/// The processes of one fabric that may have QPs or CM ids at once.
pub const MAX_PROCESSES: u8 = 254;
