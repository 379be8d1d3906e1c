//! An initiator that sends whatever bytes a test gives it. It shares no code with the crate.

use softverbs::*;
use softverbs_storage::Protocol;

use crate::{Rig, TIME_LIMIT};

/// `len` zeros, with these fields at their offsets.
pub fn layout(len: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (at, field) in fields {
        bytes[*at..at + field.len()].copy_from_slice(field);
    }
    bytes
}

pub fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap())
}

pub struct Script {
    qp: QueuePair,
    receives: CompletionQueue,
    /// A megabyte that the target may read and write.
    pub memory: SharedRegion,
    pub greeting: Vec<u8>,
}

impl Script {
    pub fn connect(rig: &Rig, protocol: Protocol, private_data: &[u8]) -> Result<Self> {
        let domain = rig.client.create_domain()?;
        let [sends, receives] = [(); 2].map(|()| rig.client.create_completion_queue(64).unwrap());
        let options = QueuePairOptions::reliable(&sends).receive_completions(&receives);
        let qp = domain.create_queue_pair(&options.sends(64).receives(64))?;
        let pool = domain.create_pool(64, 8300)?;
        qp.post_all(&mut std::iter::from_fn(|| pool.take()).map(Work::receive).collect())?;
        let options = ConnectOptions::new().private_data(private_data).incoming_reads(4);
        let greeting = qp.connect(rig.url(protocol).address, &options)?.private_data;
        let memory =
            domain.create_shared_region(1 << 20, RemoteAccess::READ | RemoteAccess::WRITE)?;
        Ok(Self { qp, receives, memory, greeting })
    }

    pub fn send(&self, message: &[u8]) {
        self.qp.post(Work::send(self.qp.domain().create_buffer_from(message).unwrap())).unwrap();
    }

    /// `None` once the connection has ended.
    pub fn receive(&self) -> Option<Vec<u8>> {
        self.receives.wait(TIME_LIMIT).unwrap().into_buffer().ok().map(|it| it.to_vec())
    }

    #[track_caller]
    pub fn ask(&self, message: &[u8]) -> Vec<u8> {
        self.send(message);
        self.receive().expect("the target has hung up")
    }
}
