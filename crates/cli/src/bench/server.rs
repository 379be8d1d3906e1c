//! The passive side.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use softverbs::{ConnectOptions, Device, Operation, RemoteAccess, RemoteRegion, Work};

use super::endpoint::Endpoint;
use super::protocol::{DEPTH, LARGE, LISTENING, MAGIC, REGION_LEN, SMALL};
use super::{payload, peak};
use crate::failure::Failure;

/// The server sees nothing of one-sided work, so the client's private data says how long to wait.
fn client_timeout(private_data: &[u8]) -> Option<Duration> {
    let seconds = private_data.strip_prefix(MAGIC)?.first_chunk()?;
    Some(Duration::from_secs(u32::from_be_bytes(*seconds).into()))
}

pub fn serve(device: &Device, address: SocketAddr) -> Result<(), Failure> {
    let listener = device.listen(address)?;
    writeln!(io::stdout(), "{LISTENING}{}", listener.local_address())?;
    let (request, timeout) = loop {
        let request = listener.wait(None)?;
        if let Some(timeout) = client_timeout(&request.peer().private_data) {
            break (request, timeout);
        }
    };

    let end = Endpoint::new(device, timeout)?;
    let atomics = device.capabilities().atomics;
    let access = if atomics { RemoteAccess::ALL } else { RemoteAccess::READ | RemoteAccess::WRITE };
    let region = end.domain.create_shared_region(REGION_LEN, access)?;
    end.post_receives(DEPTH, LARGE)?;
    let offers = [atomics, peak::is_supported(&end)].map(u8::from);
    let private_data = [MAGIC, &region.remote().to_bytes(), &offers].concat();
    end.qp.accept(request, &ConnectOptions::new().private_data(&private_data))?;
    drop(listener);
    answer(&end)?.map_or(Ok(()), |client_region| peak::serve(&end, &region, client_region))
}

/// Checks each message and replies with its number, until one names a region of the client's
/// or ends the benchmark.
fn answer(end: &Endpoint) -> Result<Option<RemoteRegion>, Failure> {
    let mut replies = end.buffers(2 * DEPTH, SMALL)?;
    let (mut received, mut answered) = (0, 0);
    loop {
        let completion = end.next_completion()?;
        let operation = completion.operation();
        let buffer = completion.into_buffer()?;
        if operation == Operation::Send {
            replies.push(buffer);
        } else if let Ok(client_region) = buffer[..].try_into() {
            end.qp.post(Work::receive(buffer))?;
            return Ok(Some(RemoteRegion::from_bytes(client_region)));
        } else if buffer[..] == *peak::END_MESSAGE {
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
