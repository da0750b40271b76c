//! Pauses and unread messages, against the clock.

use std::time::Duration;

use super::{Seen, events, pair_on};
use crate::error::{DisconnectReason, Error};
use crate::protocol::wire::MIN_CREDIT;
use crate::protocol::{Attribute, ConnId, ConnectionEvent, InboxItem, Report};
use crate::testing::sim::{Nature, Pair};

const LEN: usize = 10_000;
/// Several times the floor of messages.
const COUNT: u8 = 100;

/// Side 0 has sent all that it can to side 1, which has `held` it back.
fn held_back(seed: u64, held: impl Fn(&mut Pair, ConnId)) -> (Pair, [ConnId; 2]) {
    let mut pair = pair_on(Nature { seed, ..Nature::default() });
    pair.sides[0].configure(|settings| settings.timeouts.set_send_timeout(Some(Duration::from_secs(30)))).unwrap();
    pair.sides[1].configure(|settings| settings.short_read_ahead = 0).unwrap();
    let ids = pair.open(Attribute::ReliableOrdered);
    held(&mut pair, ids[1]);
    (0..COUNT).for_each(|byte| pair.send(0, ids[0], &[byte; LEN], Report::silent(byte.into())).unwrap());
    pair.settle();
    assert!(pair.sides[1].counters().bytes_received <= 3 * MIN_CREDIT as u64);
    (pair, ids)
}

fn pause(pair: &mut Pair, id: ConnId) {
    pair.sides[1].set_paused(id, true);
}

fn leave_unread(pair: &mut Pair, id: ConnId) {
    pair.sides[1].add_inbox(id).unwrap();
}

/// Lets time pass with both sides running.
fn run(pair: &mut Pair, seconds: u64) {
    for _ in 0..2 * seconds {
        pair.now += Duration::from_millis(500);
        pair.settle();
    }
}

fn assert_all_arrive(pair: &mut Pair) {
    let mut seen = Vec::new();
    for _ in 0..COUNT {
        seen.extend(events(pair, 1));
        pair.settle();
    }
    assert!(seen == Vec::from_iter((0..COUNT).map(|byte| Seen::Recv(vec![byte; LEN]))));
    assert_eq!((events(pair, 0), pair.sides[0].counters().queued_operations), (vec![], 0));
}

fn has_timed_out(pair: &mut Pair) -> bool {
    events(pair, 0).last() == Some(&Seen::Disconnected(DisconnectReason::TimedOut))
}

#[test]
fn a_pause_stops_the_send_timeout() {
    for seed in 0..8 {
        let (mut pair, ids) = held_back(seed, pause);
        run(&mut pair, 300);
        assert_eq!([events(&mut pair, 0), events(&mut pair, 1)], [[], []]);
        pair.sides[1].set_paused(ids[1], false);
        assert_all_arrive(&mut pair);
    }
}

#[test]
fn a_paused_sender_times_out_once_the_receiver_stands_still() {
    let (mut pair, _) = held_back(0, pause);
    run(&mut pair, 100);
    pair.wait(0, Duration::from_secs(30));
    assert!(has_timed_out(&mut pair));
}

#[test]
fn unread_messages_run_the_send_timeout_except_during_a_pause() {
    let (mut pair, ids) = held_back(0, leave_unread);
    run(&mut pair, 20);
    pause(&mut pair, ids[1]);
    run(&mut pair, 100);
    pair.sides[1].set_paused(ids[1], false);
    run(&mut pair, 22);
    assert!(!has_timed_out(&mut pair));
    run(&mut pair, 9);
    assert!(has_timed_out(&mut pair));
}

#[test]
fn a_slow_reader_keeps_the_send_timeout_from_firing() {
    let (mut pair, ids) = held_back(0, leave_unread);
    for byte in 0..COUNT {
        assert!(matches!(pair.sides[1].read_inbox(ids[1]), Some(InboxItem::Message(slot)) if slot.bytes()[0] == byte));
        run(&mut pair, 20);
    }
    assert_eq!(events(&mut pair, 0), []);
}

#[test]
fn a_close_that_a_pause_outlasts_is_cut_short() {
    let (mut pair, ids) = held_back(0, pause);
    pair.sides[0].disconnect(ids[0]);
    run(&mut pair, 29);
    assert_eq!(pair.sides[0].take_undelivered(), Ok(()));
    run(&mut pair, 2);
    assert_eq!(pair.sides[0].take_undelivered(), Err(Error::Undelivered { operations: 75 }));
    pair.sides[1].set_paused(ids[1], false);
    assert_eq!(events(&mut pair, 1).last(), Some(&Seen::Disconnected(DisconnectReason::CutShort)));
    pair.settle();
    pair.assert_empty();
}

#[test]
fn a_program_that_paused_until_writable_gets_that_event_when_the_connection_ends() {
    for pauses_before_the_end in [true, false] {
        let (mut pair, ids) = held_back(0, pause);
        pair.sides[0].set_paused(ids[0], true);
        pair.sides[1].set_paused(ids[1], pauses_before_the_end);
        pair.sides[1].set_queue_limit(ids[1], Some(0)).unwrap();
        let mut fill = || (0..COUNT).find_map(|_| pair.send(1, ids[1], &[0; LEN], Report::NONE).err());
        assert_eq!(fill(), Some(Error::Full));
        pair.cut(0);
        run(&mut pair, 1);
        pair.sides[1].set_paused(ids[1], true);
        assert!(matches!(pair.take(1), Some(crate::protocol::NextEvent::Connection(_, ConnectionEvent::Writable, _))));
    }
}

#[test]
fn a_resume_gives_credit_before_any_message_is_taken() {
    let (mut pair, ids) = held_back(0, pause);
    pair.sides[1].configure(|settings| settings.short_read_ahead = 8 << 20).unwrap();
    pair.sides[1].set_paused(ids[1], false);
    pair.settle();
    assert_eq!(pair.sides[1].counters().messages_received, COUNT.into());
}
