//! A server under tokio: accept, spawn a task, loop on its inbox.

use std::future::poll_fn;
use std::pin::Pin;

use fabricci::{Inbox, Message, Result};
use futures_core::Stream;
use tokio::time::timeout;

use crate::assert_is;
use crate::common::*;
use crate::support::system::Usage;
use crate::support::*;

/// Runs a future on this thread, under a deadline.
pub fn run<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { timeout(3 * PATIENCE, future).await.expect("it did not end in time") })
}

async fn next(inbox: &mut Inbox) -> Option<Result<Message>> {
    poll_fn(|cx| Pin::new(&mut *inbox).poll_next(cx)).await
}

/// Echoes until a client sends an empty message, at which its task drops the inbox.
fn serve_with_tasks(link: &str) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let endpoint = Endpoint::bind(link).unwrap();
        Parent::tell(endpoint.uri());
        loop {
            let mut inbox = endpoint.accept_async(0).await.unwrap();
            tokio::spawn(async move {
                while let Some(message) = inbox.recv_async().await?.filter(|message| !message.is_empty()) {
                    inbox.connection().feed(&message).await?;
                }
                Ok::<_, Error>(())
            });
        }
    })
}

#[test]
fn a_server_with_no_event_loop_misses_no_first_message_and_keeps_nothing() {
    each_link_alone(|link| {
        let (server, endpoint) = (Echo::from(Process::spawn(link, serve_with_tasks)), Endpoint::bind(link).unwrap());
        settle(&endpoint, &endpoint.reach(&server.uri));
        let before = Usage::of(server.id());
        for round in 0..size(100, 5000) {
            let connection = endpoint.reach(&server.uri);
            round_trip(&endpoint, &connection);
            if round % 2 == 0 {
                connection.send_silent(b"", 0).unwrap();
                // The server may close the connection before the last of these.
                (0..16).for_each(|_| {
                    assert_is!(connection.send_silent(&[0; 16 * KIB], 0), Ok(()) | Err(Error::Disconnected))
                });
            }
            connection.disconnect();
        }
        let after = before.await_return(server.id());
        assert!(after.resident < before.resident + 8 * MIB, "{before:?} grew to {after:?}");
    });
}

#[test]
fn a_client_that_reads_no_replies_holds_up_no_other() {
    each_link(|link| {
        let (server, endpoint) = (Echo::from(Process::spawn(link, serve_with_tasks)), Endpoint::bind(link).unwrap());
        let careless = Endpoint::bind(link).unwrap();
        let connection = careless.reach(&server.uri);
        let mut replies = connection.inbox().unwrap();
        let sent = saturate(&connection, 16 * KIB);
        let other = endpoint.reach(&server.uri);
        (0..100).for_each(|_| round_trip(&endpoint, &other));
        (0..sent).for_each(|number| assert_eq!(number_of(&replies.recv().unwrap().unwrap()), number));
    });
}

#[test]
fn an_accept_passes_over_clients_that_gave_up_and_its_drop_takes_none() {
    each_link(|link| {
        let (server, client) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        client.connect(server.uri(), b"", Attribute::ReliableOrdered, 0, Some(QUIET)).unwrap();
        assert_eq!(client.connected(), Err(Error::TimedOut));
        // The server learns of that before it learns of this.
        client.ask(server.uri());
        run(async {
            server.next_request().await.unwrap().reject();
            server.next_request().await.unwrap().reject();
            assert_is!(client.connected(), Err(Error::Rejected { .. }));
            assert!(timeout(QUIET, server.accept_async(1)).await.is_err());

            client.connect(server.uri(), b"", Attribute::ReliableOrdered, 0, Some(QUIET)).unwrap();
            assert_eq!(client.connected(), Err(Error::TimedOut));
            server.assert_quiet();
            client.ask(server.uri());
            let mut inbox = server.accept_async(2).await.unwrap();
            deliver(&client.connected().unwrap(), 0..1);
            assert_eq!((inbox.connection().context(), number_of(&inbox.recv_async().await.unwrap().unwrap())), (2, 0));
        });
        server.assert_quiet();
    });
}

#[test]
fn each_of_many_tasks_that_accept_gets_one_client() {
    each_link(|link| {
        let (server, client) = (std::sync::Arc::new(Endpoint::bind(link).unwrap()), Endpoint::bind(link).unwrap());
        let inboxes = run(async {
            let mut tasks = tokio::task::JoinSet::new();
            for (context, server) in (0..20).map(|context| (context, server.clone())) {
                tasks.spawn(async move { server.accept_async(context).await.unwrap() });
            }
            assert!(timeout(QUIET, tasks.join_next()).await.is_err());
            (0..20).for_each(|_| client.ask(server.uri()));
            tasks.join_all().await
        });
        let mut contexts: Vec<_> = inboxes.iter().map(|inbox| inbox.connection().context()).collect();
        contexts.sort();
        assert!(contexts.into_iter().eq(0..20));
        (0..20).for_each(|_| drop(client.connected().unwrap()));
    });
}

#[test]
fn a_stream_loses_nothing_to_dropped_waits_and_ends_with_its_connection() {
    each_link(|link| {
        let pair = Pair::new(link);
        let mut inbox = pair.to_client.inbox().unwrap();
        run(async {
            assert!(timeout(ms(10), next(&mut inbox)).await.is_err());
            assert!(timeout(ms(10), inbox.recv_async()).await.is_err());
            assert!(timeout(ms(10), next(&mut inbox)).await.is_err());
            deliver(&pair.to_server, 0..3);
            pair.to_server.disconnect();
            assert_eq!(number_of(&next(&mut inbox).await.unwrap().unwrap()), 0);
            assert_eq!(number_of(&inbox.try_recv().unwrap().unwrap()), 1);
            assert_eq!(number_of(&next(&mut inbox).await.unwrap().unwrap()), 2);
            assert_is!([next(&mut inbox).await, next(&mut inbox).await], [None, None]);
        });
    });
}

#[test]
fn a_stream_gives_one_error_if_its_peer_dies() {
    each_link(|link| {
        let (mut echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let mut inbox = endpoint.reach(&echo.uri).inbox().unwrap();
        run(async {
            assert!(timeout(ms(10), next(&mut inbox)).await.is_err());
            echo.kill();
            assert_is!([next(&mut inbox).await, next(&mut inbox).await], [Some(Err(Error::Disconnected)), None]);
        });
        assert_eq!(inbox.reason(), Some(DisconnectReason::Lost));
    });
}

#[test]
fn dropping_an_inbox_and_every_handle_closes_the_connection_in_a_program_that_takes_no_events() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        client.ask(server.uri());
        let inbox = run(server.accept_async(0)).unwrap();
        let (to_server, handle) = (client.connected().unwrap(), inbox.connection().clone());
        deliver(&to_server, 0..3);
        drop(inbox);
        client.assert_quiet();
        drop(handle);
        assert_eq!(client.disconnected(), DisconnectReason::Closed);
    });
}
