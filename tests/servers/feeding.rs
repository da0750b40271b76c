//! Sends that wait only for room, and `flush`.

use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::accepting::run;
use crate::assert_is;
use crate::common::*;
use crate::support::*;

/// A pair whose client has sent all that it can to a paused server. Returns how many messages that took.
fn blocked_pair(link: &str) -> (Pair, u64) {
    let pair = Pair::with(link, Endpoint::builder().linger(QUIET), Endpoint::builder(), Attribute::ReliableOrdered);
    pair.to_client.pause();
    pair.to_server.set_queue_limit(Some(64 * KIB)).unwrap();
    let sent = saturate(&pair.to_server, 100);
    (pair, sent)
}

#[test]
fn fed_messages_arrive_in_order_by_the_flush_and_make_no_events() {
    each_link(|link| {
        let pair =
            Pair::with(link, Endpoint::builder().max_operations(64), Endpoint::builder(), Attribute::ReliableOrdered);
        run(async {
            pair.to_server.flush().await.unwrap();
            for number in 0..2000 {
                let data = message(number, 12 + number as usize);
                let parts = [&data[..5], &[], &data[5..]].map(IoSlice::new);
                match number % 2 {
                    0 => pair.to_server.feed(&data).await.unwrap(),
                    _ => pair.to_server.feed_vectored(&parts).await.unwrap(),
                }
            }
            assert_is!(pair.to_server.feed(&vec![0; MIB]).await, Err(Error::TooLarge { .. }));
            pair.to_server.flush().await.unwrap();
        });
        assert_eq!(pair.to_client.counters().unwrap().messages_received, 2000);
        expect_messages(&pair.server, 0..2000);
        pair.client.assert_quiet();
        pair.server.assert_quiet();
    });
}

#[test]
fn a_feed_does_not_wait_for_the_peer_and_a_flush_does() {
    each_link(|link| {
        let (mut echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let connection = endpoint.reach(&echo.uri);
        echo.freeze();
        run(async {
            for number in 0..1000 {
                connection.feed(&message(number, KIB)).await.unwrap();
            }
            assert!(timeout(QUIET, connection.flush()).await.is_err());
            echo.kill();
            assert_eq!(connection.flush().await, Err(Error::Disconnected));
            assert_eq!(connection.flush().await, Err(Error::Disconnected));
            assert_eq!(connection.feed(b"").await, Err(Error::Disconnected));
        });
        assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
    });
}

#[test]
fn a_dropped_feed_sends_nothing_and_passes_its_turn_on() {
    each_link(|link| {
        let (pair, sent) = blocked_pair(link);
        let (dropped, kept) = (message(u64::MAX, 100), message(sent, 100));
        run(async {
            assert!(timeout(ms(10), pair.to_server.feed(&dropped)).await.is_err());
            let (mut first, mut second) = (Box::pin(pair.to_server.feed(&dropped)), pin!(pair.to_server.feed(&kept)));
            assert!(timeout(ms(10), &mut first).await.is_err());
            let dropping = async {
                // The first is woken, and dropped before it runs.
                pair.to_client.resume();
                expect_messages(&pair.server, 0..sent);
                drop(first);
            };
            assert_eq!(tokio::join!(biased; &mut second, dropping).0, Ok(()));
        });
        expect_messages(&pair.server, sent..sent + 1);
        pair.server.assert_quiet();
    });
}

#[test]
fn waiting_senders_are_woken_in_turn_and_about_once_each() {
    const WAITERS: u64 = 32_000;
    each_link(|link| {
        let ((pair, sent), polls) = (blocked_pair(link), Arc::new(AtomicUsize::new(0)));
        let (started, refusals) = (Arc::new(AtomicUsize::new(0)), pair.to_server.counters().unwrap().times_full);
        let mut numbers = run(async {
            let mut tasks = JoinSet::new();
            for _ in 0..WAITERS {
                let (connection, polls, started) = (pair.to_server.clone(), polls.clone(), started.clone());
                tasks.spawn(async move {
                    let data = message(sent + started.fetch_add(1, Ordering::Relaxed) as u64, 100);
                    let mut feed = pin!(connection.feed(&data));
                    let counted = poll_fn(|cx| {
                        polls.fetch_add(1, Ordering::Relaxed);
                        feed.as_mut().poll(cx)
                    });
                    counted.await.unwrap();
                });
            }
            while started.load(Ordering::Relaxed) < WAITERS as usize {
                tokio::task::yield_now().await;
            }
            // One that still spins takes room as it comes.
            let mut earlier = 0;
            while std::mem::replace(&mut earlier, polls.load(Ordering::Relaxed)) != earlier {
                tokio::time::sleep(ms(10)).await;
            }
            pair.to_client.resume();
            let server = pair.server;
            let reader =
                thread::spawn(move || Vec::from_iter((0..sent + WAITERS).map(|_| number_of(&server.received()))));
            tasks.join_all().await;
            reader.join().unwrap()
        });
        // Several may be awake at once, and then any of them may be first.
        let distances = (0..).zip(&numbers).map(|(place, number)| number.abs_diff(place));
        let [distance] = percentiles(distances.collect(), [90]);
        assert!(distance <= 32, "a tenth of the senders were {distance} places out of turn");
        numbers.sort();
        assert!(numbers.into_iter().eq(0..sent + WAITERS));
        let retries = pair.client.counters().unwrap().times_full - refusals;
        let polls = polls.load(Ordering::Relaxed) as u64;
        figure(link, format!("{WAITERS} waiting senders: refused {retries} times, polled {polls} times"));
        assert!(retries < 2 * WAITERS && polls < 6 * WAITERS, "{retries} refusals and {polls} polls");
    });
}

#[test]
fn every_waiting_sender_learns_that_the_connection_has_ended() {
    each_link(|link| {
        for by_us in [true, false] {
            let (pair, _) = blocked_pair(link);
            let outcomes = run(async {
                let mut tasks = JoinSet::new();
                for connection in vec![pair.to_server.clone(); 100] {
                    tasks.spawn(async move { connection.feed(&[0; 100]).await });
                }
                assert!(timeout(QUIET, tasks.join_next()).await.is_err());
                if by_us { &pair.to_server } else { &pair.to_client }.disconnect();
                tasks.join_all().await
            });
            assert_eq!(outcomes, vec![Err(Error::Disconnected); 100]);
        }
    });
}

#[test]
fn a_loop_of_feeds_delivers_what_a_loop_of_silent_sends_does() {
    each_link(|link| {
        let server = Echo::from(Process::spawn(link, |link| swallow(&Endpoint::bind(link).unwrap())));
        let (endpoint, count) = (Endpoint::bind(link).unwrap(), size(20_000, 2_000_000));
        let (connection, start) = (endpoint.reach(&server.uri), Instant::now());
        run(async {
            for _ in 0..count {
                while connection.send_silent(&[0; 8], 0) == Err(Error::Full) {
                    assert_is!(endpoint.event(), OwnedEvent::Writable { .. });
                }
            }
            connection.flush().await.unwrap();
            let silent = start.elapsed();
            for _ in 0..count {
                connection.feed(&[0; 8]).await.unwrap();
            }
            connection.flush().await.unwrap();
            let [silent, fed] = [silent, start.elapsed() - silent].map(|time| count as f64 / time.as_secs_f64());
            figure(link, format!("messages a second: {silent:.0} by send_silent, {fed:.0} by feed"));
        });
        let counters = connection.counters().unwrap();
        assert_eq!((counters.messages_sent, counters.queued_operations), (2 * count, 0));
    });
}
