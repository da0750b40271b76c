//! The `tokio` feature, on both links. With no background thread, only the awaits can make progress.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use fabricci::{Access, Attribute, Connection, Endpoint, Error, OwnedEvent, Progress, Rma, RmaFault};

fn open(uri: &str) -> Arc<Endpoint> {
    let builder = Endpoint::builder().progress(Progress::Manual).linger(Duration::ZERO).max_operations(8);
    Arc::new(builder.bind(uri).unwrap())
}

async fn pair(uri: &str) -> (Arc<Endpoint>, Connection, Arc<Endpoint>, Connection) {
    let (client, server) = (open(uri), open(uri));
    let (ours, theirs) =
        tokio::join!(client.connect_async(server.uri(), b"", Attribute::ReliableOrdered, 0, None), async {
            loop {
                match server.next_event().await {
                    OwnedEvent::ConnectRequest(request) => request.accept(0),
                    OwnedEvent::Accept { result, .. } => break result.unwrap(),
                    other => panic!("{other:?}"),
                }
            }
        });
    (client, ours.unwrap(), server, theirs)
}

fn on_each_link<F: Future<Output = ()>>(test: impl Fn(&'static str) -> F) {
    use tokio::runtime::Builder;
    for uri in ["sm://", "tcp://127.0.0.1:0"] {
        for mut runtime in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            let limited = async { tokio::time::timeout(Duration::from_secs(60), test(uri)).await };
            runtime.enable_all().build().unwrap().block_on(limited).unwrap_or_else(|_| panic!("{uri} hung"));
        }
    }
}

async fn received(endpoint: &Endpoint) -> Vec<u8> {
    match endpoint.next_event().await {
        OwnedEvent::Recv { data, .. } => data.to_vec(),
        other => panic!("{other:?}"),
    }
}

fn poll_once(future: impl Future) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn sends_wait_when_full_and_finish_with_no_event_while_other_events_lie_unread() {
    on_each_link(|uri| async move {
        let (client, connection, server, _theirs) = pair(uri).await;
        client.wake(9).unwrap();
        let mut sends = tokio::task::JoinSet::new();
        for number in 0..200u8 {
            let connection = connection.clone();
            sends.spawn(async move { connection.send_async(&[number]).await });
        }
        assert!(sends.join_all().await.iter().all(Result::is_ok));
        let mut numbers = Vec::new();
        while numbers.len() < 200 {
            numbers.extend(received(&server).await);
        }
        numbers.sort();
        assert_eq!(numbers, (0..200).collect::<Vec<u8>>());
        assert!(matches!(client.get_event(), Some(OwnedEvent::Wake { context: 9, .. })));
        assert!(client.get_event().is_none());
    });
}

#[test]
fn rma_gives_its_outcome() {
    on_each_link(|uri| async move {
        let (client, connection, server, _theirs) = pair(uri).await;
        let len = 5 << 20;
        let (local, remote) =
            (client.allocate(len, Access::Local).unwrap(), server.allocate(len, Access::ReadWrite).unwrap());
        local.copy_in(len - 3, b"end").unwrap();
        connection.write_async(Rma::new(&local, remote.handle(), len).message(b"done")).await.unwrap();
        assert_eq!(received(&server).await, b"done");
        connection.read_async(Rma::new(&local, remote.handle(), 3).remote_offset(len as u64 - 3)).await.unwrap();
        let mut bytes = [0; 3];
        local.copy_out(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"end");
        let stale = remote.handle();
        remote.deregister();
        assert_eq!(connection.read_async(Rma::new(&local, stale, 1)).await, Err(Error::Rma(RmaFault::Handle)));
    });
}

#[test]
fn a_dropped_future_loses_no_event_and_leaks_no_operation() {
    on_each_link(|uri| async move {
        let (client, connection, server, _theirs) = pair(uri).await;
        // The first in line is woken for the message, but is dropped before it can take it.
        let mut first = Box::pin(server.next_event());
        assert!(!poll_once(&mut first));
        let second = tokio::spawn({
            let server = Arc::clone(&server);
            async move { received(&server).await }
        });
        tokio::task::yield_now().await;
        assert!(!poll_once(connection.send_async(b"unobserved")));
        connection.send_async(b"observed").await.unwrap();
        drop(first);
        assert_eq!(second.await.unwrap(), b"unobserved");
        assert_eq!(received(&server).await, b"observed");
        assert_eq!(client.counters().unwrap().queued_operations, 0);
        assert!(client.get_event().is_none());
    });
}

#[test]
fn a_dropped_connect_disconnects() {
    on_each_link(|uri| async move {
        let (client, server) = (open(uri), open(uri));
        let mut connect = Box::pin(client.connect_async(server.uri(), b"", Attribute::ReliableOrdered, 0, None));
        assert!(!poll_once(&mut connect));
        let OwnedEvent::ConnectRequest(request) = server.next_event().await else { panic!() };
        request.accept(0);
        assert!(matches!(server.next_event().await, OwnedEvent::Accept { result: Ok(_), .. }));
        drop(connect);
        assert!(matches!(server.next_event().await, OwnedEvent::Disconnected { .. }));
        assert!(client.get_event().is_none());
    });
}

#[test]
fn a_connect_times_out_and_a_send_fails_when_the_peer_is_gone() {
    on_each_link(|uri| async move {
        let (client, connection, server, _theirs) = pair(uri).await;
        let unanswered =
            client.connect_async(server.uri(), b"", Attribute::ReliableOrdered, 0, Some(Duration::from_millis(50)));
        assert_eq!(unanswered.await, Err(Error::TimedOut));
        drop(server);
        assert_eq!(connection.send_async(b"x").await, Err(Error::Disconnected));
    });
}

#[test]
fn an_idle_await_does_not_spin() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let cpu = || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime)).unwrap();
    for uri in ["sm://", "tcp://127.0.0.1:0"] {
        runtime.block_on(async {
            let (client, connection, _server, _theirs) = pair(uri).await;
            connection.send_async(b"left unread").await.unwrap();
            let before = cpu();
            assert!(tokio::time::timeout(Duration::from_millis(500), client.next_event()).await.is_err());
            assert!(cpu() - before < Duration::from_millis(25), "{uri} spins");
        });
    }
}
