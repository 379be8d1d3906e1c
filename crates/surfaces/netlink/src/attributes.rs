//! The attributes of a message. Their names are those of `rdma_netlink.h`, without the prefix.

use std::net::SocketAddr;

use softverbs_rtnetlink::packet::{DefaultNla, Emitable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attr {
    DevIndex = 1,
    DevName = 2,
    PortIndex = 3,
    CapFlags = 4,
    FwVersion = 5,
    NodeGuid = 6,
    SysImageGuid = 7,
    SubnetPrefix = 8,
    Lid = 9,
    SmLid = 10,
    Lmc = 11,
    PortState = 12,
    PortPhysState = 13,
    DevNodeType = 14,
    ResSummary = 15,
    ResSummaryEntry = 16,
    ResSummaryEntryName = 17,
    ResSummaryEntryCurr = 18,
    ResQp = 19,
    ResQpEntry = 20,
    ResLqpn = 21,
    ResRqpn = 22,
    ResRqPsn = 23,
    ResSqPsn = 24,
    ResPathMigState = 25,
    ResType = 26,
    ResState = 27,
    ResPid = 28,
    ResCmId = 30,
    ResCmIdEntry = 31,
    ResPs = 32,
    ResSrcAddr = 33,
    ResDstAddr = 34,
    ResCq = 35,
    ResCqEntry = 36,
    ResCqe = 37,
    ResUsecnt = 38,
    ResMr = 40,
    ResMrEntry = 41,
    ResRkey = 42,
    ResLkey = 43,
    ResMrlen = 45,
    ResPd = 46,
    ResPdEntry = 47,
    NdevIndex = 50,
    NdevName = 51,
    ResPdn = 60,
    ResCqn = 61,
    ResMrn = 62,
    ResCmIdn = 63,
    ResCtxn = 64,
    SysNetnsMode = 66,
    DevProtocol = 67,
    ChardevType = 69,
    ChardevName = 70,
    ChardevAbi = 71,
    Chardev = 72,
    UverbsDriverId = 73,
    StatMode = 74,
    StatRes = 75,
    StatCounterId = 79,
    StatHwcounters = 80,
    StatHwcounterEntry = 81,
    StatHwcounterEntryName = 82,
    StatHwcounterEntryValue = 83,
    DevDim = 84,
    ResCtx = 86,
    ResCtxEntry = 87,
    ResSrq = 88,
    ResSrqEntry = 89,
    ResSrqn = 90,
    SysCopyOnFork = 93,
    StatHwcounterIndex = 94,
    SysPrivilegedQkeyMode = 96,
    NameAssignType = 101,
    SysMonitorMode = 103,
}

/// The length of a `sockaddr_storage`.
const ADDRESS_LEN: usize = 128;

/// Attributes as they are sent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attributes(pub Vec<u8>);

pub(crate) trait Value {
    fn bytes(self) -> Vec<u8>;
}

impl Attributes {
    pub fn with(self, attribute: Attr, value: impl Value) -> Self {
        self.with_code(attribute as u16, value)
    }

    pub fn with_some(self, attribute: Attr, value: Option<impl Value>) -> Self {
        value.into_iter().fold(self, |all, value| all.with(attribute, value))
    }

    /// For a table with an attribute of the kind `entry` for each of the `entries`.
    pub fn table(entry: Attr, entries: impl IntoIterator<Item = Self>) -> Self {
        entries.into_iter().fold(Self::default(), |all, each| all.with(entry, each))
    }

    pub fn with_code(mut self, code: u16, value: impl Value) -> Self {
        let (attribute, start) = (DefaultNla::new(code, value.bytes()), self.0.len());
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn bytes(self) -> Vec<u8> {
                self.to_ne_bytes().into()
            }
        }
    )*};
}

integers!(u8, u32, u64);

impl Value for &str {
    fn bytes(self) -> Vec<u8> {
        [self.as_bytes(), b"\0"].concat()
    }
}

impl Value for Attributes {
    fn bytes(self) -> Vec<u8> {
        self.0
    }
}

impl Value for SocketAddr {
    fn bytes(self) -> Vec<u8> {
        let (family, rest) = match self {
            Self::V4(address) => (libc::AF_INET, address.ip().octets().into()),
            Self::V6(address) => {
                let scope = address.scope_id().to_ne_bytes();
                (libc::AF_INET6, [&[0; 4][..], &address.ip().octets(), &scope].concat())
            }
        };
        let start = [(family as u16).to_ne_bytes(), self.port().to_be_bytes()];
        let mut bytes = [start.concat(), rest].concat();
        bytes.resize(ADDRESS_LEN, 0);
        bytes
    }
}
