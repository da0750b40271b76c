//! A paused connection holds its sender back, for any time, and loses nothing.

use crate::assert_is;
use crate::common::*;
use crate::support::*;

const SEND_TIMEOUT: Duration = ms(800);

#[test]
fn a_paused_sender_is_held_back_past_its_send_timeout_and_loses_nothing() {
    each_link(|link| {
        let mut sender = Process::spawn(link, |link| {
            let endpoint = Endpoint::builder().send_timeout(Some(SEND_TIMEOUT)).bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            Parent::hear();
            let sent = saturate(&connection, 4 * KIB);
            Parent::tell(&sent.to_string());
            assert_is!(endpoint.event(), OwnedEvent::Writable { .. });
            Parent::hear();
            connection.send_blocking(&message(sent, KIB)).unwrap();
            assert_eq!(connection.counters().unwrap().timeouts, 0);
        });
        let endpoint = Endpoint::bind(link).unwrap();
        sender.tell(endpoint.uri());
        let connection = endpoint.admit();
        connection.pause();
        sender.tell("send");
        let sent: u64 = sender.hear().parse().unwrap();
        assert_is!(endpoint.wait_event_timeout(2 * SEND_TIMEOUT), None);
        assert!(connection.counters().unwrap().bytes_received <= 256 * KIB as u64);

        connection.resume();
        expect_messages(&endpoint, 0..sent);
        sender.tell("once more");
        expect_messages(&endpoint, sent..sent + 1);
        sender.finish();
        assert_eq!(endpoint.disconnected(), DisconnectReason::Closed);
    });
}

#[test]
fn a_paused_sender_times_out_once_the_receiver_is_frozen() {
    each_link(|link| {
        let mut receiver = Echo::from(Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(endpoint.uri());
            endpoint.admit().pause();
            Parent::tell("paused");
            Parent::hear();
        }));
        let endpoint = Endpoint::builder().send_timeout(Some(SEND_TIMEOUT)).bind(link).unwrap();
        let connection = endpoint.reach(&receiver.uri);
        receiver.hear();
        (0..100).for_each(|number| connection.send(&message(number, 16 * KIB), number).unwrap());
        while endpoint.wait_event_timeout(QUIET).is_some() {}
        receiver.freeze();
        let end = std::iter::repeat_with(|| endpoint.event()).find(|event| !matches!(event, OwnedEvent::Send { .. }));
        assert_is!(end, Some(OwnedEvent::Disconnected { reason: DisconnectReason::TimedOut, .. }));
    });
}

#[test]
fn a_pause_holds_back_messages_that_had_arrived_and_nothing_else() {
    each_link(|link| {
        let pair = Pair::new(link);
        let (other, _) = pair.client.pair_with(&pair.server);
        deliver(&pair.to_server, 0..3);
        expect_messages(&pair.server, 0..1);
        pair.to_client.pause();
        pair.to_client.pause();
        deliver(&pair.to_server, 3..5);
        deliver(&other, 100..101);
        expect_messages(&pair.server, 100..101);
        pair.to_client.send(b"still open", 7).unwrap();
        assert_eq!((pair.server.sent(), pair.client.received()), ((7, Ok(())), b"still open".into()));
        pair.assert_rma_works(MIB);
        pair.server.assert_quiet();
        pair.to_client.resume();
        expect_messages(&pair.server, 1..5);
        pair.assert_works();
    });
}

#[test]
fn the_end_of_a_paused_connection_comes_after_its_messages() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_client.pause();
        deliver(&pair.to_server, 0..3);
        drop(pair.client);
        pair.server.assert_quiet();
        pair.to_client.resume();
        expect_messages(&pair.server, 0..3);
        assert_eq!(pair.server.disconnected(), DisconnectReason::Closed);
    });
}

#[test]
fn a_paused_connection_with_no_messages_ends_at_once() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_client.pause();
        pair.to_server.disconnect();
        assert_eq!(pair.server.disconnected(), DisconnectReason::Closed);
    });
}

#[test]
fn a_resume_wakes_a_thread_that_waits_and_makes_the_descriptor_readable() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.to_client.pause();
        deliver(&pair.to_server, 0..1);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| expect_messages(&pair.server, 0..1));
            pair.client.assert_quiet();
            assert!(!waiting.is_finished());
            pair.to_client.resume();
        });
        pair.to_client.pause();
        deliver(&pair.to_server, 1..2);
        eventually("it is quiet", || pair.server.get_event().is_none() && !system::is_readable(&pair.server, QUIET));
        pair.to_client.resume();
        assert!(system::is_readable(&pair.server, PATIENCE));
        expect_messages(&pair.server, 1..2);
    });
}
