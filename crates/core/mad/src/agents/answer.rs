//! What a built-in agent makes of a request.

use crate::attributes::class_port_info;
use crate::field::record;
use crate::mad::{Class, Mad, Method, Status};
use crate::subnet::Change;

/// An agent answers within 4.096 µs × 2^this, which is about a second.
pub(super) const RESPONSE_TIME: u8 = 18;

#[derive(Clone, Debug)]
pub struct Answer {
    /// The response. A table is as long as its records, and travels by RMPP.
    pub message: Vec<u8>,
    /// What must be changed before it is sent, each with the number of its port.
    pub changes: Vec<(u8, Change)>,
}

impl Answer {
    pub(super) fn success(request: &Mad, data: &[u8]) -> Self {
        Self { message: request.response(Status::OK).with_data(data).0.into(), changes: Vec::new() }
    }

    pub fn failure(request: &Mad, status: Status) -> Self {
        let mut response = request.response(status);
        // The other classes have one kind of response.
        if request.class() != Class::ADMINISTRATION {
            response.0[3] = Method::GET_RESPONSE.0;
        }
        Self { message: response.0.into(), changes: Vec::new() }
    }

    pub(super) fn class_port_info(request: &Mad, capabilities: u16, more: u32) -> Self {
        let info = record!(class_port_info {
            BASE_VERSION: Mad::BASE_VERSION,
            CLASS_VERSION: request.class().version(),
            CAPABILITIES: capabilities,
            CAPABILITIES_2: more,
            RESPONSE_TIME: RESPONSE_TIME,
        });
        Self::success(request, &info)
    }

    pub(super) fn after(self, changes: impl IntoIterator<Item = (u8, Change)>) -> Self {
        Self { changes: changes.into_iter().collect(), ..self }
    }

    /// The response, or its first segment.
    pub fn mad(&self) -> Mad {
        Mad::padded(&self.message)
    }
}
