//! Each deadline fires on time, and not a moment before.

use std::time::Duration;

use super::{Seen, event, events, pair, pair_with};
use crate::error::{DisconnectReason, Error};
use crate::protocol::{Attribute, Report};
use crate::testing::sim::{Nature, Pair};

const MOMENT: Duration = Duration::from_millis(1);
const ORDERED: Attribute = Attribute::ReliableOrdered;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The events that a side has after exactly this long, having had none before. The other side stands still.
fn events_after(pair: &mut Pair, side: usize, time: Duration) -> Vec<Seen> {
    pair.wait(side, time - MOMENT);
    assert_eq!(events(pair, side), []);
    pair.wait(side, MOMENT);
    events(pair, side)
}

/// Lets time pass with both sides running.
fn run(pair: &mut Pair, time: Duration) {
    pair.settle();
    pair.now += time;
    pair.settle();
}

#[test]
fn an_unanswered_connect_times_out_and_a_late_accept_fails() {
    let mut pair = pair();
    pair.connect(0, b"", ORDERED, 0).unwrap();
    pair.settle();
    assert_eq!(pair.sides[0].arm(pair.now), Some(Some(pair.now + seconds(30))));
    assert_eq!(events_after(&mut pair, 0, seconds(30)), [Seen::Connect(Err(Error::TimedOut))]);
    pair.settle();
    assert_eq!(events(&mut pair, 1), [Seen::Request, Seen::Accept(Err(Error::Disconnected))]);
    pair.assert_empty();
}

#[test]
fn a_peer_that_never_says_hello_is_dropped_without_an_event() {
    let mut pair = pair();
    pair.connect(0, b"", ORDERED, 0).unwrap();
    pair.inbox(0, 1, |inbox| inbox.clear());
    pair.wait(1, seconds(30) - MOMENT);
    assert_eq!(pair.sides[1].conns.table.iter().count(), 1);
    pair.wait(1, MOMENT);
    assert_eq!((pair.sides[1].conns.table.iter().count(), events(&mut pair, 1)), (0, vec![]));
}

#[test]
fn the_peer_timeout_runs_from_the_send_and_closes_the_connection() {
    let mut pair = pair();
    let [id, _] = pair.open(ORDERED);
    run(&mut pair, seconds(1000));
    assert_eq!(pair.sides[0].arm(pair.now), Some(None), "an idle connection needs no timer");
    pair.send(0, id, b"first", Report::event(1)).unwrap();
    pair.wait(0, seconds(10));
    pair.send(0, id, b"second", Report::silent(2)).unwrap();
    let failed = |context| Seen::Send(context, Err(Error::TimedOut));
    let expected = [failed(1), failed(2), Seen::Disconnected(DisconnectReason::TimedOut)];
    assert_eq!(events_after(&mut pair, 0, seconds(20)), expected);
}

#[test]
fn the_send_timeout_never_fires_while_a_slow_peer_keeps_taking() {
    let mut pair = pair_with(|_, settings| {
        settings.short_read_ahead = 0;
        settings.timeouts.set_send_timeout(Some(seconds(30)));
    });
    let [id, _] = pair.open(ORDERED);
    (0..20).for_each(|byte| pair.send(0, id, &[byte], Report::NONE).unwrap());
    (0..100).for_each(|_| pair.send(0, id, &[0; 10_000], Report::NONE).unwrap());
    for byte in 0..20 {
        (0..29).for_each(|_| run(&mut pair, seconds(1)));
        assert_eq!(event(&mut pair, 1), Some(Seen::Recv(vec![byte])));
    }
    assert_eq!(events(&mut pair, 0), []);
    (0..35).for_each(|_| run(&mut pair, seconds(1)));
    assert_eq!(events(&mut pair, 0), [Seen::Disconnected(DisconnectReason::TimedOut)]);
}

#[test]
fn an_ack_that_arrived_while_we_were_stopped_beats_the_peer_timeout() {
    // With this much room the link delivers all that it holds at once.
    let mut pair = Pair::new(Nature { room: 1 << 20, ..Nature::default() }, Default::default());
    let [id, _] = pair.open(ORDERED);
    pair.send(0, id, b"", Report::event(1)).unwrap();
    pair.tick(0);
    pair.wait(1, seconds(100));
    pair.tick(0);
    assert_eq!(events(&mut pair, 0), [Seen::Send(1, Ok(()))]);
}

#[test]
fn keepalive_is_quiet_while_the_peer_answers_and_fires_once_when_it_stops() {
    let mut pair = pair_with(|side, settings| settings.timeouts.set_keepalive((side == 0).then_some(seconds(3))));
    let [id, _] = pair.open(ORDERED);
    (0..20).for_each(|_| run(&mut pair, seconds(1)));
    pair.wait(0, seconds(1));
    assert_eq!(events_after(&mut pair, 0, seconds(2)), [Seen::KeepaliveTimedOut]);
    pair.wait(0, seconds(100));
    pair.send(0, id, b"", Report::event(1)).unwrap();
    pair.settle();
    assert_eq!(events(&mut pair, 0), [Seen::Send(1, Ok(()))], "the connection stays open");
}

#[test]
fn time_in_which_we_were_stopped_does_not_count_against_the_keepalive() {
    let mut pair = pair_with(|_, settings| settings.timeouts.set_keepalive(Some(seconds(3))));
    pair.open(ORDERED);
    run(&mut pair, seconds(1000));
    assert_eq!([events(&mut pair, 0), events(&mut pair, 1)], [[], []]);
}

#[test]
fn a_disconnect_waits_two_seconds_for_a_silent_peer() {
    let mut pair = pair();
    let [id, _] = pair.open(ORDERED);
    (0..100).for_each(|context| pair.send(0, id, b"more than the link holds", Report::event(context)).unwrap());
    pair.sides[0].disconnect(id);
    pair.wait(0, seconds(2) - MOMENT);
    assert!(!pair.sides[0].disconnect_all());
    pair.wait(0, MOMENT);
    assert!(pair.sides[0].disconnect_all());
    assert_eq!(events(&mut pair, 0), []);
}

#[test]
fn with_no_send_timeout_only_a_peer_that_answers_nothing_meets_the_peer_timeout() {
    let mut pair = pair_with(|_, settings| {
        settings.timeouts.set_peer_timeout(Some(seconds(8)));
        settings.short_read_ahead = 0;
    });
    let ids = pair.open(ORDERED);
    pair.sides[1].add_inbox(ids[1]).unwrap();
    (0..100).for_each(|_| pair.send(0, ids[0], &[0; 10_000], Report::NONE).unwrap());
    (0..100).for_each(|_| run(&mut pair, seconds(1)));
    assert_eq!(events(&mut pair, 0), []);
    pair.wait(0, seconds(8));
    assert_eq!(events(&mut pair, 0), [Seen::Disconnected(DisconnectReason::TimedOut)]);
}
