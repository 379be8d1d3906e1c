//! Dropping everything leaves no thread and no descriptor. This is the only test of its program,
//! since it counts those of the whole process.

use std::time::Duration;

use softverbs::{Fabric, Work};

fn holdings() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|path| std::fs::read_dir(path).unwrap().count())
}

#[test]
fn dropping_everything_leaves_nothing() {
    let before = holdings();
    for _ in 0..10 {
        let fabric = Fabric::new().unwrap();
        let [client, server] = fabric.connect().unwrap();
        server.queue_pair.post(Work::receive(server.domain.create_buffer(2).unwrap())).unwrap();
        let message = client.domain.create_buffer_from(b"hi").unwrap();
        client.queue_pair.post(Work::send(message)).unwrap();
        server.completions.wait(Duration::from_secs(20)).unwrap().check().unwrap();
        drop((client, server, fabric));
        assert_eq!(holdings(), before);

        softverbs::Backend::Softverbs.open_default().unwrap().events().unwrap();
        assert_eq!(holdings(), before);
    }
}
