//! The contract in a steady polling loop, where events take the hot path and no other test goes for long.

use crate::assert_is;
use crate::support::*;

/// Makes attempts until one finds an event.
#[track_caller]
fn polled<R>(endpoint: &Endpoint, mut f: impl FnMut(Event<'_>) -> R) -> R {
    let start = Instant::now();
    loop {
        if let Some(result) = endpoint.try_poll(&mut f) {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "no event came");
    }
}

/// A pair whose server has polled for long enough to be on the hot path.
fn warm_pair(link: &str, server: Builder) -> Pair {
    let (client, server) = (Endpoint::bind(link).unwrap(), server.bind(link).unwrap());
    client.ask(server.uri());
    let to_client = server.admit();
    let to_server = polled_until(&server, || client.get_event());
    let OwnedEvent::Connect { result: Ok(to_server), .. } = to_server else { panic!("no connection") };
    for _ in 0..1000 {
        to_server.send_silent(b"warm", 0).unwrap();
        polled(&server, |event| assert_is!(event, Event::Recv { .. }));
    }
    Pair { client, server, to_server, to_client }
}

/// Keeps an endpoint going, which must have no events, until `done` gives something.
fn polled_until<T>(endpoint: &Endpoint, mut done: impl FnMut() -> Option<T>) -> T {
    let mut result = None;
    eventually("the other endpoint has an event", || {
        assert_is!(endpoint.get_event(), None);
        result = done();
        result.is_some()
    });
    result.unwrap()
}

#[test]
fn every_way_of_taking_events_continues_the_same_order() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let (connection, mut random) = (endpoint.reach(&echo.uri), Random::new(0));
        let data = |number: u64| pattern(number, [8, 0, 3, 24, 13, 25, 8, 8, 200, 8, 16][number as usize % 11]);
        let is_silent = |number: u64| number % 7 == 3;
        let (mut started, mut completed, mut received) = (0, 0, 0);
        while received < 20_000 {
            for _ in 0..random.length(40) {
                let send = if is_silent(started) { Connection::send_silent } else { Connection::send };
                send(&connection, &data(started), started).unwrap();
                started += 1;
            }
            while received < started {
                let mut check = |event: Event<'_>| {
                    completed += u64::from(is_silent(completed));
                    match event {
                        Event::Send { context, result, .. } => {
                            assert_eq!((context, result), (completed, Ok(())));
                            completed += 1;
                        }
                        Event::Recv { data: reply, .. } => {
                            assert!(received < completed, "a reply came before its Send event");
                            assert_eq!((reply, reply.as_ptr().addr() % 8), (&data(received)[..], 0));
                            received += 1;
                        }
                        other => panic!("unexpected {other:?}"),
                    }
                };
                match random.below(32) {
                    0 => endpoint.event().lend(check),
                    1 => endpoint.with_event_timeout(PATIENCE, check).unwrap(),
                    2 => drop(endpoint.counters()),
                    3..16 => polled(&endpoint, &mut check),
                    _ => endpoint.poll(check),
                }
            }
        }
        let counters = connection.counters().unwrap();
        assert_eq!((counters.messages_sent, counters.messages_received), (started, started));
        assert_eq!((counters.bytes_received, counters.queued_operations), (counters.bytes_sent, 0));
    });
}

#[test]
fn a_connection_that_always_has_a_message_does_not_shut_out_a_newcomer() {
    each_link(|link| {
        // With no background thread, nothing but the polling loop itself can notice the newcomer.
        let pair = warm_pair(link, Endpoint::builder().progress(Progress::Manual));
        let (newcomer, start) = (Endpoint::bind(link).unwrap(), Instant::now());
        (0..4).for_each(|_| pair.to_server.send_silent(b"busy", 0).unwrap());
        newcomer.ask(pair.server.uri());
        while !polled(&pair.server, |event| matches!(event, Event::ConnectRequest(_))) {
            pair.to_client.send_silent(b"reply", 0).unwrap();
            pair.to_server.send_silent(b"busy", 0).unwrap();
            while pair.client.get_event().is_some() {}
            assert!(start.elapsed() < PATIENCE, "the newcomer was never noticed");
        }
    });
}

#[test]
fn no_event_follows_a_disconnect_in_the_middle_of_a_stream() {
    each_link(|link| {
        let pair = warm_pair(link, Endpoint::builder());
        (0..20).for_each(|context| pair.to_client.send(b"out", context).unwrap());
        (0..20).for_each(|_| assert_eq!(pair.client.received(), b"out"));
        (0..20).for_each(|_| pair.to_server.send_silent(b"in", 0).unwrap());
        (0..3).for_each(|next| {
            polled(&pair.server, |event| assert_is!(event, Event::Send { context, .. } if context == next))
        });
        pair.to_client.disconnect();
        (0..1000).for_each(|_| _ = pair.server.try_poll(|event| panic!("{event:?} followed the disconnect")));
        assert_eq!(pair.to_client.send(b"late", 0), Err(Error::Disconnected));
    });
}

#[test]
fn a_lower_limit_on_operations_holds_at_once() {
    each_link(|link| {
        let pair = warm_pair(link, Endpoint::builder());
        (0..2).for_each(|_| pair.to_client.send(b"out", 0).unwrap());
        pair.server.set_max_operations(10).unwrap();
        assert_eq!((0..100).take_while(|_| pair.to_client.send(b"out", 0).is_ok()).count(), 3);
    });
}

#[test]
fn a_manual_endpoint_that_always_has_a_request_waiting_soon_sees_a_newcomer() {
    let pair = warm_pair("sm://", Endpoint::builder().progress(Progress::Manual));
    let Pair { client, server, to_server, to_client } = &pair;
    // Answers one request, and returns whether a newcomer showed up first.
    let serve = || {
        let mut newcomer = false;
        to_server.send_silent(b"request", 0).unwrap();
        while !polled(server, |event| matches!(event, Event::Recv { .. })) {
            newcomer = true;
        }
        to_client.send_silent(b"reply", 0).unwrap();
        polled(client, |event| assert_is!(event, Event::Recv { .. }));
        newcomer
    };
    // An empty attempt would tick, so acks must never be all that the server finds.
    for _ in 0..1000 {
        serve();
    }
    let newcomer = Endpoint::bind("sm://").unwrap();
    newcomer.ask(server.uri());
    // A tick is due after this, however quick the requests are.
    std::thread::sleep(ms(1));
    let served = (0..100_000).take_while(|_| !serve()).count();
    assert!(served < 1000, "the newcomer waited for {served} requests");
}
