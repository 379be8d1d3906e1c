//! An iWARP stream's socket, with the pages that a long stream lends to it.

use std::sync::Arc;

use softverbs_diagnostics::fault::FaultyTcp;
use softverbs_os as os;
use softverbs_port::lending::{EARNING_BYTES, Loan, StreamLender};
use softverbs_proto::iwarp::{Closed, Pipe, Positions};

use super::host::QpHost;

#[derive(Default)]
pub(super) struct Lending {
    loan: Option<Arc<Loan<StreamLender>>>,
    /// The position in the stream at which the loan is next renewed.
    renews_at: usize,
}

pub(super) struct LendingTcp<'a> {
    pub tcp: FaultyTcp<'a>,
    pub lending: &'a mut Lending,
    pub qp: &'a QpHost,
}

impl Pipe for LendingTcp<'_> {
    #[inline]
    fn send(&mut self, bytes: &[u8]) -> Result<usize, Closed> {
        self.tcp.send(bytes)
    }

    #[inline]
    fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        self.tcp.receive(into)
    }

    /// Faults and captures must see each byte.
    #[inline]
    fn may_lend(&self) -> bool {
        !self.qp.faults.are_engaged() && self.qp.links.env.capture.is_none()
    }

    fn lend(&mut self, bytes: &[u8], at: Positions) -> Result<usize, Closed> {
        os::sched::keep_to_budget();
        let Lending { loan, renews_at } = self.lending;
        let loan = loan.get_or_insert_with(|| Loan::new(&self.qp.links.env.reactor));
        if at.sent >= *renews_at {
            *renews_at = at.sent + EARNING_BYTES as usize;
            loan.renew();
        }
        let mut lender = loan.take();
        let taken = lender.as_mut().and_then(|it| it.send(self.tcp.tcp.socket, bytes, at));
        loan.give_back(lender);
        taken.map_or_else(|| self.tcp.send(bytes), Ok)
    }
}
