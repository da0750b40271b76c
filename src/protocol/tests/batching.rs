//! Which frames leave in their call and which share a packet, and the acks that wait for a reply to ride on.

use std::time::Duration;

use super::{Seen, events};
use crate::error::Error;
use crate::link::PollHint;
use crate::link::batching::PAUSE;
use crate::memory::{Access, Direction, Extents};
use crate::protocol::timers::ACK_DELAY;
use crate::protocol::{Attribute, ConnId, Report, RmaRequest, Settings};
use crate::testing::sim::{DirectAccess, Nature, Pair};

fn open_with(settings: Settings, count: usize) -> (Pair, Vec<[ConnId; 2]>) {
    let mut pair = Pair::new(Nature { room: 10_000, ..Nature::default() }, [settings.clone(), settings]);
    let ids = (0..count).map(|_| pair.open(Attribute::ReliableOrdered)).collect();
    pair.take_packets();
    (pair, ids)
}

fn open() -> (Pair, [ConnId; 2]) {
    let (pair, ids) = open_with(Settings::default(), 1);
    (pair, ids[0])
}

/// Sends messages from side 0, and gives the frames of each packet that has left.
fn send(pair: &mut Pair, id: ConnId, count: usize) -> Vec<usize> {
    (0..count).for_each(|_| pair.send(0, id, b"small", Report::event(0)).unwrap());
    pair.take_packets()
}

fn poll(pair: &mut Pair) -> Vec<usize> {
    pair.sides[0].progress(PollHint::Anything);
    pair.take_packets()
}

fn run_out_of_work(pair: &mut Pair) -> Vec<usize> {
    [poll(pair), poll(pair)].concat()
}

#[test]
fn four_sends_leave_in_their_calls_and_the_rest_when_the_caller_runs_out_of_work() {
    let (mut pair, [id, _]) = open();
    assert_eq!(send(&mut pair, id, 50), [1; 4]);
    assert_eq!(run_out_of_work(&mut pair), [46]);
}

#[test]
fn one_poll_after_each_send_does_not_end_a_burst() {
    let (mut pair, [id, _]) = open();
    let packets: Vec<_> = (0..20).flat_map(|_| [send(&mut pair, id, 1), poll(&mut pair)].concat()).collect();
    assert_eq!((packets, poll(&mut pair)), (vec![1; 4], vec![16]));
}

#[test]
fn under_load_a_whole_burst_shares_packets_until_the_endpoint_is_quiet_again() {
    let (mut pair, [id, _]) = open();
    send(&mut pair, id, 50);
    run_out_of_work(&mut pair);
    assert_eq!((send(&mut pair, id, 50), run_out_of_work(&mut pair)), (vec![], vec![50]));
    pair.settle();
    assert_eq!(events(&mut pair, 0).len(), 100);
    run_out_of_work(&mut pair);
    assert_eq!(send(&mut pair, id, 5), [1; 4]);
}

#[test]
fn sends_that_rotate_over_many_connections_make_one_packet_for_each() {
    let (mut pair, ids) = open_with(Settings::default(), 100);
    for _ in 0..8 {
        ids.iter().for_each(|&[id, _]| pair.send(0, id, b"small", Report::event(0)).unwrap());
        pair.now += Duration::from_micros(50);
    }
    assert_eq!(pair.take_packets(), [1; 4]);
    assert_eq!(run_out_of_work(&mut pair), [], "an ack may be about to come");
    assert_eq!((0..50).flat_map(|_| poll(&mut pair)).collect::<Vec<_>>(), [[7; 4].as_slice(), &[8; 96]].concat());
}

#[test]
fn with_no_background_thread_a_fan_out_leaves_in_its_calls() {
    let (mut pair, ids) = open_with(Settings { has_background: false, ..Settings::default() }, 20);
    for _ in 0..3 {
        assert!(ids.iter().all(|&[id, _]| send(&mut pair, id, 1) == [1]));
        pair.now += Duration::from_millis(1);
    }
}

#[test]
fn a_paced_sender_is_never_held() {
    let (mut pair, [id, _]) = open();
    for _ in 0..100 {
        assert_eq!(send(&mut pair, id, 1), [1]);
        pair.now += PAUSE;
    }
}

#[test]
fn a_caller_that_never_runs_out_of_work_holds_frames_only_briefly() {
    let (mut pair, [id, _]) = open();
    send(&mut pair, id, 10);
    pair.now += Duration::from_micros(50);
    assert_eq!(send(&mut pair, id, 6), [12]);
}

/// Lets a side take what has come, and prepare to sleep.
fn rest(pair: &mut Pair, side: usize) {
    pair.wait(side, Duration::ZERO);
    pair.sides[side].arm(pair.now);
}

#[test]
fn a_conversation_of_silent_messages_has_no_packets_for_acks() {
    let (mut pair, ids) = open();
    for side in [0, 1, 0, 1, 0, 1] {
        pair.send(side, ids[side], b"over", Report::silent(0)).unwrap();
        rest(&mut pair, side);
        rest(&mut pair, 1 - side);
        assert_eq!((events(&mut pair, 1 - side), pair.take_packets()), (vec![Seen::Recv(b"over".into())], vec![1]));
    }
    assert_eq!(pair.sides[1].counters().queued_operations, 1);
    pair.wait(0, ACK_DELAY);
    pair.settle();
    assert_eq!(pair.sides[1].counters().queued_operations, 0);
}

#[test]
fn an_endpoint_with_no_background_thread_acks_a_silent_message_before_it_rests() {
    let (mut pair, ids) = open_with(Settings { has_background: false, ..Settings::default() }, 1);
    pair.send(0, ids[0][0], b"last", Report::silent(0)).unwrap();
    pair.settle();
    assert_eq!(pair.sides[0].counters().queued_operations, 0);
}

#[test]
fn a_connection_that_is_full_of_silent_messages_does_not_wait_for_late_acks() {
    let (mut pair, ids) = open_with(Settings { max_operations: 8, ..Settings::default() }, 1);
    for _ in 0..5 {
        let refusal = (0..8).find_map(|_| pair.send(0, ids[0][0], b"small", Report::silent(0)).err());
        assert_eq!(refusal, Some(Error::Full));
        pair.settle();
        assert_eq!(pair.sides[0].counters().queued_operations, 0);
    }
}

#[test]
fn an_rma_that_needs_no_frame_does_not_wait_for_the_late_ack_of_a_silent_message() {
    let mut pair = Pair::new(Nature { reach: DirectAccess::Started, ..Nature::default() }, Default::default());
    let [id, _] = pair.open(Attribute::ReliableOrdered);
    let [ours, theirs] = [0, 1].map(|side| pair.buffer(side, 1, Access::ReadWrite, false));
    let (direction, local, remote, byte) = (Direction::Write, &ours.memory, theirs.handle, || Extents::one(0, 1));
    let write = RmaRequest { direction, local, ours: byte(), remote, theirs: byte(), message: None, fence: false };
    // The first asks for a grant.
    for context in [1, 2] {
        pair.send(0, id, b"small", Report::silent(0)).unwrap();
        pair.rma(0, id, &write, Report::event(context)).unwrap();
        pair.settle();
        assert_eq!(events(&mut pair, 0), [Seen::Send(context, Ok(()))]);
    }
}

#[test]
fn a_receiver_whose_program_is_away_acks_a_batch_of_silent_messages_before_it_sleeps() {
    let (mut pair, [id, _]) = open();
    pair.send(0, id, &[0; 10_000], Report::silent(0)).unwrap();
    pair.settle();
    assert_eq!(pair.sides[0].counters().queued_operations, 0);
}
