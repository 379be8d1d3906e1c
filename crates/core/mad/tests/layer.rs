//! Two ports' layers, joined by a link that may lose packets.

use std::time::Duration;

use softverbs_mad::attributes::{rmpp, vendor};
use softverbs_mad::{
    Address, AgentId, Class, Layer, Mad, Method, Output, Refusal, Registration, Sending,
};
use softverbs_proto::time::Time;

const CLASS: Class = Class(0x30);
const OUI: u32 = 0x02_5356;
const HEADER_LEN: usize = 40;
const CLIENT: Registration = Registration {
    qpn: 1,
    class: CLASS.0,
    class_version: 1,
    methods: 0,
    oui: OUI,
    rmpp_version: 1,
    does_own_rmpp: false,
};
const SERVER: Registration = Registration { methods: 1 << Method::GET.0, ..CLIENT };

fn address(lid: usize) -> Address {
    Address { lid: lid as u16, qpn: 1, ..Address::default() }
}

fn request(data_len: usize) -> Vec<u8> {
    let mut message = Mad::request(CLASS, Method::GET, 0, 0).0[..HEADER_LEN].to_vec();
    vendor::OUI.set(&mut message, OUI);
    rmpp::IS_ACTIVE.set(&mut message, true);
    message.extend((0..data_len).map(|index| (index % 251) as u8));
    message
}

/// The client has the LID 0, and the server 1.
struct Pair {
    layers: [Layer; 2],
    agents: [AgentId; 2],
    now: Time,
    carried: Vec<Mad>,
}

impl Pair {
    fn new() -> Self {
        let mut layers = [Layer::new(0), Layer::new(100)];
        let agents = [layers[0].register(CLIENT).unwrap(), layers[1].register(SERVER).unwrap()];
        Self { layers, agents, now: Time::default(), carried: Vec::new() }
    }

    fn send(&mut self, side: usize, message: &[u8], seconds: u64) -> Result<(), Refusal> {
        let (to, timeout) = (address(1 - side), Duration::from_secs(seconds));
        let sending = Sending { to, timeout, retries: 3, context: vec![7] };
        self.layers[side].send(self.agents[side], message, sending, self.now)
    }

    /// Runs until an agent gets something. `loses` is given the count of packets so far.
    fn run(&mut self, loses: impl Fn(usize) -> bool) -> Option<Output> {
        loop {
            match (0..2).find_map(|side| Some((side, self.layers[side].next_output()?))) {
                Some((side, Output::Transmit { mad, .. })) => {
                    if !loses(self.carried.len()) {
                        self.layers[1 - side].receive(address(side), &mad, self.now);
                    }
                    self.carried.push(*mad);
                }
                Some((_, output)) => return Some(output),
                None => {
                    self.now = self.layers.iter().filter_map(Layer::deadline).min()?;
                    self.layers.iter_mut().for_each(|layer| layer.on_timer(self.now));
                }
            }
        }
    }

    fn delivery(&mut self, loses: impl Fn(usize) -> bool) -> Vec<u8> {
        match self.run(loses) {
            Some(Output::Deliver { message, .. }) => message,
            other => panic!("got {other:?}"),
        }
    }
}

#[test]
fn a_message_of_any_length_goes_and_returns_whichever_packet_is_lost() {
    for len in [0, 1, 215, 216, 217, 432, 20_000] {
        for lost in [0, 1, 2, 3, 4, 5, 66, 94, 95, 96, 150, usize::MAX] {
            let (mut pair, sent) = (Pair::new(), request(len));
            pair.send(0, &sent, 5).unwrap();
            let mut echo = pair.delivery(|count| count == lost);
            assert_eq!(echo[HEADER_LEN..], sent[HEADER_LEN..], "{len} {lost}");
            echo[3] = Method::GET_RESPONSE.0;
            pair.send(1, &echo, 0).unwrap();
            assert_eq!(pair.delivery(|count| count == lost)[HEADER_LEN..], sent[HEADER_LEN..]);
            assert!(pair.run(|count| count == lost).is_none(), "{len} {lost}");
        }
    }
}

#[test]
fn segments_have_the_lengths_of_the_specification() {
    let mut pair = Pair::new();
    pair.send(0, &request(500), 0).unwrap();
    pair.delivery(|_| false);
    let data = pair.carried.iter().filter(|mad| rmpp::KIND.get(&mad.0) == 1);
    let shown = data.map(|mad| (mad.0[26] & 7, rmpp::LENGTH.get(&mad.0)));
    // Each segment repeats the class's header of 4 bytes.
    assert_eq!(Vec::from_iter(shown), [(0b011, 512), (0b001, 0), (0b101, 72)]);
}

#[test]
fn a_request_is_repeated_and_then_times_out() {
    let (mut pair, mut sent) = (Pair::new(), request(0));
    rmpp::IS_ACTIVE.set(&mut sent, false);
    pair.send(0, &sent, 1).unwrap();
    assert!(matches!(pair.send(0, &sent, 1), Err(Refusal::Invalid(_))));
    let outcome = pair.run(|_| true);
    assert!(matches!(outcome, Some(Output::TimedOut { context, .. }) if context == [7]));
    assert_eq!((pair.carried.len(), pair.now - Time::default()), (4, Duration::from_secs(4)));
    // Nobody waits for the response any more.
    let late = pair.carried[0].response(softverbs_mad::Status::OK);
    pair.layers[0].receive(address(1), &late, pair.now);
    assert!(pair.run(|_| false).is_none());
}

#[test]
fn a_bad_segment_is_aborted_with_its_reason() {
    // Version, type, flags and status, and then the status of the ABORT.
    for (header, reason) in
        [([2, 1, 3, 0], 125), ([1, 9, 3, 0], 121), ([1, 1, 1, 0], 120), ([1, 1, 3, 5], 124)]
    {
        let (mut pair, mut mad) = (Pair::new(), Mad::padded(&request(0)));
        mad.0[24..28].copy_from_slice(&header);
        rmpp::SEGMENT.set(&mut mad.0, 1_u8);
        pair.layers[1].receive(address(0), &mad, pair.now);
        assert!(pair.run(|_| false).is_none());
        let [abort] = &pair.carried[..] else { panic!("{:?}", pair.carried) };
        assert_eq!((rmpp::KIND.get(&abort.0), rmpp::STATUS.get(&abort.0)), (4, reason));
    }
}

#[test]
fn a_method_has_one_agent() {
    let Pair { layers: [_, mut layer], agents, .. } = Pair::new();
    assert!(matches!(layer.register(SERVER), Err(Refusal::Invalid(_))));
    assert!(layer.register(Registration { oui: OUI + 1, ..SERVER }).is_ok());
    assert!(layer.register(Registration { class_version: 2, ..SERVER }).is_ok());
    layer.unregister(agents[1]);
    assert!(layer.register(SERVER).is_ok());
}
