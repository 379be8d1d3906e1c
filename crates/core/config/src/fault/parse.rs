//! The text of faults: `KIND[=VALUE]` and then `,KEY=VALUE` for its scope and trigger.
//!
//! Semicolons separate faults. Several kinds between two semicolons share the scope and the trigger.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use softverbs_proto::verbs::{Queue, Status};
use softverbs_wire::cm::RejectReason;

use super::names::{CALLS, ERRNOS, MESSAGES, REFUSABLE};
use super::spec::{
    CERTAIN, Direction, Effect, Fault, MAX_FAULTS, Messages, Scope, Trigger, Victim,
};
use crate::units::{parse_integer, parse_percent, parse_rate, parse_time};

const KINDS: [&str; 17] = [
    "loss[=PERCENT]",
    "duplicate[=PERCENT]",
    "reorder[=PERCENT]",
    "corrupt[=PERCENT]",
    "bitflip[=PERCENT]",
    "ecn[=PERCENT]",
    "delay=TIME[:JITTER]",
    "rate=RATE",
    "partition[=in|out|both]",
    "fail=CALL[:ERRNO]",
    "status=STATUS[:send|recv]",
    "rnr[=PERCENT]",
    "fatal=qp|cq|device",
    "cm-loss=MESSAGE",
    "cm-delay=MESSAGE:TIME",
    "cm-reject=MESSAGE[:REASON]",
    "ack-and-die[=TIME]",
];
const KEYS: [&str; 12] = [
    "device=NAME",
    "port=PORT",
    "qp=N",
    "peer=ADDRESS",
    "dir=in|out|both",
    "chance=PERCENT",
    "nth=N",
    "every=N",
    "skip=N",
    "count=N",
    "after=TIME",
    "for=TIME",
];
const MAX_TIME: Duration = Duration::from_secs(1_000_000);
/// The default for how long `ack-and-die` goes on acknowledging before the device fails.
const ACK_AND_DIE_TIME: Duration = Duration::from_millis(50);

/// Text that is not a fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at position {position} ({found:?}): {problem}")]
#[non_exhaustive]
pub struct FaultError {
    /// Of the first character that is wrong, from 1.
    pub position: usize,
    pub found: String,
    /// What would have been valid.
    pub problem: String,
}

/// A slice of the text, and what is wrong with it.
struct Mistake<'a>(&'a str, String);

type Parsed<'a, T> = Result<T, Mistake<'a>>;

fn expected<'a>(found: &'a str, what: &str) -> Mistake<'a> {
    Mistake(found, format!("expected {what}"))
}

/// `NAME[=VALUE]`. A missing value is the empty slice at the end, which keeps its position.
#[derive(Clone, Copy)]
struct Item<'a> {
    name: &'a str,
    value: &'a str,
    is_bare: bool,
}

impl<'a> Item<'a> {
    fn new(text: &'a str, separator: char) -> Self {
        let text = text.trim();
        let (name, value) = text.split_once(separator).unwrap_or((text, &text[text.len()..]));
        Self { name: name.trim_end(), value: value.trim_start(), is_bare: name.len() == text.len() }
    }

    fn is_among(&self, forms: &[&str]) -> bool {
        let is_ours = |form: &&str| form.split(['[', '=']).next() == Some(&self.word());
        forms.iter().any(is_ours)
    }

    fn word(&self) -> String {
        self.name.to_ascii_lowercase().replace('_', "-")
    }

    fn value_or<T>(&self, default: T, parse: fn(&'a str) -> Parsed<'a, T>) -> Parsed<'a, T> {
        if self.is_bare { Ok(default) } else { parse(self.value) }
    }

    fn text(&self) -> String {
        if self.is_bare { self.word() } else { format!("{}={}", self.word(), self.value) }
    }
}

impl Fault {
    /// Whether `word` is a kind of fault, such as `delay`.
    pub fn is_kind(word: &str) -> bool {
        let item = Item::new(word, '=');
        item.is_bare && item.is_among(&KINDS)
    }

    /// Whether `which` is its kind or its text. `None` stands for every fault.
    pub fn is_meant_by(&self, which: Option<&str>) -> bool {
        which.is_none_or(|which| {
            which.trim().replace('_', "-").eq_ignore_ascii_case(self.kind())
                || Self::parse_list(which).is_ok_and(|all| all.iter().any(|it| it.is_like(self)))
        })
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.effect, &self.scope, self.trigger) == (other.effect, &other.scope, other.trigger)
    }

    /// Parses any number of faults.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, FaultError> {
        let mut faults = Vec::new();
        for group in text.split([';', '\n']).filter(|group| !group.trim().is_empty()) {
            faults.extend(parse_group(group).map_err(|mistake| locate(text, mistake))?);
            if faults.len() > MAX_FAULTS {
                return Err(locate(text, expected(group, &format!("at most {MAX_FAULTS} faults"))));
            }
        }
        Ok(faults)
    }
}

impl FromStr for Fault {
    type Err = FaultError;

    fn from_str(text: &str) -> Result<Self, FaultError> {
        let mut all = Self::parse_list(text)?;
        match all.pop() {
            Some(fault) if all.is_empty() => Ok(fault),
            Some(_) => Err(locate(text, expected(text, "one fault"))),
            None => Err(locate(text, no_kind(text))),
        }
    }
}

fn locate(text: &str, Mistake(found, problem): Mistake<'_>) -> FaultError {
    let offset = found.as_ptr().addr() - text.as_ptr().addr();
    let position = text[..offset].chars().count() + 1;
    FaultError { position, found: found.chars().take(40).collect(), problem }
}

fn no_kind(found: &str) -> Mistake<'_> {
    expected(found, &format!("one of {}; and then any of {}", KINDS.join(", "), KEYS.join(", ")))
}

fn parse_group(group: &str) -> Parsed<'_, Vec<Fault>> {
    let [mut kinds, mut keys] = [const { Vec::<Item<'_>>::new() }; 2];
    for item in group.split(',').map(|item| Item::new(item, '=')) {
        if kinds.iter().chain(&keys).any(|earlier| earlier.word() == item.word()) {
            return Err(expected(item.name, "each word once; a semicolon begins another fault"));
        } else if item.is_among(&KINDS) {
            kinds.push(item);
        } else if item.is_among(&KEYS) {
            keys.push(item);
        } else {
            return Err(no_kind(item.name));
        }
    }
    if kinds.is_empty() {
        return Err(no_kind(group.trim()));
    }
    let with_keys = |kind| {
        let mut fault = parse_kind(kind)?;
        keys.iter().try_for_each(|&key| fault.apply(kind, key, &keys))?;
        Ok(fault)
    };
    kinds.into_iter().map(with_keys).collect()
}

fn parse_kind(item: Item<'_>) -> Parsed<'_, Fault> {
    let mut trigger = Trigger {
        is_numbered: false,
        chance: CERTAIN,
        skip: 0,
        every: 1,
        count: u64::MAX,
        after: Duration::ZERO,
        lasts: None,
    };
    let mut by_chance = |effect| {
        trigger.chance = item.value_or(CERTAIN, percent)?;
        Ok(effect)
    };
    let parts = Item::new(item.value, ':');
    let effect = match &*item.word() {
        "loss" => by_chance(Effect::Loss)?,
        "duplicate" => by_chance(Effect::Duplicate)?,
        "reorder" => by_chance(Effect::Reorder)?,
        "corrupt" => by_chance(Effect::Corrupt)?,
        "bitflip" => by_chance(Effect::BitFlip)?,
        "ecn" => by_chance(Effect::EcnMark)?,
        "rnr" => by_chance(Effect::Rnr)?,
        "delay" => {
            Effect::Delay { time: time(parts.name)?, jitter: parts.value_or(Duration::ZERO, time)? }
        }
        "rate" => Effect::Rate { bits_per_second: rate(item.value)? },
        "partition" => Effect::Partition,
        "fail" => Effect::Fail {
            call: one_of(without_prefix(parts.name, "ibv_"), CALLS)?,
            errno: parts.value_or(libc::ENOMEM, errno)?,
        },
        "status" => Effect::Status {
            status: status(parts.name)?,
            queue: parts.value_or(Queue::Send, |text| {
                one_of(text, &[("send", Queue::Send), ("recv", Queue::Receive)])
            })?,
        },
        "fatal" => Effect::Fatal(one_of(
            item.value,
            &[("qp", Victim::Qp), ("cq", Victim::Cq), ("device", Victim::Device)],
        )?),
        "cm-loss" => Effect::CmLoss(messages(item.value)?),
        "cm-delay" => Effect::CmDelay(messages(parts.name)?, time(parts.value)?),
        "cm-reject" => Effect::CmReject(
            message(parts.name, &MESSAGES[..REFUSABLE])?,
            parts.value_or(RejectReason::CONSUMER, |text| {
                Ok(RejectReason(number(text, 1, u16::MAX.into())? as u16))
            })?,
        ),
        _ => Effect::AckAndDie { within: item.value_or(ACK_AND_DIE_TIME, time)? },
    };
    let direction = match effect {
        Effect::Partition => item.value_or(None, direction)?,
        _ => effect.concerns_packets().then_some(Direction::Out),
    };
    if matches!(effect, Effect::Fatal(_) | Effect::AckAndDie { .. }) {
        trigger.count = 1;
    }
    Ok(Fault { text: item.text(), effect, scope: Scope { direction, ..Scope::default() }, trigger })
}

impl Fault {
    fn apply<'a>(&mut self, kind: Item<'a>, key: Item<'a>, all: &[Item<'a>]) -> Parsed<'a, ()> {
        let (Self { effect, scope, trigger, .. }, value, word) =
            (&mut *self, key.value, key.word());
        let has = |word: &str| all.iter().any(|key| key.word() == word);
        let is_cm =
            matches!(effect, Effect::CmLoss(_) | Effect::CmDelay(..) | Effect::CmReject(..));
        let has_no_qp = matches!(effect, Effect::Fail { call, .. } if !call.concerns_a_qp());
        let misplaced = match &*word {
            "qp" => is_cm || has_no_qp,
            "port" | "peer" => has_no_qp,
            "dir" if *effect == Effect::Partition => !kind.is_bare,
            "dir" => !is_cm && !effect.concerns_packets(),
            "chance" => trigger.chance != CERTAIN,
            _ => false,
        };
        if misplaced {
            return Err(Mistake(key.name, format!("it does not go with {}", kind.text())));
        }
        match &*word {
            "device" if value.is_empty() => return Err(expected(value, "a device's name")),
            "device" => scope.device = Some(value.into()),
            "port" => scope.port = Some(value.parse().map_err(|problem| Mistake(value, problem))?),
            "qp" => scope.qp = Some(number(value, 1, 0xff_ffff)? as u32),
            "peer" => {
                let ip: IpAddr = value.parse().map_err(|_| expected(value, "an IP address"))?;
                scope.peer = Some(ip.to_canonical().into());
            }
            "dir" => scope.direction = direction(value)?,
            "chance" => trigger.chance = percent(value)?,
            "nth" if has("skip") || has("every") => {
                return Err(Mistake(key.name, "it does not go with skip or every".into()));
            }
            "nth" => {
                trigger.skip = number(value, 1, u64::MAX)? - 1;
                trigger.count = if has("count") { trigger.count } else { 1 };
            }
            "every" => trigger.every = number(value, 1, u64::MAX)?,
            "skip" => trigger.skip = number(value, 0, u64::MAX)?,
            "count" => trigger.count = number(value, 1, u64::MAX)?,
            "after" => trigger.after = time(value)?,
            _ => trigger.lasts = Some(time(value)?),
        }
        trigger.is_numbered |= matches!(&*word, "nth" | "every" | "skip");
        self.text = format!("{},{}", self.text, key.text());
        Ok(())
    }
}

fn without_prefix<'a>(text: &'a str, prefix: &str) -> &'a str {
    let split = text.split_at_checked(prefix.len());
    split.filter(|(start, _)| start.eq_ignore_ascii_case(prefix)).map_or(text, |(_, rest)| rest)
}

fn one_of<'a, T: Copy>(text: &'a str, table: &[(&str, T)]) -> Parsed<'a, T> {
    let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|&(name, _)| name).collect();
        expected(text, &format!("one of {}", names.join(", ")))
    })
}

fn direction(text: &str) -> Parsed<'_, Option<Direction>> {
    one_of(text, &[("in", Some(Direction::In)), ("out", Some(Direction::Out)), ("both", None)])
}

fn errno(text: &str) -> Parsed<'_, i32> {
    number(text, 1, 4095).map(|errno| errno as i32).or_else(|_| one_of(text, ERRNOS))
}

fn status(text: &str) -> Parsed<'_, Status> {
    let errors = &Status::NAMES[1..];
    let numbered = errors.iter().find(|&&(_, status)| text.parse() == Ok(status as u8));
    numbered.map_or_else(|| one_of(without_prefix(text, "IBV_WC_"), errors), |found| Ok(found.1))
}

fn message<'a>(text: &'a str, among: &[&'static str]) -> Parsed<'a, Messages> {
    one_of(text, &among.iter().map(|&name| (name, Some(name))).collect::<Vec<_>>())
}

fn messages(text: &str) -> Parsed<'_, Messages> {
    Ok(message(text, &[MESSAGES, &["any"]].concat())?.filter(|&name| name != "any"))
}

fn number(text: &str, min: u64, max: u64) -> Parsed<'_, u64> {
    parse_integer(text).filter(|number| (min..=max).contains(number)).ok_or_else(|| {
        let upper = if max == u64::MAX { String::new() } else { format!(" to {max}") };
        expected(text, &format!("a whole number from {min}{upper}"))
    })
}

fn percent(text: &str) -> Parsed<'_, u64> {
    parse_percent(text)
        .map(|share| (share * CERTAIN as f64).ceil() as u64)
        .ok_or_else(|| expected(text, "a percentage from 0% to 100%, such as 1% or 0.01%"))
}

fn time(text: &str) -> Parsed<'_, Duration> {
    parse_time(text)
        .filter(|&time| time <= MAX_TIME)
        .ok_or_else(|| expected(text, "a time up to 1000000s, such as 100us, 5ms, 1.5s or 2min"))
}

fn rate(text: &str) -> Parsed<'_, u64> {
    parse_rate(text)
        .filter(|&bits| bits >= 1000)
        .ok_or_else(|| expected(text, "a rate from 1kbit up, such as 100Mbit, 1Gbit or 10MB/s"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_of_one_group_share_its_keys() {
        let faults =
            Fault::parse_list(" Loss = 1% , port=2,delay=1.5ms ;\r\n cm_loss=req;").unwrap();
        let texts: Vec<_> = faults.iter().map(Fault::to_string).collect();
        assert_eq!(texts, ["loss=1%,port=2", "delay=1.5ms,port=2", "cm-loss=req"]);
        assert_eq!(faults[0].trigger.chance, CERTAIN / 100 + 1);
        let (time, jitter) = (Duration::from_micros(1500), Duration::ZERO);
        assert_eq!(faults[1].effect, Effect::Delay { time, jitter });
        assert_eq!(faults[2].effect, Effect::CmLoss(Some("REQ")));
    }

    #[test]
    fn spellings_of_one_fault_are_alike() {
        for [one, other] in [
            ["status=12", "status=ibv_wc_retry_exc_err:send"],
            ["fail=ibv_reg_mr:12,count=2,nth=3", "fail=reg_mr,skip=2,count=2"],
            ["rate=8mbit", "rate=1MB/s"],
            ["partition=in,qp=0x10", "partition,dir=in,qp=16"],
        ] {
            assert!(one.parse::<Fault>().unwrap().is_meant_by(Some(other)), "{one} and {other}");
        }
    }

    #[test]
    fn a_mistake_gets_its_position_and_the_valid_forms() {
        for (text, position, hint) in [
            ("los=1%", 1, "loss[=PERCENT]"),
            ("loss=1", 6, "such as 1%"),
            ("loss=101%", 6, "to 100%"),
            ("loss=", 6, "percentage"),
            ("delay=5µs;delay", 16, "5ms"),
            ("loss,,nth=1", 6, "nth=N"),
            ("loss,nth=0", 10, "from 1"),
            ("loss,nth=1,nth=2", 12, "once"),
            ("nth=1", 1, "partition"),
            ("fail=reg_mr:EWHAT", 13, "ENOMEM"),
            ("fail=reg_mr,qp=1", 13, "does not go with fail=reg_mr"),
            ("status=SUCCESS", 8, "REM_ACCESS_ERR"),
            ("cm-reject=RTU", 11, "REQ, REP"),
            ("cm-delay=REP", 13, "a time"),
            ("rate=0bit", 6, "100Mbit"),
            ("delay=99999999999999999999999s", 7, "up to"),
        ] {
            let error = Fault::parse_list(text).unwrap_err();
            assert!(error.position == position && error.problem.contains(hint), "{text}: {error}");
        }
    }
}
