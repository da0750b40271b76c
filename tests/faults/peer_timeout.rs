//! The peer timeout ends a connection whose peer does not answer, and no other.

use crate::assert_is;
use crate::support::*;

const TIMEOUT: Duration = ms(500);
/// The shortest time that the kernel's keepalive can be set to.
const IDLE_TIMEOUT: Duration = ms(2000);

/// An endpoint on `sm` or `tcp` with a peer timeout and no send timeout. Gives `None` for other links.
fn sender(link: &str) -> Option<Endpoint> {
    let builder = Endpoint::builder().send_timeout(None).peer_timeout(Some(TIMEOUT));
    matches!(transport(link), Transport::Sm | Transport::Tcp).then(|| builder.bind(link).unwrap())
}

#[test]
fn an_idle_connection_to_a_live_or_frozen_peer_outlives_several_peer_timeouts() {
    fn open(link: &str) -> Endpoint {
        Endpoint::builder().peer_timeout(Some(IDLE_TIMEOUT)).bind(link).unwrap()
    }
    each_link(|link| {
        if tcp_address(link).is_none() {
            return;
        }
        let [live, frozen] = [(); 2].map(|()| Echo::from(Process::spawn(link, |link| serve(&open(link)))));
        let endpoint = open(link);
        let connections = [&live, &frozen].map(|echo| endpoint.reach(&echo.uri));
        connections.iter().for_each(|connection| round_trip(&endpoint, connection));
        frozen.freeze();
        assert_is!(endpoint.wait_event_timeout(3 * IDLE_TIMEOUT), None);
        frozen.thaw();
        connections.iter().for_each(|connection| round_trip(&endpoint, connection));
    });
}

#[test]
fn a_send_to_a_frozen_peer_fails_after_the_peer_timeout() {
    each_link(|link| {
        let Some(endpoint) = sender(link) else { return };
        let echo = Echo::start(link);
        let connection = endpoint.reach(&echo.uri);
        round_trip(&endpoint, &connection);
        echo.freeze();
        let start = Instant::now();
        connection.send(b"unheard", 0).unwrap();
        assert_eq!(endpoint.sent(), (0, Err(Error::TimedOut)));
        assert_on_time(start, TIMEOUT);
        assert_eq!(endpoint.disconnected(), DisconnectReason::TimedOut);
    });
}

/// Accepts a connection, and takes none of its messages until it hears how many there are.
fn receive_late(link: &str, pauses: bool) {
    let endpoint = Endpoint::bind(link).unwrap();
    Parent::tell(endpoint.uri());
    let connection = endpoint.admit();
    if pauses {
        connection.pause();
    }
    Parent::tell("accepted");
    let count = Parent::hear().parse().unwrap();
    if pauses {
        connection.resume();
    }
    (0..count).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
    Parent::tell("received");
    Parent::hear();
}

/// Checks that sends to a `receiver` that plays [`receive_late`] wait for several peer timeouts, and then succeed.
fn sends_wait_for(link: &str, receiver: fn(&str)) {
    let Some(endpoint) = sender(link) else { return };
    let mut receiver = Process::spawn(link, receiver);
    let connection = endpoint.reach(&receiver.hear());
    receiver.hear();
    let count = fill(&connection, 16 * KIB);
    let successes_in = |event| match event {
        OwnedEvent::Send { result: Ok(()), .. } => 1,
        OwnedEvent::Writable { .. } => 0,
        other => panic!("unexpected {other:?}"),
    };
    let mut successes = 0;
    while let Some(event) = endpoint.wait_event_timeout(4 * TIMEOUT) {
        successes += successes_in(event);
    }
    assert!(successes < count, "no send had to wait");
    receiver.tell(&count.to_string());
    while successes < count {
        successes += successes_in(endpoint.event());
    }
    assert_eq!(receiver.hear(), "received");
}

#[test]
fn a_live_peer_that_takes_no_events_outlives_the_peer_timeout() {
    each_link(|link| sends_wait_for(link, |link| receive_late(link, false)));
}

#[test]
fn a_live_peer_that_has_paused_us_outlives_the_peer_timeout() {
    each_link(|link| sends_wait_for(link, |link| receive_late(link, true)));
}
