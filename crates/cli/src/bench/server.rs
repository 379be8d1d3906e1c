//! The passive side.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use softverbs::{ConnectOptions, Device, Operation, RemoteAccess, RemoteRegion, Work};

use super::endpoint::Endpoint;
use super::{DEPTH, GREETING, LARGE, LISTENING, REGION_LEN, SMALL, payload, peak};
use crate::failure::Failure;

/// The server sees nothing of one-sided work, so the client greets it with how long that lasts.
fn silence(private_data: &[u8]) -> Option<Duration> {
    let seconds = private_data.strip_prefix(GREETING)?.first_chunk()?;
    Some(Duration::from_secs(u32::from_be_bytes(*seconds).into()))
}

pub fn serve(device: &Device, address: SocketAddr) -> Result<(), Failure> {
    let listener = device.listen(address)?;
    writeln!(io::stdout(), "{LISTENING}{}", listener.local_address())?;
    let (request, patience) = loop {
        let request = listener.wait(None)?;
        if let Some(patience) = silence(&request.peer().private_data) {
            break (request, patience);
        }
    };

    let end = Endpoint::new(device, patience)?;
    let atomics = device.capabilities().atomics;
    let access = if atomics { RemoteAccess::ALL } else { RemoteAccess::READ | RemoteAccess::WRITE };
    let region = end.domain.create_shared_region(REGION_LEN, access)?;
    for buffer in end.buffers(DEPTH, LARGE)? {
        end.qp.post(Work::receive(buffer))?;
    }
    let offers = [atomics, peak::suits(&end)].map(u8::from);
    let greeting = [GREETING, &region.remote().to_bytes(), &offers].concat();
    end.qp.accept(request, &ConnectOptions::new().private_data(&greeting))?;
    drop(listener);
    answer(&end)?.map_or(Ok(()), |inbox| peak::serve(&end, &region, inbox))
}

/// Checks each message and replies with its number, until one names a region of the client's
/// or says farewell.
fn answer(end: &Endpoint) -> Result<Option<RemoteRegion>, Failure> {
    let mut replies = end.buffers(2 * DEPTH, SMALL)?;
    let (mut received, mut answered) = (0, 0);
    loop {
        let completion = end.next_completion()?;
        let operation = completion.operation();
        let buffer = completion.into_buffer()?;
        if operation == Operation::Send {
            replies.push(buffer);
        } else if let Ok(inbox) = buffer[..].try_into() {
            end.qp.post(Work::receive(buffer))?;
            return Ok(Some(RemoteRegion::from_bytes(inbox)));
        } else if buffer[..] == *peak::FAREWELL {
            return Ok(None);
        } else if payload::is_intact(&buffer, received) {
            received += 1;
            end.qp.post(Work::receive(buffer))?;
        } else {
            return Err(Failure::new(format!("Send {received} arrived damaged")));
        }
        while let Some(mut reply) = replies.pop_if(|_| answered < received) {
            payload::stamp(&mut reply, answered);
            end.qp.post(Work::send(reply))?;
            answered += 1;
        }
    }
}
