//! Futures, and dropping them at awkward moments.

use std::sync::Arc;
use std::time::Duration;

use softverbs::tokio::{Async, Connection};
use softverbs::{ConnectOptions, ErrorKind, Event, Fabric, RemoteAccess, Status, Work};
use tokio::time::timeout;

const LIMIT: Duration = Duration::from_secs(20);

/// Polls a future once, and drops it.
async fn abandon(future: impl Future) {
    tokio::select! {
        biased;
        _ = future => panic!("it was not meant to finish"),
        () = std::future::ready(()) => {}
    }
}

/// The client gives up its future for the handshake, which must go on all the same.
async fn pair(depth: u32) -> [Connection; 2] {
    let fabric = Fabric::new().unwrap();
    let domains = [(); 2].map(|()| fabric.device().unwrap().create_domain().unwrap());
    let [client, server] = domains.each_ref().map(|it| Connection::new(it, depth).unwrap());
    let listener = Async::new(domains[1].device().listen((Fabric::ADDRESS, 0)).unwrap()).unwrap();
    let options = ConnectOptions::new();
    abandon(listener.next()).await;
    abandon(client.connect_async(listener.local_address(), &options)).await;
    server.accept_async(listener.next().await.unwrap(), &options).await.unwrap();
    client.connected().await.unwrap();
    [client, server]
}

async fn within_limit(test: impl Future<Output = ()>) {
    timeout(LIMIT, test).await.unwrap();
}

#[tokio::test]
async fn a_cancelled_send_is_still_sent_and_its_buffer_comes_back() {
    within_limit(async {
        let [client, server] = pair(1).await;
        let pool = client.domain().create_pool(1, 100).unwrap();
        let mut buffer = pool.take().unwrap();
        buffer.fill(1);
        // The server has no receive, so the Send stays in flight.
        abandon(client.perform(Work::send(buffer))).await;
        abandon(client.perform(Work::send_inline(b"never posted"))).await;
        abandon(server.receive()).await;
        assert_eq!(pool.available(), 0);

        let serve = async {
            for expected in [&[1; 100][..], b"next"] {
                server.post_receive(server.domain().create_buffer(100).unwrap()).unwrap();
                assert_eq!(&server.receive().await.unwrap().into_buffer().unwrap()[..], expected);
            }
        };
        let (sent, ()) = tokio::join!(client.perform(Work::send_inline(b"next")), serve);
        sent.unwrap();
        assert_eq!(pool.available(), 1);
    })
    .await;
}

#[tokio::test]
async fn more_tasks_than_the_queue_holds_each_get_their_own_completion() {
    within_limit(async {
        let [client, server] = pair(2).await;
        let region = server.domain().create_shared_region(64, RemoteAccess::READ).unwrap();
        region.write_at(0, &(0..64).collect::<Vec<u8>>());
        let (client, mut tasks) = (Arc::new(client), tokio::task::JoinSet::new());
        for at in 0..64 {
            let (client, from) = (client.clone(), region.slice(at..).remote());
            tasks.spawn(async move {
                let read = Work::read(client.domain().create_buffer(1).unwrap(), from);
                assert_eq!(client.perform(read).await.unwrap().into_buffer().unwrap()[0], at as u8);
            });
        }
        tasks.join_all().await;
    })
    .await;
}

#[tokio::test]
async fn the_peers_departure_ends_every_wait() {
    within_limit(async {
        let [client, server] = pair(2).await;
        let events = Async::new(client.domain().device().events().unwrap()).unwrap();
        assert!(matches!(events.next().await.unwrap(), Event::Connected(_)));
        client.post_receive(client.domain().create_buffer(8).unwrap()).unwrap();
        let (received, sent, event, ()) = tokio::join!(
            client.receive(),
            client.perform(Work::send_inline(b"stuck")),
            events.next(),
            async { drop(server) }
        );
        assert_eq!(received.unwrap_err().kind(), ErrorKind::Work(Status::Flushed));
        assert!(matches!(sent.unwrap_err().kind(), ErrorKind::Work(_)));
        assert!(matches!(event.unwrap(), Event::Disconnected(_)));
    })
    .await;
}
