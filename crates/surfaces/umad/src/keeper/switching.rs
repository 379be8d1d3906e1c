//! Taking each MAD to its port, and there to a built-in agent or to one of a program's.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use softverbs_engine::time::Time;
use softverbs_engine::wire::infiniband::FULL_MEMBER;
use softverbs_engine::wire::roce::DEFAULT_PKEY;
use softverbs_mad::agents::{self, Answer};
use softverbs_mad::{
    Address, AgentId, Class, GlobalRoute, Layer, Mad, Output, PERMISSIVE_LID, Packet, Registration,
    Sending, directed_return,
};
use softverbs_os as os;

use super::capture::Captures;
use super::host::Host;
use super::network::{Arrival, Network};
use super::port::Port;
use super::survey::Query;
use super::workers::{AdapterJob, Done, Outcome, SwitchJob, Workers};

/// How long the state of the ports is taken to hold.
const PORTS_LIFE: Duration = Duration::from_millis(50);
/// How often a UDP port that was taken is asked for again.
const REBIND_INTERVAL: Duration = Duration::from_millis(250);
const TABLE_RETRIES: u32 = 3;

/// The two MAD layers that serve one port.
struct Agents {
    /// Has the programs' agents.
    own: Layer,
    /// Stands for the switch, and sends the SA's tables by RMPP. The switch has no table of P_Keys to
    /// index, so in this layer `pkey_index` holds the P_Key itself.
    at_switch: Layer,
    sa: Option<AgentId>,
}

impl Default for Agents {
    fn default() -> Self {
        let mut at_switch = Layer::new(0);
        let sa =
            at_switch.register(Registration { qpn: 1, rmpp_version: 1, ..Registration::default() });
        Self { own: Layer::new(os::random() as u32), at_switch, sa: sa.ok() }
    }
}

pub struct Switching {
    pub host: Arc<Host>,
    pub network: Network,
    pub workers: Workers,
    /// Each packet is recorded where it starts, and where it arrives from outside a cluster.
    captures: Captures,
    ports: Vec<Arc<Port>>,
    refreshed_at: Time,
    last_opening: Time,
    /// By the port's GUID.
    agents: HashMap<u64, Agents>,
}

/// The sender of a packet, as an agent sees it that has the P_Key at `pkey_index`.
fn sender(packet: &Packet, path_bits: u8, pkey_index: u16) -> Address {
    let is_directed = packet.mad.class() == Class::DIRECTED && !packet.mad.arrives_by_lid();
    let lid = if is_directed { PERMISSIVE_LID } else { packet.slid };
    Address {
        lid,
        qpn: packet.source_qp.into(),
        sl: packet.sl,
        path_bits,
        pkey_index,
        global: packet.global,
    }
}

/// Only QP 0 and QP 1 take MADs.
fn packet(
    mad: Mad,
    (slid, gid, source_qp): (u16, u128, u8),
    pkey: u16,
    to: Address,
) -> Option<Packet> {
    let destination_qp = u8::try_from(to.qpn).ok().filter(|&qpn| qpn <= 1)?;
    let global = to.global.map(|route| GlobalRoute { gid, ..route });
    Some(Packet { slid, dlid: to.lid, pkey, sl: to.sl, source_qp, destination_qp, global, mad })
}

fn response_of(answer: &Answer) -> Mad {
    let mut response = answer.mad();
    if response.class() == Class::DIRECTED {
        directed_return(&mut response);
    }
    response
}

impl Switching {
    pub fn new(host: Arc<Host>, network: Network, workers: Workers) -> Self {
        let (captures, ports, refreshed_at, last_opening, agents) = Default::default();
        Self { host, network, workers, captures, ports, refreshed_at, last_opening, agents }
    }

    pub fn refresh_ports(&mut self) {
        self.ports = self.host.ports();
        self.network.follow(&self.ports);
        self.refreshed_at = os::now();
    }

    fn refresh_ports_if_due(&mut self) {
        if os::now() - self.refreshed_at > PORTS_LIFE {
            self.refresh_ports();
        }
    }

    /// A program opens a port. From now on the answers show all that has happened so far.
    pub fn note_opening(&mut self) {
        (self.last_opening, self.captures) = (os::now(), Captures::default());
        self.refresh_ports();
    }

    pub fn find(&self, is_meant: impl Fn(&Port) -> bool) -> Option<Arc<Port>> {
        self.ports.iter().find(|port| is_meant(port)).cloned()
    }

    pub fn layer(&mut self, guid: u64) -> &mut Layer {
        &mut self.agents.entry(guid).or_default().own
    }

    pub fn deadline(&self) -> Option<Time> {
        let layers = self.agents.values().flat_map(|agents| [&agents.own, &agents.at_switch]);
        let rebind = self.network.is_displaced().then(|| self.refreshed_at + REBIND_INTERVAL);
        layers.filter_map(Layer::deadline).chain(rebind).min()
    }

    /// Takes in what has arrived, runs the timers and forwards all packets. Returns what is for
    /// programs, each with its port's GUID.
    pub fn advance(&mut self) -> Vec<(u64, Output)> {
        if self.network.is_displaced() {
            self.refresh_ports_if_due();
        }
        self.network.receive().into_iter().for_each(|arrival| self.take_arrival(arrival));
        self.workers.wake.clear();
        while let Ok(done) = self.workers.done.try_recv() {
            self.take_outcome(done);
        }
        for Agents { own, at_switch, .. } in self.agents.values_mut() {
            [own, at_switch].into_iter().for_each(|layer| layer.on_timer(os::now()));
        }
        let mut for_programs = Vec::new();
        while let Some((guid, is_of_switch, output)) = self.next_output() {
            match output {
                Output::Transmit { to, mad, .. } if is_of_switch => {
                    _ = self.send_segment(guid, to, *mad)
                }
                Output::Transmit { qpn, to, mad } => _ = self.send(guid, qpn, to, *mad),
                _ if is_of_switch => {}
                output => for_programs.push((guid, output)),
            }
        }
        for_programs
    }

    fn next_output(&mut self) -> Option<(u64, bool, Output)> {
        self.agents.iter_mut().find_map(|(&guid, agents)| {
            let own = agents.own.next_output().map(|output| (guid, false, output));
            own.or_else(|| Some((guid, true, agents.at_switch.next_output()?)))
        })
    }

    fn send(&mut self, guid: u64, qpn: u8, to: Address, mad: Mad) -> Option<()> {
        self.refresh_ports_if_due();
        let port = self.find(|port| port.guid() == guid)?;
        let info = &port.info;
        let pkey =
            if qpn == 0 { DEFAULT_PKEY } else { *info.pkeys.get(usize::from(to.pkey_index))? };
        let slid = info.lid | u16::from(to.path_bits) & ((1 << info.lmc) - 1);
        let packet = packet(mad, (slid, info.gid(), qpn), pkey, to).filter(Packet::suits_its_qp)?;
        self.captures.record(&port, &packet);
        match packet.mad.class() {
            Class::DIRECTED if packet.mad.stays_at_sender() => {
                self.arrive(&port, Packet { dlid: slid, ..packet })
            }
            Class::DIRECTED => self.ask_switch(port, packet),
            _ => self.forward(&port, packet),
        }
        Some(())
    }

    fn ask_switch(&self, port: Arc<Port>, packet: Packet) {
        if port.info.is_active {
            let _ = self.workers.switches.try_send(SwitchJob {
                port,
                packet,
                not_before: self.last_opening,
            });
        }
    }

    /// Takes a packet from a port to its LID. A port reaches itself even if its link is down.
    fn forward(&mut self, from: &Arc<Port>, packet: Packet) {
        let is_meant = |other: &Port| other.info.has_lid(packet.dlid) && other.is_beside(from);
        if from.info.has_lid(packet.dlid) {
            self.arrive(from, packet);
        } else if !from.info.is_active {
            // The packet is lost.
        } else if [from.info.sm_lid, PERMISSIVE_LID].contains(&packet.dlid) {
            let (at_switch, asker) =
                (&mut self.agents.entry(from.guid()).or_default().at_switch, sender(&packet, 0, 0));
            if !at_switch.receive(asker, &packet.mad, os::now()) {
                self.ask_switch(Arc::clone(from), packet);
            }
        } else if let Some(to) = self.find(is_meant) {
            if to.info.is_active {
                self.arrive(&to, packet);
            }
        } else {
            self.network.send(from, &packet);
        }
    }

    fn take_arrival(&mut self, arrival: Arrival) {
        self.refresh_ports_if_due();
        let is_there = |port: &Port, slid| {
            port.info.is_active
                && port.address == arrival.local.ip()
                && port.may_come_from(slid, arrival.source)
        };
        if let Some(packet) = Packet::parse(&arrival.bytes).filter(Packet::suits_its_qp) {
            if let Some(port) =
                self.find(|port| is_there(port, packet.slid) && port.info.has_lid(packet.dlid))
            {
                if port.rail.is_none() {
                    self.captures.record(&port, &packet);
                }
                self.network.note_sender(&arrival, &packet);
                self.arrive(&port, packet);
            }
        } else if let Ok(query) = serde_json::from_slice::<Query>(&arrival.bytes)
            && self
                .find(|port| is_there(port, query.lid) && !port.info.has_lid(query.lid))
                .is_some()
        {
            let _ = arrival.socket.send_to(&[], arrival.source);
            let _ = self.workers.adapters.try_send(AdapterJob::NetworkQuery(
                arrival.socket,
                arrival.source,
                query,
            ));
        }
    }

    /// QP 0 is in no partition (IBTA 10.9.8).
    fn pkey_index(port: &Port, packet: &Packet) -> Option<u16> {
        if packet.destination_qp == 0 { Some(0) } else { port.info.pkey_index(packet.pkey) }
    }

    fn arrive(&mut self, port: &Arc<Port>, packet: Packet) {
        if Self::pkey_index(port, &packet).is_none() {
            let _ = self.workers.adapters.try_send(AdapterJob::PkeyViolation(Arc::clone(port)));
        } else if agents::is_built_in(&packet.mad) {
            let _ = self
                .workers
                .adapters
                .try_send(AdapterJob::Request(Arc::clone(port), packet.into()));
        } else if !self.offer(port, &packet)
            && let Some(refusal) = agents::refuse(&packet.mad)
        {
            self.respond(port, &packet, &refusal);
        }
    }

    /// Returns `false` for a request that no program wants.
    fn offer(&mut self, port: &Port, packet: &Packet) -> bool {
        let path_bits = (packet.dlid & ((1 << port.info.lmc) - 1)) as u8;
        let from = sender(packet, path_bits, Self::pkey_index(port, packet).unwrap_or(0));
        self.layer(port.guid()).receive(from, &packet.mad, os::now())
    }

    fn respond(&mut self, port: &Arc<Port>, request: &Packet, answer: &Answer) {
        let index = Self::pkey_index(port, request).filter(|_| request.destination_qp != 0);
        let pkey = index.map_or(DEFAULT_PKEY, |index| port.info.pkeys[usize::from(index)]);
        let response = request.reversed(response_of(answer), port.info.gid(), pkey);
        self.captures.record(port, &response);
        self.forward(port, response);
    }

    fn take_outcome(&mut self, (guid, packet, outcome): Done) {
        let Some(port) = self.find(|port| port.guid() == guid) else { return };
        match outcome {
            Outcome::Routed(dlid) => self.forward(&port, Packet { dlid, ..packet }),
            Outcome::AdapterAnswer(answer) => {
                // What the adapter does not know may be meant for a program.
                let is_open = answer.as_ref().is_none_or(|it| it.mad().status().is_unsupported());
                let is_taken = is_open && self.offer(&port, &packet);
                if let Some(answer) = answer.filter(|_| !is_taken) {
                    self.respond(&port, &packet, &answer);
                }
            }
            Outcome::SwitchAnswer(answer) if answer.mad().is_rmpp_active() => {
                let to = sender(&packet, 0, packet.pkey | FULL_MEMBER);
                let sending = Sending { to, retries: TABLE_RETRIES, ..Sending::default() };
                let Agents { at_switch, sa, .. } = self.agents.entry(guid).or_default();
                // It is refused if the asker has repeated its request while the table is on its way.
                let _ = sa.map(|sa| at_switch.send(sa, &answer.message, sending, os::now()));
            }
            Outcome::SwitchAnswer(answer) => {
                let gid = port.switch_gid();
                let response =
                    packet.reversed(response_of(&answer), gid, packet.pkey | FULL_MEMBER);
                self.arrive_from_switch(&port, Packet { slid: port.info.sm_lid, ..response });
            }
        }
    }

    fn arrive_from_switch(&mut self, port: &Arc<Port>, packet: Packet) {
        self.captures.record(port, &packet);
        self.arrive(port, packet);
    }

    fn send_segment(&mut self, guid: u64, to: Address, mad: Mad) -> Option<()> {
        let port = self.find(|port| port.guid() == guid)?;
        let from = (port.info.sm_lid, port.switch_gid(), 1);
        self.arrive_from_switch(&port, packet(mad, from, to.pkey_index, to)?);
        Some(())
    }
}
