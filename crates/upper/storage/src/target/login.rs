//! The target's side of an iSCSI login (RFC 7143 6.3 and 13, RFC 7145 6). It does no I/O.

use super::TargetOptions;
use crate::iser::text::{self, SessionParams, boolean, length, number, yes_or_no};
use crate::iser::{Bhs, LoginStatus, SEGMENT_LEN, flag, stage};
use crate::{MAX_TRANSFER, Name};

/// The most Data-Out PDUs after a command. Each needs a receive.
pub const MAX_DATA_OUTS: usize = 4;
pub const PORTAL_GROUP: u16 = 1;

/// The keys of a request, with their values.
type Offers<'a> = [(&'a str, &'a str)];

#[derive(Debug)]
pub struct Failure(pub LoginStatus, pub String);

fn wrong(words: impl Into<String>) -> Failure {
    Failure(LoginStatus::INITIATOR_ERROR, words.into())
}

#[derive(Default)]
pub struct Login {
    pub params: SessionParams,
    pub initiator: Option<Name>,
    pub is_discovery: bool,
    /// What it has declared for `TaggedBufferForSolicitedDataOnly`.
    tags_solicited_only: Option<bool>,
    /// Whether it has declared `iSERHelloRequired`, which came with the same RFC.
    knows_rfc_7145: bool,
    /// Whether the initiator may be libiscsi, which announces in-band data that it never sends.
    pub may_be_libiscsi: bool,
    pub takes_invalidation: bool,
    stage: Option<u8>,
    /// The text of requests that are to be continued.
    text: Vec<u8>,
}

impl Login {
    pub fn new(takes_invalidation: bool) -> Self {
        Self { takes_invalidation, ..Self::default() }
    }

    pub fn is_complete(&self) -> bool {
        self.stage == Some(stage::FULL_FEATURE)
    }

    /// Whether a write's address is that of its first byte, as it is by default (RFC 7145 6.9).
    /// Linux knows neither key, and gives the address of the first byte that is not sent in band.
    pub fn addresses_whole_write(&self) -> bool {
        self.tags_solicited_only.map_or(self.knows_rfc_7145, |is_rest| !is_rest)
    }

    /// Returns the flags and the text of the response.
    pub fn step(
        &mut self,
        request: &Bhs,
        data: &[u8],
        options: &TargetOptions,
    ) -> Result<(u8, Vec<u8>), Failure> {
        let (current, next) = (request.flags() >> 2 & 3, request.flags() & 3);
        let (transits, continues) = (request.has(flag::TRANSIT), request.has(flag::CONTINUE));
        let (_, lowest_version) = request.outcome();
        if lowest_version != 0 {
            return Err(Failure(LoginStatus::VERSION, "it speaks another version of iSCSI".into()));
        }
        if request.lun() as u16 != 0 {
            return Err(Failure(LoginStatus::NO_SESSION, "a session has one connection".into()));
        }
        let is_here =
            current <= stage::OPERATIONAL && *self.stage.get_or_insert(current) == current;
        let is_ahead = next > current && [stage::OPERATIONAL, stage::FULL_FEATURE].contains(&next);
        if !is_here || (transits && (continues || !is_ahead)) {
            return Err(wrong("its stages are out of order"));
        }
        self.text.extend(data);
        if self.text.len() > text::MAX_LEN {
            return Err(wrong("its text is too long"));
        }
        if continues {
            return Ok((current << 2, Vec::new()));
        }
        let offered = std::mem::take(&mut self.text);
        let offers = text::parse(&offered).map_err(|error| wrong(error.to_string()))?;
        let mut answers = Vec::new();
        if self.initiator.is_none() {
            self.identify(&offers, options)?;
            if !self.is_discovery {
                text::add(&mut answers, "TargetPortalGroupTag", PORTAL_GROUP);
            }
        }
        self.negotiate(&offers, &mut answers)?;
        if answers.len() > SEGMENT_LEN {
            return Err(wrong("it has too many keys"));
        }
        if transits {
            self.stage = Some(next);
        }
        Ok((current << 2 | if transits { flag::TRANSIT | next } else { 0 }, answers))
    }

    fn identify(&mut self, offers: &Offers<'_>, options: &TargetOptions) -> Result<(), Failure> {
        let name = |key| {
            let missing = || Failure(LoginStatus::MISSING_PARAMETER, format!("it gives no {key}"));
            let name = find(offers, key).ok_or_else(missing)?.parse::<Name>();
            name.map_err(|error| wrong(format!("its {key} is wrong: {error}")))
        };
        let initiator = name("InitiatorName")?;
        if !options.allows_name(&initiator) {
            return Err(Failure(LoginStatus::FORBIDDEN, format!("{initiator} is not allowed")));
        }
        self.is_discovery = match find(offers, "SessionType") {
            None | Some("Normal") => false,
            Some("Discovery") => true,
            _ => return Err(Failure(LoginStatus::SESSION_TYPE, "its type is unknown".into())),
        };
        if !self.is_discovery && name("TargetName")? != options.name {
            let words = format!("it asks for {}, not {}", name("TargetName")?, options.name);
            return Err(Failure(LoginStatus::NOT_FOUND, words));
        }
        self.initiator = Some(initiator);
        Ok(())
    }

    fn negotiate(&mut self, offers: &Offers<'_>, answers: &mut Vec<u8>) -> Result<(), Failure> {
        if find(offers, "RDMAExtensions") == Some("No") {
            return Err(wrong("it declines iSER"));
        }
        let is_security = self.stage == Some(stage::SECURITY);
        if find(offers, "AuthMethod").is_some_and(|it| !is_security || !lists(it, "None")) {
            let words = "it insists on authentication, which the target lacks";
            return Err(Failure(LoginStatus::AUTHENTICATION, words.into()));
        }
        // libiscsi is known by this key, which iSER has no use for, and its lack of invalidation.
        self.may_be_libiscsi |=
            !self.takes_invalidation && find(offers, "MaxRecvDataSegmentLength").is_some();
        self.settle(offers);
        for &(key, value) in offers {
            if !DECLARATIONS.contains(&key) {
                text::add(answers, key, self.answer(key, value).unwrap_or_else(|| "Reject".into()));
            }
        }
        Ok(())
    }

    /// These keys depend on each other, whatever their order.
    fn settle(&mut self, offers: &Offers<'_>) {
        let length = |key| find(offers, key).and_then(length);
        let boolean = |key| find(offers, key).and_then(boolean);
        let params = &mut self.params;
        if let Some(len) = length("TargetRecvDataSegmentLength") {
            params.target_segment = len.min(SEGMENT_LEN);
        }
        if let Some(len) = length("InitiatorRecvDataSegmentLength") {
            params.initiator_segment = len.min(SEGMENT_LEN);
        }
        let most = MAX_DATA_OUTS * params.target_segment;
        if let Some(len) = length("FirstBurstLength") {
            params.first_burst = len.min(most).min(length("MaxBurstLength").unwrap_or(most));
        }
        if let Some(wanted) = boolean("InitialR2T") {
            params.initial_r2t = wanted || self.may_be_libiscsi || params.first_burst > most;
        }
        if let Some(wanted) = boolean("ImmediateData") {
            params.immediate_data = wanted && !self.may_be_libiscsi;
        }
        self.tags_solicited_only =
            boolean("TaggedBufferForSolicitedDataOnly").or(self.tags_solicited_only);
        self.knows_rfc_7145 |= boolean("iSERHelloRequired").is_some();
    }

    /// `None` for a value that the key cannot have.
    fn answer(&self, key: &str, value: &str) -> Option<String> {
        let settled = |result: bool| boolean(value).map(|_| yes_or_no(result).into());
        let settled_len = |len: usize| length(value).map(|_| len.to_string());
        let at_most = |most: u32| number(value).map(|offered| offered.min(most).to_string());
        let chosen = |choice: &str| lists(value, choice).then(|| choice.into());
        match key {
            "AuthMethod" => chosen("None"),
            "HeaderDigest" | "DataDigest" => chosen("None").or_else(|| Some("Irrelevant".into())),
            "TaskReporting" => chosen("RFC3720"),
            "RDMAExtensions" | "DataPDUInOrder" | "DataSequenceInOrder" => settled(true),
            "IFMarker" | "OFMarker" => settled(false),
            "IFMarkInt" | "OFMarkInt" => None,
            "InitialR2T" => settled(self.params.initial_r2t),
            "ImmediateData" => settled(self.params.immediate_data),
            "FirstBurstLength" => settled_len(self.params.first_burst),
            "TargetRecvDataSegmentLength" => settled_len(self.params.target_segment),
            "InitiatorRecvDataSegmentLength" => settled_len(self.params.initiator_segment),
            "MaxBurstLength" => length(value).map(|len| len.min(MAX_TRANSFER).to_string()),
            "MaxConnections" | "MaxOutstandingR2T" | "iSCSIProtocolLevel" => at_most(1),
            "ErrorRecoveryLevel" | "DefaultTime2Retain" => at_most(0),
            "DefaultTime2Wait" => at_most(3600),
            _ => Some("NotUnderstood".into()),
        }
    }
}

/// Keys that get no answer.
const DECLARATIONS: [&str; 10] = [
    "InitiatorName",
    "InitiatorAlias",
    "TargetName",
    "SessionType",
    "MaxRecvDataSegmentLength",
    "MaxOutstandingUnexpectedPDUs",
    "MaxAHSLength",
    "TaggedBufferForSolicitedDataOnly",
    "iSERHelloRequired",
    "X#NodeArchitecture",
];

fn find<'a>(offers: &Offers<'a>, key: &str) -> Option<&'a str> {
    offers.iter().find(|(offered, _)| *offered == key).map(|(_, value)| *value)
}

fn lists(values: &str, wanted: &str) -> bool {
    values.split(',').any(|value| value == wanted)
}
