//! What a change of path means for the requests that are under way.

use super::Requester;
use super::window::SendWindow;
use crate::ib::{Context, Link, Silence};
use crate::time::Time;
use crate::verbs::{Core, Host};

impl Silence {
    /// Retries beyond the count keep a QP from failing. One that `may_migrate` instead needs none.
    pub(super) fn unless(self, may_migrate: bool) -> Self {
        if may_migrate && matches!(self, Self::Unexplained { .. }) { Self::Lost } else { self }
    }
}

impl Requester {
    /// Whether running out of retries leads to migration, and not to failure.
    pub(super) fn may_migrate(&self, core: &Core) -> bool {
        core.is_armed() && self.retry.may_reload()
    }

    /// Takes the alternate path, and goes back to the oldest PSN that is not acknowledged.
    #[cold]
    pub fn migrate(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        cx.take_alternate();
        if cx.core.state().sends() {
            (self.recovering, self.window) = (false, SendWindow::new(cx.core.attr().path_mtu));
            let settings = (cx.core.attr(), cx.link.shape());
            self.retry.on_migration(cx.host, settings, self.awaits_peer());
            self.go_back(cx.core);
        }
    }

    /// The QP has a new alternate path.
    pub fn follow_path_owner(&mut self, cx: &Context<'_, impl Host, impl Link>) {
        self.retry.follow(cx.host, (cx.core.attr(), cx.link.shape()), cx.core.path_owner());
    }

    pub fn is_stalled(&self, now: Time) -> bool {
        self.awaits_peer() && self.retry.is_stalled(now)
    }

    pub(super) fn report_stall(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if self.awaits_peer() && self.retry.has_just_stalled(cx.host) {
            cx.link.note_stall();
        }
    }
}
