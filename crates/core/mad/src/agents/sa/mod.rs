//! Subnet administration, which answers queries from the view of the subnet (IBTA 15).

mod groups;
mod nodes;
mod paths;
mod query;
mod services;

use self::query::Query;
use super::answer::Answer;
use crate::attributes::{administration, id, rmpp};
use crate::mad::{Mad, Method, Status};
use crate::subnet::Subnet;

/// IsUDMulticastSupported, and IsPortInfoCapMaskMatchSupported.
const CAPABILITIES: u16 = 1 << 9 | 1 << 13;
/// IsExtendedSpeedsSupported.
const CAPABILITIES_2: u32 = 1 << 7;
/// Records lie at multiples of this.
const WORD: usize = 8;

pub(super) fn is_for_multicast(path_query: &Mad) -> bool {
    paths::is_to_group(Query::of(path_query))
}

fn find(request: &Mad, subnet: &Subnet) -> Result<Vec<Vec<u8>>, Status> {
    let (query, wants_one) = (Query::of(request), request.method() == Method::GET);
    match request.attribute() {
        id::PATH_RECORD => Ok(paths::find(query, subnet, wants_one)),
        id::MEMBER_RECORD => Ok(groups::find(query, subnet, wants_one)),
        id::SERVICE_RECORD => Ok(services::find(query, subnet)),
        other => nodes::find(other, request.modifier(), query, subnet).ok_or(Status::BAD_ATTRIBUTE),
    }
}

fn response(request: &Mad, records: &[Vec<u8>]) -> Answer {
    let spacing = records.first().map_or(0, |record| record.len().next_multiple_of(WORD));
    let mut answer = Answer::success(request, records.first().map_or(&[], Vec::as_slice));
    let message = &mut answer.message;
    administration::SM_KEY.set(message, 0_u8);
    administration::RECORD_WORDS.set(message, (spacing / WORD) as u16);
    if request.method() == Method::GET_TABLE {
        rmpp::IS_ACTIVE.set(message, true);
        message.truncate(administration::LEN);
        for record in records {
            message.extend(record.iter().copied().chain(std::iter::repeat(0)).take(spacing));
        }
    }
    answer
}

pub(super) fn answer(request: &Mad, subnet: &Subnet) -> Result<Answer, Status> {
    let update = match (request.method(), request.attribute()) {
        (Method::GET, id::CLASS_PORT_INFO) => {
            return Ok(Answer::class_port_info(request, CAPABILITIES, CAPABILITIES_2));
        }
        (Method::GET, _) => {
            return match &find(request, subnet)?[..] {
                [] => Err(Status::NO_RECORDS),
                one @ [_] => Ok(response(request, one)),
                _ => Err(Status::TOO_MANY_RECORDS),
            };
        }
        (Method::GET_TABLE, _) => return Ok(response(request, &find(request, subnet)?)),
        (Method::SET, id::MEMBER_RECORD) => groups::join,
        (Method::DELETE, id::MEMBER_RECORD) => groups::leave,
        (Method::SET, id::SERVICE_RECORD) => services::register,
        (Method::DELETE, id::SERVICE_RECORD) => services::delete,
        (Method::SET | Method::DELETE, _) => return Err(Status::BAD_ATTRIBUTE),
        _ => return Err(Status::BAD_METHOD),
    };
    let (record, change) = update(Query::of(request), subnet)?;
    Ok(response(request, &[record]).after([change]))
}
