//! An echo server on tokio, with a task for each client.
//!
//! ```sh
//! cargo run --features tokio --example echo -- serve 127.0.0.1:7473 &
//! cargo run --features tokio --example echo -- say 127.0.0.1:7473 one two
//! ```

use std::error::Error;
use std::net::SocketAddr;

use softverbs::tokio::{Async, Connection};
use softverbs::{ConnectOptions, ConnectRequest, Device, ProtectionDomain, Work};

const LONGEST: usize = 4096;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Ends with the error that the client's departure causes.
async fn echo(domain: ProtectionDomain, request: ConnectRequest) -> softverbs::Result<()> {
    let connection = Connection::new(&domain, 2)?;
    // One is always posted while the other is being sent back.
    for _ in 0..2 {
        connection.post_receive(domain.create_buffer(LONGEST)?)?;
    }
    connection.accept_async(request, &ConnectOptions::new()).await?;
    loop {
        let message = connection.receive().await?.into_buffer()?;
        let sent = connection.perform(Work::send(message)).await?;
        connection.post_receive(sent)?;
    }
}

async fn serve(address: SocketAddr) -> Result {
    let device = Device::open_for(address.ip())?;
    let (domain, listener) = (device.create_domain()?, Async::new(device.listen(address)?)?);
    println!("listening on {}", listener.local_address());
    loop {
        tokio::spawn(echo(domain.clone(), listener.next().await?));
    }
}

async fn say(address: SocketAddr, words: &[String]) -> Result {
    let domain = Device::open_for(address.ip())?.create_domain()?;
    let connection = Connection::new(&domain, 2)?;
    connection.connect_async(address, &ConnectOptions::new()).await?;
    for word in words {
        connection.post_receive(domain.create_buffer(LONGEST)?)?;
        connection.perform(Work::send(domain.create_buffer_from(word)?)).await?;
        println!("{}", String::from_utf8_lossy(&connection.receive().await?.into_buffer()?));
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(address.parse()?).await,
        [role, address, words @ ..] if role == "say" => say(address.parse()?, words).await,
        _ => Err("usage: echo serve ADDRESS:PORT | say ADDRESS:PORT WORD...".into()),
    }
}
