//! Many tasks and threads that wait on two endpoints in every way at once, and must all finish.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::thread;

use fabricci::Inbox;
use tokio::task::{JoinSet, spawn_blocking, yield_now};

use crate::runtimes::{in_time, multi};
use crate::support::*;

const CONNECTIONS: u64 = 12;
const EVENT_TAKERS: u64 = 4;

/// Awaits a future, or drops it after a few polls or a short time.
async fn fickle<T>(random: &mut Random, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut polls) = (std::pin::pin!(future), random.below(3));
    match random.below(8) {
        0 => tokio::time::timeout(Duration::from_micros(100), future).await.ok(),
        1 | 2 => {
            std::future::poll_fn(|cx| match future.as_mut().poll(cx) {
                Poll::Pending if polls > 0 => {
                    polls -= 1;
                    cx.waker().wake_by_ref();
                    Poll::Pending
                }
                Poll::Pending => Poll::Ready(None),
                Poll::Ready(output) => Poll::Ready(Some(output)),
            })
            .await
        }
        _ => Some(future.await),
    }
}

async fn echo(mut inbox: Inbox, mut random: Random) {
    loop {
        let Some(received) = fickle(&mut random, inbox.recv_async()).await else { continue };
        let Some(data) = received.unwrap() else { return };
        while fickle(&mut random, inbox.connection().feed(&data)).await.transpose().unwrap().is_none() {}
    }
}

async fn write(connection: Connection, count: u64, mut random: Random) {
    for number in 0..count {
        let data = message(number, random.length(8 * KIB));
        match random.below(20) {
            0 => connection.send_async(&data).await.unwrap(),
            1 => fickle(&mut random, connection.flush()).await.unwrap_or(Ok(())).unwrap(),
            _ => {}
        }
        while fickle(&mut random, connection.feed(&data)).await.transpose().unwrap().is_none() {}
    }
    connection.flush().await.unwrap();
}

/// Each number comes once or twice, in order.
fn check(data: &[u8], next: &mut u64) {
    let number = number_of(data);
    assert!(number == *next || number + 1 == *next, "{number} came in place of {next}");
    *next = number + 1;
}

async fn read(mut inbox: Inbox, count: u64, mut random: Random) -> Inbox {
    let mut next = 0;
    while next < count {
        if let Some(received) = fickle(&mut random, inbox.recv_async()).await {
            check(&received.unwrap().unwrap(), &mut next);
        }
    }
    inbox
}

fn converse_blocking(mut inbox: Inbox, count: u64, mut random: Random) {
    for number in 0..count {
        let data = message(number, random.length(8 * KIB));
        inbox.connection().send_blocking(&data).unwrap();
        let reply = match random.below(3) {
            0 => inbox.recv_timeout(Duration::from_micros(random.below(200) as u64)),
            1 => inbox.try_recv(),
            _ => Err(Error::Empty),
        };
        assert_eq!(*reply.or_else(|_| inbox.recv()).unwrap().unwrap(), *data);
    }
}

/// Passes a `Wake` event on until none are left to pass. Returns false at the one that says to stop.
fn relay(endpoint: &Endpoint, event: &OwnedEvent, relayed: &AtomicU64) -> bool {
    match *event {
        OwnedEvent::Wake { context: 0, .. } => return false,
        OwnedEvent::Wake { context: 1, .. } => (0..EVENT_TAKERS).for_each(|_| endpoint.wake(0).unwrap()),
        OwnedEvent::Wake { context, .. } => endpoint.wake(context - 1).unwrap(),
        _ => panic!("unexpected {event:?}"),
    }
    relayed.fetch_add(1, Ordering::Relaxed);
    true
}

async fn run(link: &str, builder: impl Fn() -> Builder, stream: u64) {
    let open = || Arc::new(builder().send_timeout(None).max_operations(32).linger(ms(10)).bind(link).unwrap());
    let (client, server, count, relayed) = (open(), open(), size(150, 20_000), Arc::new(AtomicU64::new(0)));
    let (mut all, mut streams) = (JoinSet::new(), 1000 * stream..);
    let mut random = || Random::new(streams.next().unwrap());
    let mut kept = Vec::new();
    for number in 0..CONNECTIONS {
        let connect = client.connect_async(server.uri(), b"", Attribute::ReliableOrdered, 0, None);
        let (ours, theirs) = tokio::join!(connect, server.accept_async(0));
        let (connection, mut echoing) = (ours.unwrap(), JoinSet::new());
        let theirs = theirs.unwrap();
        // The server takes no events, so it closes a connection whose last handle goes.
        kept.push(theirs.connection().clone());
        echoing.spawn(echo(theirs, random()));
        let (inbox, first, second) = (connection.inbox().unwrap(), random(), random());
        all.spawn(async move {
            if number % 4 == 0 {
                spawn_blocking(move || converse_blocking(inbox, count, first)).await.unwrap();
            } else {
                let reader = tokio::spawn(read(inbox, count, first));
                write(connection, count, second).await;
                // A second copy of the last message may still come, and must not become an event.
                std::mem::forget(reader.await.unwrap());
            }
            assert!(echoing.try_join_next().is_none(), "the echo ended early");
        });
    }
    for number in 0..EVENT_TAKERS {
        let (client, relayed, mut random) = (Arc::clone(&client), Arc::clone(&relayed), random());
        if number % 2 == 0 {
            all.spawn_blocking(move || {
                while relay(&client, &client.wait_event(), &relayed) {
                    thread::sleep(Duration::from_micros(random.below(100) as u64));
                }
            });
        } else {
            all.spawn(async move {
                let mut goes_on = true;
                while goes_on {
                    let event = fickle(&mut random, client.next_event()).await;
                    goes_on = event.is_none_or(|event| relay(&client, &event, &relayed));
                    yield_now().await;
                }
            });
        }
    }
    client.wake(4 * count).unwrap();
    all.join_all().await;
    assert_eq!(relayed.load(Ordering::Relaxed), 4 * count);
}

#[test]
fn tasks_and_threads_that_mix_every_kind_of_wait_all_finish() {
    each_link(|link| {
        let mut streams = 0..;
        for progress in [Progress::default(), Progress::Manual] {
            for spin in [Duration::ZERO, Duration::from_micros(50)] {
                let builder = || Endpoint::builder().progress(progress).spin(spin);
                // A failure must not wait for threads that are stuck.
                let runtime = std::mem::ManuallyDrop::new(multi());
                let run = run(link, builder, streams.next().unwrap());
                runtime.block_on(async { if is_long() { run.await } else { in_time(run).await } });
                drop(std::mem::ManuallyDrop::into_inner(runtime));
            }
        }
    });
}
