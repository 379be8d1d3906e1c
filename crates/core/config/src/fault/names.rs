//! The names of calls, error numbers and CM messages.

macro_rules! calls {
    ($($variant:ident = $name:literal,)*) => {
        /// A call that can be made to fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Call {
            $($variant,)*
        }

        pub const CALLS: &[(&str, Call)] = &[$(($name, Call::$variant)),*];
    };
}

calls! {
    OpenDevice = "open_device",
    AllocPd = "alloc_pd",
    DeallocPd = "dealloc_pd",
    RegMr = "reg_mr",
    DeregMr = "dereg_mr",
    AllocMw = "alloc_mw",
    CreateCompChannel = "create_comp_channel",
    CreateCq = "create_cq",
    ResizeCq = "resize_cq",
    DestroyCq = "destroy_cq",
    CreateSrq = "create_srq",
    DestroySrq = "destroy_srq",
    CreateAh = "create_ah",
    DestroyAh = "destroy_ah",
    CreateQp = "create_qp",
    ModifyQp = "modify_qp",
    DestroyQp = "destroy_qp",
    AttachMcast = "attach_mcast",
    PostSend = "post_send",
    PostRecv = "post_recv",
    PostSrqRecv = "post_srq_recv",
    PollCq = "poll_cq",
    ReqNotifyCq = "req_notify_cq",
    CreateId = "rdma_create_id",
    BindAddr = "rdma_bind_addr",
    Listen = "rdma_listen",
    ResolveAddr = "rdma_resolve_addr",
    ResolveRoute = "rdma_resolve_route",
    Connect = "rdma_connect",
    Accept = "rdma_accept",
    QueryDevice = "query_device",
    QueryPort = "query_port",
    QueryGid = "query_gid",
    QueryPkey = "query_pkey",
    QueryQp = "query_qp",
    QuerySrq = "query_srq",
    QueryRtValues = "query_rt_values",
    ModifyCq = "modify_cq",
    ModifySrq = "modify_srq",
    OpenXrcd = "open_xrcd",
}

impl Call {
    pub fn name(self) -> &'static str {
        CALLS[self as usize].0
    }

    /// The calls by which a program makes its objects and connections.
    pub const SET_UP: &[Self] = {
        use Call::*;
        &[
            OpenDevice,
            QueryDevice,
            QueryPort,
            QueryGid,
            QueryPkey,
            AllocPd,
            RegMr,
            AllocMw,
            CreateCompChannel,
            CreateCq,
            ResizeCq,
            ModifyCq,
            OpenXrcd,
            CreateSrq,
            ModifySrq,
            CreateAh,
            CreateQp,
            ModifyQp,
            AttachMcast,
            CreateId,
            BindAddr,
            Listen,
            ResolveAddr,
            ResolveRoute,
            Connect,
            Accept,
        ]
    };

    /// Whether a program needs it to drain and close a device that has died.
    pub fn outlasts_the_device(self) -> bool {
        use Call::*;
        matches!(self, PostSend | PostRecv | PostSrqRecv | PollCq | ReqNotifyCq)
            || matches!(self, DeallocPd | DeregMr | DestroyCq | DestroySrq | DestroyAh | DestroyQp)
            || matches!(self, QueryDevice | QueryPort | QueryGid | QueryPkey | QueryQp | QuerySrq)
    }

    /// Whether it acts on a QP, so that a fault can select it by port, QP or peer.
    pub fn concerns_a_qp(self) -> bool {
        matches!(self, Self::PostSend | Self::PostRecv | Self::ModifyQp | Self::QueryQp)
    }
}

macro_rules! errnos {
    ($($name:ident)*) => {
        pub const ERRNOS: &[(&str, i32)] = &[$((stringify!($name), libc::$name)),*];
    };
}

errnos! {
    ENOMEM EINVAL EIO EAGAIN EBUSY EPERM EACCES EFAULT ENODEV ENOENT ENOSPC ENOBUFS ENOSYS EINTR
    EMFILE EEXIST EOVERFLOW EOPNOTSUPP ETIMEDOUT EADDRINUSE EADDRNOTAVAIL ENETDOWN ENETUNREACH
    EHOSTUNREACH ECONNREFUSED ECONNRESET ENOTCONN
}

/// The CM's messages. Only the first [`REFUSABLE`] can be rejected.
pub const MESSAGES: &[&str] =
    &["REQ", "REP", "SIDR_REQ", "LAP", "RTU", "MRA", "REJ", "DREQ", "DREP", "SIDR_REP", "APR"];
pub const REFUSABLE: usize = 4;
