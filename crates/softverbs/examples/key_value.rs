//! A key-value store whose server does nothing for a lookup: clients Read its hash table.
//!
//! ```sh
//! cargo run --example key_value -- serve 127.0.0.1:7472 apple=red lime=green &
//! cargo run --example key_value -- get 127.0.0.1:7472 lime plum
//! ```

use std::collections::HashMap;
use std::error::Error;
use std::net::SocketAddr;

use softverbs::{ConnectOptions, Device, QueuePairOptions, RemoteAccess, RemoteRegion, Work};

/// A bucket holds `KEY=VALUE`, padded with zeros. An empty one ends a search.
const BUCKET: usize = 128;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// The offsets at which a key may lie, in the order of search.
fn probes(key: &str, table_len: usize) -> impl Iterator<Item = usize> {
    let hash = key.bytes().fold(0_usize, |hash, byte| (hash * 31 + usize::from(byte)) % 1_000_003);
    let buckets = table_len / BUCKET;
    (0..buckets).map(move |step| (hash + step) % buckets * BUCKET)
}

fn serve(address: SocketAddr, entries: &[String]) -> Result {
    let device = Device::open_for(address.ip())?;
    let domain = device.create_domain()?;
    let table =
        domain.create_shared_region((2 * entries.len() + 1) * BUCKET, RemoteAccess::READ)?;
    for entry in entries {
        let key = entry.split_once('=').filter(|_| entry.len() <= BUCKET);
        let (key, _) = key.ok_or(format!("{entry:?} is not KEY=VALUE in {BUCKET} bytes"))?;
        let is_free = |&offset: &usize| table.slice(offset..=offset).to_vec() == [0];
        let offset = probes(key, table.len()).find(is_free).ok_or("the table is full")?;
        table.write_at(offset, entry.as_bytes());
    }

    let (listener, mut clients) = (device.listen(address)?, HashMap::new());
    let options =
        QueuePairOptions::reliable(&device.create_completion_queue(1)?).sends(0).receives(0);
    let terms = ConnectOptions::new().private_data(&table.remote().to_bytes());
    let events = device.events()?;
    println!("listening on {}", listener.local_address());
    loop {
        let (request, qp) = (listener.wait(None)?, domain.create_queue_pair(&options)?);
        if qp.start_accept(request, &terms).is_ok() {
            clients.insert(qp.number(), qp);
        }
        while let Some(event) = events.poll() {
            if let softverbs::Event::Disconnected(qp) | softverbs::Event::ConnectFailed(qp, _) =
                event
            {
                clients.remove(&qp);
            }
        }
    }
}

fn get(address: SocketAddr, keys: &[String]) -> Result {
    let device = Device::open_for(address.ip())?;
    let (domain, completions) = (device.create_domain()?, device.create_completion_queue(32)?);
    let qp = domain.create_queue_pair(&QueuePairOptions::reliable(&completions))?;
    let server = qp.connect(address, &ConnectOptions::new())?;
    let table = RemoteRegion::from_bytes(*server.private_data.first_chunk().ok_or("no table")?);

    let mut bucket = domain.create_buffer(BUCKET)?;
    for key in keys {
        let mut found = None;
        for offset in probes(key, table.len() as usize) {
            let place = table.slice(offset as u64, BUCKET as u64).ok_or("a bad table")?;
            qp.post(Work::read(bucket, place))?;
            bucket = completions.wait(None)?.into_buffer()?;
            let entry = std::str::from_utf8(&bucket)?.trim_end_matches('\0');
            let Some((stored, value)) = entry.split_once('=') else { break };
            if stored == key {
                found = Some(value.to_owned());
                break;
            }
        }
        println!("{key}: {}", found.as_deref().unwrap_or("not found"));
    }
    Ok(())
}

fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address, entries @ ..] if role == "serve" => serve(address.parse()?, entries),
        [role, address, keys @ ..] if role == "get" => get(address.parse()?, keys),
        _ => {
            Err("usage: key_value serve ADDRESS:PORT KEY=VALUE... | get ADDRESS:PORT KEY...".into())
        }
    }
}
