//! The bytes in which the values of a call travel.

use softverbs_proto::time::Time;
use softverbs_proto::verbs::{
    Access, Address, AlternatePath, Completion, KeyError, MigState, Network, Opcode, Origin, PdId,
    Place, QpAttr, QpEvent, QpMask, QpState, Sge, Status,
};
use softverbs_wire::roce::{AtomicOp, Extra};
use softverbs_wire::{Gid, Key, Lid, Mtu, Psn, Qpn, Srqn};

pub(super) trait Coded: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Takes one off the front of `bytes`.
    fn take(bytes: &mut &[u8]) -> Option<Self>;

    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }

    fn decode(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).filter(|_| bytes.is_empty())
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Coded for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_ne_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self::from_ne_bytes(bytes.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )*};
}

/// For types that travel as another.
macro_rules! converted {
    ($($type:ty as $other:ty: $to:expr, $from:expr;)*) => {$(
        impl Coded for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let to: fn(Self) -> $other = $to;
                to(*self).put(out);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let from: fn($other) -> Option<Self> = $from;
                from(Coded::take(bytes)?)
            }
        }
    )*};
}

macro_rules! structures {
    ($($type:ident { $($field:ident)* })*) => {$(
        impl Coded for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let Self { $($field),* } = *self;
                $($field.put(out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Coded::take(bytes)?),* })
            }
        }
    )*};
}

/// Each variant is given with its number, and with its fields as a pattern would bind them.
macro_rules! enums {
    ($($type:ty { $($number:literal $name:ident $(($item:ident))? $({ $($field:ident)* })?)* })*) => {$(
        impl Coded for $type {
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$name $(($item))? $({ $($field),* })? => {
                        out.push($number);
                        $($item.put(out);)?
                        $($($field.put(out);)*)?
                    }
                )*}
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                match u8::take(bytes)? {
                    $($number => {
                        $(let $item = Coded::take(bytes)?;)?
                        $($(let $field = Coded::take(bytes)?;)*)?
                        Some(Self::$name $(($item))? $({ $($field),* })?)
                    })*
                    _ => None,
                }
            }
        }
    )*};
}
pub(super) use enums;

integers!(u8, u16, u32, i32, u64, u128);

converted! {
    bool as u8: u8::from, |it| Some(it != 0);
    Gid as u128: |it| u128::from_ne_bytes(it.0), |it| Some(Gid(it.to_ne_bytes()));
    Key as u32: |it| it.0, |it| Some(Key(it));
    PdId as u32: |it| it.0, |it| Some(PdId(it));
    Lid as u16: |it| it.0, |it| Some(Lid(it));
    Psn as u32: Psn::get, |it| Some(Psn::new(it));
    Qpn as u32: Qpn::get, |it| Some(Qpn::new(it));
    Srqn as u32: Srqn::get, |it| Some(Srqn::new(it));
    Time as u64: Time::as_nanos, |it| Some(Time::from_nanos(it));
    Access as u32: |it| it.bits(), Access::from_bits;
    QpMask as u32: |it| it.bits(), QpMask::from_bits;
    Mtu as u32: |it| it.code().into(), Mtu::from_code;
    QpState as u32: |it| it as u32, QpState::from_code;
}

structures! {
    Sge { addr len lkey }
    Place { pd key addr needs }
    Completion { wr_id status opcode byte_len extra qp src_qp network origin solicited time }
    Origin { slid pkey_index sl dlid_path_bits }
    Address { dgid flow_label sgid_index hop_limit traffic_class is_global dlid sl src_path_bits static_rate port }
    AlternatePath { address port pkey_index timeout }
    QpAttr {
        state cur_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp access address alternate
        pkey_index port en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic
        min_rnr_timer timeout retry_cnt rnr_retry
    }
}

enums! {
    AtomicOp { 0 CompareSwap { compare swap } 1 FetchAdd { add } }
    Extra { 0 None 1 Immediate(data) 2 Invalidate(key) }
    MigState { 0 Migrated 1 Rearm 2 Armed }
    Network { 0 Ipv6 1 Ipv4 2 Global 3 Local }
    Option<Network> { 0 None 1 Some(network) }
    KeyError { 0 Unknown 1 Domain 2 Rights 3 Bounds 4 Misaligned 5 Unmapped 6 OtherQp 7 WindowState }
    Opcode {
        0 Send 1 Write 2 Read 3 CompareSwap 4 FetchAdd 5 Bind 6 LocalInvalidate 7 Flush
        8 AtomicWrite 9 Receive 10 ReceiveWriteImmediate
    }
    QpEvent {
        0 Fatal 1 InvalidRequest 2 AccessError 3 CommunicationEstablished 4 SendQueueDrained
        5 PathMigrated 6 PathMigrationError 7 LastWqeReached
    }
    Status {
        0 Success 1 LocalLength 2 LocalQpOperation 3 LocalProtection 4 Flushed 5 MemoryManagement
        6 BadResponse 7 LocalAccess 8 RemoteInvalidRequest 9 RemoteAccess 10 RemoteOperation
        11 RetryExceeded 12 RnrRetryExceeded 13 RemoteAbort 14 Fatal 15 ResponseTimeout 16 General
    }
}

/// The two kinds of list take the rest of their message.
impl Coded for Vec<u8> {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(std::mem::take(bytes).into())
    }
}

impl Coded for Vec<Sge> {
    fn put(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|sge| sge.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        std::iter::from_fn(|| (!bytes.is_empty()).then(|| Sge::take(bytes))).collect()
    }
}
