//! Point 5: nothing waits for the next poll.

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
