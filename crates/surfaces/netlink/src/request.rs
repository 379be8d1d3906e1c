//! One request, and the device and port that it names.

use softverbs_rtnetlink::packet::{NlasIterator, parse_u32};
use softverbs_sysfs::Adapter;

use crate::attributes::{Attr, Attributes};

/// An error number, and the words that a program may show with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal(pub i32, pub &'static str);

/// The attributes of each message of the reply.
pub(crate) type Reply = Result<Vec<Attributes>, Refusal>;

pub(crate) struct Request<'a> {
    pub adapters: &'a [Adapter],
    /// It asks for all of a kind.
    pub is_dump: bool,
    pub attributes: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn bytes(&self, attribute: Attr) -> Option<Vec<u8>> {
        let mut all = NlasIterator::new(self.attributes).map_while(Result::ok);
        all.find(|it| it.kind() == attribute as u16).map(|it| it.value().into())
    }

    pub fn number(&self, attribute: Attr) -> Option<u32> {
        parse_u32(&self.bytes(attribute)?).ok()
    }

    pub fn adapter(&self) -> Result<&'a Adapter, Refusal> {
        let found = self.number(Attr::DevIndex).and_then(|index| self.adapters.get(index as usize));
        found.ok_or(Refusal(libc::EINVAL, "there is no device of that index"))
    }

    /// All devices for a dump, and otherwise the one that is named.
    pub fn adapters(&self) -> Result<&'a [Adapter], Refusal> {
        if self.is_dump { Ok(self.adapters) } else { self.adapter().map(std::slice::from_ref) }
    }

    pub fn port(&self) -> Result<u8, Refusal> {
        let (adapter, asked) = (self.adapter()?, self.number(Attr::PortIndex));
        let mut numbers = adapter.numbered_ports().map(|(number, _)| number);
        let found = numbers.find(|&number| Some(number.into()) == asked);
        found.ok_or(Refusal(libc::EINVAL, "the device has no such port"))
    }

    pub fn optional_port(&self) -> Result<Option<u8>, Refusal> {
        self.bytes(Attr::PortIndex).map(|_| self.port()).transpose()
    }
}

/// What each message about a device begins with.
pub(crate) fn about(adapter: &Adapter) -> Attributes {
    Attributes::default().with(Attr::DevIndex, adapter.index).with(Attr::DevName, adapter.name())
}
