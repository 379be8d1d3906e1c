//! What a queue pair is made with.

use std::net::IpAddr;

use crate::{CompletionQueue, Service, SharedReceiveQueue};

/// How to [create](crate::ProtectionDomain::create_queue_pair) a queue pair. One value can make
/// any number of them.
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairOptions {
    pub(crate) service: Service,
    pub(crate) qkey: u32,
    pub(crate) send_completions: CompletionQueue,
    pub(crate) receive_completions: CompletionQueue,
    pub(crate) shared: Option<SharedReceiveQueue>,
    pub(crate) sends: u32,
    pub(crate) receives: u32,
    pub(crate) segments: u32,
    pub(crate) inline: Option<u32>,
    pub(crate) port: Option<u8>,
    pub(crate) source: Option<IpAddr>,
}

impl QueuePairOptions {
    /// A reliable connection whose work completes on `completions`.
    pub fn reliable(completions: &CompletionQueue) -> Self {
        Self {
            service: Service::Reliable,
            qkey: 0,
            send_completions: completions.clone(),
            receive_completions: completions.clone(),
            shared: None,
            sends: 16,
            receives: 16,
            segments: 1,
            inline: None,
            port: None,
            source: None,
        }
    }

    /// An unreliable connection. Connect it [manually](crate::QueuePair::connect_manually).
    pub fn unreliable(completions: &CompletionQueue) -> Self {
        Self { service: Service::Unreliable, ..Self::reliable(completions) }
    }

    /// A datagram queue pair, which is ready at once and takes only datagrams sent with `qkey`.
    pub fn datagram(completions: &CompletionQueue, qkey: u32) -> Self {
        Self { service: Service::Datagram, qkey, ..Self::reliable(completions) }
    }

    /// Sends the completions of receives to a separate queue.
    pub fn receive_completions(self, completions: &CompletionQueue) -> Self {
        Self { receive_completions: completions.clone(), ..self }
    }

    /// Takes receives from a shared queue, and has none of its own.
    pub fn shared_receives(self, queue: &SharedReceiveQueue) -> Self {
        Self { shared: Some(queue.clone()), ..self }
    }

    /// How much work other than receives it holds: 16 by default. Work counts until its completion
    /// is polled.
    pub fn sends(self, depth: u32) -> Self {
        Self { sends: depth, ..self }
    }

    /// How many receives it holds: 16 by default.
    pub fn receives(self, depth: u32) -> Self {
        Self { receives: depth, ..self }
    }

    /// The most segments in a [`Payload`](crate::Payload): 1 by default, and at most 32.
    pub fn segments(self, count: u32) -> Self {
        Self { segments: count, ..self }
    }

    /// The most bytes of inline data: by default 64, or what the device has if that is less.
    /// Buffers this short are sent inline too, which is faster.
    pub fn inline(self, len: u32) -> Self {
        Self { inline: Some(len), ..self }
    }

    /// The port for datagrams or a manual connection: by default, the first that is active.
    pub fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// The address of its [`Endpoint`](crate::Endpoint), and so its port: by default, the port's
    /// first IPv4 address, or else its first IPv6 one, with link-local ones last in each.
    pub fn source(self, address: IpAddr) -> Self {
        Self { source: Some(address), ..self }
    }
}
