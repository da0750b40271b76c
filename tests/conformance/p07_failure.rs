//! Point 7: failure is an event.

use std::thread;

use crate::assert_is;
use crate::support::*;

#[test]
fn a_death_delivers_what_arrived_fails_the_rest_and_ends_with_disconnected() {
    each_link(|link| {
        let mut peer = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(endpoint.uri());
            let connection = endpoint.admit();
            (0..10).for_each(|number| connection.send_blocking(&message(number, 100)).unwrap());
            Parent::tell("sent");
            Parent::hear();
        });
        // Reliable datagram providers report no death, so there the timeout does.
        let datagrams = transport(link) == Transport::Ofi;
        let endpoint = Endpoint::builder().send_timeout(datagrams.then_some(ms(2000))).bind(link).unwrap();
        let connection = endpoint.reach(&peer.hear());
        peer.hear();
        peer.freeze();
        let count = fill(&connection, 16 * KIB);
        peer.kill();
        (0..10).for_each(|number| assert_eq!(number_of(&endpoint.received()), number));
        let (successes, reason) = endpoint.completions_then_end(count);
        assert_eq!(successes, 0);
        assert!(reason == DisconnectReason::Lost || datagrams, "{reason}");
        assert_eq!(connection.send(b"", 0), Err(Error::Disconnected));
        assert_eq!(endpoint.counters().unwrap().queued_operations, 0);
        endpoint.assert_quiet();
    });
}

#[test]
fn a_close_by_the_peer_fails_what_it_had_not_taken() {
    each_link(|link| {
        let pair = Pair::new(link);
        let count = fill(&pair.to_server, 16 * KIB);
        pair.to_client.disconnect();
        let (successes, reason) = pair.client.completions_then_end(count);
        assert!(successes < count);
        assert_eq!(reason, DisconnectReason::Closed);
        pair.client.assert_quiet();
    });
}

#[test]
fn a_stale_handle_never_touches_a_newer_connection() {
    each_link(|link| {
        let old = Pair::new(link);
        old.to_client.disconnect();
        old.client.disconnected();
        let (to_server, to_client) = old.client.pair_with(&old.server);
        for stale in [&old.to_server, &old.to_client] {
            assert_eq!(stale.send(b"stale", 0), Err(Error::Disconnected));
            stale.disconnect();
        }
        Pair { to_server, to_client, ..old }.assert_works();
    });
}

#[test]
fn the_send_timeout_closes_a_connection_whose_peer_takes_nothing() {
    each_link(|link| {
        let pair = Pair::new(link);
        let count = fill(&pair.to_server, 16 * KIB);
        pair.to_server.set_send_timeout(Some(ms(500))).unwrap();
        let (successes, reason) = pair.client.completions_then_end(count);
        assert_eq!(reason, DisconnectReason::TimedOut);
        let mut received = 0;
        while let OwnedEvent::Recv { data, .. } = pair.server.event() {
            assert_eq!(number_of(&data), received);
            received += 1;
        }
        assert!(successes <= received && received < count, "{successes} succeeded, {received} of {count} arrived");
    });
}

#[test]
fn the_send_timeout_does_not_run_while_a_slow_peer_keeps_taking() {
    each_link(|link| {
        let pair = Pair::new(link);
        let count = fill(&pair.to_server, 16 * KIB);
        eventually("the receiver is over its budget", || {
            pair.server.counters().unwrap().bytes_received > 8 * MIB as u64
        });
        pair.to_server.set_send_timeout(Some(ms(1000))).unwrap();
        for number in 0..count {
            assert_eq!(number_of(&pair.server.received()), number);
            if number < 25 {
                thread::sleep(ms(100));
            }
        }
        assert_eq!(pair.client.counters().unwrap().timeouts, 0);
    });
}

#[test]
fn the_send_timeout_does_not_run_while_a_long_copy_advances() {
    each_link(|link| {
        // Only a copy that needs nothing of the peer can be given so short a timeout.
        if transport(link) != Transport::Sm {
            return;
        }
        let pair = Pair::new(link);
        let ours = pair.client.allocate(128 * MIB, Access::Local).unwrap();
        let theirs = pair.server.allocate(128 * MIB, Access::Write).unwrap();
        pair.to_server.write(Rma::new(&ours, theirs.handle(), 1), Completion::Blocking).unwrap();
        pair.to_server.set_send_timeout(Some(ms(5))).unwrap();
        pair.to_server.write(Rma::new(&ours, theirs.handle(), 128 * MIB), Completion::Blocking).unwrap();
    });
}

#[test]
fn the_send_timeout_does_not_count_idle_time() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_server.set_send_timeout(Some(ms(700))).unwrap();
        pair.assert_works();
        assert!(pair.client.wait_event_timeout(ms(1000)).is_none());
        pair.assert_works();
    });
}

#[test]
fn a_keepalive_fires_once_and_leaves_the_connection_open() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let ours = endpoint.reach(&echo.uri);
        echo.freeze();
        ours.set_keepalive(Some(ms(200))).unwrap();
        assert_is!(endpoint.event(), OwnedEvent::KeepaliveTimedOut { connection, .. } if connection == ours);
        assert_eq!(ours.keepalive(), Ok(None));
        assert!(endpoint.wait_event_timeout(ms(400)).is_none());
        echo.thaw();
        round_trip(&endpoint, &ours);
    });
}
