//! One connection's messages and its end, taken apart from the events.

use std::thread;

use fabricci::{Inbox, Message, Result};

use crate::assert_is;
use crate::common::*;
use crate::support::*;

type Way = fn(&mut Inbox) -> Result<Option<Message>>;

const WAYS: &[Way] = &[
    Inbox::recv,
    |inbox| inbox.recv_timeout(PATIENCE),
    |inbox| std::iter::repeat_with(|| inbox.try_recv()).find(|outcome| !matches!(outcome, Err(Error::Empty))).unwrap(),
    #[cfg(feature = "tokio")]
    |inbox| crate::accepting::run(inbox.recv_async()),
];

#[track_caller]
fn expect_in(inbox: &mut Inbox, receive: Way, numbers: std::ops::Range<u64>) {
    for number in numbers {
        assert_eq!(number_of(&receive(inbox).unwrap().expect("a message")), number);
    }
}

#[test]
fn every_way_of_receiving_gives_the_messages_in_order_and_then_the_end() {
    each_link(|link| {
        for (&receive, progress) in WAYS.iter().flat_map(|way| [(way, None), (way, Some(Progress::Manual))]) {
            let server = progress.map_or_else(Endpoint::builder, |progress| Endpoint::builder().progress(progress));
            let pair = Pair::with(link, Endpoint::builder(), server, Attribute::ReliableOrdered);
            let mut inbox = pair.to_client.inbox().unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    // More than the window, and then one for which the reader has had to sleep.
                    (0..300).for_each(|number| pair.to_server.send_silent(&message(number, 4 * KIB), 0).unwrap());
                    deliver(&pair.to_server, 300..301);
                    pair.client.assert_quiet();
                    pair.to_server.send_silent(&message(301, 20), 0).unwrap();
                    pair.to_server.disconnect();
                });
                expect_in(&mut inbox, receive, 0..302);
                assert_eq!(inbox.reason(), None);
                (0..2).for_each(|_| assert_is!(receive(&mut inbox), Ok(None)));
            });
            assert_eq!(inbox.reason(), Some(DisconnectReason::Closed));
            assert_eq!(inbox.connection().counters().unwrap().messages_received, 302);
            drop(inbox);
            assert_is!(pair.server.get_event(), None);
        }
    });
}

#[test]
fn the_death_of_the_peer_is_an_error_after_its_messages() {
    each_link(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        for &receive in WAYS {
            let mut peer = Process::spawn(link, |link| {
                let endpoint = Endpoint::bind(link).unwrap();
                deliver(&endpoint.reach(&Parent::hear()), 0..3);
                Parent::tell("delivered");
                Parent::hear();
            });
            peer.tell(endpoint.uri());
            let mut inbox = endpoint.request().accept_inbox(0).unwrap();
            peer.hear();
            peer.kill();
            expect_in(&mut inbox, receive, 0..3);
            (0..2).for_each(|_| assert_is!(receive(&mut inbox), Err(Error::Disconnected)));
            assert_eq!(inbox.reason(), Some(DisconnectReason::Lost));
        }
        endpoint.assert_quiet();
    });
}

#[test]
fn an_empty_or_paused_inbox_says_so_and_a_second_one_is_refused() {
    each_link(|link| {
        let pair = Pair::new(link);
        let mut inbox = pair.to_client.inbox().unwrap();
        assert_names(&pair.to_client.inbox().unwrap_err(), "has an inbox already");
        assert_is!(inbox.try_recv(), Err(Error::Empty));
        pair.to_client.pause();
        deliver(&pair.to_server, 0..1);
        assert_is!(inbox.try_recv(), Err(Error::Empty));
        let start = Instant::now();
        assert_is!(inbox.recv_timeout(QUIET), Err(Error::TimedOut));
        assert_on_time(start, QUIET);
        pair.to_client.resume();
        expect_in(&mut inbox, Inbox::try_recv, 0..1);
    });
}

#[test]
fn a_reader_that_waits_is_woken_by_a_resume_a_disconnect_and_the_drop_of_its_endpoint() {
    each_link(|link| {
        for &receive in WAYS {
            let pair = Pair::new(link);
            let (_, second) = pair.client.pair_with(&pair.server);
            let (mut inbox, mut last) = (pair.to_client.inbox().unwrap(), second.inbox().unwrap());
            pair.to_client.pause();
            deliver(&pair.to_server, 0..1);
            let (step, steps) = std::sync::mpsc::channel();
            let reader = thread::spawn(move || {
                step.send(receive(&mut inbox).map(|message| message.is_some())).unwrap();
                step.send(receive(&mut inbox).map(|message| message.is_some())).unwrap();
                step.send(receive(&mut last).map(|message| message.is_some())).unwrap();
            });
            let after = |act: Box<dyn FnOnce() + '_>| {
                assert!(steps.recv_timeout(QUIET).is_err());
                act();
                steps.recv_timeout(PATIENCE).unwrap()
            };
            assert_eq!(after(Box::new(|| pair.to_client.resume())), Ok(true));
            assert_eq!(after(Box::new(|| pair.to_client.disconnect())), Ok(false));
            assert_is!(after(Box::new(|| drop(pair.server))), Err(Error::Closed));
            reader.join().unwrap();
        }
    });
}

#[test]
fn a_reader_sleeps_although_events_wait_that_nobody_takes() {
    each_link_alone(|link| {
        // The other ways spin by design, or are the same as these.
        for &receive in WAYS.iter().step_by(3) {
            let pair = Pair::new(link);
            let mut inbox = pair.to_client.inbox().unwrap();
            pair.server.wake(0).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| expect_in(&mut inbox, receive, 0..1));
                let is_asleep = |_| {
                    let before = system::cpu_time(std::process::id());
                    thread::sleep(QUIET);
                    system::cpu_time(std::process::id()) - before < QUIET / 50
                };
                let slept = (0..50).any(is_asleep);
                deliver(&pair.to_server, 0..1);
                assert!(slept, "the reader never stopped spinning");
            });
        }
    });
}

#[test]
fn an_inbox_takes_over_what_waits_and_its_drop_gives_back_the_rest() {
    each_link(|link| {
        let pair = Pair::new(link);
        deliver(&pair.to_server, 0..4);
        expect_messages(&pair.server, 0..1);
        let mut inbox = pair.to_client.inbox().unwrap();
        deliver(&pair.to_server, 4..6);
        pair.to_client.send(b"reply", 9).unwrap();
        assert_eq!(pair.server.sent(), (9, Ok(())), "only messages go to the inbox");
        expect_in(&mut inbox, Inbox::recv, 1..3);
        drop(inbox);
        expect_messages(&pair.server, 3..4);

        drop(pair.client);
        eventually("the end has come", || pair.server.counters().unwrap().connections_closed == 1);
        let mut inbox = pair.to_client.inbox().unwrap();
        pair.server.assert_quiet();
        expect_in(&mut inbox, Inbox::recv, 4..5);
        drop(inbox);
        expect_messages(&pair.server, 5..6);
        assert_eq!(pair.server.disconnected(), DisconnectReason::Closed);
        assert_is!(pair.to_client.inbox(), Err(Error::Disconnected));
    });
}

#[test]
fn unread_messages_hold_back_only_their_own_peer() {
    each_link(|link| {
        let (endpoint, other) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let mut ignored = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(&saturate(&endpoint.reach(&Parent::hear()), 4 * KIB).to_string());
            Parent::hear();
        });
        ignored.tell(endpoint.uri());
        let mut inbox = endpoint.request().accept_inbox(0).unwrap();
        let sent: u64 = ignored.hear().parse().unwrap();
        assert!(inbox.connection().counters().unwrap().bytes_received <= MIB as u64);

        // These arrive although nobody takes them, so the receive budget is still theirs.
        let (connection, _) = other.pair_with(&endpoint);
        (0..1000).for_each(|number| connection.send_silent(&message(number, 4 * KIB), 0).unwrap());
        deliver(&connection, 1000..1001);
        expect_messages(&endpoint, 0..1001);
        expect_in(&mut inbox, Inbox::recv, 0..sent);
    });
}
