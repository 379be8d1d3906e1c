//! Copies a file to another process or host, with a progress bar.
//!
//! ```sh
//! cargo run --example copy -- receive 127.0.0.1:7471 COPY &
//! cargo run --example copy -- send 127.0.0.1:7471 ORIGINAL
//! ```
//!
//! The receiver answers each chunk once it has written it. That is the sender's credit to send
//! another and, for the empty chunk at the end, its proof that the file is safe.

use std::error::Error;
use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;

use indicatif::{ProgressBar, ProgressStyle};
use softverbs::{
    CompletionQueue, ConnectOptions, Device, Payload, QueuePair, QueuePairOptions, Work,
};

const CHUNK: usize = 256 << 10;
/// Chunks in flight.
const WINDOW: usize = 8;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// A queue pair, with the queue that its receives and its failures complete on.
fn open(address: SocketAddr) -> Result<(QueuePair, CompletionQueue)> {
    let device = Device::open_for(address.ip())?;
    let completions = device.create_completion_queue(8 * WINDOW as u32)?;
    // Unsignalled work keeps its place for a while after it is done.
    let options = QueuePairOptions::reliable(&completions).sends(4 * WINDOW as u32);
    Ok((device.create_domain()?.create_queue_pair(&options)?, completions))
}

fn send(address: SocketAddr, path: &str) -> Result {
    let mut file = File::open(path)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let progress = ProgressBar::new(file.metadata()?.len()).with_style(style);
    let (qp, completions) = open(address)?;
    // A buffer comes back to the pool by itself, some time after its Send is done.
    let pool = qp.domain().create_pool(4 * WINDOW, CHUNK)?;
    qp.connect(address, &ConnectOptions::new())?;

    let (mut unanswered, mut has_ended) = (0, false);
    while !has_ended || unanswered > 0 {
        if has_ended || unanswered == WINDOW {
            let answer = completions.wait(None)?;
            answer.check()?;
            progress.inc(answer.id());
            unanswered -= 1;
            continue;
        }
        let mut chunk = pool.take().ok_or("the pool is as deep as the send queue")?;
        let len = file.read(&mut chunk)?;
        chunk.set_len(len);
        qp.post(Work::receive(Payload::Empty).with_id(len as u64))?;
        qp.post(Work::send(chunk).unsignalled())?;
        (unanswered, has_ended) = (unanswered + 1, len == 0);
    }
    progress.finish();
    println!("sent {} bytes", progress.position());
    Ok(())
}

fn receive(address: SocketAddr, path: &str) -> Result {
    let (qp, completions) = open(address)?;
    let pool = qp.domain().create_pool(WINDOW, CHUNK)?;
    qp.post_all(&mut std::iter::from_fn(|| pool.take()).map(Work::receive).collect())?;
    let listener = qp.domain().device().listen(address)?;
    let mut file = File::create_new(path)?;
    println!("listening on {}", listener.local_address());
    qp.accept(listener.wait(None)?, &ConnectOptions::new())?;

    loop {
        let chunk = completions.wait(None)?.into_buffer()?;
        let is_last = chunk.is_empty();
        if is_last { file.sync_all() } else { file.write_all(&chunk) }?;
        qp.post(Work::receive(chunk))?;
        qp.post(Work::send(Payload::Empty).unsignalled())?;
        if is_last {
            // The receives are flushed when the sender has heard and gone.
            return Ok(completions.wait(None).map(drop)?);
        }
    }
}

fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address, path] if role == "send" => send(address.parse()?, path),
        [role, address, path] if role == "receive" => receive(address.parse()?, path),
        _ => Err("usage: copy send|receive ADDRESS:PORT FILE".into()),
    }
}
