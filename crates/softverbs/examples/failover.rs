//! A test of failover: numbered messages arrive once and in order while cables are pulled.
//!
//! `cargo run --example failover`

use std::error::Error;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use softverbs::{Event, Fabric, Path, Work};

const LIMIT: Duration = Duration::from_secs(20);
const BURST: u32 = 32;

fn main() -> Result<(), Box<dyn Error>> {
    let fabric = Fabric::with_options(&[("port", "127.0.0.1"), ("port", "127.0.0.2")])?;
    let [client, server] = fabric.connect()?;
    let (events, pool) = (client.device.events()?, server.domain.create_pool(BURST as usize, 4)?);

    for round in 0..4 {
        let (current, spare) = if round % 2 == 0 { (1, 2) } else { (2, 1) };
        let address = IpAddr::from([127, 0, 0, spare]);
        client.queue_pair.set_alternate_path(Path::to(address).source(address))?;
        let start = Instant::now();
        while !(client.queue_pair.has_alternate_path() && server.queue_pair.has_alternate_path()) {
            assert!(start.elapsed() < LIMIT, "the two ends did not arm");
            std::thread::yield_now();
        }

        let numbers = round * BURST..(round + 1) * BURST;
        for number in numbers.clone() {
            if number % BURST == BURST / 2 {
                client.device.set_port_enabled(current, false)?;
            }
            server.queue_pair.post(Work::receive(pool.take().ok_or("no buffer")?))?;
            client.queue_pair.post(Work::send_inline(&number.to_be_bytes()))?;
        }
        for number in numbers {
            client.completions.wait(LIMIT)?.check()?;
            assert_eq!(server.completions.wait(LIMIT)?.into_buffer()?[..], number.to_be_bytes());
        }
        while !matches!(events.wait(LIMIT)?, Event::PathMigrated(_)) {}
        println!("port {current} went down, and the connection moved to port {spare}");
        client.device.set_port_enabled(current, true)?;
    }
    Ok(())
}
