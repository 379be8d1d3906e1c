//! A QP's alternate path, and the three states of automatic path migration (IBTA 17.2.8).

use super::{AlternatePath, Core, Host, MigState, ModifyError, QpAttr, QpEvent, QpMask};
use crate::explain::Cause;

/// Who gave a QP its latest alternate path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PathOwner {
    /// The program, by modifying the QP. Its own traffic arms the pair.
    #[default]
    Program,
    /// The CM, at a program's request. The pair arms itself even if it is idle.
    Cm,
    /// The CM, unasked. Both ends have agreed on a path that they have just tried, so the QP is
    /// armed at once, and it reports a silent path long before its retries run out.
    Failover,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Migration {
    path_owner: PathOwner,
    /// Migrating uses the alternate path up.
    loaded: bool,
    /// A refused request has been reported. A peer repeats it with every packet.
    complained: bool,
}

impl Migration {
    fn loaded_by(path_owner: PathOwner) -> Self {
        Self { path_owner, loaded: true, complained: false }
    }
}

impl Core {
    pub const fn path_owner(&self) -> PathOwner {
        self.migration.path_owner
    }

    /// Whether the QP is in service and has a path to migrate to.
    pub fn is_armed(&self) -> bool {
        self.attr.path_mig_state == MigState::Armed && self.state().receives()
    }

    /// Whether the program replaces failover's path. It knows nothing of that, and so takes the QP
    /// to be in its first state.
    pub(crate) fn takes_over(&self, mask: QpMask) -> bool {
        mask.contains(QpMask::ALT_PATH) && self.path_owner() == PathOwner::Failover
    }

    pub(super) fn check_migration(&self, attr: &QpAttr, mask: QpMask) -> Result<(), ModifyError> {
        use MigState::{Armed, Migrated, Rearm};
        let (loads, AlternatePath { port, address, .. }) =
            (mask.contains(QpMask::ALT_PATH), attr.alternate);
        if loads && port != address.port {
            return Err(ModifyError::AlternatePort { port, in_address: address.port });
        }
        if !mask.contains(QpMask::PATH_MIG_STATE) {
            return Ok(());
        }
        let from = if self.takes_over(mask) { Migrated } else { self.attr.path_mig_state };
        match (from, attr.path_mig_state) {
            (Migrated, Rearm) if !loads && !self.migration.loaded => {
                Err(ModifyError::NoAlternatePath)
            }
            (Migrated | Rearm, Rearm) | (Migrated | Armed, Migrated) => Ok(()),
            (from, to) => Err(ModifyError::Migration { from, to }),
        }
    }

    /// The program is loading a path. One that failover had armed says nothing about it.
    pub(super) fn take_programs_path(&mut self) {
        if self.path_owner() == PathOwner::Failover {
            self.attr.path_mig_state = MigState::Migrated;
        }
        self.migration = Migration::loaded_by(PathOwner::Program);
    }

    /// Loads a path that the CM has agreed on, in any state that receives.
    pub fn load_alternate(&mut self, host: &impl Host, path: AlternatePath, path_owner: PathOwner) {
        // A route that bypasses the QP would carry no MigReq bit.
        host.shut_out_peers();
        let stays_armed = self.is_armed() && self.path_owner() != PathOwner::Failover;
        let armed = stays_armed || path_owner == PathOwner::Failover;
        self.attr.path_mig_state = if armed { MigState::Armed } else { MigState::Rearm };
        (self.attr.alternate, self.migration) = (path, Migration::loaded_by(path_owner));
    }

    /// The peer has shown that it has an alternate path too.
    pub fn arm(&mut self) {
        self.attr.path_mig_state = MigState::Armed;
    }

    /// Whether no packet could show which of the two paths it came by.
    pub fn paths_coincide(&self) -> bool {
        let [current, alternate] = [self.attr.address, self.attr.alternate.address].map(|it| {
            let lids = self.is_on_infiniband().then_some((it.src_path_bits, it.dlid));
            (it.port, it.sgid_index, it.dgid, lids)
        });
        current == alternate
    }

    /// Makes the alternate path the current one.
    pub fn migrate(&mut self, host: &impl Host) {
        host.shut_out_peers();
        let attr = &mut self.attr;
        AlternatePath {
            address: attr.address,
            port: attr.port,
            pkey_index: attr.pkey_index,
            timeout: attr.timeout,
        } = attr.alternate;
        (attr.path_mig_state, self.migration.loaded) = (MigState::Migrated, false);
        self.follow_attributes(host);
        host.raise(QpEvent::PathMigrated);
    }

    /// The peer has asked for migration by a path that is not the alternate one.
    pub fn refuse_migration(&mut self, host: &impl Host) {
        if !std::mem::replace(&mut self.migration.complained, true) {
            host.blame(Cause::WrongAlternatePath);
            host.raise(QpEvent::PathMigrationError);
        }
    }
}
