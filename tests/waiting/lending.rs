//! A lent event stays valid whatever its closure does. A long run comes first, since only then do events borrow.

use crate::assert_is;
use crate::support::*;

const RUN: u64 = 1000;
const LEN: usize = 100;

/// Calls `interfere` inside the closure of the last of a run of messages, and then checks that event.
fn inside_a_closure(link: &str, interfere: impl Fn(&Pair, &Connection)) {
    let manual = || Endpoint::builder().progress(Progress::Manual).linger(Duration::ZERO);
    let pair = Pair::with(link, Endpoint::builder(), manual(), Attribute::ReliableOrdered);
    for number in 0..=RUN {
        pair.to_server.send_silent(&message(number, LEN), 0).unwrap();
        assert!(pair.client.get_event().is_none());
        pair.server.poll(|event| {
            let Event::Recv { connection, data, .. } = event else { panic!("unexpected {event:?}") };
            if number == RUN {
                interfere(&pair, connection);
            }
            assert_eq!((number_of(data), connection.context()), (number, 2));
            assert_eq!(connection.peer_uri(), pair.client.uri());
        });
    }
}

/// Makes a connection and lends its messages, which would take over any memory that was freed too early.
fn reuse_memory(pair: &Pair) {
    pair.client.ask(pair.server.uri());
    let (theirs, ours) = (pair.server.admit(), pair.client.connected().unwrap());
    (0..100).for_each(|number| ours.send_silent(&message(number, LEN), 0).unwrap());
    for number in 0..100 {
        pair.server.poll(|event| assert_is!(event, Event::Recv { data, .. } if number_of(data) == number));
    }
    theirs.disconnect();
    pair.client.disconnected();
}

#[test]
fn nested_polls_leave_the_outer_event_intact() {
    each_link(|link| inside_a_closure(link, |pair, _| reuse_memory(pair)));
}

#[test]
fn a_disconnect_leaves_the_event_intact() {
    each_link(|link| {
        inside_a_closure(link, |pair, connection| {
            connection.disconnect();
            pair.server.assert_quiet();
            pair.client.disconnected();
            reuse_memory(pair);
        });
    });
}

#[test]
fn the_end_of_its_connection_taken_by_another_thread_leaves_the_event_intact() {
    each_link(|link| {
        inside_a_closure(link, |pair, _| {
            pair.to_server.disconnect();
            std::thread::scope(|scope| _ = scope.spawn(|| pair.server.disconnected()));
            reuse_memory(pair);
        });
    });
}
