//! Long messages, and the budget of memory that they arrive in.

use std::time::Duration;

use super::pair_with;
use crate::memory::Memory;
use crate::protocol::{Attribute, ConnId, ConnectionEvent, NextEvent, Report, WhenFull};
use crate::testing::sim::Pair;

const LEN: usize = 600_000;

/// A receiver, side 1, with room for `room` messages, and this many connections to it.
fn open(room: usize, connections: usize) -> (Pair, Vec<[ConnId; 2]>) {
    let mut pair = pair_with(|_, settings| {
        (settings.max_send_size, settings.max_receive_bytes) = (LEN, Some(room * LEN));
        settings.timeouts.set_send_timeout(Some(Duration::from_secs(30)));
    });
    let ids = (0..connections).map(|_| pair.open(Attribute::ReliableOrdered)).collect();
    (pair, ids)
}

fn send(pair: &mut Pair, id: ConnId, mark: u8) {
    let message = Memory::keeping(vec![mark; LEN].into());
    pair.sides[0].send_long(id, &message, Report::silent(0), WhenFull::WritableEvent).unwrap();
}

/// Lets time pass for both sides.
fn run(pair: &mut Pair, time: Duration) {
    for _ in 0..50 {
        pair.now += time / 50;
        pair.settle();
    }
}

fn receive(pair: &mut Pair) -> Option<u8> {
    pair.settle();
    let NextEvent::Recv(_, message) = pair.take(1)? else { panic!("an event that is no message") };
    assert!(message.bytes() == [message.bytes()[0]; LEN]);
    Some(message.bytes()[0])
}

#[test]
fn many_senders_stay_within_the_budget_and_take_turns() {
    let (mut pair, ids) = open(2, 6);
    for _ in 0..3 {
        ids.iter().zip(0..).for_each(|(ids, mark)| send(&mut pair, ids[0], mark));
    }
    let mut marks = Vec::new();
    while let Some(mark) = receive(&mut pair) {
        assert!(pair.sides[1].conns.state.receive_budget.charged().total <= 2 * LEN);
        marks.push(mark);
    }
    assert_eq!(marks.len(), 18);
    assert!((0..6).all(|mark| marks[..8].contains(&mark)), "{marks:?}");
}

#[test]
fn a_sender_that_stalls_halfway_makes_way_and_then_finishes() {
    let (mut pair, ids) = open(1, 2);
    pair.freeze(0, true);
    send(&mut pair, ids[0][0], 1);
    pair.settle();
    assert_eq!(pair.sides[1].conns.state.receive_budget.overdrawn(), Some(ids[0][1]));
    send(&mut pair, ids[1][0], 2);
    assert_eq!(receive(&mut pair), None);
    run(&mut pair, Duration::from_secs(1));
    assert_eq!(receive(&mut pair), Some(2));
    pair.freeze(0, false);
    assert_eq!([receive(&mut pair), receive(&mut pair)], [Some(1), None]);
}

#[test]
fn a_paused_connection_holds_only_its_floor_and_its_sender_does_not_time_out() {
    let (mut pair, ids) = open(1, 2);
    pair.sides[1].set_paused(ids[0][1], true);
    send(&mut pair, ids[0][0], 1);
    run(&mut pair, Duration::from_secs(100));
    send(&mut pair, ids[1][0], 2);
    assert_eq!([receive(&mut pair), receive(&mut pair)], [Some(2), None]);
    pair.sides[1].set_paused(ids[0][1], false);
    assert_eq!(receive(&mut pair), Some(1));
    assert!(pair.take(0).is_none());
}

#[test]
fn a_sender_waits_in_a_line_that_moves_and_times_out_in_one_that_does_not() {
    let (mut pair, ids) = open(1, 8);
    ids.iter().for_each(|ids| send(&mut pair, ids[0], 1));
    for _ in 0..6 {
        run(&mut pair, Duration::from_secs(10));
        assert_eq!(receive(&mut pair), Some(1));
    }
    assert!(pair.take(0).is_none());
    run(&mut pair, Duration::from_secs(60));
    assert!(matches!(pair.take(0), Some(NextEvent::Connection(_, ConnectionEvent::SendFailed(_), _))));
}
