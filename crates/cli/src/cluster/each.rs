//! `cluster --each`: one program on every host.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use softverbs_cluster::{Cluster, Host, Outcome, Session, SignalRelay};

use super::job;
use crate::failure::Failure;

/// A longer line is broken.
const MAX_LINE: u64 = 1 << 20;

/// The threads that copy the programs' output.
#[derive(Default)]
pub struct Output(Vec<JoinHandle<io::Result<()>>>);

impl Output {
    /// Returns a pipe whose lines go to `sink`, each after the name of `host`.
    fn label(
        &mut self,
        host: Host,
        mut sink: impl Write + Send + 'static,
    ) -> io::Result<PipeWriter> {
        /// Both streams may lead to one pipe, in which long writes would mix.
        static WRITING: Mutex<()> = Mutex::new(());
        let (reader, writer) = io::pipe()?;
        let mut reader = BufReader::new(reader);
        self.0.push(thread::Builder::new().spawn(move || {
            loop {
                let mut line = format!("{host}: ").into_bytes();
                if reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
                    return Ok(());
                }
                line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
                let _alone = WRITING.lock();
                sink.write_all(&line)?;
            }
        })?);
        Ok(writer)
    }

    /// Waits until all has been copied, which needs every writer to have ended.
    pub fn finish(self) {
        self.0.into_iter().for_each(|thread| drop(thread.join()));
    }
}

/// Waits for all hosts, and returns the first failure if there is one.
pub fn run(
    cluster: &Cluster,
    relay: &SignalRelay,
    command: &[OsString],
) -> Result<(Outcome, Output), Failure> {
    let (stdin, mut output, mut jobs) = (File::open("/dev/null")?, Output::default(), Vec::new());
    for host in cluster.layout().hosts() {
        let (stdout, stderr) =
            (output.label(host, io::stdout())?, output.label(host, io::stderr())?);
        let streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        jobs.push(job::spawn(cluster, host, command.to_vec(), Session::Shared, streams)?);
    }
    let outcomes = relay.wait(jobs)?;
    let failure = outcomes.iter().find(|outcome| !outcome.is_success());
    Ok((*failure.unwrap_or(&outcomes[0]), output))
}
