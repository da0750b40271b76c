//! The order of requests among messages, and of sends that wait for room.

use crate::common::*;
use crate::support::*;

#[test]
fn a_request_follows_a_message_that_had_arrived_with_or_without_a_key() {
    each_link(|link| {
        // The message is sent just before one step of the newcomer's handshake, and each step is tried.
        for (key, step) in [None, Some("secret")].into_iter().flat_map(|key| (0..6).map(move |step| (key, step))) {
            let manual = Endpoint::builder().progress(Progress::Manual).linger(Duration::ZERO);
            let builder = key.into_iter().fold(manual, Builder::key);
            let pair = Pair::with(link, builder.clone(), builder.clone(), Attribute::ReliableOrdered);
            let newcomer = builder.bind(link).unwrap();
            newcomer.ask(pair.server.uri());
            let take_step = |endpoint: &Endpoint| (0..4).find_map(|_| endpoint.wait_event_timeout(ms(3)));
            if (0..step).any(|_| take_step(&newcomer).or_else(|| take_step(&pair.server)).is_some()) {
                continue;
            }
            pair.to_server.send_silent(b"first", 0).unwrap();
            assert!(take_step(&pair.client).is_none() && take_step(&newcomer).is_none());
            assert_eq!(pair.server.received(), b"first");
        }
    });
}

#[test]
fn a_request_waits_for_1024_events_of_many_floods_at_most() {
    each_link_alone(|link| {
        let (client, server) =
            (Endpoint::builder().linger(Duration::ZERO).bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let (floods, _) = join_many(&client, &server, size(50, 500));
        floods.iter().for_each(|flood| (0..700).for_each(|_| send_when_room(&client, flood, &[0; 200])));
        eventually("all has arrived", || server.counters().unwrap().messages_received == 700 * floods.len() as u64);
        client.ask(server.uri());
        std::thread::sleep(5 * QUIET);
        let waited = (0..).take_while(|_| !matches!(server.event(), OwnedEvent::ConnectRequest(_))).count();
        assert_eq!(waited, 1024);
    });
}

#[cfg(feature = "tokio")]
#[test]
fn sends_that_wait_for_room_go_in_the_order_in_which_they_were_started() {
    use std::future::poll_fn;
    use std::task::Poll;

    each_link(|link| {
        let client = taking(MIB).max_queued_bytes(256 * KIB);
        let pair = Pair::with(link, client, taking(MIB), Attribute::ReliableOrdered);
        let mut random = Random::new(0);
        let messages = Vec::from_iter((0..600).map(|number| message(number, random.length(200 * KIB))));
        let mut sends = Vec::from_iter(messages.iter().map(|message| Box::pin(pair.to_server.feed(message))));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..600).for_each(|number| assert_eq!(number_of(&pair.server.received()), number)));
            // After the first poll of each, they are polled in any order.
            runtime.block_on(poll_fn(|cx| {
                sends.retain_mut(|send| send.as_mut().poll(cx).map(Result::unwrap).is_pending());
                sends.reverse();
                if sends.is_empty() { Poll::Ready(()) } else { Poll::Pending }
            }));
        });
    });
}

#[cfg(feature = "tokio")]
#[test]
fn what_is_fed_behind_a_send_that_is_then_cancelled_still_goes_in_order() {
    use std::future::poll_fn;
    use std::task::Poll;

    each_link(|link| {
        for disconnects in [false, true] {
            let pair = Pair::new(link);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
            let sent = runtime.block_on(async {
                // The first that does not finish at once has used up the task's budget, and holds a place in line.
                let mut sent = 0;
                let waiting = loop {
                    let (connection, data) = (&pair.to_server, message(sent, 20));
                    let mut send = Box::pin(async move { connection.feed(&data).await });
                    if poll_fn(|cx| Poll::Ready(send.as_mut().poll(cx).is_pending())).await {
                        break send;
                    }
                    sent += 1;
                };
                tokio::task::yield_now().await;
                for number in sent..sent + 10 {
                    pair.to_server.feed(&message(number, 20)).await.unwrap();
                }
                if disconnects {
                    pair.to_server.disconnect();
                }
                drop(waiting);
                sent + 10
            });
            (0..sent).for_each(|number| assert_eq!(number_of(&pair.server.received()), number));
        }
    });
}
