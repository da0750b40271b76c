//! Point 5: nothing waits for the next poll.

use crate::assert_is;
use crate::support::*;

#[test]
fn queued_sends_go_out_while_the_sender_makes_no_call() {
    each_link(|link| {
        let server = Endpoint::bind(link).unwrap();
        let mut sender = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            Parent::tell(&fill(&connection, 16 * KIB).to_string());
            Parent::hear();
        });
        sender.tell(server.uri());
        server.admit();
        (0..sender.hear().parse().unwrap()).for_each(|number| assert_eq!(number_of(&server.received()), number));
    });
}

#[test]
fn the_end_of_a_burst_is_not_held_back() {
    each_link(|link| {
        let pair = Pair::new(link);
        for burst in 1..30 {
            (0..burst).for_each(|_| pair.to_server.send_silent(b"burst", 0).unwrap());
            (0..burst).for_each(|_| assert_eq!(pair.server.received(), b"burst"));
        }
    });
}

/// Sends numbered messages in a row, and checks that they arrive with no further call by the sender.
#[track_caller]
fn assert_arrive_unaided(pair: &Pair, count: u64) {
    (0..count).for_each(|number| pair.to_server.send(&message(number, 64), number).unwrap());
    for number in 0..count {
        let event = pair.server.wait_event_timeout(PATIENCE);
        let event = event.unwrap_or_else(|| panic!("only {number} of {count} messages arrived"));
        assert_is!(event, OwnedEvent::Recv { ref data, .. } if number_of(data) == number);
    }
}

/// Takes the sender's events until there are none left.
#[track_caller]
fn drain_completions(pair: &Pair, count: u64) {
    (0..count).for_each(|number| assert_eq!(pair.client.sent(), (number, Ok(()))));
    assert_is!(pair.client.get_event(), None);
}

/// A connection on `tcp` whose client has no thread that could send for it.
fn manual_sender(link: &str) -> Option<Pair> {
    let manual = Endpoint::builder().progress(Progress::Manual);
    (transport(link) == Transport::Tcp)
        .then(|| Pair::with(link, manual, Endpoint::builder(), Attribute::ReliableOrdered))
}

#[test]
fn up_to_four_sends_in_a_row_on_a_quiet_tcp_endpoint_leave_in_their_calls() {
    each_link(|link| {
        for count in 1..=4 {
            let Some(pair) = manual_sender(link) else { return };
            drain_completions(&pair, 0);
            assert_arrive_unaided(&pair, count);
        }
    });
}

#[test]
fn four_sends_leave_in_their_calls_again_once_a_long_tcp_burst_is_drained() {
    const BURST: u64 = 2000;
    each_link(|link| {
        let Some(pair) = manual_sender(link) else { return };
        for _ in 0..3 {
            (0..BURST).for_each(|number| pair.to_server.send(&message(number, 64), number).unwrap());
            drain_completions(&pair, BURST);
            (0..BURST).for_each(|number| assert_eq!(number_of(&pair.server.received()), number));
            assert_arrive_unaided(&pair, 4);
            drain_completions(&pair, 4);
        }
    });
}

#[test]
fn a_long_tcp_burst_arrives_whole_though_the_sender_makes_no_further_call() {
    each_link(|link| {
        if transport(link) != Transport::Tcp {
            return;
        }
        let pair = Pair::new(link);
        for count in [5, 100, 1025, 10_000, 5] {
            assert_arrive_unaided(&pair, count);
            drain_completions(&pair, count);
        }
    });
}

#[test]
fn an_ack_goes_out_while_the_receiver_is_inside_its_closure() {
    each_link(|link| {
        let pair = Pair::new(link);
        for context in 0..20 {
            pair.to_server.send(b"work", context).unwrap();
            pair.server.poll(|_| assert_eq!(pair.client.sent(), (context, Ok(()))));
        }
    });
}

#[test]
fn rma_and_keepalives_are_served_while_the_peer_makes_no_call() {
    each_link(|link| {
        let pair = Pair::new(link);
        pair.assert_rma_works(3 * MIB);
        pair.to_server.set_keepalive(Some(ms(600))).unwrap();
        assert!(pair.client.wait_event_timeout(ms(1500)).is_none());
    });
}

#[test]
fn manual_progress_has_no_thread_and_moves_only_in_calls() {
    each_link_alone(|link| {
        let manual = || Endpoint::builder().progress(Progress::Manual).linger(ms(1));
        let pair = Pair::with(link, manual(), manual(), Attribute::ReliableOrdered);
        let threads = system::threads();
        pair.to_server.send(b"by hand", 1).unwrap();
        pair.client.assert_quiet();
        assert_eq!(pair.server.received(), b"by hand");
        pair.server.assert_quiet();
        assert_eq!(pair.client.sent(), (1, Ok(())));

        let _manual = manual().bind(link).unwrap();
        assert_eq!(system::threads(), threads);
        let background = Endpoint::bind(link).unwrap();
        assert_eq!(system::threads(), threads + 1);
        drop(background);
        eventually("the thread has ended", || system::threads() == threads);
    });
}
