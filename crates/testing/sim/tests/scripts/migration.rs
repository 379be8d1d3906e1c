//! The three states of path migration, and the MigReq bit.

use softverbs_proto::verbs::MigState::{Armed, Migrated, Rearm};
use softverbs_proto::verbs::{
    Discard, MigState, ModifyError, PathOwner, QpAttr, QpEvent, QpMask, QpType,
};
use softverbs_sim::{Frame, attributes};
use softverbs_wire::roce::{Header, Nak, Part};

use crate::script::{Input, NOTHING, Script, nak, write};

impl Script {
    fn feed_by(&mut self, path: u8, mig_req: bool, psn: u32, (body, len): Input) -> Vec<String> {
        let header = Header { mig_req, ..self.header(psn, body) };
        self.feed_frame(&Frame::new(&header, &vec![1; len]).by(path))
    }

    fn write_by(&mut self, path: u8, mig_req: bool, psn: u32) -> Vec<String> {
        self.feed_by(path, mig_req, psn, write(Part::Only, self.at(0, 8), 8))
    }

    fn migration(&self) -> MigState {
        self.node.core.attr().path_mig_state
    }

    /// The path and the MigReq bit of each packet of the newest step.
    fn marks(&self) -> Vec<(u8, bool)> {
        self.output.iter().map(|frame| (frame.path, frame.parse().0.mig_req)).collect()
    }

    /// Armed for path 1, by a Write with PSN 0.
    fn armed(kind: QpType, attr: &QpAttr) -> Self {
        let mut script = Self::new(kind, attr);
        script.node.set_migration(Rearm, Some(1)).unwrap();
        script.write_by(0, false, 0);
        assert_eq!(script.migration(), Armed);
        script
    }
}

#[test]
fn only_a_clear_bit_on_the_current_path_arms() {
    let mut script = Script::rc();
    script.node.set_migration(Rearm, Some(1)).unwrap();
    assert_eq!(script.sent(), NOTHING);
    assert_eq!(script.write_by(0, true, 0), ["0 ack"]);
    assert_eq!(script.marks(), [(0, false)]);
    for mig_req in [false, true] {
        assert_eq!(script.write_by(1, mig_req, 1), NOTHING);
    }
    assert_eq!(script.migration(), Rearm);
    script.write_by(0, false, 1);
    assert_eq!((script.migration(), script.node.machine.take_events()), (Armed, vec![]));
}

#[test]
fn a_request_by_any_path_but_the_alternate_is_refused() {
    for (kind, path) in [(QpType::Rc, 0), (QpType::Rc, 2), (QpType::Uc, 0), (QpType::Uc, 2)] {
        let mut script = Script::armed(kind, &attributes());
        for _ in 0..2 {
            assert_eq!(script.write_by(path, true, 1), NOTHING);
            assert_eq!((script.dropped, script.migration()), (Some(Discard::WrongPath), Armed));
        }
        assert_eq!(script.node.machine.take_events(), [QpEvent::PathMigrationError]);
        script.write_by(1, true, 1);
        assert_eq!((script.dropped, script.migration()), (None, Migrated));
        assert_eq!(script.node.machine.take_events(), [QpEvent::PathMigrated]);
        script.write_by(0, false, 2);
        assert_eq!(script.dropped, Some(Discard::OldPath));
    }
}

#[test]
fn a_follower_sends_again_by_the_new_path() {
    let mut script = Script::armed(QpType::Rc, &attributes());
    script.post_send(8);
    assert_eq!(script.write_by(1, true, 1), ["0 send only 8B!", "1 ack"]);
    assert_eq!(script.marks(), [(1, true); 2]);
    assert_eq!(script.node.core.attr().port, 2);
}

#[test]
fn naks_that_use_up_the_retries_lead_to_migration() {
    let mut script = Script::armed(QpType::Rc, &QpAttr { retry_cnt: 0, ..attributes() });
    script.post_send(8);
    assert_eq!(script.feed_by(0, false, 0, nak(Nak::Sequence)), ["0 send only 8B!"]);
    assert_eq!(script.marks(), [(1, true)]);
}

#[test]
fn a_program_takes_over_from_failover_as_if_there_had_been_none() {
    let mut script = Script::rc();
    let path = script.node.offer_path(1);
    script.node.enter(|transport, cx| transport.load_alternate(cx, path, PathOwner::Failover));
    let attr = QpAttr { alternate: script.node.offer_path(2), ..QpAttr::default() };
    script.node.enter(|transport, cx| transport.modify(cx, &attr, QpMask::ALT_PATH)).unwrap();
    assert_eq!(script.migration(), Migrated);
    assert_eq!(script.node.set_migration(Rearm, None), Ok(()));
}

#[test]
fn loading_a_path_over_failovers_armed_one_moves_nothing() {
    let mut script = Script::rc();
    let path = script.node.offer_path(1);
    script.node.enter(|transport, cx| transport.load_alternate(cx, path, PathOwner::Failover));
    script.write_by(0, false, 0);
    assert_eq!(script.migration(), Armed);
    let before = script.node.core.attr().address;
    script.node.set_migration(Migrated, Some(2)).unwrap();
    assert_eq!(script.node.core.attr().address, before);
}

#[test]
fn a_program_may_only_rearm_and_migrate() {
    let mut script = Script::rc();
    let refused = |from, to| Err(ModifyError::Migration { from, to });
    assert_eq!(script.node.set_migration(Rearm, None), Err(ModifyError::NoAlternatePath));
    assert_eq!(script.node.set_migration(Armed, Some(1)), refused(Migrated, Armed));
    script.node.set_migration(Rearm, Some(1)).unwrap();
    assert_eq!(script.node.set_migration(Migrated, None), refused(Rearm, Migrated));
    script.write_by(0, false, 0);
    assert_eq!(script.node.set_migration(Rearm, None), refused(Armed, Rearm));
    script.node.set_migration(Migrated, None).unwrap();
    assert_eq!(script.sent(), ["0 ack"]);
    assert_eq!(script.marks(), [(1, true)]);
    assert_eq!(script.node.set_migration(Rearm, None), Err(ModifyError::NoAlternatePath));
}
