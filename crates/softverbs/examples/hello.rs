//! Connects two queue pairs and sends a greeting, on softverbs or on an adapter.
//!
//! `cargo run --example hello [ADDRESS]`, where the address is one of the device's.

use std::error::Error;
use std::net::IpAddr;

use softverbs::{ConnectOptions, Device, QueuePairOptions, Work};

fn main() -> Result<(), Box<dyn Error>> {
    let address: IpAddr = std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1").parse()?;
    let device = Device::open_for(address)?;
    let domain = device.create_domain()?;
    let sends = device.create_completion_queue(32)?;
    let receives = device.create_completion_queue(32)?;
    let options = QueuePairOptions::reliable(&sends).receive_completions(&receives);
    let server = domain.create_queue_pair(&options)?;
    let client = domain.create_queue_pair(&options)?;
    server.post(Work::receive(domain.create_buffer(64)?))?;

    let listener = device.listen((address, 0))?;
    client.start_connect(listener.local_address(), &ConnectOptions::new())?;
    server.accept(listener.wait(None)?, &ConnectOptions::new())?;
    client.wait_connected()?;

    client.post(Work::send(domain.create_buffer_from("hello, RDMA")?))?;
    let message = receives.wait(None)?.into_buffer()?;
    println!("{} received {:?}", device.name(), String::from_utf8_lossy(&message));
    Ok(())
}
