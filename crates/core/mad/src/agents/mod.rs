//! The built-in agents: for subnet management (SMA), performance management (PMA) and subnet
//! administration (SA).

mod answer;
mod pma;
mod sa;
mod sma;

pub use self::answer::Answer;
use self::sma::Node;
use crate::attributes::{id, rmpp};
use crate::mad::{Class, Mad, Method, Status};
use crate::subnet::{Detail, EndPort, Subnet};

/// Whether an adapter's built-in agents have the first look at a MAD.
pub fn is_built_in(mad: &Mad) -> bool {
    let class = mad.class();
    !mad.is_response() && (class.is_subnet_management() || class == Class::PERFORMANCE)
}

/// What the adapters' ports must show for an answer. `by_switch` says who gives it.
pub fn detail_needed(request: &Mad, by_switch: bool) -> Detail {
    match (request.class(), request.attribute()) {
        (Class::ADMINISTRATION, id::PORT_INFO_RECORD) => Detail::Counters,
        (Class::ADMINISTRATION, id::MEMBER_RECORD | id::MULTICAST_FORWARDING_RECORD) => {
            Detail::Groups
        }
        (Class::ADMINISTRATION, id::PATH_RECORD) if sa::is_for_multicast(request) => Detail::Groups,
        (Class::PERFORMANCE, id::PORT_COUNTERS | id::PORT_COUNTERS_EXTENDED) => Detail::Counters,
        (Class::SUBNET | Class::DIRECTED, id::PORT_INFO) if !by_switch => Detail::Counters,
        (Class::SUBNET | Class::DIRECTED, id::MULTICAST_FORWARDING_TABLE) => Detail::Groups,
        _ => Detail::Basic,
    }
}

/// What a port says to a request for which it has no agent. Linux answers only these two methods.
pub fn refuse(request: &Mad) -> Option<Answer> {
    let is_known = request.base_version() == Mad::BASE_VERSION;
    let status = if is_known { Status::BAD_ATTRIBUTE } else { Status::BAD_VERSION };
    (matches!(request.method(), Method::GET | Method::SET) && expects_response(request))
        .then(|| Answer::failure(request, status))
}

fn expects_response(mad: &Mad) -> bool {
    const DATA: u128 = 1;
    let is_rmpp_control = mad.is_rmpp_active() && rmpp::KIND.get(&mad.0) != DATA;
    !mad.is_response() && !is_rmpp_control && !matches!(mad.method(), Method::SEND | Method::TRAP)
}

/// Checks what is the same for all agents, and then lets `agent` answer.
fn checked(request: &Mad, agent: impl FnOnce() -> Result<Answer, Status>) -> Option<Answer> {
    let versions = (request.base_version(), request.class_version());
    let outcome = match request.method() {
        _ if !expects_response(request) => return None,
        _ if versions != (Mad::BASE_VERSION, request.class().version()) => Err(Status::BAD_VERSION),
        Method::GET | Method::SET => agent(),
        _ if request.class() == Class::ADMINISTRATION => agent(),
        _ => Err(Status::BAD_METHOD),
    };
    Some(outcome.unwrap_or_else(|status| Answer::failure(request, status)))
}

fn answer_as(request: &Mad, node: Node<'_>) -> Option<Answer> {
    match request.class() {
        Class::SUBNET | Class::DIRECTED => checked(request, || sma::answer(request, node)),
        Class::PERFORMANCE => checked(request, || pma::answer(request, node)),
        _ => refuse(request),
    }
}

/// The answer of the adapter that has `ports`, to a request that has come in by port `arrival`. Its
/// changes name those ports.
pub fn answer_as_adapter(request: &Mad, ports: &[EndPort], arrival: u8) -> Option<Answer> {
    let own = ports.iter().find(|port| port.number == arrival)?;
    answer_as(request, Node::Adapter { ports, own })
}

/// The answer of the switch, to a request that has come in by its port `arrival`. Its changes name
/// the switch's ports.
pub fn answer_as_switch(request: &Mad, subnet: &Subnet, arrival: u8) -> Option<Answer> {
    match (request.class(), request.method()) {
        (Class::ADMINISTRATION, _) => checked(request, || sa::answer(request, subnet)),
        // The subnet manager takes note of nothing, since it looks at the subnet for each request.
        (Class::SUBNET, Method::TRAP) => Some(Answer::success(request, request.data())),
        _ => answer_as(request, Node::Switch { subnet, arrival }),
    }
}
