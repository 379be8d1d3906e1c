//! A listener's connections. As with TCP, they are made before the program asks for them.

use std::collections::VecDeque;
use std::sync::Arc;

use softverbs_engine::cm::Id;

use crate::error::Result;
use crate::wire::PrivateData;

/// The most connections, and the most requests, that may wait.
const LIMIT: usize = 4096;

pub struct Backlog<S> {
    capacity: usize,
    /// Not answered until there is room, since each connection takes buffers.
    requests: VecDeque<(Id, PrivateData)>,
    opening: Vec<Arc<S>>,
    pub ready: VecDeque<Arc<S>>,
    /// How many have become ready.
    pub arrivals: u64,
}

impl<S> Backlog<S> {
    pub fn new() -> Self {
        let (capacity, requests, opening, ready, arrivals) = Default::default();
        Self { capacity, requests, opening, ready, arrivals }
    }

    /// Like Linux, this allows one more than is asked for.
    pub fn set_capacity(&mut self, backlog: usize) {
        self.capacity = backlog.min(LIMIT) + 1;
    }

    /// A request is rejected if it is not from an rsocket, or too many wait.
    pub fn on_request(&mut self, id: Id, private_data: &[u8]) {
        if let Some(peer) = PrivateData::parse(private_data).filter(|_| self.requests.len() < LIMIT)
        {
            self.requests.push_back((id, peer));
        }
    }

    /// Answers as many requests as there is room for.
    pub fn admit(&mut self, answer: impl Fn(Id, PrivateData) -> Result<Arc<S>>) {
        while self.opening.len() + self.ready.len() < self.capacity
            && let Some((id, peer)) = self.requests.pop_front()
        {
            // Failure drops the id, which rejects the request.
            self.opening.extend(answer(id, peer));
        }
    }

    /// The peer of `stream` has completed the connection, or never will.
    pub fn on_completed(&mut self, stream: &S, established: bool) {
        let settled = self.opening.extract_if(.., |other| std::ptr::eq(&**other, stream)).next();
        self.arrivals += u64::from(established);
        self.ready.extend(settled.filter(|_| established));
    }
}
