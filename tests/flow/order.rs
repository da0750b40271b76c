//! The order of requests among messages, and of sends that wait for room.

use crate::assert_is;
use crate::common::*;
use crate::support::*;

#[test]
fn a_request_follows_a_message_that_had_arrived_with_or_without_a_key() {
    each_link(|link| {
        for (key, round) in [None, Some("secret")].into_iter().flat_map(|key| (0..10).map(move |round| (key, round))) {
            let builder = || key.into_iter().fold(Endpoint::builder().progress(Progress::Manual), Builder::key);
            let pair = Pair::with(
                link,
                builder().linger(Duration::ZERO),
                builder().linger(Duration::ZERO),
                Attribute::ReliableOrdered,
            );
            let newcomer = builder().linger(Duration::ZERO).bind(link).unwrap();
            newcomer.dial(pair.server.uri());
            // The message is sent just before each step of the newcomer's, so one comes just before its request.
            for number in 0.. {
                pair.to_server.send_silent(&message(number, 20), 0).unwrap();
                assert!(
                    pair.client.wait_event_timeout(ms(1)).is_none() && newcomer.wait_event_timeout(ms(2)).is_none()
                );
                assert_eq!(number_of(&pair.server.received()), number, "round {round}");
                if let Some(event) = pair.server.wait_event_timeout(ms(number / 4)) {
                    assert_is!(event, OwnedEvent::ConnectRequest(_));
                    break;
                }
            }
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
        client.dial(server.uri());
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
