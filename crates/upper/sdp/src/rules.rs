//! The rules of `softverbs run --sdp`, which pick TCP connections by the server's address and port.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use softverbs_config::address::{self, IpNet, NetworkError};

/// Which end of a connection a program is about to become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It connects to the address.
    Connect,
    /// It listens on the address.
    Listen,
}

/// Why a rule was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "in the rule {rule:?}, {reason}; expected [!][connect=|listen=]ADDRESS[/BITS][:PORT[-PORT]], \
     such as '*:5201', '10.0.0.0/8' or '[::1]:8000-8099'"
)]
pub struct RuleError {
    rule: String,
    reason: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    is_exception: bool,
    role: Option<Role>,
    network: Option<IpNet>,
    ports: RangeInclusive<u16>,
}

/// Rules with commas between them. The first that matches decides, and `!` keeps TCP.
///
/// ```
/// use softverbs_sdp::{Role, Rules};
///
/// let rules: Rules = "!*:22,10.0.0.0/8".parse()?;
/// assert!(rules.choose(Role::Connect, ([10, 1, 2, 3], 80).into()));
/// assert!(!rules.choose(Role::Connect, ([10, 1, 2, 3], 22).into()));
/// # Ok::<(), softverbs_sdp::RuleError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules(Vec<Rule>);

fn parse_network(text: &str) -> Result<Option<IpNet>, &'static str> {
    if matches!(text, "*" | "all" | "") {
        return Ok(None);
    }
    let network = address::parse_network(text).map_err(|error| match error {
        NetworkError::Address => "the address is not '*' or a numeric one",
        NetworkError::PrefixLength { .. } => "the prefix is not a number of the address's bits",
    })?;
    // As where a server is bound to it, the unspecified address stands for all of its family.
    let is_wildcard = network.addr().is_unspecified() && network == network.addr().into();
    Ok(Some(if is_wildcard { IpNet::new_assert(network.addr(), 0) } else { network }))
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    if text == "*" {
        return Ok(0..=u16::MAX);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let port = |text: &str| text.parse().ok().filter(|&port| port > 0);
    let (first, last) = port(first).zip(port(last)).ok_or("a port is not from 1 to 65535")?;
    if first <= last { Ok(first..=last) } else { Err("the range of ports is backwards") }
}

impl Rule {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (is_exception, text) = text.strip_prefix('!').map_or((false, text), |it| (true, it));
        let (role, text) = match text.split_once('=') {
            None => (None, text),
            Some(("connect", rest)) => (Some(Role::Connect), rest),
            Some(("listen", rest)) => (Some(Role::Listen), rest),
            Some(_) => return Err("the role is neither connect nor listen"),
        };
        let (network, ports) = match text.rsplit_once(':') {
            _ if text.is_empty() => return Err("there is no address"),
            None if text.bytes().all(|it| it.is_ascii_digit() || it == b'-') => ("*", text),
            // An IPv6 address needs brackets if a port follows.
            Some((network, ports))
                if !network.contains(':') || (network.contains(']') && !ports.contains(']')) =>
            {
                (network, ports)
            }
            _ => (text, "*"),
        };
        Ok(Self {
            is_exception,
            role,
            network: parse_network(network)?,
            ports: parse_ports(ports)?,
        })
    }

    fn matches(&self, role: Role, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let has = |network: IpNet| {
            // A wildcard listener is reached by the network's addresses, and by others too.
            if role == Role::Listen && ip.is_unspecified() {
                return (ip.is_ipv6() || network.addr().is_ipv4())
                    && (!self.is_exception || network.prefix_len() == 0);
            }
            network.contains(&ip)
        };
        self.role.is_none_or(|own| own == role)
            && self.ports.contains(&address.port())
            && self.network.is_none_or(has)
    }
}

impl Rules {
    /// The variable that carries them to a program.
    pub const VARIABLE: &str = "SOFTVERBS_SDP";
    /// The variable for [`Options::zero_copy_from`](crate::Options::zero_copy_from) in such a
    /// program. 0 is never.
    pub const ZERO_COPY_VARIABLE: &str = "SOFTVERBS_SDP_ZERO_COPY";

    /// Whether connections to the server at `address` are to use SDP.
    pub fn choose(&self, role: Role, address: SocketAddr) -> bool {
        self.0.iter().find(|rule| rule.matches(role, address)).is_some_and(|it| !it.is_exception)
    }
}

impl FromStr for Rules {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let rule = |rule: &str| {
            Rule::parse(rule.trim()).map_err(|reason| RuleError { rule: rule.into(), reason })
        };
        text.split(',').map(rule).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::Role::{Connect, Listen};
    use super::*;

    #[test]
    fn rules_choose_by_role_address_and_port() {
        let cases = [
            ("all", Connect, "[2001:db8::1]:1", true),
            ("5201", Connect, "192.0.2.1:5201", true),
            (":5201", Connect, "192.0.2.1:5202", false),
            ("*:80-89", Listen, "[::]:89", true),
            ("192.0.2.0/25", Connect, "192.0.2.127:80", true),
            ("192.0.2.0/25", Connect, "192.0.2.128:80", false),
            ("192.0.2.1:*", Connect, "[::ffff:192.0.2.1]:80", true),
            ("0.0.0.0:80", Connect, "192.0.2.1:80", true),
            ("0.0.0.0/0", Connect, "[::1]:80", false),
            ("::1", Connect, "[::1]:80", true),
            ("[::1]", Connect, "[::1]:80", true),
            ("[2001:db8::]/32:80", Connect, "[2001:db8::5]:80", true),
            ("192.0.2.1:80", Listen, "[::]:80", true),
            ("[::1]:80", Listen, "0.0.0.0:80", false),
            ("listen=*", Connect, "192.0.2.1:80", false),
            ("!*:22, *", Connect, "192.0.2.1:22", false),
            ("!127.0.0.1,*", Listen, "0.0.0.0:80", true),
        ];
        for (rules, role, address, expected) in cases {
            let chosen = rules.parse::<Rules>().unwrap().choose(role, address.parse().unwrap());
            assert_eq!(chosen, expected, "{rules} for {role:?} {address}");
        }
    }

    #[test]
    fn a_bad_rule_is_named() {
        for rule in
            ["", "host:80", "*:0", "*:65536", "*:9-1", "10.0.0.0/33", "serve=*", "*:", "\n?"]
        {
            let error = format!("*:1,{rule}").parse::<Rules>().unwrap_err().to_string();
            assert!(error.starts_with(&format!("in the rule {rule:?}, ")), "{error}");
        }
    }

    #[test]
    fn arbitrary_text_never_panics() {
        let pieces =
            ["!", "*", ":", "::", "[", "]", "/", "-", ",", "=", "1", "96", "ffff", "é", "1.2.3.4"];
        let mut random = fastrand::Rng::with_seed(27);
        let mut text =
            || (0..random.usize(..9)).filter_map(|_| random.choice(pieces)).collect::<String>();
        let all = (0..50_000).filter_map(|_| text().parse::<Rules>().ok());
        assert!(all.filter(|it| it.choose(Connect, ([1, 2, 3, 4], 1).into())).count() > 100);
    }
}
