//! Many connections over a network that loses, repeats and reorders messages.

use std::collections::HashSet;

use softverbs_proto::cm::{Event, State};
use softverbs_proto::time::Time;
use softverbs_wire::cm::{CommId, Mad};

use crate::pair::{Pair, Side, random};

const CONNECTIONS: u32 = 20;

/// Carries one round of messages: a fifth are lost, and a fifth come twice, perhaps much later.
fn carry(
    from: &mut Side,
    to: &mut Side,
    delayed: &mut Vec<Mad>,
    now: Time,
    dice: &mut impl FnMut() -> u32,
) -> bool {
    let mut mads = from.sent();
    let any = !mads.is_empty();
    mads.extend(delayed.extract_if(.., |_| dice().is_multiple_of(2)));
    mads.sort_by_cached_key(|_| dice());
    for mad in mads {
        match dice() % 5 {
            0 => continue,
            1 => delayed.push(mad.clone()),
            _ => {}
        }
        // Ignoring a message is often right here.
        let _ = to.cm.handle_mad(now, to.route, &mad);
    }
    any
}

/// Accepts everything, and hangs up when the peer does or the dice say so.
fn react(side: &mut Side, now: Time, ended: &mut HashSet<CommId>, dice: &mut impl FnMut() -> u32) {
    while let Some((id, event)) = side.cm.poll_event() {
        // A later message of the same round may have overtaken the event.
        let state = side.cm.state(id).unwrap_or(State::Idle);
        match event {
            Event::Request(..) if matches!(state, State::ReqReceived | State::MraReqSent) => {
                side.cm.accept(now, id, &side.offer(id.0)).unwrap();
            }
            Event::Reply(_) => {
                side.cm.confirm(id).unwrap();
                if dice().is_multiple_of(2) {
                    side.cm.disconnect(now, id).unwrap();
                }
            }
            Event::Established => side.cm.disconnect(now, id).unwrap(),
            Event::Disconnected { timed_out } => {
                assert!(!timed_out && ended.insert(id), "{id} ended twice, or by a time-out");
                side.cm.disconnect(now, id).unwrap();
            }
            // A REQ that outlived its connection is accepted, but its REP is never answered.
            Event::TimeWaitExit | Event::TimedOut => side.cm.release(now, id),
            other => panic!("{id}: {other:?}"),
        }
    }
}

#[test]
fn every_connection_is_made_and_ends_once_on_each_side() {
    for seed in 0..100 {
        println!("seed {seed}");
        let mut dice = random(seed);
        let mut pair = Pair::on_two_hosts();
        let clients: HashSet<_> = (0..CONNECTIONS).map(|n| pair.connect(n + 2)).collect();
        let (mut client_ended, mut server_ended) = (HashSet::new(), HashSet::new());
        let (mut forth, mut back) = (Vec::new(), Vec::new());
        loop {
            let Pair { now, client, server } = &mut pair;
            let mut busy = carry(client, server, &mut forth, *now, &mut dice);
            react(server, *now, &mut server_ended, &mut dice);
            busy |= carry(server, client, &mut back, *now, &mut dice);
            react(client, *now, &mut client_ended, &mut dice);
            if !busy && !pair.wait() {
                break;
            }
        }
        assert_eq!(client_ended, clients);
        assert_eq!(server_ended.len(), clients.len());
        assert_eq!((pair.client.cm.connection_count(), pair.server.cm.connection_count()), (0, 0));
    }
}
