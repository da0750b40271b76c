//! Point 9: the descriptor is level-triggered.

use std::os::fd::{AsFd, AsRawFd};

use crate::assert_is;
use crate::support::system::is_readable;
use crate::support::*;

/// Takes an event as an event loop would: it makes an attempt only when the descriptor is readable.
#[track_caller]
fn by_descriptor(endpoint: &Endpoint) -> OwnedEvent {
    let start = Instant::now();
    loop {
        assert!(is_readable(endpoint, PATIENCE) && start.elapsed() < PATIENCE, "the descriptor announced no event");
        if let Some(event) = endpoint.get_event() {
            return event;
        }
    }
}

#[track_caller]
fn assert_goes_quiet(endpoint: &Endpoint) {
    // These have no descriptor that we could sleep on, so a timer of a millisecond stands in.
    let is_timed = matches!(provider(endpoint.uri()), Some("efa" | "psm3" | "opx" | "shm"));
    eventually("the descriptor is quiet", || {
        assert!(endpoint.get_event().is_none());
        !is_readable(endpoint, if is_timed { Duration::ZERO } else { QUIET })
    });
}

#[test]
fn the_descriptor_announces_every_kind_of_event() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        assert_eq!(server.as_raw_fd(), server.as_fd().as_raw_fd());
        assert_goes_quiet(&server);
        client.ask(server.uri());
        let OwnedEvent::ConnectRequest(request) = by_descriptor(&server) else { panic!("expected a request") };
        request.accept(0);
        assert_is!(by_descriptor(&server), OwnedEvent::Accept { .. });
        let connection = by_descriptor(&client).connection().unwrap().clone();
        connection.send(b"", 0).unwrap();
        assert_is!(by_descriptor(&server), OwnedEvent::Recv { .. });
        assert_is!(by_descriptor(&client), OwnedEvent::Send { .. });
        assert_goes_quiet(&server);
        server.wake(0).unwrap();
        assert!(is_readable(&server, Duration::ZERO));
        assert_is!(by_descriptor(&server), OwnedEvent::Wake { .. });
        connection.disconnect();
        assert_is!(by_descriptor(&server), OwnedEvent::Disconnected { .. });
        client.connect(server.uri(), b"", Attribute::ReliableOrdered, 0, Some(ms(100))).unwrap();
        assert_is!(by_descriptor(&client), OwnedEvent::Connect { result: Err(Error::TimedOut), .. });
        assert_goes_quiet(&client);
    });
}

#[test]
fn the_descriptor_stays_readable_while_an_event_waits() {
    each_link(|link| {
        let pair = Pair::new(link);
        // In the first round the events wait before the descriptor is first asked for.
        for _ in 0..2 {
            (0..50).for_each(|_| pair.to_server.send_blocking(b"waiting").unwrap());
            assert!(is_readable(&pair.server, PATIENCE));
            pair.server.received();
            for _ in 1..50 {
                assert!(is_readable(&pair.server, Duration::ZERO) && is_readable(&pair.server, Duration::ZERO));
                assert_is!(pair.server.get_event(), Some(OwnedEvent::Recv { .. }));
            }
            assert_goes_quiet(&pair.server);
        }
    });
}

#[test]
fn an_event_loop_misses_nothing_from_another_process() {
    each_link(|link| {
        let echo = Echo::start(link);
        for progress in [Progress::Background, Progress::Manual] {
            let endpoint = Endpoint::builder().progress(progress).bind(link).unwrap();
            endpoint.ask(&echo.uri);
            let connection = by_descriptor(&endpoint).connection().unwrap().clone();
            for number in 0..500 {
                connection.send(&message(number, 100), number).unwrap();
                assert_is!(by_descriptor(&endpoint), OwnedEvent::Send { .. });
                assert_is!(by_descriptor(&endpoint), OwnedEvent::Recv { .. });
            }
            assert_goes_quiet(&endpoint);
        }
    });
}
