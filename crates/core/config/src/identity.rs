//! What a device says that it is, and where in the machine it sits.

use std::fmt;
use std::str::FromStr;

use crate::units::parse_integer;

/// "SV" under the locally administered prefix. With some real vendors' ids, programs would call
/// that vendor's library.
pub(crate) const OWN_VENDOR_ID: u32 = 0x02_5356;
/// What `ibv_device_attr` has room for in `fw_ver`.
const MAX_TEXT_LEN: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub fw_ver: String,
    pub board_id: String,
    pub hca_type: String,
    pub pci_address: Option<PciAddress>,
    pub numa_node: Option<u32>,
}

impl Default for Identity {
    fn default() -> Self {
        Self {
            vendor_id: OWN_VENDOR_ID,
            vendor_part_id: 0,
            hw_ver: 0,
            fw_ver: env!("CARGO_PKG_VERSION").into(),
            board_id: "softverbs".into(),
            hca_type: "softverbs".into(),
            pci_address: None,
            numa_node: None,
        }
    }
}

pub(crate) fn parse_id(text: &str, max: u32) -> Result<u32, String> {
    let id = parse_integer(text).and_then(|id| u32::try_from(id).ok()).filter(|&id| id <= max);
    id.ok_or_else(|| format!("expected a number from 0 to {max:#x}"))
}

pub(crate) fn parse_label(text: &str) -> Result<String, String> {
    if text.len() <= MAX_TEXT_LEN && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        Ok(text.into())
    } else {
        Err(format!("expected up to {MAX_TEXT_LEN} printable ASCII characters"))
    }
}

/// Linux writes -1 for a device that belongs to no node.
pub(crate) fn parse_numa_node(text: &str) -> Result<Option<u32>, String> {
    match text.parse() {
        Ok(node @ 0..1024) => Ok(Some(node)),
        _ if text == "-1" => Ok(None),
        _ => Err("expected a node from 0 to 1023, or -1".into()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// The domain may be left out, as `lspci` does.
    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let mut parts = rest.rsplit(':');
        let device = u8::from_str_radix(parts.next()?, 16).ok().filter(|&it| it < 32)?;
        let bus = u8::from_str_radix(parts.next()?, 16).ok()?;
        let domain = u16::from_str_radix(parts.next().unwrap_or("0"), 16).ok()?;
        let function = function.parse().ok().filter(|&it| it < 8)?;
        parts.next().is_none().then_some(Self { domain, bus, device, function })
    }
}

impl FromStr for PciAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or("expected a PCI address such as 0000:3b:00.0".into())
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}
